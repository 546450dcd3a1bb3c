"""What a dialect provides to have its replies written."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from hashlib import blake2b

from tf_actor.actors.chat.transcript import Step, Usage
from tf_actor.actors.http.errors import ApiError
from tf_actor.protocol.messages.from_preparer import ReplyOptions, Vocabulary
from tf_actor.protocol.messages.to_gateway import Progress

# JSON allows these raw, but clients that split lines as Python does would end an event at them.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\u0085\u2028\u2029"}


class ReplyFormat(ABC):
    """The bytes of one reply: either the `stream_` methods are called, or `collect` and then `whole`."""

    events_numbered = 0
    """Some dialects number their events. A stream that is resumed goes on counting from here."""

    @abstractmethod
    def __init__(self, id: str, model: str, options: ReplyOptions, vocabulary: Vocabulary) -> None: ...

    def stream_start(self) -> bytes:
        return b""

    def stream_prompt_usage(self, usage: Usage) -> bytes:
        """Goes ahead of the first step that this engine sends. Only then are the cached tokens known."""
        return b""

    def stream_refusal(self, error: ApiError) -> bytes | None:
        """Return the whole stream, for an error that the dialect reports with status 200."""
        return None

    @abstractmethod
    def stream_step(self, step: Step) -> bytes: ...

    @abstractmethod
    def stream_end(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def stream_error(self, error: ApiError) -> bytes:
        """Ends a stream in place of `stream_end`."""

    @abstractmethod
    def heartbeat(self, progress: Progress | None) -> bytes:
        """Keeps proxies from closing a silent stream."""

    @abstractmethod
    def collect(self, step: Step) -> int:
        """Do a step's share of the encoding now. Returns about how many bytes that adds to the reply."""

    @abstractmethod
    def whole(self, usage: Usage) -> Iterator[bytes]:
        """Yields pieces that are each quick to make."""


def data_event(json: bytes) -> bytes:
    for line_break, escape in _LINE_BREAKS.items():
        json = json.replace(line_break, escape)
    return b"data: %b\n\n" % json


def progress_comment(progress: Progress | None) -> bytes:
    """A line that SSE clients skip, and that tells a person with curl how far the prompt has come."""
    return b": prefill %d/%d\n" % (progress.done, progress.total) if progress else b": waiting\n"


def id_within(response_id: str, *place: int) -> str:
    """The id of a call or a block is not random, so that an engine that resumes the reply finds the same."""
    return blake2b(repr((response_id, place)).encode(), digest_size=12).hexdigest()
