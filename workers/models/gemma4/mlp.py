"""The second half of a layer: a dense MLP, any experts beside it, any per-layer input, and the layer's scalar."""

from torch import Tensor

from tf_actor.workers.kernels.interface import Batch
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.gemma4.inputs import InputMixer
from tf_actor.workers.models.gemma4.space import GemmaSpace
from tf_actor.workers.models.layers import read_swiglu


class GemmaMlp:
    def __init__(
        self, builder: Builder, space: GemmaSpace, index: int, name: str, mixer: InputMixer | None
    ) -> None:
        self._kernels, self._space, self._sums = builder.kernels, space, space.mlp_sums_of(index)
        self._before, self._after = (
            builder.gain(f"{name}.{side}_feedforward_layernorm") for side in ("pre", "post")
        )
        self._gate_up, self._down = read_swiglu(builder, self._sums, [f"{name}.mlp"], gating="gelu")
        self._experts, self._mixer = _Experts(builder, space, name) if space.experts else None, mixer
        self._scalar = float(builder.checkpoint.read(f"{name}.layer_scalar", 1))

    def __call__(self, batch: Batch) -> None:
        kernels, sums, rows, eps = self._kernels, self._sums, batch.rows, self._space.spec.norm_eps
        hidden, normed = self._space.hidden.whole[:rows], self._space.normed[:rows]
        kernels.rms_norm(hidden, self._before, eps, normed)
        self._gate_up(normed, sums.source.mine[:rows])
        self._down(sums.inputs(rows), sums.mine(rows))
        parts = self._experts(sums.gather(rows), batch) if self._experts else sums.gather(rows)
        kernels.norm_parts(parts, self._after, eps, hidden, scale=1.0 if self._mixer else self._scalar)
        if self._mixer:
            self._mixer(rows, self._scalar)


class _Experts:
    def __init__(self, builder: Builder, space: GemmaSpace, name: str) -> None:
        assert space.experts and space.both_mlps is not None
        hidden, count = space.spec.hidden_size, space.experts.spec.count
        self._kernels, self._space, self._own, self._both = (
            builder.kernels,
            space,
            space.experts,
            space.both_mlps,
        )
        self._before = builder.gain(f"{name}.pre_feedforward_layernorm_2")
        self._after_dense, self._after = (
            builder.gain(f"{name}.post_feedforward_layernorm_{at}") for at in (1, 2)
        )
        self._router_gain = builder.floats(f"{name}.router.scale", hidden) * hidden**-0.5
        self._router = builder.linear([whole(f"{name}.router.proj", count)], hidden, exact=True)
        self._factors = builder.floats(f"{name}.router.per_expert_scale", count)
        names = [f"{name}.experts.{expert}" for expert in range(count)]
        self._gate_up, self._down = read_swiglu(builder, self._own.sums, names, gating="gelu")

    def __call__(self, dense: Tensor, batch: Batch) -> Tensor:
        """Take the parts of the dense MLP's result. Return its sum with the experts', as one part."""
        kernels, own, rows, eps = self._kernels, self._own, batch.rows, self._space.spec.norm_eps
        hidden, normed, both = self._space.hidden.whole[:rows], self._space.normed[:rows], self._both[:rows]
        kernels.norm_parts(dense, self._after_dense, eps, both, add=False)
        kernels.rms_norm(hidden, self._router_gain, eps, normed)
        self._router(normed, own.scores[:rows])
        routing = kernels.route(own.scores[:rows], own.spec.chosen, batch, factors=self._factors)
        kernels.rms_norm(hidden, self._before, eps, normed)
        kernels.norm_parts(own.run(self._gate_up, self._down, normed, routing), self._after, eps, both)
        return both[None]
