"""The small models' per-layer inputs: a second embedding, of which each layer mixes its own part into the residual."""

from torch import Tensor

from tf_actor.workers.kernels.interface import Batch
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.gemma4.space import GemmaSpace

_MEAN = 2**-0.5
"""The sum of the two terms is multiplied by this."""


class LayerInputs:
    """All layers' inputs are made with the embedding, and go through the layers beside it."""

    def __init__(self, builder: Builder, space: GemmaSpace) -> None:
        spec, self._kernels, self._space = space.spec, builder.kernels, space
        width, root = spec.layer_input_width, spec.root
        self.values, self._looked_up = (builder.shared(builder.buffer(spec.layers * width)) for _ in range(2))
        self.gates, self.gated = builder.buffer(width), builder.buffer(width)
        table = builder.checkpoint.read_embedding(
            f"{root}.embed_tokens_per_layer", spec.layer_input_tokens, spec.layers * width
        )
        self._table = self._kernels.pack(table[:, self.values.columns.start : self.values.columns.stop])
        projection = self.values.part(f"{root}.per_layer_model_projection")
        self._project = builder.linear([projection], spec.hidden_size, exact=True)
        gain = builder.floats(f"{root}.per_layer_projection_norm.weight", width)
        self._gains = (gain * _MEAN).repeat(spec.layers, 1)
        # The projection is meant to be divided by the root of its inputs, which the norm undoes but for its epsilon.
        self._eps = spec.norm_eps * spec.hidden_size

    def embed(self, tokens: Tensor, batch: Batch) -> None:
        kernels, space, rows = self._kernels, self._space, batch.rows
        self._project(space.hidden.whole[:rows], self.values.mine[:rows])
        kernels.norm_heads(values := self.values.gather(rows), self._gains, self._eps)
        kernels.embed(self._table, tokens, batch, self._looked_up.mine[:rows])
        kernels.rescale(looked_up := self._looked_up.gather(rows), space.spec.layer_input_width**0.5 * _MEAN)
        kernels.add_parts(looked_up[None], values)


class InputMixer:
    """One layer's block for its input. It is so small that every rank computes all of it."""

    def __init__(
        self, builder: Builder, space: GemmaSpace, inputs: LayerInputs, index: int, name: str
    ) -> None:
        hidden, width = space.spec.hidden_size, space.spec.layer_input_width
        self._kernels, self._space, self._inputs = builder.kernels, space, inputs
        self._own = inputs.values.whole[:, index * width : (index + 1) * width]
        self._gate = builder.linear([whole(f"{name}.per_layer_input_gate", width)], hidden, exact=True)
        self._project = builder.linear([whole(f"{name}.per_layer_projection", hidden)], width, exact=True)
        self._after = builder.gain(f"{name}.post_per_layer_input_norm")

    def __call__(self, rows: int, scale: float) -> None:
        hidden, result = self._space.hidden.whole[:rows], self._space.normed[:rows]
        gates, gated = self._inputs.gates[:rows], self._inputs.gated[:rows]
        self._gate(hidden, gates)
        self._kernels.gate(gates, self._own[:rows], "gelu", gated)
        self._project(gated, result)
        self._kernels.norm_parts(result[None], self._after, self._space.spec.norm_eps, hidden, scale=scale)
