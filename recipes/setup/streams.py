"""How many streams the workers make room for, when `--parallel` is not set.

They must know before they load. How many of them are used is chosen later, once a round has been measured.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.settings import LEAST_DEFAULT_STREAMS, Settings
from tf_actor.protocol.system.gpu_memory import usable_bytes
from tf_actor.recipes.setup.devices import Gpu
from tf_actor.recipes.setup.shapes import rank_needs

_ON_A_CPU = (32,)  # There each stream makes the round longer, so more would seldom be chosen.
_ON_A_GPU = 32, 64  # With many more, their tokens keep rank 0 so busy that new requests wait to be read.
_SHARE_OF_SPARE = 0.05  # The slots may take this much of the memory that would otherwise be KV cache.


def room_for_streams(settings: Settings, gpus: Sequence[Gpu], spec: ModelSpec) -> int:
    """The first node's GPUs stand for all. Without any, the workers run on CPUs."""
    limits = settings.scheduler
    counts = [
        count
        for count in (_ON_A_GPU if gpus else _ON_A_CPU)
        if count + limits.draft_rows <= limits.max_num_batched_tokens
        and (not gpus or _fits(settings, gpus[: settings.workers.tp], spec, count))
    ]
    return max(counts, default=LEAST_DEFAULT_STREAMS)


def _fits(settings: Settings, gpus: Sequence[Gpu], spec: ModelSpec, streams: int) -> bool:
    """Whether their slots take little of what the weights and one context leave."""
    share, limits = settings.workers.gpu_memory_utilization, settings.scheduler
    usable = min(usable_bytes(gpu.memory, gpu.total_memory, share, unified=gpu.unified) for gpu in gpus)
    least, wanted = (
        max(
            need.total
            for need in rank_needs(spec, replace(settings, scheduler=replace(limits, parallel=count)))
        )
        for count in (LEAST_DEFAULT_STREAMS, streams)
    )
    return wanted - least <= _SHARE_OF_SPARE * (usable - least)
