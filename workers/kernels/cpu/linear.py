"""Naming the kernels of a product: those that prepare its inputs, and those that multiply."""

import math

from torch import Tensor

from tf_actor.protocol.families.formats import INT4_GROUP, TRELLIS_BLOCK
from tf_actor.workers.formats.quantised import Encoding
from tf_actor.workers.formats.trellis import TrellisWeight, values_of
from tf_actor.workers.kernels.cpu import experts, integers, matmul, trellis
from tf_actor.workers.kernels.cpu.recorder import MATMUL_BLOCK_ROWS, Recorder, bits, optional
from tf_actor.workers.kernels.cpu.tile import PANEL
from tf_actor.workers.kernels.interface import Gating, Routing, Weight, clamp_of, count_parts, parted, strided

_Arguments = tuple[Tensor | int, ...]
_GATE_ENDINGS: dict[Gating, int] = {"silu": matmul.GATE, "gelu": matmul.GELU_GATE}


def multiply(
    recorder: Recorder, x: Tensor, weight: Weight, out: Tensor, add: bool, routing: Routing | None
) -> None:
    packed, parts, rows = weight.packed, weight.parts, out.shape[-2]
    assert count_parts(x) == parts and not (add and weight.gated)
    blocks, blocking = _blocks(rows, routing)
    panels = len(packed) // (parts * weight.experts)
    inputs = _prepared(recorder, x, weight, rows, routing)
    ending = matmul.GELU if weight.gelu else matmul.ADD if add else matmul.WRITE
    recorder.add(
        matmul.multiplier(matmul.PRODUCTS[weight.encoding or packed.dtype]),
        parts * blocks * panels,
        *(blocks * panels, *parted(inputs), *blocking),
        *(packed, weight.experts, panels, packed.nbytes // len(packed) // 2, weight.inputs, weight.group),
        *(*optional(weight.factors), *optional(weight.bias)),
        *(gate_arguments(weight.gating) if weight.gated else (ending, 0, 0, 0)),
        *(*parted(out), weight.outputs),
    )


def gate_arguments(gating: Gating) -> _Arguments:
    ending, clamp = _GATE_ENDINGS.get(gating, matmul.CLAMPED_GATE), clamp_of(gating)
    return ending, bits(clamp.alpha), bits(clamp.limit), bits(clamp.offset)


def _prepared(recorder: Recorder, x: Tensor, weight: Weight, rows: int, routing: Routing | None) -> Tensor:
    """Each pair needs a copy of its row, since a tile's rows must be evenly spaced. Some formats change it too."""
    parts, inputs, sources = weight.parts, weight.inputs, routing.sources if routing else None
    is_rounded = weight.encoding == Encoding.INT4
    if sources is None and weight.order is None and not is_rounded:
        return x
    width = math.ceil(inputs / INT4_GROUP) * integers.GROUP_FLOATS if is_rounded else inputs
    room = recorder.room(parts * rows * width)[: parts * rows * width].view(parts, rows, width)
    if is_rounded:
        recorder.add(
            integers.round_rows, parts * rows, rows, *parted(x), inputs, *optional(sources), room, width
        )
    elif weight.order is not None:
        blocks, blocking = _blocks(rows, routing)
        ordering = *optional(sources), *parted(x), weight.order, weight.experts, inputs
        recorder.add(experts.reorder, parts * blocks, blocks, *blocking, *ordering, room)
    else:
        _, part_stride, stride = parted(x)
        assert part_stride == 0 and sources is not None
        recorder.add(experts.spread, rows, x, stride, inputs, sources, room)
        return room[0].expand(parts, rows, width)
    return room


def multiply_trellises(
    recorder: Recorder, x: Tensor, weight: TrellisWeight, out: Tensor, routing: Routing | None
) -> None:
    rows, (wide, deep) = out.shape[-2], weight.padded_shape
    blocks, blocking = _blocks(rows, routing)
    rotated = recorder.room(rows * (deep + wide))
    sums, sources = rotated[rows * deep :], optional(routing.sources if routing else None)
    parts = zip(x, out, strict=True) if x.dim() == 3 else [(x, out)]
    for (part, part_out), own in zip(parts, weight.split(count_parts(x)), strict=True):
        before = *sources, *strided(part), own.inputs, own.input_scales, rotated, deep
        product = rotated, deep, own.words, own.layout, values_of(own.codebook), sums, wide
        after = (
            sums,
            wide,
            own.output_scales,
            *optional(own.bias),
            own.skipped,
            *strided(part_out),
            own.outputs,
        )
        recorder.add(trellis.rotate_inputs, blocks * (deep // TRELLIS_BLOCK), *blocking, *before)
        recorder.add(trellis.multiply, blocks * (wide // PANEL), *blocking, *product)
        recorder.add(trellis.rotate_outputs, blocks * (wide // TRELLIS_BLOCK), *blocking, *after)


def _blocks(rows: int, routing: Routing | None) -> tuple[int, _Arguments]:
    """Return their count, and the arguments of `block_of`."""
    count = len(routing.blocks) if routing else math.ceil(rows / MATMUL_BLOCK_ROWS)
    return count, (rows, MATMUL_BLOCK_ROWS, *optional(routing.blocks if routing else None))
