"""What a dialect provides to have its replies written."""

import secrets
from abc import ABC, abstractmethod
from hashlib import blake2b

from tf_actor.actors.gateway.errors import ApiError
from tf_actor.actors.gateway.transcript import Ending, Step, Usage
from tf_actor.protocol.from_preparer import ReplyOptions, Vocabulary
from tf_actor.protocol.to_gateway import Progress


class ReplyFormat(ABC):
    """The bytes of one reply: either the `stream_` methods are called, or `collect` and then `whole`."""

    events_numbered = 0
    """For a dialect that numbers them. A stream that is resumed goes on counting from here."""

    @abstractmethod
    def __init__(self, id: str, model: str, options: ReplyOptions, vocabulary: Vocabulary) -> None: ...

    def stream_start(self, prompt_length: int) -> bytes:
        return b""

    def stream_refusal(self, error: ApiError) -> bytes | None:
        """The whole stream, for an error that the dialect reports with status 200."""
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
    def collect(self, step: Step) -> None:
        """Do a step's share of the encoding now, so that `whole` does not hold up other streams."""

    @abstractmethod
    def whole(self, ending: Ending, usage: Usage) -> bytes: ...


def progress_comment(progress: Progress | None) -> bytes:
    """A line that SSE clients skip, and that tells a person with curl how far the prompt has come."""
    return b": prefill %d/%d\n" % (progress.done, progress.total) if progress else b": waiting\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def id_within(response_id: str, *place: int) -> str:
    """For a call or a block. It is no random one, so that an engine that resumes the reply finds the same."""
    return blake2b(repr((response_id, place)).encode(), digest_size=12).hexdigest()
