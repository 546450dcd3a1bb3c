"""`HybridKernels` in Triton. Each kernel has one tiling, whatever the batch."""

import torch
from torch import Tensor

from tf_actor.protocol.families.delta import STRIP, DeltaHeads
from tf_actor.workers.kernels.cuda import delta
from tf_actor.workers.kernels.cuda.dispatch import Dispatcher, widths
from tf_actor.workers.kernels.cuda.heads import gate, rotate
from tf_actor.workers.kernels.cuda.tiles import cdiv, next_power_of_2
from tf_actor.workers.kernels.hybrid import DeltaRule, HybridKernels, Rotation
from tf_actor.workers.kernels.interface import Batch, Heads, PagedCache, parted, strided

_TILE_VALUES = 1024
_PREPARING_TILE = 8
_RECURRING = {"PIECE": 16, "COLUMNS": 16, "STAGES": 3, "num_warps": 1}


class CudaHybridKernels(HybridKernels):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._launch, self._empty = dispatcher.launch, dispatcher.empty

    def delta_rule(
        self, x: Tensor, rule: DeltaRule, cache: PagedCache, layer: int, batch: Batch, out: Tensor
    ) -> None:
        assert batch.runs is not None
        heads, runs, kept, states = rule.heads, len(batch.runs), rule.guesses.shape[1], cache.pages[:, layer]
        shape = _shape(heads)
        steps = self._empty(batch.rows + runs * kept, shape["STEP_FLOATS"], dtype=torch.float32)
        places = *strided(cache.table), steps
        spans = cdiv(batch.rows, delta.SPAN.value) if batch.reach else 1
        self._launch(
            delta.prepare,
            (runs, 2 * heads.keys + heads.values, spans),
            *(batch.runs, *strided(states[:, heads.matrix_floats :]), *places),
            *(*strided(x), rule.guesses, rule.taps, rule.rates, rule.biases, kept, heads.taps),
            **shape,
            PADDED=widths(max(heads.key_width, heads.value_width))["PADDED"],
            TILE=max(_PREPARING_TILE, next_power_of_2(heads.taps)),
        )
        self._launch(
            delta.recur,
            (cdiv(heads.value_width, _RECURRING["COLUMNS"]), heads.values, runs),
            *(batch.runs, *strided(states), *places, *strided(out)),
            **shape,
            **_RECURRING,
        )

    def gate_heads(self, x: Tensor, gates: Tensor, gain: Tensor | None = None, eps: float = 0.0) -> None:
        (heads, rows, gate_width), tiling = gates.shape, _tiling(x.shape[1] // len(gates))
        arguments = *strided(x), heads, *parted(gates), gain, eps, gate_width
        self._launch(gate, (rows, cdiv(heads, tiling["TILE"])), *arguments, **tiling)

    def rotate_heads(
        self, x: Tensor, heads: Heads, gains: Tensor, eps: float, rotation: Rotation, out: Tensor
    ) -> None:
        tiling, norming = _tiling(heads.width), (*strided(x), heads.queries, heads.keys, gains, eps)
        grid = len(x), cdiv(heads.queries + 2 * heads.keys, tiling["TILE"])
        turning = rotation.table, rotation.axes, *strided(rotation.coordinates)
        self._launch(rotate, grid, *norming, *turning, *strided(out), len(rotation.axes), **tiling)


def _shape(heads: DeltaHeads) -> dict[str, int]:
    return {
        "KEYS": heads.keys,
        "VALUES": heads.values,
        "KEY_WIDTH": heads.key_width,
        "VALUE_WIDTH": heads.value_width,
        "STEP_FLOATS": cdiv(heads.inputs, STRIP) * STRIP,
    }


def _tiling(width: int) -> dict[str, int]:
    return widths(width) | {"TILE": max(1, _TILE_VALUES // widths(width)["PADDED"])}
