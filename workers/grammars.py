"""The grammars of constrained requests: which tokens each may draw next.

A grammar is compiled on a thread of its own, while tasks go on. Its state is a function of the tokens
generated so far, so a replay rebuilds it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from tf_actor.protocol.grammar import compile_grammar, load_grammar_tokenizer
from tf_actor.protocol.pages import TOKEN_BYTES, unpack_tokens
from tf_actor.protocol.to_worker import Open

_MAX_ERROR_CHARS = 200


class GrammarError(Exception):
    """A grammar has passed one of llguidance's limits."""


class _Follower:
    def __init__(self, tokenizer: LLTokenizer, request: Open) -> None:
        assert request.sampling.grammar is not None
        self._tokenizer, self._stop_tokens = tokenizer, request.sampling.stop_tokens
        self._matcher: LLMatcher = compile_grammar(tokenizer, request.sampling.grammar)
        self._matcher.consume_tokens(
            list(unpack_tokens(request.tokens[request.prompt_length * TOKEN_BYTES :]))
        )
        self._mask = self._compute_mask()  # the first is the slowest
        self.last_draw: Callable[[], int] | None = None

    def next_mask(self) -> Tensor:
        if self.last_draw:
            self._matcher.consume_token(self.last_draw())
            self._mask, self.last_draw = self._compute_mask(), None
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error().partition("\n")[0][:_MAX_ERROR_CHARS])
        if not self._mask.any():
            raise GrammarError("no token can come next. Does it need one of the stop tokens?")
        return self._mask

    def _compute_mask(self) -> Tensor:
        """The request's stop tokens take the place of llguidance's own: they may end only a whole reply."""
        bits = np.frombuffer(bytearray(self._matcher.compute_bitmask()), dtype=np.uint8)
        for token in (*self._tokenizer.eos_tokens, *self._stop_tokens):
            bits[token // 8] &= 0xFF ^ 1 << token % 8
        for token in self._stop_tokens if self._matcher.is_accepting() else ():
            bits[token // 8] |= 1 << token % 8
        return torch.from_numpy(bits.view(np.int32))


class Grammars:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._tokenizer = self._thread.submit(load_grammar_tokenizer, folder, vocabulary)
        self._words = -(-vocabulary // 32)
        self._followers: dict[int, Future[_Follower]] = {}
        self.compiling: deque[tuple[int, Future[_Follower]]] = deque()

    def warm_up(self) -> None:
        """A tokenizer that llguidance cannot read is no failure here: the preparers then pass no grammar."""
        self._tokenizer.exception()

    def __contains__(self, slot: int) -> bool:
        return slot in self._followers

    def open(self, request: Open) -> None:
        if previous := self._followers.pop(request.slot, None):
            previous.cancel()
        if request.sampling.grammar is not None:
            follower = self._thread.submit(lambda: _Follower(self._tokenizer.result(), request))
            self._followers[request.slot] = follower
            self.compiling.append((request.ticket, follower))

    def newly_ready(self) -> Iterator[int]:
        """The tickets whose compiling has ended, each once."""
        while self.compiling and self.compiling[0][1].done():
            yield self.compiling.popleft()[0]

    def next_mask(self, slot: int) -> Tensor:
        """As a row of `SamplerState.allowed`. Waits for the slot's last draw. Raises GrammarError."""
        follower = self._followers[slot]
        if error := follower.exception():
            raise GrammarError(str(error)[:_MAX_ERROR_CHARS])
        return follower.result().next_mask()[: self._words]

    def note_draw(self, slot: int, read_token: Callable[[], int]) -> None:
        self._followers[slot].result().last_draw = read_token
