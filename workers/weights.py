"""Choosing where a worker's weights come from."""

import logging
from collections.abc import Callable
from pathlib import Path

from tf_actor.protocol.messages.to_worker import Load
from tf_actor.workers.checkpoint import Checkpoint, Naming, Weights
from tf_actor.workers.dummy.weights import RandomWeights
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.models.deepseek import naming as deepseek

log = logging.getLogger(__name__)

_NAMED_TENSORS = 5


def open_weights(load: Load, kernels: Kernels, on_progress: Callable[[int, int], None] | None) -> Weights:
    if load.load_format == "dummy":
        return RandomWeights(load.spec, kernels.device, on_progress)
    is_streamed = kernels.is_unified or bool(load.spec.engram)  # a shard with tables may be too large to map
    naming = deepseek.NAMING if load.spec.deepseek else Naming()
    return Checkpoint(Path(load.folder), on_progress, naming=naming, streamed=is_streamed)


def warn_of_unused(weights: Weights) -> None:
    """Call it once the model is built."""
    if unused := weights.unused():
        log.warning(
            "The model that config.json describes does not use %d of the checkpoint's tensors: %s%s.",
            len(unused),
            ", ".join(map(ascii, unused[:_NAMED_TENSORS])),
            " and others" if len(unused) > _NAMED_TENSORS else "",
        )
