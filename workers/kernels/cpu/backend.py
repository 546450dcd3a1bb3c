"""The kernel interface on a CPU: float32 activations, weights as stored, keys and values in float16."""

import contextlib
import math
import mmap
import struct
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.cpu import attention, matmul, norm, sampling
from tf_actor.workers.kernels.cpu.team import Program, Team
from tf_actor.workers.kernels.cpu.tile import PANEL
from tf_actor.workers.kernels.host import Host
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
from tf_actor.workers.resources import available_memory

_MATMUL_BLOCK_ROWS = 96  # whole tiles, and few enough to stay in L2 while the panels stream past
_SPLIT_ATTENTION_ROWS = 16  # up to here, threads share a row's segments instead of sharing out rows
_ARENA_BYTES = 64 * 1024 * 1024
_KV_SHARE_OF_FREE_MEMORY = 0.5


def _map_memory(size: int, *, huge_pages: bool) -> Tensor:
    """Bytes that become resident as they are touched."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class CpuKernels(Kernels):
    host = Host()
    device = torch.device("cpu")
    activation_dtype = torch.float32
    block_rows = round_block_rows = 32

    def __init__(self, threads: int, sharers: int = 1) -> None:
        """`sharers` counts the workers on this machine."""
        self._sharers = sharers
        self._team = Team(threads)
        self._program = Program()
        self._steps: list[Callable[[], None]] = []
        self._recorded: dict[Hashable, list[Callable[[], None]]] = {}
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._workspace = torch.empty(0)

    def free_bytes(self) -> int:
        return int(available_memory() * _KV_SHARE_OF_FREE_MEMORY / self._sharers)

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        outputs, inputs = matrix.shape
        padded_bias = None if bias is None else matmul.pad_rows(bias.float(), PANEL)
        group = matrix.group if isinstance(matrix, Quantised) else 0
        return Weight(self._keep(matmul.as_panels(matrix)), outputs, inputs, padded_bias, group=group)

    def pack_gated(self, gate: Matrix, up: Matrix) -> Weight:
        return replace(self.pack(matmul.interleave_gated(gate, up)), outputs=gate.shape[0], gated=True)

    def _keep(self, tensor: Tensor) -> Tensor:
        """Copy into an arena: most matrices are too small to fill huge pages by themselves."""
        if tensor.nbytes > len(self._arena):
            self._arena = _map_memory(max(tensor.nbytes, _ARENA_BYTES), huge_pages=True)
        room, self._arena = self._arena[: tensor.nbytes], self._arena[tensor.nbytes :]
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def make_pages(self, pages: int, layers: int, heads: Heads) -> Tensor:
        # With huge pages, a chunk's first layer would fault in the memory of all its layers, and overrun.
        memory = _map_memory(pages * self.page_bytes(layers, heads), huge_pages=False)
        halves = memory.view(torch.float16).view(pages, -1)
        layer_halves = heads.keys * attention.head_halves(heads.width)
        return halves[:, : layers * layer_halves].view(pages, layers, layer_halves)

    def page_bytes(self, layers: int, heads: Heads) -> int:
        # An odd number of 4 KiB blocks, so that a head's pages spread over all cache sets.
        blocks = math.ceil(2 * layers * heads.keys * attention.head_halves(heads.width) / 4096)
        return (blocks | 1) * 4096

    def run(self, calls: Callable[[], None], replay_key: Hashable | None = None) -> None:
        steps = self._recorded.get(replay_key)
        if steps is None:
            steps, self._program = [], Program()
            self._steps = steps
            calls()
            self._end_program()
            if replay_key is not None:
                self._recorded[replay_key] = steps
        for step in steps:
            step()

    def forget_replays(self) -> None:
        self._recorded.clear()

    def call(self, function: Callable[[], None]) -> None:
        self._end_program()
        self._steps.append(function)

    def _end_program(self) -> None:
        self._steps.append(partial(self._team.run, self._program))
        self._program = Program()

    def embed(self, table: Weight, tokens: Tensor, batch: Batch, out: Tensor) -> None:
        source = table.packed, matmul.STORAGE[table.packed.dtype], table.inputs
        places = *strided(tokens), batch.slots, batch.positions
        self._program.add(matmul.look_up, batch.rows, *source, *places, *strided(out))

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: Tensor | None = None) -> None:
        (eps_bits,) = struct.unpack("i", struct.pack("f", eps))
        source = *strided(x), *_optional(rows), x.shape[1]
        self._program.add(norm.normalise, len(out), *source, gain, eps_bits, *strided(out))

    def linear(self, x: Tensor, weight: Weight, out: Tensor, *, add: bool = False) -> None:
        assert x.shape[1] == weight.inputs and out.shape == (len(x), weight.outputs)
        assert not (add and weight.gated)
        panels = len(weight.packed)
        self._program.add(
            matmul.multiply,
            math.ceil(len(x) / _MATMUL_BLOCK_ROWS) * panels,
            *(*strided(x), len(x), _MATMUL_BLOCK_ROWS),
            *(
                weight.packed,
                matmul.STORAGE[weight.packed.dtype],
                panels,
                weight.packed.nbytes // panels // 2,
            ),
            *(weight.inputs, weight.group),
            *_optional(weight.bias),
            matmul.GATE if weight.gated else matmul.ADD if add else matmul.WRITE,
            *(*strided(out), weight.outputs),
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
        shared = (
            *(*strided(qkv), heads.queries, heads.keys, heads.width, rotary),
            *(*strided(cache.pages[:, layer]), *strided(cache.table)),
            *(batch.slots, batch.positions, batch.blocks),
        )
        add, blocks = self._program.add, len(batch.blocks)
        items = blocks * heads.keys
        add(
            attention.store_keys_and_values,
            items,
            *shared,
            self._room(items * attention.padded_width(heads.width)),
        )
        if batch.rows > _SPLIT_ATTENTION_ROWS:
            add(attention.attend, items, *shared, blocks, 0, 0, *strided(out))
            return
        splits = 2 * self._team.size  # however many blocks there are, since all but one may be empty
        segments = math.ceil(cache.table.shape[1] * PAGE_TOKENS / SEGMENT_TOKENS)
        row_heads = batch.rows * heads.queries
        partials = self._room(row_heads * segments * attention.partial_floats(heads.width))
        add(attention.attend, items * splits, *shared, blocks, splits, segments, partials, 0)
        folding = partials, segments, heads.queries, heads.width, batch.positions
        add(attention.fold_segments, row_heads, *folding, *strided(out))

    def _room(self, floats: int) -> Tensor:
        """Memory for one kernel's own use. Programs that point into an outgrown one keep it alive."""
        if floats > len(self._workspace):
            self._workspace = torch.empty(2 * floats)
        return self._workspace

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, out: Draws) -> None:
        self._program.add(
            sampling.sample,
            len(logits),
            *(*strided(logits), logits.shape[1], batch.sampled_rows, batch.slots, batch.positions),
            *(*strided(state.tokens), state.reals, state.wholes),
            *(state.bias, state.counts, state.stop_tokens, state.allowed),
            *(out.tokens, *strided(out.logprobs)),
        )


def _optional(tensor: Tensor | None) -> tuple[Tensor | int, int]:
    return (0, 0) if tensor is None else (tensor, 1)
