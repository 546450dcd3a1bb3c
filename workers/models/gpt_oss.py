"""gpt-oss, which stores a layer's experts as one tensor, in which gate and up outputs alternate.

Most quantisers save each expert as three linear layers instead.
"""

from collections.abc import Callable

from tf_actor.workers.kernels.interface import Batch, Clamp
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.layers import ExpertMlp, ExpertWorkspace, read_swiglu
from tf_actor.workers.models.llama import Llama
from tf_actor.workers.models.products import Product


class GptOss(Llama):
    def _make_mlp(self, builder: Builder, index: int, norm: str, prefix: str) -> Callable[[Batch], None]:
        experts, name = self._space.experts, f"{prefix}.experts"
        assert experts and experts.spec.clamp
        clamp = Clamp(*experts.spec.clamp, offset=1)
        if builder.checkpoint.stacks_experts(f"{name}.gate_up_proj"):
            products = (
                _gate_up(builder, experts, f"{name}.gate_up_proj", clamp),
                _down(builder, experts, f"{name}.down_proj"),
            )
        else:
            names = [f"{name}.{expert}" for expert in range(experts.spec.count)]
            products = read_swiglu(builder, experts.sums, names, biased=True, gating=clamp)
        return ExpertMlp(builder, self._space, norm, f"{prefix}.router", *products)


def _gate_up(builder: Builder, experts: ExpertWorkspace, name: str, clamp: Clamp) -> Product:
    count, outputs, own = experts.spec.count, 2 * experts.spec.width, experts.activated.columns
    matrices = builder.checkpoint.read_stacked(name, count, outputs, builder.load.spec.hidden_size)
    biases = builder.checkpoint.read(f"{name}_bias", count, outputs)
    halves = [slice(2 * own.start + half, 2 * own.stop, 2) for half in (0, 1)]
    own_biases = [bias[rows] for rows in halves for bias in biases]
    return builder.gated(
        [each[rows] for rows in halves for each in matrices], experts.activated, own_biases, clamp
    )


def _down(builder: Builder, experts: ExpertWorkspace, name: str) -> Product:
    count, outputs, sums = experts.spec.count, builder.load.spec.hidden_size, experts.sums
    matrices = builder.checkpoint.read_stacked(name, count, outputs, experts.spec.width)
    biases, rows = (
        builder.checkpoint.read(f"{name}_bias", count, outputs),
        slice(sums.columns.start, sums.columns.stop),
    )
    return builder.in_parts([matrix[rows] for matrix in matrices], sums.own_parts, [*biases[:, rows]])
