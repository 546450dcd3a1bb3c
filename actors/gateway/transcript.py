"""Turns the tokens of one generation into text, and notices its end. No I/O, and no dialect."""

import codecs
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from tf_actor.actors.gateway.markup import harmony
from tf_actor.actors.gateway.markup.parser import MarkupParser, markers_of
from tf_actor.actors.gateway.markup.parts import Part
from tf_actor.actors.gateway.stop_strings import StopStrings
from tf_actor.protocol.from_preparer import Prepared, Vocabulary
from tf_actor.protocol.generation import SampledToken
from tf_actor.protocol.pages import TOKEN_BYTES, unpack_tokens

UNSCORED = math.nan
"""The logprob of a prompt's first token."""
_HARMONY_MARKERS = {marker.encode(): marker for marker in harmony.MARKERS}


class Ending(Struct, frozen=True):
    reason: Literal["stop", "length", "cancelled"]
    stop_string: str | None = None


class Step(Struct, frozen=True):
    """What one token adds to the reply. Only an echo and the last step can lack a token."""

    text: str
    sampled: SampledToken | None
    ending: Ending | None = None
    parts: Sequence[Part] = ()
    """The text as a chat shows it. They can lag behind, since a marker may span tokens."""
    choice: int = 0


class Usage(Struct, frozen=True):
    prompt: int
    cached: int
    completion: int
    reasoning: int = 0
    """Of the completion's tokens."""


class Transcript:
    def __init__(self, prepared: Prepared, vocabulary: Vocabulary, choice: int = 0) -> None:
        options = prepared.options
        self.token_count = 0
        self.reasoning_tokens = 0
        self.is_generated = False
        """Whether the engine's last token has come. A stop string or a lone call ends a reply before that."""
        self._generation, self._options, self._choice = prepared.generation, options, choice
        self._pieces = vocabulary.pieces
        self._hidden = vocabulary.special if options.skip_special_tokens else frozenset()
        self._markers = markers_of(options.markup)
        self._stop_strings = StopStrings(options.stop_strings)
        self._harmony = harmony.HarmonyParser(options.markup) if options.markup.harmony else None
        self._parser = self._harmony or MarkupParser(options.markup)
        self._unsent_echo = options.echo
        # Holds the first bytes of a character until the token that completes it.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def echo(self, scored: Iterable[SampledToken] = ()) -> Iterator[Step]:
        """What is due of the prompt: all its text, or with logprobs one step for each token."""
        if (text := self._unsent_echo) is not None:
            self._unsent_echo = None
            yield self._first_echo(text)
        for sampled in scored:
            yield Step(self._utf8.decode(self._pieces[sampled.token]), sampled, choice=self._choice)

    def add(self, sampled: SampledToken) -> Step:
        """The last token carries the ending itself: load tools would count a further chunk as a token."""
        is_stop = sampled.token in self._generation.sampling.stop_tokens
        self.is_generated = is_stop or self.token_count + 1 >= self._generation.max_tokens
        if self._options.prompt_only:
            return self.end(Ending("length"))
        self.token_count += 1
        if is_stop:
            return self._step(b"", sampled, Ending("stop"))
        piece, ending = self._pieces[sampled.token], Ending("length") if self.is_generated else None
        if self._harmony and (marker := _HARMONY_MARKERS.get(piece)):
            self._utf8.reset()
            held = self._stop_strings.flush()  # no stop string spans two messages
            return self._step(b"", sampled, ending, self._harmony.feed(held) + self._harmony.mark(marker))
        if sampled.token in self._hidden and piece not in self._markers:
            piece = b""
        return self._step(piece, sampled, ending)

    def end(self, ending: Ending) -> Step:
        return self._step(b"", None, ending)

    def _first_echo(self, text: str) -> Step:
        if not self._generation.sampling.score_prompt:
            return Step(text, None, choice=self._choice)
        [token] = unpack_tokens(self._generation.tokens[:TOKEN_BYTES])
        piece = self._pieces[token]
        if token in self._hidden and not text.encode().startswith(piece):  # a BOS that the tokenizer added
            piece = b""
        return Step(self._utf8.decode(piece), SampledToken(token, UNSCORED), choice=self._choice)

    def _step(
        self, piece: bytes, sampled: SampledToken | None, ending: Ending | None, earlier: Iterable[Part] = ()
    ) -> Step:
        is_in_header = self._harmony is not None and self._harmony.is_in_header
        may_stop = self.token_count >= self._generation.sampling.min_tokens and not is_in_header
        text, stop_string = self._stop_strings.feed(self._utf8.decode(piece), may_stop)
        if stop_string is not None:
            ending = Ending("stop", stop_string)
        elif ending:
            text += self._stop_strings.flush()  # a character that the end cut short is dropped
        parts = [*earlier, *self._parser.feed(text, is_last=ending is not None)]
        if self._parser.is_done and ending is None:
            ending = Ending("stop")
        elif ending and ending.reason == "stop" and self._parser.has_cut_call:
            ending = Ending("length")  # or the client would run the call
        if parts and parts[0].kind == "reasoning":
            self.reasoning_tokens = self.token_count
        return Step(text, sampled, ending, parts, self._choice)
