"""Counts a reply's tokens of reasoning, and closes the thought once they reach its budget.

Until then it rules out no token. Its state is a function of the tokens generated so far.
"""

import codecs
import copy
from typing import Literal

from llguidance import LLTokenizer

from tf_actor.protocol.messages.generation import ThoughtBudget

_SPECIAL = b"\xff"  # No text holds this byte.
_CONTINUATION_BYTES = [bytes([byte]) for byte in range(0x80, 0xC0)]


class Thought:
    def __init__(self, tokenizer: LLTokenizer, budget: ThoughtBudget) -> None:
        self._tokenizer, self._is_a_message, self._left = tokenizer, budget.is_a_message, budget.tokens
        self._opening, self._ends = self._spelled(budget.opening), [*map(self._spelled, budget.ends)]
        self._closings = [*map(self._tokens, budget.closings)]
        self._longest_marker = max(map(len, [self._opening, *self._ends]))
        self._phase: Literal["awaited", "open", "over"] = "awaited"
        self._recent = b""
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unwritten: list[list[int]] = []
        """While the thought is being closed: the rest of each closing that is still possible."""
        self._read(self._spelled(budget.written))

    def fork(self) -> "Thought":
        forked = copy.copy(self)
        forked._utf8 = copy.copy(self._utf8)
        return forked

    def due(self) -> list[int] | None:
        """The only tokens that may come next, or None while any may."""
        if self._unwritten:
            return [closing[0] for closing in self._unwritten]
        return self._continuations() if self._is_spent() else None

    def add(self, token: int) -> None:
        self._left -= self._phase == "open"
        rests = [closing[1:] for closing in self._unwritten if closing[0] == token]
        self._unwritten = rests if all(rests) else []
        if self._phase != "over":
            self._read(self._piece(token))

    def _is_spent(self) -> bool:
        return self._phase == "open" and self._left <= 0

    def _read(self, piece: bytes) -> None:
        self._utf8.decode(piece)
        self._recent += piece
        if self._phase == "awaited":
            self._look_for_opening()
        if self._phase == "open" and any(end in self._recent for end in self._ends):
            self._phase = "awaited" if self._is_a_message else "over"
        self._recent = self._recent[-self._longest_marker :]
        is_inside_character = bool(self._utf8.getstate()[0])
        if self._is_spent() and not self._unwritten and not is_inside_character:
            self._unwritten = self._closings

    def _look_for_opening(self) -> None:
        if not self._is_a_message:
            self._recent = self._recent.lstrip()
            if not self._opening.startswith(self._recent[: len(self._opening)]):
                self._phase = "over"
                return
        if self._opening in self._recent:
            self._phase, self._recent = "open", self._recent.partition(self._opening)[2]

    def _continuations(self) -> list[int]:
        """A character that the budget has cut is finished first, since a grammar takes only whole ones."""
        tokens = [token for byte in _CONTINUATION_BYTES for token in self._tokenizer.tokenize_bytes(byte)]
        return [token for token in tokens if self._piece(token) in _CONTINUATION_BYTES]

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.tokenize_str(text, parse_special=True)

    def _spelled(self, text: str) -> bytes:
        return b"".join(map(self._piece, self._tokens(text))) if self._is_a_message else text.encode()

    def _piece(self, token: int) -> bytes:
        is_marker = self._is_a_message and self._tokenizer.is_special_token(token)
        return _SPECIAL * is_marker + self._tokenizer.decode_bytes([token])
