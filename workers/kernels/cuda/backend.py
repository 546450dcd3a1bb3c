"""The kernel interface in Triton: 16-bit weights, activations and cache, and float32 sums.

A tile's shape depends on a head's width, or on whether a batch has few rows. It never changes the
instruction that multiplies, or the order of a sum. A grid never depends on a context's length.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.cuda import attention, experts, matmul, norm, sampling
from tf_actor.workers.kernels.cuda.deepseek import CudaDeepSeekKernels
from tf_actor.workers.kernels.cuda.executors import Executor
from tf_actor.workers.kernels.cuda.launcher import Launcher, widths
from tf_actor.workers.kernels.interface import (
    CAUSAL,
    SEGMENT_TOKENS,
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
    strided,
)
from tf_actor.workers.kernels.quantised import Matrix, join_outputs

_MANY_ROWS = 128
_SPLIT_ATTENTION_ROWS = 32  # up to here, programs share a row's segments
_LARGE_ROUND_STEP = 16
_STORE_TILE = 16
_FOLD_TILE = 2
_HEADS_TILE = 8
_SAMPLING_BLOCK = 4096


class CudaKernels(Kernels):
    block_rows = 64

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.host, self.device, self.activation_dtype = executor, executor.device, executor.dtype
        self._launcher = launcher = Launcher(executor)
        self._launch, self._empty, self._wanted_programs = (
            launcher.launch,
            launcher.empty,
            launcher.wanted_programs,
        )
        self.deepseek = CudaDeepSeekKernels(launcher)
        self._recorded: dict[Hashable, Callable[[], None]] = {}

    @property
    def is_unified(self) -> bool:
        return self._executor.is_unified

    def free_bytes(self) -> int:
        return self._executor.free_bytes()

    def round_rows(self, rows: int) -> int:
        return int(
            next_power_of_2(rows)
            if rows <= _LARGE_ROUND_STEP
            else cdiv(rows, _LARGE_ROUND_STEP) * _LARGE_ROUND_STEP
        )

    def warm_up_rounds(self, most: int) -> list[int]:
        """Largest first, so that the smaller graphs fit in the memory that it frees."""
        return sorted({min(self.round_rows(rows), most) for rows in range(1, most + 1)}, reverse=True)

    def warm_up_chunks(self, most: int) -> list[int]:
        sizes = (_SPLIT_ATTENTION_ROWS, matmul.FEW_ROWS, most) if self._executor.compiles else ()
        return sorted({min(rows, most) for rows in sizes})

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        outputs, inputs = matrix.shape
        bias = None if bias is None else self._keep(bias, torch.float32)
        if isinstance(matrix, Tensor):
            return Weight(self._keep(matrix, self.activation_dtype), outputs, inputs, bias)
        codes, scales = (self._keep(tensor, tensor.dtype) for tensor in (matrix.codes, matrix.scales))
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
        places = *strided(tokens), batch.slots, batch.positions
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
        self, x: Tensor, weight: Weight, out: Tensor, *, add: bool = False, routing: Routing | None = None
    ) -> None:
        assert x.shape[1] == weight.inputs and out.shape == (len(x), weight.outputs)
        assert not (add and weight.gated)
        rows, few, columns = len(x), len(x) <= matmul.FEW_ROWS, matmul.TILE_COLUMNS
        tiles, depth = cdiv(weight.outputs * (1 + weight.gated), columns), matmul.segment_depth(weight.inputs)
        splits = cdiv(weight.inputs, depth) if few and not routing and tiles < self._wanted_programs else 1
        partials = self._empty(splits, rows, tiles * columns, dtype=torch.float32) if splits > 1 else None
        clamp, blocks = weight.clamp or Clamp(0, 0), routing.blocks if routing else None
        result = weight.bias, *strided(out), weight.outputs, _ending(weight, add), clamp.alpha, clamp.limit
        tile_rows = matmul.FEW_ROWS if few or routing else _MANY_ROWS
        self._launch(
            matmul.multiply,
            ((cdiv(rows, tile_rows) if blocks is None else len(blocks)) * tiles, splits),
            *(*strided(x), rows, blocks, weight.packed, weight.scales, partials, *result),
            EXPERT_ROWS=len(weight.packed) // weight.experts,
            ENCODING=int(weight.encoding or 0),
            GROUP=weight.group,
            INPUTS=weight.inputs,
            SEGMENT=depth,
            ROWS=tile_rows,
            COLUMNS=columns,
            DEPTH=matmul.TILE_DEPTH,
            num_warps=tile_rows // 16,
            num_stages=3,  # a fourth would not fit the 99 KiB of sm_120
        )
        if splits > 1:
            self._launch(
                matmul.add_segments, (tiles, rows), partials, rows, *result, splits, columns, num_warps=1
            )

    def route(self, scores: Tensor, x: Tensor, out: Tensor, *, among_all: bool = False) -> Routing:
        return self._launcher.route(experts.choose, scores, x, out, among_all)

    def combine(self, pairs: Tensor, routing: Routing, out: Tensor) -> None:
        arguments = *strided(pairs), routing.places, routing.weights, *strided(out), routing.places.shape[1]
        self._launch(experts.combine, (len(out),), *arguments, **widths(out.shape[1]))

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
        if len(batch.blocks) < batch.rows:
            self._attend(qkv, heads, rotary, cache, layer, batch, out, sight)
            return
        # A large round goes in parts, each few enough rows to have room for its partials.
        for first in range(0, batch.rows, _SPLIT_ATTENTION_ROWS):
            rows = slice(first, first + _SPLIT_ATTENTION_ROWS)
            slots = batch.slots[rows]
            part = replace(
                batch, slots=slots, positions=batch.positions[rows], blocks=batch.blocks[: len(slots)]
            )
            self._attend(qkv[rows], heads, rotary, cache, layer, part, out[rows], sight)

    def _attend(
        self,
        qkv: Tensor,
        heads: Heads,
        rotary: Tensor,
        cache: PagedCache,
        layer: int,
        batch: Batch,
        out: Tensor,
        sight: Sight,
    ) -> None:
        rows, padding = batch.rows, widths(heads.width)
        tiling, blocks = _attention_tiling(heads.width), len(batch.blocks)
        longest_block = min(self.block_rows, rows - blocks + 1)
        tiles = cdiv(longest_block * heads.queries // heads.keys, tiling["TILE"])
        is_split = rows <= _SPLIT_ATTENTION_ROWS and not sight.length
        segments = cdiv(cache.table.shape[1] * PAGE_TOKENS, SEGMENT_TOKENS) if is_split else 0
        # Enough shares that one long context among short ones still spreads over the GPU.
        shares = max(1, min(segments, cdiv(self._wanted_programs, tiles * heads.keys)))
        floats = rows * heads.queries * segments * (padding["PADDED"] + attention.TOTALS_FLOATS)
        partials = self._empty(max(1, floats), dtype=torch.float32), segments
        self._launch(
            attention.attend,
            (blocks * tiles, heads.keys, shares),
            *_attention_arguments(qkv, rotary, cache, layer, batch),
            *(batch.blocks, tiles, *partials, sight.sinks, *strided(out)),
            **_shape(heads),
            **tiling,
            WINDOW=sight.window,
            LENGTH=sight.length,
        )
        if segments:
            grid = rows, cdiv(heads.queries, _FOLD_TILE)
            folding = *partials, batch.positions, sight.sinks, *strided(out), heads.queries, sight.window
            self._launch(attention.fold_segments, grid, *folding, **padding, TILE=_FOLD_TILE, num_warps=2)

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, out: Draws) -> None:
        rows, vocabulary = logits.shape
        self._launch(
            sampling.sample,
            (rows,),
            *(*strided(logits), self._empty(rows, vocabulary, dtype=torch.float32)),
            *(batch.sampled_rows, batch.slots, batch.positions, *strided(state.tokens)),
            *(state.reals, state.wholes, state.bias, state.counts, state.stop_tokens, state.allowed),
            *(out.tokens, *strided(out.logprobs)),
            VOCABULARY=vocabulary,
            BLOCK=min(_SAMPLING_BLOCK, next_power_of_2(vocabulary)),
            num_warps=16,
        )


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
    return (
        *strided(qkv),
        rotary,
        *strided(cache.pages[:, layer]),
        *strided(cache.table),
        batch.slots,
        batch.positions,
    )


def _shape(heads: Heads) -> dict[str, int]:
    return {"QUERIES": heads.queries, "KEYS": heads.keys, **widths(heads.width)}


def _attention_tiling(width: int) -> dict[str, int]:
    """Wide heads take smaller tiles, to fit in registers and shared memory."""
    if width <= 128:
        return {"TILE": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}
    return {"TILE": 16, "STEP": 32, "num_warps": 8, "num_stages": 1}
