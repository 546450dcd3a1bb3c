"""The default of `--parallel`, from the KV cache and the measured round."""

from tf_actor.actors.scheduler.cost import CostModel
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.scheduler.policies import reaction_of
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import pages_for
from tf_actor.protocol.settings import LEAST_DEFAULT_STREAMS, TYPICAL_STREAM_TOKENS, SchedulerSettings

_STEP = 8
_ROUND_SHARE = (
    0.25  # A full round that takes this share of the bound leaves prompts the rest without widening it.
)
_SLOWDOWN = 1.5  # However long one stream's round is, a full one may take so many times as long.


def round_seconds(machine: Machine, cost: CostModel, streams: int) -> float:
    """Return the time of a round of so many streams, each halfway to a typical length."""
    position = min(TYPICAL_STREAM_TOKENS, machine.context) // 2
    return cost.seconds(machine.round_work([Rows.of_round(0, position)] * streams))


def choose_streams(loaded: SchedulerSettings, machine: Machine, cost: CostModel) -> int:
    """Return at most `loaded.streams`, for which the workers have made room."""
    bound = reaction_of(loaded.max_gap_ms)
    longest = max(_ROUND_SHARE * bound, _SLOWDOWN * round_seconds(machine, cost, 1))
    that_fit = machine.pages // pages_for(min(TYPICAL_STREAM_TOKENS, machine.context))
    counts = range(LEAST_DEFAULT_STREAMS, min(loaded.streams, that_fit) + 1, _STEP)
    quick_enough = (count for count in counts if round_seconds(machine, cost, count) <= longest)
    return max(quick_enough, default=min(LEAST_DEFAULT_STREAMS, loaded.streams))
