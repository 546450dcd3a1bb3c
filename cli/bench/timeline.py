"""Arithmetic on arrival times. A stream is the ascending times of its tokens, in seconds."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

Stream = Sequence[float]

MIN_SLOWDOWN = 1.25
"""Streams that a prompt slows by less than this cannot show when it has gone."""
MAX_ALLOWANCE = 2.0


class Span(NamedTuple):
    start: float
    end: float

    @property
    def length(self) -> float:
        return self.end - self.start


def gaps_touching(stream: Stream, span: Span) -> list[Span]:
    """Return the waits between tokens that overlap `span`, whole even where they reach outside it."""
    first = max(0, bisect_right(stream, span.start) - 1)
    last = bisect_left(stream, span.end)
    return [Span(*pair) for pair in pairwise(stream[first : last + 1])]


def percentile(values: Sequence[float], percent: int) -> float:
    """This takes the nearest rank, so the result is one of the values."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def total_rate(streams: Sequence[Stream], span: Span) -> float:
    """Tokens per second that arrived within `span`, over all streams."""
    tokens = sum(bisect_right(stream, span.end) - bisect_right(stream, span.start) for stream in streams)
    return tokens / span.length


def rates_while_all_live(streams: Sequence[Stream]) -> list[float] | None:
    """Return each stream's rate while all of them were live, or None if they never were."""
    start, end = max(stream[0] for stream in streams), min(stream[-1] for stream in streams)
    rates = []
    for stream in streams:
        inside = stream[bisect_left(stream, start) : bisect_right(stream, end)]
        if not inside or inside[0] == inside[-1]:
            return None
        rates.append((len(inside) - 1) / (inside[-1] - inside[0]))
    return rates


def gap_allowance(streams: Sequence[Stream], undisturbed: Span, disturbed: Span) -> float | None:
    """Return the mean gap that tells the two paces apart, or None if they are too alike."""
    usual_rate = total_rate(streams, undisturbed)
    disturbed_rate = total_rate(streams, disturbed)
    slowdown = usual_rate / disturbed_rate if disturbed_rate else math.inf
    if slowdown < MIN_SLOWDOWN:
        return None
    return min((1 + slowdown) / 2, MAX_ALLOWANCE) * len(streams) / usual_rate


def back_at_pace(stream: Stream, since: float, allowance: float) -> float:
    """Find the token after `since` from which the stream keeps its pace. There must be a token after `since`.

    Against a clock that allows each token `allowance`, a disturbed stream falls ever further behind
    and a free one catches up, so the turn is where it is furthest behind. A later stray gap moves
    that point only if it outweighs all that the stream has caught up by then.
    """
    later = stream[bisect_right(stream, since) :]
    return later[max(range(len(later)), key=lambda index: later[index] - index * allowance)]
