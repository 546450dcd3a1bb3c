"""Guessing a stream's next tokens from its own text."""

from collections.abc import Iterator

from tf_actor.protocol.pages import TOKEN_BYTES, pack_tokens, unpack_tokens

SEARCHED_TOKENS = 1 << 17
"""One round's searches together cover no more than this, which takes under a millisecond."""

_NGRAMS = 2, 4, 8
_LONGEST_MATCH = 12  # Longer matches count as this long.
_PRIOR_WEIGHT = 2.0
_MEMORY = 0.98  # Each new guess keeps this share of what earlier ones taught.
_MOST_MISALIGNED = 4


class NgramDrafter:
    """Guesses that the text goes on as it did where its last few tokens stood before.

    It scores itself on every token, whether or not a round used its guess. So it learns for free how far
    a match of each length can be trusted in this reply.
    """

    def __init__(self, packed_tokens: bytes) -> None:
        self._text = bytearray(packed_tokens[-SEARCHED_TOKENS * TOKEN_BYTES :])
        self._source = 0
        """The guess stands at this byte offset."""
        self._matched = 0
        """So many tokens before the guess equal the stream's last ones."""
        lengths = range(_LONGEST_MATCH + 1)
        self._tries = [_PRIOR_WEIGHT for _ in lengths]
        self._hits = [_PRIOR_WEIGHT * length / (length + 3) for length in lengths]

    def observe(self, token: int, streams: int) -> None:
        """The stream has drawn a token. `streams` share the time that guessing may take."""
        packed = pack_tokens([token])
        is_hit = self._matched > 0 and self._text.startswith(packed, self._source)
        if self._matched:
            self._tries[self._matched] = _MEMORY * self._tries[self._matched] + 1
            self._hits[self._matched] = _MEMORY * self._hits[self._matched] + is_hit
        self._text += packed
        self._source += TOKEN_BYTES
        self._matched = min(self._matched + 1, _LONGEST_MATCH) if is_hit else 0
        for length in _NGRAMS:
            if length > self._matched and not self._find(length, SEARCHED_TOKENS // streams):
                break

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Yield the tokens that may follow, each with its chance of being right if those before it are."""
        at, matched = self._source, self._matched
        while matched:
            [token] = unpack_tokens(self._text[at : at + TOKEN_BYTES])
            yield token, self._hits[matched] / self._tries[matched]
            at, matched = at + TOKEN_BYTES, min(matched + 1, _LONGEST_MATCH)
            if at == len(self._text):  # The guesses would themselves be copied next.
                at = self._source

    def _find(self, length: int, window: int) -> bool:
        """Follow the latest earlier copy of the last `length` tokens, if there is one."""
        text = self._text
        tail, end = text[-length * TOKEN_BYTES :], len(text) - TOKEN_BYTES
        for _ in range(_MOST_MISALIGNED):
            found = text.rfind(tail, max(0, len(text) - window * TOKEN_BYTES), end)
            if found < 0:
                break
            if found % TOKEN_BYTES == 0:
                self._source, self._matched = found + len(tail), length
                return True
            end = found + len(tail) - 1
        return False
