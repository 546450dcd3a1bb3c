"""`HybridKernels` on a CPU."""

from torch import Tensor

from tf_actor.workers.kernels.cpu import delta
from tf_actor.workers.kernels.cpu.heads import gate, rotate
from tf_actor.workers.kernels.cpu.recorder import Recorder, bits, optional
from tf_actor.workers.kernels.hybrid import DeltaRule, HybridKernels, Rotation
from tf_actor.workers.kernels.interface import Batch, Heads, PagedCache, parted, strided


class CpuHybridKernels(HybridKernels):
    def __init__(self, recorder: Recorder) -> None:
        self._add, self._room = recorder.add, recorder.room

    def delta_rule(
        self, x: Tensor, rule: DeltaRule, cache: PagedCache, layer: int, batch: Batch, out: Tensor
    ) -> None:
        assert batch.runs is not None
        heads, runs, kept, states = rule.heads, len(batch.runs), rule.guesses.shape[1], cache.pages[:, layer]
        shape = batch.runs, heads.keys, heads.values, heads.key_width, heads.value_width
        places = *strided(cache.table), self._room((batch.rows + runs * kept) * heads.inputs)
        inputs = *strided(x), rule.guesses, kept, rule.taps, heads.taps, rule.rates, rule.biases
        latest = strided(states[:, heads.matrix_floats :])
        self._add(delta.prepare, runs * (2 * heads.keys + heads.values), *shape, *latest, *places, *inputs)
        self._add(
            delta.recur, runs * heads.values * heads.strips, *shape, *strided(states), *places, *strided(out)
        )

    def gate_heads(self, x: Tensor, gates: Tensor, gain: Tensor | None = None, eps: float = 0.0) -> None:
        shape, opening = (len(gates), x.shape[1] // len(gates)), (*parted(gates), gates.shape[2])
        self._add(gate, len(x), *strided(x), *shape, *opening, *optional(gain), bits(eps))

    def rotate_heads(
        self, x: Tensor, heads: Heads, gains: Tensor, eps: float, rotation: Rotation, out: Tensor
    ) -> None:
        norming = heads.queries, heads.keys, heads.width, gains, bits(eps)
        turning = rotation.table, rotation.axes, len(rotation.axes), *strided(rotation.coordinates)
        self._add(rotate, len(x), *strided(x), *norming, *turning, *strided(out))
