"""Choosing where a worker's weights come from."""

from collections.abc import Callable
from pathlib import Path

from tf_actor.protocol.to_worker import Load
from tf_actor.workers.checkpoint import Checkpoint, Weights
from tf_actor.workers.dummy.weights import RandomWeights
from tf_actor.workers.kernels.interface import Kernels


def open_weights(load: Load, kernels: Kernels, on_progress: Callable[[int, int], None] | None) -> Weights:
    if load.load_format == "dummy":
        return RandomWeights(load.spec, kernels.device, on_progress)
    # A shard with Engram's tables may be too large to map.
    return Checkpoint(Path(load.folder), on_progress, streamed=kernels.is_unified or bool(load.spec.engram))
