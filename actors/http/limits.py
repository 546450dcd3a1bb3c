"""The limits on requests and replies. docs/api.md lists them for clients."""

from tf_actor.protocol.messages import generation

KIB = 1024
MIB = 1024 * KIB

# Bodies, counted in unpacked bytes.
MAX_BODY_BYTES = 64 * MIB
SMALL_BODY_BYTES = 128 * KIB  # larger ones have a preparer of their own
MAX_HELD_BODY_BYTES = 256 * MIB  # all larger ones together
BODY_SECONDS = 120.0

# Requests, from their headers to the end of their reply.
MAX_OPEN_REQUESTS = 2048
MAX_UNSENT_MESSAGES = 4096  # to the coordinator; from here on, new requests are refused
RETRY_AFTER_SECONDS = 1

# Preparers.
PREPARER_START_SECONDS = 120.0
SMALL_PREPARE_SECONDS = 10.0
LARGE_PREPARE_SECONDS = 60.0

# Fields.
MAX_MESSAGES = 65_536
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_STOP_TOKENS = generation.MAX_STOP_TOKENS
MAX_LOGIT_BIASES = 1024
MAX_CHOICES = 128
MAX_TOOLS = 1024
MAX_SCHEMA_BYTES = MIB  # each of `tools`, a reply's schema and `chat_template_kwargs`
MAX_NESTING = 64  # in those, and in the arguments of a call
MAX_COUNTED_TOKENS = 1 << 20  # for routes that only tokenise, unless the context is longer
MAX_REFLECTED_BYTES = 64 * KIB  # of a field that a reply repeats
MAX_LABEL_CHARS = 1024  # model, user, cache_salt and a tool's name
MAX_ERROR_CHARS = 1024

# Images.
MAX_IMAGES = 16  # in one request
MAX_IMAGE_BYTES = 20 * MIB  # of a file
MAX_IMAGE_PIXELS = 52_000_000
MAX_HELD_TILE_BYTES = 1024 * MIB  # of all open requests together

# Replies.
TICK_SECONDS = 1.0  # a stream that is silent for a whole tick gets a heartbeat
SOCKET_BUFFER_BYTES = 128 * KIB
PAUSE_AT_EVENTS = 256
MAX_UNREAD_EVENTS = 8192  # leaves room for a whole mailbox of tokens in flight at the pause
STALLED_READER_SECONDS = 60.0
CLOSE_SECONDS = 1.0

# Replies that are not streamed.
MAX_REPLY_LOGPROBS = 1 << 21  # of all choices, alternatives included; checked before the request runs
LIKELY_REPLY_TOKENS = 4096  # the most that this check expects of a choice that can stop
MAX_REPLY_BYTES = 256 * MIB
SMALL_REPLY_BYTES = 256 * KIB
MAX_HELD_REPLY_BYTES = 512 * MIB  # beyond that size, of all open requests together
REPLY_PIECE_BYTES = 256 * KIB
