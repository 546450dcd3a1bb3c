"""The decoder: a Llama whose layers are Gated DeltaNet or gated attention."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tf_actor.protocol.families.qwen3_5.shape import Qwen35Spec
from tf_actor.protocol.families.state import Recurrent, StateGroup
from tf_actor.workers.checkpoint import nested_naming
from tf_actor.workers.kernels.interface import Batch, Kernels
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.layers import GatedMlp, Workspace
from tf_actor.workers.models.llama import FirstHalf, Llama
from tf_actor.workers.models.qwen3_5.attention import AttentionSpace, GatedAttention
from tf_actor.workers.models.qwen3_5.coordinates import Coordinates
from tf_actor.workers.models.qwen3_5.delta_net import DeltaNet, DeltaSpace
from tf_actor.workers.models.qwen3_5.experts import ExpertSpace, ExpertsWithShared


class CentredBuilder(Builder):
    def gain(self, name: str) -> Tensor:
        """The stored gains are centred on zero."""
        return 1 + super().gain(name)


class QwenSpace(Workspace):
    def __init__(self, builder: Builder, coordinates: Coordinates) -> None:
        super().__init__(builder)
        spec = builder.load.spec
        assert isinstance(spec, Qwen35Spec)
        self.recurrent_layers = spec.recurrent_layers
        self.for_attention = AttentionSpace(builder, spec, self, coordinates.of_rows)
        self.for_delta_net = DeltaSpace(builder, spec.delta)
        self.for_experts = ExpertSpace(builder, self, self.experts) if self.experts else None


def make_layer(
    builder: Builder, space: QwenSpace, index: int, name: str
) -> tuple[FirstHalf, Callable[[Batch], None]]:
    norm, mlp_names = f"{name}.input_layernorm", (f"{name}.post_attention_layernorm", f"{name}.mlp")
    first_half = (
        DeltaNet(builder, space, space.for_delta_net, norm, f"{name}.linear_attn")
        if index in space.recurrent_layers
        else GatedAttention(builder, space, space.for_attention, norm, f"{name}.self_attn")
    )
    if own := space.for_experts:
        return first_half, ExpertsWithShared(builder, space, own, *mlp_names)
    return first_half, GatedMlp(builder, space, *mlp_names)


class Qwen35(Llama):
    naming = nested_naming(
        r"^mtp\.", r"^model\.visual\.", renames=[(r"^(model\.language_model\.)?visual\.", "model.visual.")]
    )
    inputs: Coordinates
    _space: QwenSpace

    def __init__(self, builder: Builder) -> None:
        self.inputs = Coordinates(builder)
        super().__init__(CentredBuilder(**vars(builder)))

    def _make_space(self, builder: Builder) -> Workspace:
        return QwenSpace(builder, self.inputs)

    def _make_layer(
        self, builder: Builder, index: int, name: str
    ) -> tuple[FirstHalf, Callable[[Batch], None]]:
        return make_layer(builder, self._space, index, name)

    def carried(self) -> Sequence[Tensor]:
        return *super().carried(), self.inputs.of_rows

    def page_bytes(self, kernels: Kernels, group: StateGroup) -> int:
        if isinstance(group, Recurrent):
            return len(group.layers) * self._space.for_delta_net.heads.state_bytes
        return super().page_bytes(kernels, group)

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        if isinstance(group, Recurrent):
            pages = kernels.make_raw_pages(count, self.page_bytes(kernels, group))
            return pages.view(torch.float32).view(count, len(group.layers), -1)
        return super().make_pages(kernels, group, count)
