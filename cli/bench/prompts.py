"""English-like prompts of a chosen length, for a server whose tokenizer we do not have.

Text comes in paragraphs that each use every word once, in a fresh random order. So all paragraphs
have the same token count, which two small requests reveal, and no two prompts start alike.
"""

import functools
import random
from collections.abc import Iterable
from dataclasses import dataclass

from tf_actor.cli.client import Client, Request, fresh_salt

_SENTENCES = 12
_KEPT_PARAGRAPHS = 10_000
_WORDS_BY_PLACE = [
    line.split()
    for line in (
        "young old many some few most other local brave tired happy busy",
        "people children students doctors workers farmers friends parents writers teachers women men",
        "found saw built left moved watched opened carried followed reached painted sold",
        "the " * _SENTENCES,
        "small large green quiet bright empty heavy narrow dark warm broken simple",
        "house boat table garden window bridge machine picture letter door box train",
        "near behind beside under above across beyond inside outside before after along",
        "the " * _SENTENCES,
        "river city market school forest station hill road lake village church field",
    )
]
_PARAGRAPH_PIECES = _SENTENCES * (len(_WORDS_BY_PLACE) + 1)

SAMPLING: Request = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.0}
"""Spelled out, since servers differ in their defaults and sampling takes time."""

STEADY: Request = {"frequency_penalty": 0.5}
"""Without it a long reply falls into loops, which a server that speculates runs at no steady pace."""


def _paragraph(seed: str | None = None) -> list[str]:
    rng = random.Random(seed)
    shuffled = [rng.sample(words, _SENTENCES) for words in _WORDS_BY_PLACE]
    pieces: list[str] = []
    for sentence in zip(*shuffled, strict=True):
        pieces += [f" {word}" for word in sentence]
        pieces.append(".")
    return pieces


class EndlessText:
    """Any part of it reads the same each time. Another seed gives another text."""

    def __init__(self, seed: str) -> None:
        self._paragraph = functools.lru_cache(_KEPT_PARAGRAPHS)(lambda index: _paragraph(f"{seed} {index}"))

    def part(self, start: int, stop: int) -> str:
        """Return these pieces."""
        paragraphs = range(start // _PARAGRAPH_PIECES, stop // _PARAGRAPH_PIECES + 1)
        pieces = [piece for index in paragraphs for piece in self._paragraph(index)]
        return "".join(pieces[start % _PARAGRAPH_PIECES :][: stop - start])


@dataclass(frozen=True)
class Prompts:
    """Writes requests for one server. A piece is a word or a full stop."""

    tokens_per_piece: float
    added_tokens: float
    """The server adds these to every prompt, as it does a BOS."""

    @classmethod
    async def calibrate(cls, client: Client) -> "Prompts":
        async def count_tokens(text: str) -> int:
            request = {"prompt": text, "max_tokens": 1, "cache_salt": fresh_salt()}
            return (await client.complete(request)).prompt_tokens

        paragraph = _paragraph()
        one_piece = await count_tokens(" then")
        with_paragraph = await count_tokens(" then" + "".join(paragraph))
        tokens_per_piece = max(1, with_paragraph - one_piece) / len(paragraph)
        return cls(tokens_per_piece, one_piece - tokens_per_piece)

    def request(self, prompt_tokens: int, max_tokens: int, user: str) -> Request:
        wanted = max(1, round((prompt_tokens - self.added_tokens) / self.tokens_per_piece))
        pieces: list[str] = []
        while len(pieces) < wanted:
            pieces += _paragraph()
        return SAMPLING | {"prompt": "".join(pieces[:wanted]), "max_tokens": max_tokens, "user": user}

    def quote(self, text: EndlessText, passages: Iterable[range]) -> str:
        """Return these passages, whose positions are in tokens."""
        per_piece = self.tokens_per_piece
        parts = (text.part(round(each.start / per_piece), round(each.stop / per_piece)) for each in passages)
        return "".join(parts) or " then"
