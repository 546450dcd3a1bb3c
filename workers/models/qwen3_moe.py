"""Qwen3's mixture of experts, which stores each expert as three linear layers."""

from collections.abc import Callable

from tf_actor.workers.kernels.interface import Batch
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.layers import ExpertMlp, read_swiglu
from tf_actor.workers.models.llama import Llama


class Qwen3Moe(Llama):
    def _make_mlp(self, builder: Builder, index: int, norm: str, prefix: str) -> Callable[[Batch], None]:
        spec, space, experts = builder.load.spec, self._space, self._space.experts
        if not (experts and spec.has_experts(index)):
            return super()._make_mlp(builder, index, norm, prefix)

        names = [f"{prefix}.experts.{expert}" for expert in range(experts.spec.count)]
        return ExpertMlp(builder, space, norm, f"{prefix}.gate", *read_swiglu(builder, experts.sums, names))
