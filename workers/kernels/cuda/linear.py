"""Packing a product's weights, and launching its kernels."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tf_actor.protocol.families.formats import TRELLIS_BLOCK
from tf_actor.workers.formats.quantised import Matrix
from tf_actor.workers.formats.trellis import TrellisWeight
from tf_actor.workers.kernels.cuda import codes, matmul, trellis
from tf_actor.workers.kernels.cuda.dispatch import Dispatcher, blocks_of
from tf_actor.workers.kernels.cuda.executors import Executor
from tf_actor.workers.kernels.cuda.tiles import FEW_ROWS, cdiv, tiling_for
from tf_actor.workers.kernels.interface import Gating, Routing, Weight, clamp_of, count_parts, parted, strided

_REORDERING_STEP = 256
_ROTATING_REGISTERS = 64  # left to itself, the assembler spills to stay under a lower limit


class Linear:
    def __init__(self, executor: Executor, dispatcher: Dispatcher) -> None:
        self._executor, self._dispatcher = executor, dispatcher
        self._launch, self._empty = dispatcher.launch, dispatcher.empty
        by_groups = executor.has_warp_groups
        self._expert_tilings = matmul.WARP_GROUP_EXPERT_TILINGS if by_groups else matmul.EXPERT_TILINGS
        self._tilings = matmul.WARP_GROUP_TILINGS if by_groups else matmul.WARP_TILINGS
        self._quantised_tilings = matmul.WARP_GROUP_QUANTISED_TILINGS if by_groups else self._tilings
        self._run = 2 if by_groups else 4
        """How many neighbouring inputs of an unpacked weight a thread gives the tensor cores."""

    def pack(self, matrix: Matrix, bias: Tensor | None) -> Weight:
        executor, bias = self._executor, self._keep(bias, torch.float32)
        outputs, inputs = matrix.shape
        if isinstance(matrix, Tensor):
            return Weight(executor.lasting(matrix.shape, executor.dtype).copy_(matrix), outputs, inputs, bias)
        packed = executor.lasting(codes.packed_shape(matrix), torch.int32)
        codes.pack_codes(matrix, self._run, packed)
        scales, factors = codes.pack_scales(matrix, executor.device)
        return replace(
            Weight(packed, outputs, inputs, bias, group=matrix.group, encoding=matrix.encoding),
            scales=self._keep_words(scales),
            zeros=None
            if matrix.zeros is None
            else self._keep_words(codes.in_words(matrix.zeros.to(executor.device))),
            factors=self._keep(factors, torch.float32),
            order=self._keep(matrix.order, torch.int32),
        )

    def _keep(self, tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        return None if tensor is None else self._executor.lasting(tensor.shape, dtype).copy_(tensor)

    def _keep_words(self, words: Tensor) -> Tensor | None:
        """A tile reads its words unmasked, and their stride stays aligned."""
        return self._keep(functional.pad(words, (0, -words.shape[1] % 16 + matmul.WIDEST_TILE)), torch.int32)

    def multiply(self, x: Tensor, weight: Weight, out: Tensor, add: bool, routing: Routing | None) -> None:
        parts, rows, columns = weight.parts, out.shape[-2], weight.outputs * (1 + weight.gated)
        assert count_parts(x) == parts and not (add and weight.gated)
        if weight.order is not None:
            x, routing = self._reordered(x, weight, rows, routing), routing.of_pairs if routing else None
        if routing:
            tiling = self._expert_tilings[routing.block_rows]
        else:
            tilings = self._tilings if weight.scales is None else self._quantised_tilings
            tiling = tiling_for(rows, parts * columns, tilings, self._executor.processors)
        blocks, *tables = blocks_of(rows, routing, tiling.rows)
        scales = (None, 0) if weight.scales is None else strided(weight.scales)
        self._launch(
            matmul.multiply,
            (blocks * cdiv(columns, tiling.columns), parts),
            *(*parted(x), rows, *tables, *strided(weight.packed)),
            *(*scales, weight.zeros, weight.factors, weight.bias, *parted(out)),
            OUTPUTS=weight.outputs,
            INPUTS=weight.inputs,
            EXPERTS=weight.experts,
            MATRIX_ROWS=weight.packed.shape[0] // (parts * weight.experts),
            ENCODING=int(weight.encoding or 0),
            GROUP=weight.group,
            ENDING=_ending(weight, add),
            RUN=self._run,
            **gate_constants(weight.gating),
            **tiling.constants,
        )

    def _reordered(self, x: Tensor, weight: Weight, rows: int, routing: Routing | None) -> Tensor:
        block_rows = routing.block_rows if routing else FEW_ROWS
        (blocks, *tables), out = (
            blocks_of(rows, routing, block_rows),
            self._empty(weight.parts, rows, weight.inputs),
        )
        grid = blocks, cdiv(weight.inputs, _REORDERING_STEP), weight.parts
        shape = weight.inputs, weight.experts, block_rows, _REORDERING_STEP
        self._launch(matmul.reorder, grid, *parted(x), rows, *tables, weight.order, out, *shape)
        return out

    def multiply_trellises(
        self, x: Tensor, weight: TrellisWeight, out: Tensor, routing: Routing | None
    ) -> None:
        parts, rows, (outputs, inputs) = count_parts(x), out.shape[-2], weight.padded_shape
        tiling = (
            trellis.TILINGS[routing.block_rows]
            if routing
            else trellis.tiling_for(rows, self._executor.has_warp_groups)
        )
        (count, blocks, sources), tiles = blocks_of(rows, routing, tiling.rows), outputs // TRELLIS_BLOCK
        shape = {"INPUTS": inputs, "EXPERTS": len(weight.layout) // parts, "RUN": self._run}
        rotated = self._empty(parts, rows, inputs, dtype=torch.float16)
        before = *parted(x), rows, blocks, sources, weight.input_scales, rotated, weight.inputs
        self._launch(
            trellis.rotate_inputs,
            (count, inputs // TRELLIS_BLOCK, parts),
            *before,
            **shape,
            ROWS=tiling.rows,
            maxnreg=_ROTATING_REGISTERS,
        )

        # A row's experts give programs enough, so their sums need no segments.
        segment = inputs if routing else trellis.SEGMENT
        is_split = count * tiles * parts < self._dispatcher.wanted_programs
        splits = cdiv(inputs, segment) if is_split else 1
        partials = self._empty(splits, parts, rows, outputs, dtype=torch.float32) if splits > 1 else None
        after = weight.output_scales, weight.bias, *parted(out), weight.skipped, weight.outputs, outputs
        product = rotated, rows, blocks, weight.words.view(torch.uint32), weight.layout, partials, *after
        shape |= {"SEGMENT": segment, "IS_WIDE": weight.most_bits > trellis.NARROW_BITS}
        shape |= {"CODEBOOK": trellis.CODEBOOKS.index(weight.codebook), **tiling.constants}
        self._launch(trellis.multiply_trellis, (count * tiles, parts, splits), *product, **shape)
        if splits > 1:
            grid = tiles, parts, cdiv(rows, trellis.ROTATED_ROWS)
            self._launch(trellis.add_segments, grid, partials, rows, *after, splits)


def gate_constants(gating: Gating) -> dict[str, float]:
    clamp = clamp_of(gating)
    limits = {"ALPHA": float(clamp.alpha), "LIMIT": float(clamp.limit), "OFFSET": float(clamp.offset)}
    return limits | {"BY_GELU": gating == "gelu"}


def _ending(weight: Weight, add: bool) -> int:
    if weight.gated:
        return int(matmul.GATE.value)
    return int((matmul.GELU if weight.gelu else matmul.ADD if add else matmul.WRITE).value)
