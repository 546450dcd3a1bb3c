"""SmolLM3, in which some layers have no rotary positions."""

from torch import Tensor

from tf_actor.protocol.families.smollm3 import SmolLm3Spec
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.llama import Llama
from tf_actor.workers.models.rotary import no_rotation


class SmolLm3(Llama):
    def __init__(self, builder: Builder) -> None:
        spec = builder.load.spec
        assert isinstance(spec, SmolLm3Spec)
        self._unrotated_layers = spec.unrotated_layers
        self._no_rotation = no_rotation(builder.load.context, spec.head_width, builder.kernels.device)
        super().__init__(builder)

    def _rotary_of(self, builder: Builder, index: int) -> Tensor:
        return self._no_rotation if index in self._unrotated_layers else super()._rotary_of(builder, index)
