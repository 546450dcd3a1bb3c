"""Linear layers in any of the formats that DeepSeek's checkpoints come in."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.workers.kernels.interface import Kernels, Routing, Weight
from tf_actor.workers.kernels.trellis import TrellisWeight, pack_trellises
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
        return _trellises(builder, [part], inputs)
    return Projection(builder.kernels, builder.linear([part], inputs, exact=exact))


def expert_projection(builder: Builder, parts: Sequence[Part], inputs: int) -> Projection:
    if any(builder.checkpoint.has_trellis(part.name) for part in parts):
        return _trellises(builder, parts, inputs)
    return Projection(builder.kernels, builder.experts([builder.matrix(part, inputs) for part in parts]))


def _trellises(builder: Builder, parts: Sequence[Part], inputs: int) -> Projection:
    stored = builder.load.spec.stored_format
    if stored is None or stored.encoding != "exl3":
        raise OperatorError(f"{parts[0].name} is stored in EXL3, which config.json does not declare.")
    matrices = [builder.checkpoint.read_trellis(part.name, part.outputs, inputs)[part.rows] for part in parts]
    return Projection(builder.kernels, pack_trellises(matrices, builder.kernels.device))
