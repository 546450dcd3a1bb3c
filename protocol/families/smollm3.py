"""SmolLM3's config. It is a Llama in which some layers have no rotary positions."""

from typing import Annotated, Literal

from msgspec import Meta

from tf_actor.protocol.families.fields import Amount, Count, LayerCount
from tf_actor.protocol.families.llama import LayerTypes, Llama, with_window
from tf_actor.protocol.families.spec import MAX_VOCABULARY, ModelSpec


class SmolLm3Spec(ModelSpec, frozen=True, kw_only=True):
    unrotated_layers: tuple[int, ...]


class SmolLm3(Llama, kw_only=True):
    vocab_size: Annotated[int, Meta(ge=1, le=MAX_VOCABULARY)] = 128_256
    hidden_size: Count = 2048
    intermediate_size: Count = 11_008
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32_768
    rope_theta: Amount = 2e6
    tie_word_embeddings: bool = True
    no_rope_layers: list[Literal[0, 1]] | None = None
    """Despite the name, 1 marks a layer that has rotary positions."""
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    layer_types: LayerTypes | None = None
    max_window_layers: int | None = None
    """The published config has it, but transformers does not read it."""

    def describe(self) -> ModelSpec:
        unrotated, types = self._unrotated_layers(), self.layer_types
        window = self.sliding_window if self.use_sliding_window else None
        if window and types is None:
            layers = range(self.num_hidden_layers)
            types = ["sliding_attention" if layer in unrotated else "full_attention" for layer in layers]
        spec = with_window(super().describe(), window, types, by_default=range(0))
        return SmolLm3Spec.extending(spec, unrotated_layers=unrotated)

    def _unrotated_layers(self) -> tuple[int, ...]:
        count, rotates = self.num_hidden_layers, self.no_rope_layers
        if rotates is None:
            return tuple(range(self.no_rope_layer_interval - 1, count, self.no_rope_layer_interval))
        if len(rotates) < count:
            raise ValueError(f"no_rope_layers names {len(rotates)} layers, but there are {count}")
        return tuple(layer for layer in range(count) if not rotates[layer])
