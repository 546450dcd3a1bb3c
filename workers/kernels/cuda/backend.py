"""The kernel interface in Triton: 16-bit weights, activations and cache, and float32 sums.

A tile's shape depends on a head's width, or on how many rows a batch has. It never changes the order of a sum.
A round's grids never depend on a context's length.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.system.process import is_interpreting
from tf_actor.workers.formats.quantised import Matrix, join_outputs
from tf_actor.workers.formats.trellis import TrellisWeight
from tf_actor.workers.kernels.cuda import attention, experts, matmul, norm, sampling, storing
from tf_actor.workers.kernels.cuda.attention_plan import (
    BLOCK_ROWS,
    attention_tiling,
    band_rows,
    decoding_grid,
    plan_chunk,
)
from tf_actor.workers.kernels.cuda.deepseek import CudaDeepSeekKernels
from tf_actor.workers.kernels.cuda.dispatch import COLUMN_STEP, Dispatcher, widths
from tf_actor.workers.kernels.cuda.executors import Executor, Gpu
from tf_actor.workers.kernels.cuda.hybrid import CudaHybridKernels
from tf_actor.workers.kernels.cuda.linear import Linear, gate_constants
from tf_actor.workers.kernels.cuda.tiles import (
    ROW_CLASSES,
    cdiv,
    next_power_of_2,
)
from tf_actor.workers.kernels.cuda.vision import CudaVisionKernels
from tf_actor.workers.kernels.deepseek import DeepSeekKernels
from tf_actor.workers.kernels.hybrid import HybridKernels
from tf_actor.workers.kernels.interface import (
    CAUSAL,
    AnyWeight,
    Batch,
    Draws,
    Gating,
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
from tf_actor.workers.kernels.vision import VisionKernels

_LARGE_ROUND_STEP = 16
_STORE_TILE = 16
_FOLD_TILING = {"TILE": 2, "num_warps": 2}
_HEADS_TILE = 8
_SAMPLING_BLOCK = 4096


class _Attending(NamedTuple):
    shared: tuple[object, ...]
    """The arguments that each kernel starts with."""
    heads: Heads
    sight: Sight
    batch: Batch
    room: Tensor
    result: tuple[object, ...]


class CudaKernels(Kernels):
    block_rows = BLOCK_ROWS

    def __init__(self, executor: Executor) -> None:
        self._executor, self.is_unified = executor, executor.is_unified
        self.host, self.device, self.activation_dtype = executor, executor.device, executor.dtype
        self.arithmetic = executor.name
        self._dispatcher = dispatcher = Dispatcher(executor)
        self._launch, self._empty = dispatcher.launch, dispatcher.empty
        self._wanted_programs = dispatcher.wanted_programs
        self._has_warp_groups = executor.has_warp_groups
        self._linear = Linear(executor, dispatcher)
        self.extensions = {
            DeepSeekKernels: CudaDeepSeekKernels(dispatcher),
            HybridKernels: CudaHybridKernels(dispatcher),
            VisionKernels: CudaVisionKernels(dispatcher),
        }
        self._no_picks = self._empty(1, dtype=torch.int32)
        self._recorded: dict[Hashable, Callable[[], None]] = {}

    def free_bytes(self) -> int:
        return self._executor.free_bytes()

    def round_rows(self, rows: int) -> int:
        if rows <= _LARGE_ROUND_STEP:
            return next_power_of_2(rows)
        return cdiv(rows, _LARGE_ROUND_STEP) * _LARGE_ROUND_STEP

    def warm_up_rounds(self, most: int) -> list[int]:
        """Largest first, so that the smaller graphs fit in the memory that it frees."""
        return sorted({min(self.round_rows(rows), most) for rows in range(1, most + 1)}, reverse=True)

    def warm_up_chunks(self, most: int) -> list[int]:
        """Each is at most twice the last, and so meets every length of an expert's blocks."""
        doublings = (ROW_CLASSES[-1] << power for power in range(most.bit_length()))
        sizes = (*ROW_CLASSES, *doublings) if self._executor.compiles else ()
        return sorted({min(rows, most) for rows in sizes})

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        return self._linear.pack(matrix, bias)

    def pack_gated(self, gate: Matrix, up: Matrix, biases: tuple[Tensor, Tensor] | None = None) -> Weight:
        weight = self.pack(join_outputs([gate, up], _in_turns), _in_turns([*biases]) if biases else None)
        return replace(weight, outputs=gate.shape[0], gated=True)

    def make_pages(self, pages: int, layers: int, heads: Heads) -> Tensor:
        return self._empty(
            pages, layers, heads.keys, 2, PAGE_TOKENS, heads.width, dtype=self._cache_dtype(heads)
        )

    def page_bytes(self, layers: int, heads: Heads) -> int:
        return layers * heads.keys * 2 * PAGE_TOKENS * heads.width * self._cache_dtype(heads).itemsize

    def _cache_dtype(self, heads: Heads) -> torch.dtype:
        """The kernels convert FP8 themselves, since Triton does so only from sm_89 on."""
        return torch.int8 if heads.is_fp8 else self.activation_dtype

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
        picks = (self._no_picks, 0) if rows is None else (rows, 1)
        arguments = *strided(x), *picks, gain, bias, eps, *strided(out)
        self._launch(norm.normalise, out.shape[:1], *arguments, **widths(x.shape[1]), num_warps=8)

    def norm_heads(self, x: Tensor, gains: Tensor, eps: float, out: Tensor | None = None) -> None:
        heads, width = gains.shape
        grid, target = (len(x), cdiv(heads, _HEADS_TILE)), strided(x if out is None else out)
        self._launch(
            norm.normalise_heads,
            grid,
            *strided(x),
            heads,
            gains,
            eps,
            *target,
            **widths(width),
            TILE=_HEADS_TILE,
        )

    def norm_parts(
        self, parts: Tensor, gain: Tensor, eps: float, out: Tensor, *, add: bool = True, scale: float = 1.0
    ) -> None:
        arguments = *parted(parts), gain, eps, scale, *strided(out), len(parts), add
        self._launch(norm.normalise_parts, out.shape[:1], *arguments, **widths(out.shape[1]), num_warps=16)

    def rescale(self, x: Tensor, factor: float, *, capped: bool = False) -> None:
        rows, width = x.shape
        grid = rows, cdiv(width, COLUMN_STEP)
        self._launch(norm.rescale, grid, *strided(x), factor, capped, width, COLUMN_STEP)

    def linear(
        self, x: Tensor, weight: AnyWeight, out: Tensor, *, add: bool = False, routing: Routing | None = None
    ) -> None:
        assert (x.shape[-1], out.shape[-1]) == (weight.inputs, weight.outputs)
        if isinstance(weight, TrellisWeight):
            assert not add
            self._linear.multiply_trellises(x, weight, out, routing)
        else:
            self._linear.multiply(x, weight, out, add, routing)

    def gate(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None:
        (rows, width), tensors = out.shape, (*strided(gate), *strided(up), *strided(out))
        grid = rows, cdiv(width, COLUMN_STEP)
        self._launch(matmul.activate, grid, *tensors, width, COLUMN_STEP, **gate_constants(gating))

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        count, rows, width = parts.shape
        grid = rows, cdiv(width, COLUMN_STEP)
        self._launch(matmul.add_parts, grid, *parted(parts), *strided(out), count, width, COLUMN_STEP)

    def route(
        self,
        scores: Tensor,
        chosen: int,
        batch: Batch,
        *,
        among_all: bool = False,
        factors: Tensor | None = None,
    ) -> Routing:
        return self._dispatcher.route(
            experts.choose, scores, batch, chosen, scores.shape[1], among_all, factors
        )

    def combine(self, pairs: Tensor, routing: Routing, out: Tensor, *, add: bool = False) -> None:
        (rows, chosen), width = routing.places.shape, out.shape[-1]
        tensors = *parted(pairs), routing.places, routing.weights, *parted(out)
        grid = rows, cdiv(width, COLUMN_STEP), count_parts(out)
        self._launch(experts.combine, grid, *tensors, chosen, add, width, COLUMN_STEP)

    def store_keys(
        self, qkv: Tensor, heads: Heads, rotary: Tensor | None, cache: PagedCache, layer: int, batch: Batch
    ) -> None:
        self._store_keys(_attention_arguments(qkv, rotary, cache, layer, batch), heads, batch.rows)

    def _store_keys(self, shared: tuple[object, ...], heads: Heads, rows: int) -> None:
        grid = (cdiv(rows * heads.keys, _STORE_TILE),)
        self._launch(storing.store_keys_and_values, grid, *shared, rows, **_shape(heads), TILE=_STORE_TILE)

    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        rotary: Tensor | None,
        cache: PagedCache,
        layer: int,
        batch: Batch,
        out: Tensor,
        sight: Sight = CAUSAL,
    ) -> None:
        shared = _attention_arguments(qkv, rotary, cache, layer, batch)
        if sight.stores:
            self._store_keys(shared, heads, batch.rows)
        band, segments = band_rows(heads.width), attention.count_segments(cache.table.shape[1] * PAGE_TOKENS)
        floats = heads.queries * (widths(heads.width)["PADDED"] + attention.TOTALS_FLOATS)
        # It is the same for every batch, so that the allocator reuses one block.
        room = self._empty(band * segments * floats, dtype=torch.float32)
        job = _Attending(shared, heads, sight, batch, room, (sight.sinks, *strided(out)))
        decoding = 0 if sight.length else batch.rows if batch.reach is None else batch.riders
        for first in range(0, decoding, band):
            self._attend_decoding(job, first, min(band, decoding - first), segments)
        if batch.reach and decoding < batch.rows:
            self._attend_chunk(job, decoding, batch.reach)

    def _attend_decoding(self, job: _Attending, first: int, rows: int, segments: int) -> None:
        tiling = attention_tiling(job.heads.width, self._has_warp_groups, True)
        grid = decoding_grid(job.heads, rows, segments, tiling["TILE"], self._wanted_programs)
        arguments = *job.shared, first, rows, job.room, segments
        self._launch(
            attention.attend_decoding,
            grid,
            *arguments,
            **_shape(job.heads),
            **tiling,
            WINDOW=job.sight.window,
        )
        self._fold(job, _blocks_from(job.batch, first), rows, 1, segments)

    def _attend_chunk(self, job: _Attending, first_row: int, reach: int) -> None:
        """The rows before `first_row` have a block each."""
        heads, sight, end = job.heads, job.sight, job.batch.blocks.shape[0]
        tiling = attention_tiling(heads.width, self._has_warp_groups, False)
        sizes = job.batch.rows - first_row, end - first_row, 0 if sight.length else reach, sight.window
        plan = plan_chunk(heads, *sizes, tiling["TILE"], self._wanted_programs)
        constants = _shape(heads) | tiling | {"WINDOW": sight.window, "SEES_ALL": sight.length > 0}
        for first in range(first_row, end, plan.band_blocks):
            blocks, count = _blocks_from(job.batch, first), min(plan.band_blocks, end - first)
            arguments = *job.shared, plan.tiles, blocks, job.room, plan.segments, *job.result, sight.length
            self._launch(
                attention.attend, (count * plan.tiles * heads.keys, plan.shares), *arguments, **constants
            )
            if plan.segments:
                self._fold(job, blocks, count, plan.block_rows, plan.segments)

    def _fold(self, job: _Attending, blocks: Tensor, count: int, block_rows: int, segments: int) -> None:
        grid = count * block_rows, cdiv(job.heads.queries, _FOLD_TILING["TILE"])
        arguments = job.batch.positions, block_rows, blocks, job.room, segments, *job.result
        shape = job.heads.queries, job.sight.window
        self._launch(
            attention.fold_segments, grid, *arguments, *shape, **widths(job.heads.width), **_FOLD_TILING
        )

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, out: Draws) -> None:
        rows, vocabulary = logits.shape
        block = min(_SAMPLING_BLOCK, next_power_of_2(vocabulary))
        by_block = rows, cdiv(vocabulary, block)
        shape = vocabulary, block, next_power_of_2(by_block[1])
        summaries, scores, shortlists = (
            self._empty(rows, width, dtype=torch.float32)
            for width in (sampling.SUMMARY_FIELDS * shape[2], vocabulary, sampling.SHORTLIST_BLOCKS * block)
        )
        places = batch.sampled_rows, *batch.places
        shared = *places, state.reals, state.wholes, summaries, scores
        rules = state.bias, state.counts, *strided(state.tokens), state.stop_tokens, state.allowed
        self._launch(sampling.adjust, by_block, *shared, *strided(logits), *rules, *shape, num_warps=8)
        self._launch(sampling.find_floor, (rows,), *shared, shortlists, *shape, num_warps=16)
        self._launch(sampling.race, by_block, *shared, *shape, num_warps=16)
        results = *strided(state.tokens), out.tokens, *strided(out.logprobs)
        concluding = *places, state.wholes, summaries, *strided(logits), *results
        # A row is one program, so nothing is gained if the compiler spills to fit two on a processor.
        self._launch(sampling.conclude, (rows,), *concluding, *shape, num_warps=16, maxnreg=128)


def make_executor(index: int, utilization: float | None) -> Executor:
    if is_interpreting():
        from tf_actor.workers.kernels.cuda.interpreter import Interpreter

        return Interpreter()
    return Gpu(index, utilization)


def _in_turns(tensors: list[Tensor]) -> Tensor:
    """A row of each in turn."""
    return torch.stack(tensors, dim=1).flatten(0, 1)


def _blocks_from(batch: Batch, first: int) -> Tensor:
    return batch.blocks[first:] if first else batch.blocks


def _attention_arguments(
    qkv: Tensor, rotary: Tensor | None, cache: PagedCache, layer: int, batch: Batch
) -> tuple[object, ...]:
    pages = *strided(cache.pages[:, layer]), *strided(cache.table), cache.scales
    return *strided(qkv), rotary, *pages, *batch.places


def _shape(heads: Heads) -> dict[str, int]:
    return {"QUERIES": heads.queries, "KEYS": heads.keys, **widths(heads.width)}
