"""SmolLM3, in which some layers have no rotary positions."""

from torch import Tensor

from tf_actor.protocol.families.smollm3 import SmolLm3Spec
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.llama import Llama


class SmolLm3(Llama):
    def _rotary_of(self, builder: Builder, index: int) -> Tensor | None:
        spec = builder.load.spec
        assert isinstance(spec, SmolLm3Spec)
        return None if index in spec.unrotated_layers else super()._rotary_of(builder, index)
