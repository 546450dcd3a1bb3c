"""Where a sequence's snapshots of recurrent state belong, and what each is worth.

A place is a number of whole pages. Its worth is the pages that a hit there would save, times the chance of one.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from tf_actor.protocol.messages.generation import Generation
from tf_actor.protocol.pages import PAGE_TOKENS

LIKELY, _FALLBACK, POSSIBLE = 8, 3, 1

_TAIL_TOKENS = 128  # A question after a shared text, or a raw prompt's generation prompt, is seldom longer.
_RECENT_MESSAGES = 3
_LEAST_UNIT = 4
_SPACING = 8  # The snapshots in between take one byte for every so many of the pages that they span.


class Places:
    def __init__(self, generation: Generation, weight: int) -> None:
        starts = [start // PAGE_TOKENS for start in generation.message_starts]
        tail = max(0, generation.prompt_length - _TAIL_TOKENS) // PAGE_TOKENS
        # These end the preamble, precede the generation prompt, and precede what the template will rewrite.
        main = {*starts[:1], max([tail, *starts[-1:]]), (generation.rewritten_from or 0) // PAGE_TOKENS}
        pages = (generation.prompt_length + generation.max_tokens) // PAGE_TOKENS
        checkpoints = dict(_checkpoints(starts, pages, max(weight, _LEAST_UNIT)))
        self._fallbacks = sorted({0, *main, *checkpoints})
        self.worths = {end: LIKELY * end for end in main if end}
        self.likely = set(self.worths)
        self.worths = checkpoints | self.worths
        for end in (*starts[:2], *starts[-_RECENT_MESSAGES:], tail):
            self.add(end, POSSIBLE)
        self.add((generation.prompt_length - 1) // PAGE_TOKENS, LIKELY)

    def gain(self, end: int) -> int:
        """Return how many pages a hit would go back if there were no snapshot here."""
        return end - self._fallbacks[bisect_left(self._fallbacks, end) - 1]

    def add(self, end: int, chance: int) -> None:
        if end:
            self.worths[end] = max(self.worths.get(end, 0), chance * self.gain(end))
            self.likely.update([end] if chance == LIKELY else [])


def _checkpoints(starts: Sequence[int], pages: int, unit: int) -> Iterator[tuple[int, int]]:
    """Yield each with its worth. A hit goes back to one if the KV cache has lost a conversation's last pages.

    They are closest at the start, which most prompts share, and each moves back to a message's start if one is near.
    Nothing later in a prompt moves one, so all of a conversation's turns agree on them.
    """
    previous, end = 0, unit
    while end <= pages:
        index = bisect_left(starts, end + 1) - 1
        place = starts[index] if index >= 0 and 2 * starts[index] > previous + end else end
        # Every second one is worth twice as much, and so on, so that those which a full pool keeps are evenly spaced.
        count = end // (_SPACING * unit)
        yield place, _FALLBACK * (count & -count) * _SPACING * unit or POSSIBLE * (end - previous)
        previous, end = end, end + min(end, _SPACING * unit)
