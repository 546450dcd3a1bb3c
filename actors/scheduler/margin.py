"""How much of the bound is held back for tasks that take longer than their estimates.

It follows a high quantile of recent overruns, so a steady GPU pays a few percent and a noisy CPU what it must.
Overruns beyond that quantile are allowed for by its distance from a lower one, which shows how long their tail is.
"""

from collections import deque
from itertools import accumulate

_GAPS_KEPT = 200
_HIGH, _COMMON = 0.98, 0.85
_LEAST_SHARE = 0.005  # The way to the client is not measured.
# No margin covers a stall of the machine, and a larger one would only shrink the chunks.
_LARGEST_SHARE = 1.0
_FIRST_SHARE, _GAPS_TO_HALVE_IT = 0.4, 12  # Until many gaps have been seen, their quantile says little.
_COMMITTED_TASKS = 3  # Earlier overruns were known when the last of a gap's slices was cut.


class Margin:
    def __init__(self) -> None:
        self.share = _FIRST_SHARE
        """The tasks that end a gap may overrun by this share of their estimates."""
        self._recent: deque[float] = deque(maxlen=_GAPS_KEPT)
        self._overruns: deque[float] = deque(maxlen=_COMMITTED_TASKS)
        self._planned = 0.0
        self._gaps = 0

    def note_task(self, estimate: float, overrun: float) -> None:
        self._planned += estimate
        self._overruns.append(overrun)

    def note_gap(self, round_seconds: float, reaction: float) -> None:
        """The last task ended a gap. Short ones say little about those that fill the bound, so they are left out."""
        overrun = max(accumulate(reversed(self._overruns)))
        if self._planned >= self.usable(reaction, reaction) / 2:
            self._add(overrun / min(self._planned, round_seconds + reaction))
        self._overruns.clear()
        self._planned = 0.0

    def _add(self, share: float) -> None:
        self._recent.append(share)
        self._gaps += 1
        shares = sorted(self._recent)
        high, common = (shares[round(at * (len(shares) - 1))] for at in (_HIGH, _COMMON))
        seen = min(_LARGEST_SHARE, _LEAST_SHARE + max(0.0, 2 * high - common))
        self.share = max(seen, _FIRST_SHARE * 0.5 ** (self._gaps / _GAPS_TO_HALVE_IT))

    def usable(self, seconds: float, exposed: float) -> float:
        """Return how much may be planned for `seconds`, if at most `exposed` of it runs past the last decision."""
        return max(seconds / (1 + self.share), seconds - self.share * exposed)

    def padded(self, planned: float, exposed: float) -> float:
        """This undoes `usable`."""
        return planned + self.share * min(planned, exposed)
