"""Gemma 4's shape. The heads of `ModelSpec` are those of its windowed layers."""

from msgspec import Struct
from msgspec.structs import asdict, replace

from tf_actor.protocol.families.rope import RopeScaling
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.families.state import Paged, StateGroup, Windowed


class HeadShape(Struct, frozen=True):
    """These fields of `ModelSpec` depend on the kind of layer."""

    key_heads: int
    head_width: int
    rope_theta: float
    rope_scaling: RopeScaling | None


class Gemma4Spec(ModelSpec, frozen=True, kw_only=True):
    global_heads: HeadShape
    keys_are_values: bool
    """Whether a global layer makes its keys and its values of one product."""
    storing_layers: int
    """So many layers, from the first, have keys and values. Later ones borrow those of the last of their kind."""
    doubles_mlp: bool
    """Whether a layer that borrows has an MLP of twice the width."""
    layer_input_width: int
    """If this is set, each layer takes an embedding of its own, of this width."""
    layer_input_tokens: int
    """The table of those has so many rows."""
    logit_cap: float | None

    @property
    def with_global_heads(self) -> "Gemma4Spec":
        return replace(self, **asdict(self.global_heads))

    def is_global(self, layer: int) -> bool:
        return layer not in self.windowed_layers

    def source_of(self, layer: int) -> int:
        """Return the layer whose keys and values this one attends to."""
        earlier = range(min(layer + 1, self.storing_layers))
        return max(each for each in earlier if self.is_global(each) == self.is_global(layer))

    def projections(self, layer: int) -> int:
        """How many of the query, key and value matrices it has, in that order."""
        if layer >= self.storing_layers:
            return 1
        return 2 if self.keys_are_values and self.is_global(layer) else 3

    def mlp_width(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.doubles_mlp and layer >= self.storing_layers else 1)

    @property
    def depth_shares(self) -> tuple[float, ...]:
        return tuple(float(self.is_global(layer)) for layer in range(self.layers))

    @property
    def state_groups(self) -> tuple[StateGroup, ...]:
        full = Paged(tuple(filter(self.is_global, range(self.storing_layers))))
        windowed = tuple(layer for layer in self.windowed_layers if layer < self.storing_layers)
        return (full, Windowed(windowed, self.window)) if windowed else (full,)
