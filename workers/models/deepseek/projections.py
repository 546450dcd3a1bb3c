"""Linear layers in any of the formats that DeepSeek's checkpoints come in."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.workers.formats.exl3 import Trellis, TrellisWeight, pack_trellises
from tf_actor.workers.kernels.interface import Kernels, Routing, Weight
from tf_actor.workers.models.builder import Builder, Part


@dataclass(frozen=True)
class Projection:
    kernels: Kernels
    weight: Weight | TrellisWeight

    def __call__(self, x: Tensor, out: Tensor, routing: Routing | None = None) -> None:
        if isinstance(self.weight, TrellisWeight):
            self.kernels.deepseek.linear(x, self.weight, out, routing)
        else:
            self.kernels.linear(x, self.weight, out, routing=routing)


def whole(name: str, outputs: int) -> Part:
    """For a layer that every rank computes in full."""
    return Part(name, outputs, range(outputs))


def projection(builder: Builder, part: Part, inputs: int, *, exact: bool = False) -> Projection:
    """`exact` exempts it from `--quantization`."""
    if builder.checkpoint.has_trellis(part.name):
        return _packed(builder, _trellises(builder, [part], inputs))
    return Projection(builder.kernels, builder.linear([part], inputs, exact=exact))


def stacked_projection(builder: Builder, layers: Sequence[Part], inputs: int, parts: int) -> Projection:
    """For each part in turn, a stored layer for each expert."""
    if any(builder.checkpoint.has_trellis(layer.name) for layer in layers):
        return _packed(builder, _trellises(builder, layers, inputs))
    return Projection(
        builder.kernels, builder.stacked([builder.matrix(layer, inputs) for layer in layers], parts)
    )


def summed_projection(builder: Builder, layers: Sequence[Part], inputs: int) -> Projection:
    """A stored layer for each expert, cut into the parts that are summed."""
    if any(builder.checkpoint.has_trellis(layer.name) for layer in layers):
        matrices = _trellises(builder, layers, inputs)
        return _packed(builder, [matrix.cut_inputs(own) for own in layers[0].summed for matrix in matrices])
    return Projection(builder.kernels, builder.summed(layers, inputs))


def _trellises(builder: Builder, layers: Sequence[Part], inputs: int) -> list[Trellis]:
    stored = builder.load.spec.stored_format
    if stored is None or stored.encoding != "exl3":
        raise OperatorError(f"{layers[0].name} is stored in EXL3, which config.json does not declare.")
    return [
        builder.checkpoint.read_trellis(layer.name, layer.outputs, inputs)[layer.rows] for layer in layers
    ]


def _packed(builder: Builder, matrices: Sequence[Trellis]) -> Projection:
    return Projection(builder.kernels, pack_trellises(matrices, builder.kernels.device))
