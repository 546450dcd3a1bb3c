"""The kernel interface on a CPU: float32 activations, weights as stored, keys and values in float16."""

import contextlib
import math
import mmap
import platform
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.formats.quantised import Matrix, join_outputs, pad_rows
from tf_actor.workers.formats.trellis import TrellisWeight
from tf_actor.workers.kernels.cpu import attention, experts, linear, matmul, norm, panels, sampling
from tf_actor.workers.kernels.cpu.deepseek import CpuDeepSeekKernels
from tf_actor.workers.kernels.cpu.hybrid import CpuHybridKernels
from tf_actor.workers.kernels.cpu.recorder import Recorder, bits, optional
from tf_actor.workers.kernels.cpu.team import SCRATCH_FLOATS
from tf_actor.workers.kernels.cpu.tile import PANEL
from tf_actor.workers.kernels.cpu.vision import CpuVisionKernels
from tf_actor.workers.kernels.deepseek import DeepSeekKernels
from tf_actor.workers.kernels.host import Host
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
from tf_actor.workers.resources import available_memory

_SPLIT_ATTENTION_ROWS = 40  # up to here, threads share a row's segments instead of sharing out rows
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
    most_replayed_ride_rows = 48

    def __init__(self, threads: int, sharers: int = 1) -> None:
        """`sharers` counts the workers on this machine."""
        self._sharers = sharers
        # Tables such as the rotary one come from torch, whose results depend on the instruction set.
        self.arithmetic = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
        self._recorder = Recorder(threads)
        self._arena = torch.empty(0, dtype=torch.uint8)
        self.extensions = {
            DeepSeekKernels: CpuDeepSeekKernels(self._recorder),
            HybridKernels: CpuHybridKernels(self._recorder),
            VisionKernels: CpuVisionKernels(self._recorder),
        }

    def free_bytes(self) -> int:
        return int(available_memory() * _KV_SHARE_OF_FREE_MEMORY / self._sharers)

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        outputs, inputs = matrix.shape
        weight = Weight(self._keep(panels.as_panels(matrix)), outputs, inputs, _by_panels(bias))
        if isinstance(matrix, Tensor):
            return weight
        factors, order = _by_panels(matrix.factors), matrix.order
        return replace(weight, group=matrix.group, factors=factors, order=order, encoding=matrix.encoding)

    def pack_gated(self, gate: Matrix, up: Matrix, biases: tuple[Tensor, Tensor] | None = None) -> Weight:
        bias = panels.interleave_gated([*biases]) if biases else None
        weight = self.pack(join_outputs([gate, up], panels.interleave_gated), bias)
        return replace(weight, outputs=gate.shape[0], gated=True)

    def _keep(self, tensor: Tensor) -> Tensor:
        """Copy into an arena: most matrices are too small to fill huge pages by themselves."""
        if tensor.nbytes > len(self._arena):
            self._arena = _map_memory(max(tensor.nbytes, _ARENA_BYTES), huge_pages=True)
        room, self._arena = self._arena[: tensor.nbytes], self._arena[tensor.nbytes :]
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def make_pages(self, pages: int, layers: int, heads: Heads) -> Tensor:
        if attention.scratch_floats(heads, self.block_rows) > SCRATCH_FLOATS:
            group = heads.queries // heads.keys
            raise OperatorError(f"A CPU cannot take {group} query heads of {heads.width} for each key head.")
        halves = self.make_raw_pages(pages, self.page_bytes(layers, heads)).view(torch.float16)
        layer_halves = heads.keys * attention.head_halves(heads)
        return halves[:, : layers * layer_halves].view(pages, layers, layer_halves)

    def make_raw_pages(self, pages: int, page_bytes: int) -> Tensor:
        # With huge pages, a chunk's first layer would fault in the memory of all its layers, and overrun.
        return _map_memory(pages * page_bytes, huge_pages=False).view(pages, page_bytes)

    def page_bytes(self, layers: int, heads: Heads) -> int:
        # An odd number of 4 KiB blocks, so that a head's pages spread over all cache sets.
        blocks = math.ceil(2 * layers * heads.keys * attention.head_halves(heads) / 4096)
        return (blocks | 1) * 4096

    def run(self, calls: Callable[[], None], replay_key: Hashable | None = None) -> None:
        self._recorder.run(calls, replay_key)

    def record(self, calls: Callable[[], None], replay_key: Hashable) -> None:
        self._recorder.record(calls, replay_key)

    def forget_replays(self) -> None:
        self._recorder.forget()

    def call(self, function: Callable[[], None]) -> None:
        self._recorder.call(function)

    def embed(self, table: Weight, tokens: Tensor, batch: Batch, out: Tensor) -> None:
        source = table.packed, matmul.TABLE_STORAGE[table.packed.dtype], table.inputs
        places = *strided(tokens), *batch.places
        self._recorder.add(matmul.look_up, batch.rows, *source, *places, *strided(out))

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: Tensor | None = None) -> None:
        source = *strided(x), *optional(rows), x.shape[1]
        self._recorder.add(norm.normalise, len(out), *source, gain, bits(eps), *strided(out))

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        self._recorder.add(
            norm.standardise, len(x), *strided(x), x.shape[1], gain, bias, bits(eps), *strided(out)
        )

    def norm_heads(self, x: Tensor, gains: Tensor, eps: float, out: Tensor | None = None) -> None:
        target = strided(x if out is None else out)
        self._recorder.add(norm.normalise_heads, len(x), *strided(x), *gains.shape, gains, bits(eps), *target)

    def norm_parts(
        self, parts: Tensor, gain: Tensor, eps: float, out: Tensor, *, add: bool = True, scale: float = 1.0
    ) -> None:
        source, ending = (*parted(parts), len(parts), out.shape[1]), (add, bits(scale), *strided(out))
        self._recorder.add(norm.normalise_parts, len(out), *source, gain, bits(eps), *ending)

    def rescale(self, x: Tensor, factor: float, *, capped: bool = False) -> None:
        steps = math.ceil(x.shape[1] / norm.RESCALED_COLUMNS)
        self._recorder.add(norm.rescale, len(x) * steps, steps, *strided(x), x.shape[1], bits(factor), capped)

    def linear(
        self, x: Tensor, weight: AnyWeight, out: Tensor, *, add: bool = False, routing: Routing | None = None
    ) -> None:
        assert (x.shape[-1], out.shape[-1]) == (weight.inputs, weight.outputs)
        if isinstance(weight, TrellisWeight):
            assert not add
            linear.multiply_trellises(self._recorder, x, weight, out, routing)
        else:
            linear.multiply(self._recorder, x, weight, out, add, routing)

    def gate(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None:
        arguments = *strided(gate), *strided(up), *linear.gate_arguments(gating), *strided(out), out.shape[1]
        self._recorder.add(matmul.activate, len(out), *arguments)

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        self._recorder.add(
            matmul.add_parts, len(out), *parted(parts), len(parts), *strided(out), out.shape[1]
        )

    def route(
        self,
        scores: Tensor,
        chosen: int,
        batch: Batch,
        *,
        among_all: bool = False,
        factors: Tensor | None = None,
    ) -> Routing:
        return self._recorder.route(
            experts.choose, scores, chosen, scores.shape[1], among_all, *optional(factors)
        )

    def combine(self, pairs: Tensor, routing: Routing, out: Tensor, *, add: bool = False) -> None:
        parts, (rows, chosen) = count_parts(out), routing.places.shape
        weighing = routing.places, routing.weights, chosen, add
        self._recorder.add(
            experts.combine, rows * parts, parts, *parted(pairs), out.shape[-1], *weighing, *parted(out)
        )

    def store_keys(
        self, qkv: Tensor, heads: Heads, rotary: Tensor | None, cache: PagedCache, layer: int, batch: Batch
    ) -> None:
        items = len(batch.blocks) * heads.keys
        shared = _attention_arguments(qkv, heads, rotary, cache, layer, batch)
        room = self._recorder.room(items * attention.padded_width(heads.width))
        self._recorder.add(attention.store_keys_and_values, items, *shared, room)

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
        if sight.stores:
            self.store_keys(qkv, heads, rotary, cache, layer, batch)
        shared = _attention_arguments(qkv, heads, rotary, cache, layer, batch)
        add, blocks, sinks = self._recorder.add, len(batch.blocks), optional(sight.sinks)
        items, seen = blocks * heads.keys, (sight.window, sight.length, *sinks)
        if batch.rows > _SPLIT_ATTENTION_ROWS or sight.length:
            add(attention.attend, items, *shared, blocks, 0, 0, *seen, *strided(out))
            return
        splits = 2 * self._recorder.team.size  # however many blocks there are, since all but one may be empty
        segments = math.ceil(cache.table.shape[1] * PAGE_TOKENS / attention.SEGMENT_TOKENS)
        row_heads = batch.rows * heads.queries
        partials = self._recorder.room(row_heads * segments * attention.partial_floats(heads.width))
        add(attention.attend, items * splits, *shared, blocks, splits, segments, *seen, partials, 0)
        folding = partials, segments, heads.queries, heads.width, batch.positions, sight.window, *sinks
        add(attention.fold_segments, row_heads, *folding, *strided(out))

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, out: Draws) -> None:
        self._recorder.add(
            sampling.sample,
            len(logits),
            *(*strided(logits), logits.shape[1], batch.sampled_rows, *batch.places),
            *(*strided(state.tokens), state.reals, state.wholes),
            *(state.bias, state.counts, state.stop_tokens, state.allowed),
            *(out.tokens, *strided(out.logprobs)),
        )


def _attention_arguments(
    qkv: Tensor, heads: Heads, rotary: Tensor | None, cache: PagedCache, layer: int, batch: Batch
) -> tuple[Tensor | int, ...]:
    assert heads.is_fp8 == (cache.scales is not None)
    return (
        *(*strided(qkv), heads.queries, heads.keys, heads.width, *optional(rotary)),
        *(*strided(cache.pages[:, layer]), *strided(cache.table), *optional(cache.scales)),
        *(*batch.places, batch.blocks),
    )


def _by_panels(values: Tensor | None) -> Tensor | None:
    return None if values is None else pad_rows(values.float(), PANEL).clone()
