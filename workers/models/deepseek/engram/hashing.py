"""Hashing tokens to the rows of the tables. Every detail here is fixed by how the model was trained."""

from collections.abc import Iterator
from itertools import count, islice
from math import isqrt
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, normalizers

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.shape import Engram

Numbers = NDArray[np.int64]

_SEED_PER_LAYER = 10007


class Hasher:
    def __init__(self, engram: Engram, tokenizer_file: Path | None, vocabulary: int) -> None:
        """Random tables were trained with no tokenizer, so they need none."""
        self._engram = engram
        if tokenizer_file:
            classes = _checked_classes(engram, tokenizer_file)
        else:
            classes = [token % engram.distinct_tokens for token in range(vocabulary)]
        self._padding = classes[min(engram.pad_token, len(classes) - 1)]
        self._classes = np.array(classes + [self._padding] * (vocabulary - len(classes)))
        primes = _primes_from(engram.buckets)
        self._sizes = {layer: np.array(list(islice(primes, engram.lookups))) for layer in engram.layers}
        self._multipliers = {layer: _multipliers(engram, layer) for layer in engram.layers}
        for layer, rows in zip(engram.layers, engram.rows, strict=True):
            if (needed := self._sizes[layer].sum()) != rows:
                raise OperatorError(
                    f"Layer {layer}'s Engram hashes cover {needed} rows, but config.json gives its table {rows}."
                )

    def rows(self, layer: int, tokens: NDArray[np.int32], start: int, end: int) -> Numbers:
        """[positions, lookups], for those positions of a sequence."""
        history = self._engram.longest - 1
        known = self._classes[tokens[max(0, start - history) : end]]
        classes = np.concatenate([np.full(max(0, history - start), self._padding), known])
        newest_first = np.lib.stride_tricks.sliding_window_view(classes, history + 1)[:, ::-1]
        hashes = np.bitwise_xor.accumulate(newest_first * self._multipliers[layer], axis=1)[:, 1:]
        sizes = self._sizes[layer]
        rows: Numbers = hashes.repeat(self._engram.heads, axis=1) % sizes + (sizes.cumsum() - sizes)
        return rows


def _multipliers(engram: Engram, layer: int) -> Numbers:
    """Each step back has one. They are odd, and small enough that no product overflows."""
    bound = max(1, np.iinfo(np.int64).max // engram.distinct_tokens // 2)
    return 2 * np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=engram.longest) + 1


def _primes_from(least: int) -> Iterator[int]:
    return (
        number for number in count(least) if all(number % factor for factor in range(2, isqrt(number) + 1))
    )


def _checked_classes(engram: Engram, tokenizer_file: Path) -> list[int]:
    classes = _token_classes(tokenizer_file)
    if (distinct := max(classes, default=-1) + 1) != engram.distinct_tokens:
        raise OperatorError(
            f"{tokenizer_file} has {distinct} distinct tokens for Engram, but config.json says "
            f"{engram.distinct_tokens}. It is not the tokenizer that the tables were trained with."
        )
    return classes


def _token_classes(tokenizer_file: Path) -> list[int]:
    """Tokens that differ only by case, accents or spacing share a number. Those count up in order of appearance."""
    try:
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
    except Exception as error:  # it raises no narrower kind
        raise OperatorError(
            f"Engram needs the model's tokenizer, but cannot read {tokenizer_file}: {error}"
        ) from error
    steps = normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()
    plain = normalizers.Sequence([*steps, normalizers.Replace(Regex("[ \t\r\n]+"), " ")])
    stripped = normalizers.Strip()

    def spelling(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # part of a character
            return str(tokenizer.id_to_token(token))
        simple: str = plain.normalize_str(text)
        return simple if simple == " " else stripped.normalize_str(simple) or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(spelling(token), len(numbers)) for token in range(tokenizer.get_vocab_size())]
