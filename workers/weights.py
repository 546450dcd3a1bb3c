"""Choosing where a worker's weights come from."""

import logging
from collections.abc import Callable
from pathlib import Path

from tf_actor.protocol.messages.to_worker import Load
from tf_actor.workers.checkpoint import Checkpoint
from tf_actor.workers.dummy import RandomWeights
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.models.registry import MODELS

log = logging.getLogger(__name__)

_NAMED_TENSORS = 5

Weights = Checkpoint | RandomWeights


def open_weights(load: Load, kernels: Kernels, on_progress: Callable[[int, int], None] | None) -> Weights:
    if load.load_format == "dummy":
        return RandomWeights(load.spec, kernels.device, on_progress)
    # A shard with tables that stay on the disk may be too large to map.
    is_streamed, naming = kernels.is_unified or load.spec.reads_inputs, MODELS[load.spec.family].naming
    return Checkpoint(Path(load.folder), load.spec.formats, naming, on_progress, is_streamed)


def warn_of_unused(weights: Weights) -> None:
    """Call it once the model is built."""
    if unused := weights.unused():
        log.warning(
            "The model that config.json describes does not use %d of the checkpoint's tensors: %s%s.",
            len(unused),
            ", ".join(map(ascii, unused[:_NAMED_TENSORS])),
            " and others" if len(unused) > _NAMED_TENSORS else "",
        )
