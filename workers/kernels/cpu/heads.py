"""Gating heads, and rotating a part of each by a row's coordinates."""

from tf_actor.workers.kernels.cpu.compiler import Floats, Ints, Kernel
from tf_actor.workers.kernels.cpu.matmul import times_sigmoid
from tf_actor.workers.kernels.cpu.norm import rms_norm
from tf_actor.workers.kernels.cpu.simd import LANES, load_first, splat, store_first


@Kernel
def gate(
    row: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    heads: int,
    width: int,
    gates: Floats,
    head_stride: int,
    gates_stride: int,
    gate_width: int,
    gain: Floats,
    is_normed: int,
    eps_bits: int,
) -> None:
    for head in range(heads):
        own, own_gates = (
            x + (row * x_stride + head * width),
            gates + (row * gates_stride + head * head_stride),
        )
        if is_normed:
            rms_norm(own, width, gain, eps_bits, own)
        for at in range(0, width, LANES):
            opening = splat(own_gates[0]) if gate_width == 1 else load_first(own_gates + at, width - at)
            values = load_first(own + at, width - at)
            store_first(
                own + at, times_sigmoid(values * opening if is_normed else values, opening), width - at
            )


@Kernel
def rotate(
    row: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    queries: int,
    keys: int,
    width: int,
    gains: Floats,
    eps_bits: int,
    table: Floats,
    axes: Ints,
    pairs: int,
    coordinates: Ints,
    coordinates_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    source, target, cosines, sines = x + row * x_stride, out + row * out_stride, scratch, scratch + pairs
    for pair in range(pairs):
        angles = table + coordinates[row * coordinates_stride + axes[pair]] * 2 * pairs
        cosines[pair], sines[pair] = angles[pair], angles[pairs + pair]
    for head in range(queries + keys):
        own, gain = target + head * width, gains + (head >= queries) * width
        rms_norm(source + (head + min(head, queries)) * width, width, gain, eps_bits, own)
        for pair in range(pairs):
            first, second = own[pair], own[pairs + pair]
            own[pair] = first * cosines[pair] - second * sines[pair]
            own[pairs + pair] = second * cosines[pair] + first * sines[pair]
    for at in range((queries + keys) * width, (queries + 2 * keys) * width):
        target[at] = source[queries * width + at]
