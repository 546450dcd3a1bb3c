"""Qwen3's mixture of experts, which stores each expert as three linear layers."""

from collections.abc import Callable

from tf_actor.workers.kernels.interface import Batch
from tf_actor.workers.kernels.quantised import Matrix
from tf_actor.workers.models.builder import Builder, SharedBuffer
from tf_actor.workers.models.layers import ExpertMlp
from tf_actor.workers.models.llama import Llama


class Qwen3Moe(Llama):
    def _make_mlp(self, builder: Builder, index: int, norm: str, prefix: str) -> Callable[[Batch], None]:
        spec, space, experts = builder.load.spec, self._space, self._space.experts
        if not (experts and spec.has_experts(index)):
            return super()._make_mlp(builder, index, norm, prefix)

        def matrices(name: str, target: SharedBuffer, inputs: int) -> list[Matrix]:
            names = (f"{prefix}.experts.{expert}.{name}" for expert in range(experts.spec.count))
            return [builder.matrix(target.part(each), inputs) for each in names]

        gates, ups = (
            matrices(name, experts.activated, spec.hidden_size) for name in ("gate_proj", "up_proj")
        )
        down = builder.experts(matrices("down_proj", space.hidden, experts.spec.width))
        return ExpertMlp(builder, space, norm, f"{prefix}.gate", builder.gated_experts(gates, ups), down)
