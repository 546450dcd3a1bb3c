"""The time that a task's launches imply, on a GPU that has not run them.

A product takes as long as the slowest of its reads, its multiplications and its instructions. Every other kernel counts
as its launch alone, so attention is left out, and the figures hold only for short contexts.
"""

from tests.compiled.report import WARP
from tf_actor.workers.kernels.cuda.matmul import GATE

LAUNCH_SECONDS = 3e-6
"""A guess at a small kernel in a graph, from its start to the next one's."""
MEMORY_SHARE, TENSOR_SHARE, ISSUE_SHARE = 0.9, 0.7, 0.8
"""Guesses at what a good kernel reaches of each peak."""
_SCHEDULERS = 4  # in a processor, each of which issues one instruction of a warp in a cycle


def seconds_of(stages, variants, gpu):
    launches = [launch for stage in stages for launch in stage.launches]
    products = sum(
        _product_seconds(launch, variants[launch.variant], gpu) for launch in launches if launch.rows
    )
    links = sum(
        gpu.link_seconds + size / gpu.link_bytes_a_second for stage in stages for size in stage.collectives
    )
    return products + links + LAUNCH_SECONDS * len(launches)


def bytes_read(stages, variants):
    """Of weights, each once."""
    launches = (launch for stage in stages for launch in stage.launches if launch.rows)
    return sum(_bytes_read(launch, variants[launch.variant]) for launch in launches)


def _experts_used(launch, variant):
    """One row's pairs have an expert each, and a chunk's are spread evenly."""
    return min(variant.constants["EXPERTS"], launch.rows)


def _bytes_read(launch, variant):
    return launch.weight_bytes * _experts_used(launch, variant) / variant.constants["EXPERTS"]


def _product_seconds(launch, variant, gpu):
    shape, used = variant.constants, _experts_used(launch, variant)
    blocks = used * -(-launch.rows // (used * shape["ROWS"]))
    is_gated = shape.get("ENDING") == GATE.value
    weights = blocks * launch.parts * shape["OUTPUTS"] * (1 + is_gated) * shape["INPUTS"]
    busy = min(1, launch.programs / gpu.processors)
    issued = gpu.processors * _SCHEDULERS * WARP * gpu.hertz * ISSUE_SHARE * busy
    return max(
        _bytes_read(launch, variant) / (gpu.bytes_a_second * MEMORY_SHARE),
        weights * shape["ROWS"] / (gpu.products_a_second * TENSOR_SHARE * busy),
        weights * variant.instructions_a_weight / issued,
    )
