"""gpt-oss, which stores a layer's experts as one tensor, in which gate and up outputs alternate."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from tf_actor.workers.formats.plain import AnyMatrix
from tf_actor.workers.kernels.interface import Batch, Clamp
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.layers import ExpertMlp
from tf_actor.workers.models.llama import Llama


class GptOss(Llama):
    def _make_mlp(self, builder: Builder, index: int, norm: str, prefix: str) -> Callable[[Batch], None]:
        space, experts, hidden = self._space, self._space.experts, builder.load.spec.hidden_size
        assert experts and experts.spec.clamp
        count, width, own = experts.spec.count, experts.spec.width, experts.activated.columns

        matrices, biases = _read(builder, f"{prefix}.experts.gate_up_proj", count, 2 * width, hidden)
        gate, up = (slice(2 * own.start + half, 2 * own.stop, 2) for half in (0, 1))
        gates, ups = ([matrix[rows] for matrix in matrices] for rows in (gate, up))
        gate_up = builder.gated_experts(gates, ups, (biases[:, gate], biases[:, up]))

        matrices, biases = _read(builder, f"{prefix}.experts.down_proj", count, hidden, width)
        rows = slice(experts.sums.columns.start, experts.sums.columns.stop)
        down = builder.in_parts(
            [matrix[rows] for matrix in matrices], experts.sums.own_parts, [*biases[:, rows]]
        )
        return ExpertMlp(
            builder, space, norm, f"{prefix}.router", replace(gate_up, clamp=Clamp(*experts.spec.clamp)), down
        )


def _read(
    builder: Builder, name: str, experts: int, outputs: int, inputs: int
) -> tuple[Sequence[AnyMatrix], Tensor]:
    """Each expert's matrix, and their biases. Only the form that is not quantised is stored transposed."""
    biases = builder.checkpoint.read(f"{name}_bias", experts, outputs)
    if builder.load.spec.formats.quantised:
        return builder.checkpoint.read_stacked_mxfp4(name, experts, outputs, inputs), biases
    return [*builder.checkpoint.read(name, experts, inputs, outputs).mT], biases
