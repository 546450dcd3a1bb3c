"""How long a task will take: a sum of terms, fitted at start-up and corrected by every result.

A correction scales each rate in proportion to its share of the estimate. Rates therefore stay positive,
and a result says nothing about terms that played no part in it.
"""

from collections.abc import Collection, Iterable, Sequence
from operator import mul
from typing import NamedTuple

from tf_actor.protocol.messages.to_worker import Rows

_LEARNING_RATE = 0.5
_LARGEST_SURPRISE = 2.0  # One result counts for no more than this factor, so an outlier does little harm.
_FIT_ROUNDS = 100
_LEAST_SHARE = 0.02


class Work(NamedTuple):
    """The amounts that a task's time is made of."""

    tasks: float
    attentions: float
    mlps: float
    """Each half of a layer reads its weights, whatever the rows."""
    expert_mlps: float
    """This rises with the first rows and then levels off, as the experts that they are routed to do."""
    attention_rows: float
    mlp_rows: float
    pairs: float
    """Attention computes every pair of a query and a key."""
    keys: float
    """Each key is read from the cache once, whatever the queries."""
    heads: float
    samples: float


WEIGHT_TERMS = [Work._fields.index(name) for name in ("attentions", "mlps", "expert_mlps")]


class Amounts(NamedTuple):
    """What some groups of rows bring to one layer."""

    rows: float = 0
    pairs: float = 0
    keys: float = 0
    outputs: float = 0

    @classmethod
    def of(cls, groups: Iterable[Rows]) -> "Amounts":
        rows = pairs = keys = outputs = 0.0
        for group in groups:
            if count := group.count:
                rows += count
                pairs += count * (group.start + count / 2)
                keys += group.start + count
                outputs += group.outputs
        return cls(rows, pairs, keys, outputs)

    @classmethod
    def of_round(cls, positions: Sequence[int]) -> "Amounts":
        """This equals `of` for one row at each position. Every decision needs it, so it builds no `Rows`."""
        rows, keys = len(positions), sum(positions) + len(positions)
        return cls(rows, keys - rows / 2, keys, rows)


class CostModel:
    def __init__(self, rates: Sequence[float]) -> None:
        self._rates = list(rates)

    @classmethod
    def fit(cls, timings: Sequence[tuple[Sequence[float], float]]) -> "CostModel":
        """Minimise the squared relative error over some measured tasks, one term at a time."""
        shares = [[amount / max(taken, 1e-7) for amount in work] for work, taken in timings]
        columns = list(zip(*shares, strict=True))
        # At its ceiling, a term alone would use up some task's whole time.
        ceilings = [1 / max(column) if any(column) else 0.0 for column in columns]
        rates = [ceiling / len(columns) for ceiling in ceilings]
        products = [[sum(map(mul, column, other)) for other in columns] for column in columns]
        for _ in range(_FIT_ROUNDS):
            for term in (term for term, ceiling in enumerate(ceilings) if ceiling):
                change = (sum(columns[term]) - sum(map(mul, products[term], rates))) / products[term][term]
                # A rate that noise drove to zero could never be corrected upwards.
                rates[term] = max(rates[term] + change, ceilings[term] * _LEAST_SHARE)
        return cls(rates)

    def seconds(self, work: Sequence[float]) -> float:
        total: float = sum(map(mul, self._rates, work))
        return total

    def scaled(self, factor: float, terms: Collection[int]) -> "CostModel":
        return CostModel([rate * factor if term in terms else rate for term, rate in enumerate(self._rates)])

    def factor_to_match(self, work: Sequence[float], seconds: float, terms: Collection[int]) -> float:
        """Return what those terms must be scaled by, for this work to take so long."""
        rest = self.scaled(0, terms).seconds(work)
        return max(_LEAST_SHARE, (seconds - rest) / (self.seconds(work) - rest))

    def approach(self, other: "CostModel", share: float) -> None:
        """Move every rate this share of the way to the other's."""
        self._rates = [own + share * (its - own) for own, its in zip(self._rates, other._rates, strict=True)]

    def correct(self, work: Sequence[float], seconds: float) -> None:
        estimate = self.seconds(work)
        surprise = min(max(seconds / estimate, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        self._rates = [
            rate * surprise ** (_LEARNING_RATE * rate * amount / estimate)
            for rate, amount in zip(self._rates, work, strict=True)
        ]


class Costs(NamedTuple):
    """Rounds are bound by memory and slices by arithmetic, so one line would fit neither."""

    rounds: CostModel
    slices: CostModel
    efficient_rows: int = 1
    """A chunk of fewer rows spends a good part of its time reading weights."""
    encodings: CostModel | None = None
    whole_ride_factor: float = 1.0
    part_ride_factor: float = 1.0
    """A ride costs what a slice does, with `WEIGHT_TERMS` scaled by these. A chunk's arithmetic hides some of the
    reading, but only in the layers that it passes."""
    drafting: CostModel | None = None
