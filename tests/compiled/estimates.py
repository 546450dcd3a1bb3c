"""The time that a task's launches imply, on a GPU that has not run them.

A kernel takes as long as the slowest of its memory traffic, its multiplications and its instructions. The last two are
counted only for products, and the KV cache not at all, so the figures hold only for short contexts.
"""

from tests.compiled.report import WARP
from tf_actor.workers.kernels.cuda.matmul import GATE

LAUNCH_SECONDS = 3e-6
"""A small kernel in a graph, from its start to the next one's, on an H100."""
MEMORY_SHARE, TENSOR_SHARE, ISSUE_SHARE = 0.9, 0.6, 0.8
"""What the kernels reach of each peak. The first two fit an 8B model on an H100, and the last is a guess."""
_SCHEDULERS = 4  # in a processor, each of which issues one instruction of a warp in a cycle


def estimated_seconds(stages, variants, gpu):
    kernels = (
        _seconds(launch, variants[launch.variant], gpu) for stage in stages for launch in stage.launches
    )
    links = (
        gpu.link_seconds + size / gpu.link_bytes_a_second for stage in stages for size in stage.collectives
    )
    return sum(kernels) + sum(links)


def least_seconds(stages, variants, gpu):
    """To read the weights once, and to multiply by them, each at its peak."""
    products = [
        (launch, variants[launch.variant]) for stage in stages for launch in stage.launches if launch.rows
    ]
    reads = sum(_bytes_read(launch, variant) for launch, variant in products)
    multiplications = sum(launch.rows * _weights(launch, variant) for launch, variant in products)
    return reads / gpu.bytes_a_second, multiplications / gpu.products_a_second


def _experts_used(launch, variant):
    """One row's pairs have an expert each, and a chunk's are spread evenly."""
    return min(variant.constants["EXPERTS"], launch.rows)


def _bytes_read(launch, variant):
    return launch.weight_bytes * _experts_used(launch, variant) / variant.constants["EXPERTS"]


def _weights(launch, variant):
    """Of one expert."""
    shape = variant.constants
    return launch.parts * shape["OUTPUTS"] * (1 + (shape.get("ENDING") == GATE.value)) * shape["INPUTS"]


def _seconds(launch, variant, gpu):
    traffic = launch.activation_bytes + (_bytes_read(launch, variant) if launch.rows else 0)
    working = _working_seconds(launch, variant, gpu) if launch.rows else 0
    return LAUNCH_SECONDS + max(traffic / (gpu.bytes_a_second * MEMORY_SHARE), working)


def _working_seconds(launch, variant, gpu):
    """Padding is multiplied too, and each block of rows unpacks the weights again."""
    tile_rows, used = variant.constants["ROWS"], _experts_used(launch, variant)
    weights = used * -(-launch.rows // (used * tile_rows)) * _weights(launch, variant)
    issued = gpu.processors * _SCHEDULERS * WARP * gpu.hertz * ISSUE_SHARE
    each = max(tile_rows / (gpu.products_a_second * TENSOR_SHARE), variant.instructions_a_weight / issued)
    return weights * each / min(1, launch.programs / gpu.processors)
