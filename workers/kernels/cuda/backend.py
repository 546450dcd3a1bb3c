"""The kernel interface in Triton: 16-bit weights, activations and cache, and float32 sums.

A tile's shape depends on a head's width, or on how many rows a batch has. It never changes the order of a sum.
A round's grids never depend on a context's length.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from tf_actor.protocol.families.formats import TRELLIS_BLOCK
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.system.process import is_interpreting
from tf_actor.workers.formats.quantised import Matrix, join_outputs
from tf_actor.workers.formats.trellis import TrellisWeight
from tf_actor.workers.kernels.cuda import attention, experts, matmul, norm, sampling, trellis
from tf_actor.workers.kernels.cuda.attention_plan import BLOCK_ROWS, attention_tiling, plan_attention
from tf_actor.workers.kernels.cuda.deepseek import CudaDeepSeekKernels
from tf_actor.workers.kernels.cuda.dispatch import COLUMN_STEP, Dispatcher, blocks_of, widths
from tf_actor.workers.kernels.cuda.executors import Executor, Gpu
from tf_actor.workers.kernels.cuda.tiles import FEW_ROWS, MANY_ROWS, ROW_CLASSES, tiling_for
from tf_actor.workers.kernels.deepseek import DeepSeekKernels
from tf_actor.workers.kernels.interface import (
    CAUSAL,
    AnyWeight,
    Batch,
    Clamp,
    Draws,
    Heads,
    Kernels,
    PagedCache,
    Routing,
    SamplerState,
    Sight,
    Weight,
    count_parts,
    parted,
    strided,
)

_LARGE_ROUND_STEP = 16
_STORE_TILE = 16
_FOLD_TILING = {"TILE": 2, "num_warps": 2}
_HEADS_TILE = 8
_SAMPLING_BLOCK = 4096


class CudaKernels(Kernels):
    block_rows = BLOCK_ROWS

    def __init__(self, executor: Executor) -> None:
        self._executor, self.is_unified = executor, executor.is_unified
        self.host, self.device, self.activation_dtype = executor, executor.device, executor.dtype
        self._dispatcher = dispatcher = Dispatcher(executor)
        self._launch, self._empty = dispatcher.launch, dispatcher.empty
        self._wanted_programs = dispatcher.wanted_programs
        self._tilings = matmul.WARP_GROUP_TILINGS if executor.has_warp_groups else matmul.WARP_TILINGS
        self.extensions = {DeepSeekKernels: CudaDeepSeekKernels(dispatcher)}
        self._recorded: dict[Hashable, Callable[[], None]] = {}

    def free_bytes(self) -> int:
        return self._executor.free_bytes()

    def round_rows(self, rows: int) -> int:
        if rows <= _LARGE_ROUND_STEP:
            return int(next_power_of_2(rows))
        return int(cdiv(rows, _LARGE_ROUND_STEP)) * _LARGE_ROUND_STEP

    def warm_up_rounds(self, most: int) -> list[int]:
        """Largest first, so that the smaller graphs fit in the memory that it frees."""
        return sorted({min(self.round_rows(rows), most) for rows in range(1, most + 1)}, reverse=True)

    def warm_up_chunks(self, most: int) -> list[int]:
        sizes = (*ROW_CLASSES, most) if self._executor.compiles else ()
        return sorted({min(rows, most) for rows in sizes})

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        outputs, inputs = matrix.shape
        bias = None if bias is None else self._keep(bias, torch.float32)
        if isinstance(matrix, Tensor):
            return Weight(self._keep(matrix, self.activation_dtype), outputs, inputs, bias)
        codes = self._keep(matrix.codes.view(torch.int8), torch.int8)
        # A tile reads its scales unmasked, and their stride stays aligned.
        by_group = functional.pad(matrix.scales.T, (0, -outputs % 16 + matmul.WIDEST_TILE))
        scales = self._keep(by_group, by_group.dtype)
        return Weight(
            codes, outputs, inputs, bias, group=matrix.group, scales=scales, encoding=matrix.encoding
        )

    def pack_gated(self, gate: Matrix, up: Matrix, biases: tuple[Tensor, Tensor] | None = None) -> Weight:
        weight = self.pack(join_outputs([gate, up], _in_turns), _in_turns([*biases]) if biases else None)
        return replace(weight, outputs=gate.shape[0], gated=True)

    def _keep(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return self._empty(*tensor.shape, dtype=dtype).copy_(tensor)

    def make_pages(self, pages: int, layers: int, heads: Heads) -> Tensor:
        return self._empty(pages, layers, heads.keys, 2, PAGE_TOKENS, heads.width)

    def page_bytes(self, layers: int, heads: Heads) -> int:
        return layers * heads.keys * 2 * PAGE_TOKENS * heads.width * self.activation_dtype.itemsize

    def run(self, calls: Callable[[], None], replay_key: Hashable | None = None) -> None:
        if replay := self._recorded.get(replay_key):
            replay()
            return
        calls()  # this also compiles, which a recording may not
        if replay_key is not None:
            self._recorded[replay_key] = self._executor.record(calls)

    def forget_replays(self) -> None:
        self._recorded.clear()
        self._executor.release_recordings()

    def call(self, function: Callable[[], None]) -> None:
        self._executor.enqueue(function)

    def embed(self, table: Weight, tokens: Tensor, batch: Batch, out: Tensor) -> None:
        places = *strided(tokens), *batch.places
        self._launch(
            matmul.look_up, (batch.rows,), table.packed, *places, *strided(out), **widths(table.inputs)
        )

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: Tensor | None = None) -> None:
        self._normalise(x, rows, gain, None, eps, out)

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        self._normalise(x, None, gain, bias, eps, out)

    def _normalise(
        self, x: Tensor, rows: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float, out: Tensor
    ) -> None:
        picks = (self._empty(1, dtype=torch.int32), 0) if rows is None else (rows, 1)
        arguments = *strided(x), *picks, gain, bias, eps, *strided(out)
        self._launch(norm.normalise, (len(out),), *arguments, **widths(x.shape[1]), num_warps=8)

    def norm_heads(self, x: Tensor, gains: Tensor, eps: float) -> None:
        heads, width = gains.shape
        grid = len(x), cdiv(heads, _HEADS_TILE)
        self._launch(
            norm.normalise_heads, grid, *strided(x), heads, gains, eps, **widths(width), TILE=_HEADS_TILE
        )

    def linear(
        self, x: Tensor, weight: AnyWeight, out: Tensor, *, add: bool = False, routing: Routing | None = None
    ) -> None:
        if isinstance(weight, TrellisWeight):
            assert not add
            self._multiply_trellises(x, weight, out, routing)
            return
        parts, rows, clamp = weight.parts, out.shape[-2], weight.clamp or Clamp(0, 0)
        assert (count_parts(x), x.shape[-1], out.shape[-1]) == (parts, weight.inputs, weight.outputs)
        assert not (add and weight.gated)
        columns = weight.outputs * (1 + weight.gated)
        if routing:
            tiling = matmul.EXPERT_TILINGS[routing.block_rows]
        else:
            tiling = tiling_for(rows, parts * columns, self._tilings, self._wanted_programs)
        blocks, *tables = blocks_of(rows, routing, tiling)
        scales = (None, 0) if weight.scales is None else strided(weight.scales)
        self._launch(
            matmul.multiply,
            (blocks * cdiv(columns, tiling.columns), parts),
            *(*parted(x), rows, *tables, weight.packed, *scales, weight.bias, *parted(out)),
            OUTPUTS=weight.outputs,
            INPUTS=weight.inputs,
            EXPERTS=weight.experts,
            MATRIX_ROWS=len(weight.packed) // (parts * weight.experts),
            ENCODING=int(weight.encoding or 0),
            GROUP=weight.group,
            ENDING=_ending(weight, add),
            ALPHA=clamp.alpha,
            LIMIT=clamp.limit,
            **tiling.constants,
        )

    def _multiply_trellises(
        self, x: Tensor, weight: TrellisWeight, out: Tensor, routing: Routing | None
    ) -> None:
        parts, rows, inputs, outputs = count_parts(x), out.shape[-2], weight.inputs, weight.outputs
        assert (x.shape[-1], out.shape[-1]) == (inputs, outputs)
        tiling = trellis.TILINGS[
            routing.block_rows if routing else FEW_ROWS if rows <= FEW_ROWS else MANY_ROWS
        ]
        (count, blocks, sources), tiles = blocks_of(rows, routing, tiling), outputs // TRELLIS_BLOCK
        shape = {"INPUTS": inputs, "EXPERTS": len(weight.layout) // parts}
        rotated = self._empty(parts, rows, inputs, dtype=torch.float16)
        before = *parted(x), rows, blocks, sources, weight.input_scales, rotated
        self._launch(
            trellis.rotate_inputs, (count, inputs // TRELLIS_BLOCK, parts), *before, **shape, ROWS=tiling.rows
        )

        # A row's experts give programs enough, so their sums need no segments.
        segment = inputs if routing else trellis.SEGMENT
        is_split = count * tiles * parts < self._wanted_programs
        splits = cdiv(inputs, segment) if is_split else 1
        partials = self._empty(splits, parts, rows, outputs, dtype=torch.float32) if splits > 1 else None
        after = weight.output_scales, *parted(out), outputs
        product = rotated, rows, blocks, weight.words.view(torch.uint32), weight.layout, partials, *after
        grid = count * tiles, parts, splits
        shape |= {"SEGMENT": segment, "IS_WIDE": weight.most_bits > trellis.NARROW_BITS}
        self._launch(trellis.multiply_trellis, grid, *product, **shape, **tiling.constants)
        if splits > 1:
            grid = tiles, parts, cdiv(rows, trellis.ROTATED_ROWS)
            self._launch(trellis.add_segments, grid, partials, rows, *after, splits)

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        count, rows, width = parts.shape
        grid = rows, cdiv(width, COLUMN_STEP)
        self._launch(matmul.add_parts, grid, *parted(parts), *strided(out), count, width, COLUMN_STEP)

    def route(self, scores: Tensor, chosen: int, batch: Batch, *, among_all: bool = False) -> Routing:
        return self._dispatcher.route(experts.choose, scores, batch, chosen, scores.shape[1], among_all)

    def combine(self, pairs: Tensor, routing: Routing, out: Tensor, *, add: bool = False) -> None:
        (rows, chosen), width = routing.places.shape, out.shape[-1]
        tensors = *parted(pairs), routing.places, routing.weights, *parted(out)
        grid = rows, cdiv(width, COLUMN_STEP), count_parts(out)
        self._launch(experts.combine, grid, *tensors, chosen, add, width, COLUMN_STEP)

    def store_keys(
        self, qkv: Tensor, heads: Heads, rotary: Tensor, cache: PagedCache, layer: int, batch: Batch
    ) -> None:
        grid = (cdiv(batch.rows * heads.keys, _STORE_TILE),)
        shared = _attention_arguments(qkv, rotary, cache, layer, batch)
        self._launch(
            attention.store_keys_and_values, grid, *shared, batch.rows, **_shape(heads), TILE=_STORE_TILE
        )

    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        rotary: Tensor,
        cache: PagedCache,
        layer: int,
        batch: Batch,
        out: Tensor,
        sight: Sight = CAUSAL,
    ) -> None:
        if not sight.length:
            self.store_keys(qkv, heads, rotary, cache, layer, batch)
        context = cache.table.shape[1] * PAGE_TOKENS
        tiling = attention_tiling(heads.width, self._executor.has_warp_groups)
        plan = plan_attention(heads, sight, batch, context, tiling["TILE"], self._wanted_programs)
        floats = plan.room * heads.queries * (widths(heads.width)["PADDED"] + attention.TOTALS_FLOATS)
        room = self._empty(floats, dtype=torch.float32) if floats else None
        partials, result = (room, plan.segments, plan.block_rows), (sight.sinks, *strided(out))
        shared = _attention_arguments(qkv, rotary, cache, layer, batch)
        attending = _shape(heads) | tiling | {"WINDOW": sight.window, "LENGTH": sight.length}
        folding = widths(heads.width) | {"QUERIES": heads.queries, "WINDOW": sight.window, **_FOLD_TILING}
        for first in range(0, len(batch.blocks), plan.band_blocks):
            blocks = batch.blocks[first : first + plan.band_blocks]
            grid = len(blocks) * plan.tiles, heads.keys, plan.shares
            self._launch(attention.attend, grid, *shared, blocks, plan.tiles, *partials, *result, **attending)
            if room is not None:
                grid = len(blocks) * plan.block_rows, cdiv(heads.queries, _FOLD_TILING["TILE"]), 1
                self._launch(
                    attention.fold_segments, grid, *partials, blocks, batch.positions, *result, **folding
                )

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, out: Draws) -> None:
        rows, vocabulary = logits.shape
        self._launch(
            sampling.sample,
            (rows,),
            *(*strided(logits), self._empty(rows, vocabulary, dtype=torch.float32)),
            *(batch.sampled_rows, *batch.places, *strided(state.tokens)),
            *(state.reals, state.wholes, state.bias, state.counts, state.stop_tokens, state.allowed),
            *(out.tokens, *strided(out.logprobs)),
            VOCABULARY=vocabulary,
            BLOCK=min(_SAMPLING_BLOCK, next_power_of_2(vocabulary)),
            num_warps=16,
        )


def make_executor(index: int, utilization: float | None) -> Executor:
    if is_interpreting():
        from tf_actor.workers.kernels.cuda.interpreter import Interpreter

        return Interpreter()
    return Gpu(index, utilization)


def _ending(weight: Weight, add: bool) -> int:
    if weight.gated:
        return int(matmul.GATE.value)
    return int((matmul.GELU if weight.gelu else matmul.ADD if add else matmul.WRITE).value)


def _in_turns(tensors: list[Tensor]) -> Tensor:
    """A row of each in turn."""
    return torch.stack(tensors, dim=1).flatten(0, 1)


def _attention_arguments(
    qkv: Tensor, rotary: Tensor, cache: PagedCache, layer: int, batch: Batch
) -> tuple[object, ...]:
    return *strided(qkv), rotary, *strided(cache.pages[:, layer]), *strided(cache.table), *batch.places


def _shape(heads: Heads) -> dict[str, int]:
    return {"QUERIES": heads.queries, "KEYS": heads.keys, **widths(heads.width)}
