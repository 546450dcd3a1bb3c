"""How many streams the workers make room for, when `--parallel` is not set.

They must know before they load. How many of them are used is chosen later, once a round has been measured.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.families.state import keeps_snapshots, pool_pages
from tf_actor.protocol.settings import LEAST_DEFAULT_STREAMS, Settings
from tf_actor.protocol.system.gpu_memory import usable_bytes
from tf_actor.recipes.setup.devices import Gpu
from tf_actor.recipes.setup.shapes import rank_needs

_ON_A_CPU = (32,)  # There each stream makes the round longer, so more would seldom be chosen.
_ON_A_GPU = 32, 64  # With many more, their tokens keep rank 0 so busy that new requests wait to be read.
_SHARE_OF_SPARE = 0.05  # The slots may take this much of the memory that would otherwise be KV cache.
_WITH_LARGE_STATES = 4, 8, LEAST_DEFAULT_STREAMS
_STATES_SHARE = 1 / 3  # Recurrent states may take this much of what the weights and buffers leave.


def room_for_streams(settings: Settings, gpus: Sequence[Gpu], spec: ModelSpec) -> int:
    """The first node's GPUs stand for all. Without any, the workers run on CPUs."""
    limits, gpus = settings.scheduler, gpus[: settings.workers.tp]
    if keeps_snapshots(spec.state_groups):
        least = _room_for_states(settings, gpus, spec) if gpus else LEAST_DEFAULT_STREAMS
        if least < LEAST_DEFAULT_STREAMS or not gpus:
            return least
    counts = [
        count
        for count in (_ON_A_GPU if gpus else _ON_A_CPU)
        if count + limits.draft_rows <= limits.max_num_batched_tokens
        and (not gpus or _fits(settings, gpus, spec, count))
    ]
    return max(counts, default=LEAST_DEFAULT_STREAMS)


def _room_for_states(settings: Settings, gpus: Sequence[Gpu], spec: ModelSpec) -> int:
    """Each slot has a recurrent state, which may be as large as the KV cache of thousands of tokens."""

    def fits(streams: int) -> bool:
        fewer = _with_streams(settings, streams)
        pools, need = pool_pages(spec.state_groups, 0, fewer.scheduler.slots, 0), rank_needs(spec, fewer)[0]
        states = sum(pages * size for pages, size in zip(pools, need.page_bytes, strict=True))
        return states <= _STATES_SHARE * (_usable(settings, gpus) - need.weights - need.buffers)

    return max(filter(fits, _WITH_LARGE_STATES), default=_WITH_LARGE_STATES[0])


def _fits(settings: Settings, gpus: Sequence[Gpu], spec: ModelSpec, streams: int) -> bool:
    """Whether their slots take little of what the weights and one context leave."""
    least, wanted = (
        max(need.total for need in rank_needs(spec, _with_streams(settings, count)))
        for count in (LEAST_DEFAULT_STREAMS, streams)
    )
    return wanted - least <= _SHARE_OF_SPARE * (_usable(settings, gpus) - least)


def _usable(settings: Settings, gpus: Sequence[Gpu]) -> int:
    share = settings.workers.gpu_memory_utilization
    return min(usable_bytes(gpu.memory, gpu.total_memory, share, unified=gpu.unified) for gpu in gpus)


def _with_streams(settings: Settings, streams: int) -> Settings:
    return replace(settings, scheduler=replace(settings.scheduler, parallel=streams))
