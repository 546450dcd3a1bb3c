"""The base of the dialects whose reply is a list of blocks, each opened, filled and closed by named events."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from msgspec.json import encode

from tf_actor.actors.chat.parsing.parts import Part
from tf_actor.actors.chat.request import Json
from tf_actor.actors.chat.transcript import Ending, Step
from tf_actor.actors.dialects.reply import ReplyFormat, data_event, id_within


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "content", "call"]
    name: str = ""
    """A call names its tool here."""
    id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ReplyFormat):
    def __init__(self, id: str) -> None:
        self._id = id
        self._blocks: list[Block] = []
        self._ending: Ending | None = None
        self._has_token = False

    @abstractmethod
    def _opening(self, block: Block) -> bytes: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _closing(self, block: Block) -> bytes: ...

    def stream_step(self, step: Step) -> bytes:
        self._has_token = True
        events = [self._add(part) for part in step.parts]
        if step.ending:
            self._ending = step.ending
            if not self._blocks:  # clients index the first block
                events.append(self._add(Part("content", "")))
            events.append(self._closing(self._blocks[-1]))
        return b"".join(events)

    def collect(self, step: Step) -> int:
        self.stream_step(step)
        return sum(len(part.text) for part in step.parts)

    def _is_cut(self, block: Block) -> bool:
        return self._ending is not None and self._ending.reason != "stop" and block is self._blocks[-1]

    def _add(self, part: Part) -> bytes:
        blocks, events = self._blocks, b""
        if part.kind != "arguments" and (part.kind == "call" or not blocks or blocks[-1].kind != part.kind):
            events = self._closing(blocks[-1]) if blocks else b""
            name = part.text if part.kind == "call" else ""
            blocks.append(Block(len(blocks), part.kind, name, id_within(self._id, len(blocks))))
            events += self._opening(blocks[-1])
        if part.kind == "call":
            return events
        blocks[-1].pieces.append(part.text)
        return events + self._delta(blocks[-1], part.text)


def named_event(type: str, fields: Json) -> bytes:
    return b"event: %b\n%b" % (type.encode(), data_event(encode({"type": type, **fields})))
