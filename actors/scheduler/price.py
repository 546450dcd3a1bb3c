"""What the bound will cost a long prompt on this device, for the operator to read at start-up."""

from collections.abc import Iterator

from tf_actor.actors.scheduler.chunks import Chunks
from tf_actor.actors.scheduler.cost import Amounts, Costs
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.scheduler.policies import Deadline, Streams
from tf_actor.actors.scheduler.riding import Riding
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.settings import SchedulerSettings

_DEPTH = 1024  # The streams and the prompt are taken to be so many tokens in.
_USUAL_MARGIN = 0.1
_FEW_STREAMS = 4


def describe_price(settings: SchedulerSettings, machine: Machine, costs: Costs, most_streams: int) -> str:
    counts = sorted({1, min(_FEW_STREAMS, most_streams), most_streams})
    cases = ", ".join(_cases(settings, machine, costs, counts))
    bound = "auto" if settings.max_gap_ms == "auto" else f"{settings.max_gap_ms:g}"
    return f"With --max-gap-ms {bound}, a long prompt should take, against its time alone, {cases}."


def _cases(settings: SchedulerSettings, machine: Machine, costs: Costs, counts: list[int]) -> Iterator[str]:
    for count in counts:
        price, bound = predict_price(settings, machine, costs, count)
        widened = f" (with a bound of {1000 * bound:.0f} ms)" if settings.max_gap_ms == "auto" else ""
        yield f"{price:.1f}x beside {count} stream{'s' * (count > 1)}{widened}"


def predict_price(
    settings: SchedulerSettings, machine: Machine, costs: Costs, count: int
) -> tuple[float, float]:
    """Return a long prompt's time beside so many streams over its time alone, and the bound in force."""
    policy, chunks = Deadline(settings), Chunks(settings, machine, costs)
    policy.margin.share = _USUAL_MARGIN
    riding = Riding(chunks, policy, costs, settings.max_num_batched_tokens)
    depth = min(_DEPTH, machine.context // 2)
    most = min(settings.max_num_batched_tokens, machine.context - depth)
    decoding = [Rows.of_round(0, depth)] * count
    streams = Streams(Amounts.of(decoding), costs.rounds.seconds(machine.round_work(decoding)))

    def rows_of(rows: int) -> Rows:
        return Rows(0, depth, rows, sample=False)

    def rows_beside(beside: Streams | None) -> int:
        limits = policy.chunk_limits(beside)
        return chunks.most_rows(rows_of, most, limits, limits.longest_step_seconds, is_scoring=False)

    def speed(rows: int) -> float:
        return rows / chunks.seconds([rows_of(rows)], machine.steps)

    rows = rows_beside(streams)
    if not (share := riding.share_in_small_chunks(rows_of, rows, streams)):
        lost = streams.round_seconds - riding.saving([rows_of(rows)], streams)
        policy.fit_bound(streams, lost, chunks.longest_step([rows_of(rows)]))
        share = 1 - lost / policy.period(streams)
    return speed(rows_beside(None)) / speed(rows) / share, policy.bound
