"""The kernel interface in Triton: 16-bit weights, activations and cache, and float32 sums.

A tile's shape depends on a head's width, or on whether a batch has few rows. It never changes the
instruction that multiplies, or the order of a sum. A grid never depends on a context's length.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.cuda import attention, matmul, norm, sampling
from tf_actor.workers.kernels.cuda.executors import Executor
from tf_actor.workers.kernels.interface import (
    SEGMENT_TOKENS,
    Batch,
    Draws,
    Heads,
    Kernels,
    PagedCache,
    SamplerState,
    Weight,
    strided,
)
from tf_actor.workers.kernels.quantised import Matrix, Quantised

_MANY_ROWS = 128
_SPLIT_ATTENTION_ROWS = 32  # up to here, programs share a row's segments
_PROGRAMS_PER_PROCESSOR = 2  # work is split until there are this many
_LARGE_ROUND_STEP = 16
_STORE_TILE = 16
_FOLD_TILE = 2
_SAMPLING_BLOCK = 4096


class CudaKernels(Kernels):
    block_rows = 64

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.host, self.device, self.activation_dtype = executor, executor.device, executor.dtype
        self._wanted_programs = _PROGRAMS_PER_PROCESSOR * executor.processors
        self._recorded: dict[Hashable, Callable[[], None]] = {}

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
        return replace(
            self._pack_in_turns([matrix]), bias=None if bias is None else bias.to(self.device, torch.float32)
        )

    def pack_gated(self, gate: Matrix, up: Matrix) -> Weight:
        return replace(self._pack_in_turns([gate, up]), gated=True)

    def _pack_in_turns(self, matrices: Sequence[Matrix]) -> Weight:
        """A row of each in turn."""
        outputs, inputs = matrices[0].shape
        if plain := [matrix for matrix in matrices if isinstance(matrix, Tensor)]:
            return Weight(self._in_turns(plain, self.activation_dtype), outputs, inputs)
        quantised = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
        codes = self._in_turns([matrix.codes for matrix in quantised], quantised[0].codes.dtype)
        scales = self._in_turns([matrix.scales for matrix in quantised], torch.float32)
        return Weight(codes, outputs, inputs, group=quantised[0].group, scales=scales)

    def _in_turns(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        rows, columns = tensors[0].shape
        packed = self._empty(rows, len(tensors), columns, dtype=dtype)
        for turn, tensor in enumerate(tensors):
            packed[:, turn] = tensor
        return packed.flatten(0, 1)

    def make_pages(self, pages: int, layers: int, heads: Heads) -> Tensor:
        return self._empty(pages, layers, heads.keys, 2, PAGE_TOKENS, heads.width)

    def page_bytes(self, layers: int, heads: Heads) -> int:
        return layers * heads.keys * 2 * PAGE_TOKENS * heads.width * self.activation_dtype.itemsize

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.activation_dtype, device=self.device)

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

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        self._executor.enqueue(partial(kernel[grid], *arguments, enable_fp_fusion=False, **constants))

    def embed(self, table: Weight, tokens: Tensor, batch: Batch, out: Tensor) -> None:
        places = *strided(tokens), batch.slots, batch.positions
        self._launch(
            matmul.look_up, (batch.rows,), table.packed, *places, *strided(out), **_widths(table.inputs)
        )

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: Tensor | None = None) -> None:
        picks = (self._empty(1, dtype=torch.int32), 0) if rows is None else (rows, 1)
        arguments = *strided(x), *picks, gain, eps, *strided(out)
        self._launch(norm.normalise, (len(out),), *arguments, **_widths(x.shape[1]), num_warps=8)

    def linear(self, x: Tensor, weight: Weight, out: Tensor, *, add: bool = False) -> None:
        assert x.shape[1] == weight.inputs and out.shape == (len(x), weight.outputs)
        assert not (add and weight.gated)
        rows, few = len(x), len(x) <= matmul.FEW_ROWS
        tiles, depth = cdiv(len(weight.packed), matmul.TILE_COLUMNS), matmul.segment_depth(weight.inputs)
        splits = cdiv(weight.inputs, depth) if few and tiles < self._wanted_programs else 1
        partials = (
            self._empty(splits, rows, tiles * matmul.TILE_COLUMNS, dtype=torch.float32)
            if splits > 1
            else None
        )
        ending = matmul.GATE if weight.gated else matmul.ADD if add else matmul.WRITE
        result = weight.bias, *strided(out), weight.outputs, ending.value
        tile_rows = matmul.FEW_ROWS if few else _MANY_ROWS
        self._launch(
            matmul.multiply,
            (cdiv(rows, tile_rows) * tiles, splits),
            *(*strided(x), rows, weight.packed, weight.scales, partials, *result),
            GROUP=weight.group,
            INPUTS=weight.inputs,
            SEGMENT=depth,
            ROWS=tile_rows,
            COLUMNS=matmul.TILE_COLUMNS,
            DEPTH=matmul.TILE_DEPTH,
            num_warps=tile_rows // 16,
            num_stages=3,  # a fourth would not fit the 99 KiB of sm_120
        )
        if splits > 1:
            self._launch(
                matmul.add_segments,
                (tiles, rows),
                partials,
                rows,
                *result,
                splits,
                matmul.TILE_COLUMNS,
                num_warps=1,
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
    ) -> None:
        if len(batch.blocks) < batch.rows:
            self._attend(qkv, heads, rotary, cache, layer, batch, out)
            return
        # A large round goes in parts, each few enough rows to have room for its partials.
        for first in range(0, batch.rows, _SPLIT_ATTENTION_ROWS):
            rows = slice(first, first + _SPLIT_ATTENTION_ROWS)
            slots = batch.slots[rows]
            part = replace(
                batch, slots=slots, positions=batch.positions[rows], blocks=batch.blocks[: len(slots)]
            )
            self._attend(qkv[rows], heads, rotary, cache, layer, part, out[rows])

    def _attend(
        self,
        qkv: Tensor,
        heads: Heads,
        rotary: Tensor,
        cache: PagedCache,
        layer: int,
        batch: Batch,
        out: Tensor,
    ) -> None:
        rows, widths = batch.rows, _widths(heads.width)
        shape = {"QUERIES": heads.queries, "KEYS": heads.keys, **widths}
        places = *strided(cache.pages[:, layer]), *strided(cache.table), batch.slots, batch.positions
        shared = *strided(qkv), rotary, *places
        grid: tuple[int, ...] = (cdiv(rows * heads.keys, _STORE_TILE),)
        self._launch(attention.store_keys_and_values, grid, *shared, rows, **shape, TILE=_STORE_TILE)

        tiling, blocks = _attention_tiling(heads.width), len(batch.blocks)
        longest_block = min(self.block_rows, rows - blocks + 1)
        tiles = cdiv(longest_block * heads.queries // heads.keys, tiling["TILE"])
        segments = (
            cdiv(cache.table.shape[1] * PAGE_TOKENS, SEGMENT_TOKENS) if rows <= _SPLIT_ATTENTION_ROWS else 0
        )
        # Enough shares that one long context among short ones still spreads over the GPU.
        shares = max(1, min(segments, cdiv(self._wanted_programs, tiles * heads.keys)))
        floats = rows * heads.queries * segments * (widths["PADDED"] + attention.TOTALS_FLOATS)
        partials = self._empty(max(1, floats), dtype=torch.float32), segments
        grid = blocks * tiles, heads.keys, shares
        self._launch(
            attention.attend, grid, *shared, batch.blocks, tiles, *partials, *strided(out), **shape, **tiling
        )
        if segments:
            grid = rows, cdiv(heads.queries, _FOLD_TILE)
            folding = *partials, batch.positions, *strided(out), heads.queries
            self._launch(attention.fold_segments, grid, *folding, **widths, TILE=_FOLD_TILE, num_warps=2)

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


def _attention_tiling(width: int) -> dict[str, int]:
    """Wide heads take smaller tiles, to fit in registers and shared memory."""
    if width <= 128:
        return {"TILE": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}
    return {"TILE": 16, "STEP": 32, "num_warps": 8, "num_stages": 1}


def _widths(width: int) -> dict[str, int]:
    return {"WIDTH": width, "PADDED": max(16, next_power_of_2(width))}
