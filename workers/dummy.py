"""`--load-format dummy`: a checkpoint's tensors, made up on the device in the formats that its config declares."""

import math
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import DeepSeekSpec
from tf_actor.protocol.families.formats import Exl3, Format, Grouped, Plain
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.workers.formats.plain import AnyMatrix
from tf_actor.workers.formats.registry import record_of
from tf_actor.workers.noise import Noise

_LAYER = re.compile(r"(?:model\.(?:\w+_model\.)?)?layers\.(\d+)\.")
_ADDS_TO_RESIDUAL = re.compile(
    r"\b(o_proj|linear_attn\.out_proj|down_proj|wo_b|w2|engram\.wkv|modality_projection|merger\.linear_fc2)\b"
)
_MAKES_KEYS = re.compile(r"\b(k_proj|k_norm|kv_norm)\b")
_NEVER_QUANTISED = re.compile(
    r"(^|\.)(gate|router(\.proj)?|shared_expert_gate|in_proj_[ab]|weights_proj|embed(_tokens)?)$|\.(vision_model|visual|connector|markov_head)\."
)
_COMPRESSES = re.compile(r"\.compressor\.|\.indexer\.wk$")

_SHARP_KEYS = 3.0  # attention then picks a few keys; an even mean would send all rows to the same experts
_SMALL_BIAS = 0.1


class RandomWeights:
    """It has the methods of `Checkpoint`, which explains them."""

    def __init__(
        self, spec: ModelSpec, device: torch.device, on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        self._spec, self._on_progress = spec, on_progress
        self._noise, self._host_noise = Noise(device), Noise(torch.device("cpu"))
        self._layers_begun = 0

    def read(self, name: str, *shape: int) -> Tensor:
        """Vectors are tiny, and models rearrange them on the host."""
        self._note_progress(name)
        inputs = math.prod(shape[1:])
        noise = self._noise if len(shape) > 1 else self._host_noise
        return noise.uniform(name, *shape, spread=_spread_of(name, inputs, self._spec))

    def read_indexes(self, name: str, shape: tuple[int, ...], count: int) -> Tensor:
        """No row has an index twice."""
        *rows, columns = shape
        first = self._host_noise.octets(name, *rows, 4).view(torch.int32) % count
        return (first + torch.arange(columns, dtype=torch.int32) * (count // columns)) % count

    def format_of(self, layer: str) -> Format:
        """Choose the format that published checkpoints give a layer of this name."""
        spec, format = self._spec, self._spec.formats.of(layer)
        if _NEVER_QUANTISED.search(layer):
            return Plain()
        if not isinstance(format, Exl3):
            return Plain() if _COMPRESSES.search(layer) else format
        is_narrow = isinstance(spec, DeepSeekSpec) and spec.indexer.width % format.output_unit
        return Plain() if is_narrow and ".indexer." in layer and _COMPRESSES.search(layer) else format

    def read_matrix(self, layer: str, outputs: int, inputs: int) -> AnyMatrix:
        spread = _spread_of(layer, inputs, self._spec)
        return record_of(self.format_of(layer)).random(self._noise, layer, outputs, inputs, spread)

    def read_embedding(self, layer: str, tokens: int, width: int) -> Tensor:
        return self.read(f"{layer}.weight", tokens, width)

    def read_bias(self, layer: str, outputs: int) -> Tensor:
        return self.read(f"{layer}.bias", outputs)

    def read_cache_scales(self, attention: str, heads: int) -> Tensor:
        return torch.ones(heads, 2)

    def stacks_experts(self, name: str) -> bool:
        return not isinstance(self._spec.formats.of(name), Exl3 | Grouped)

    def read_stacked(self, name: str, experts: int, outputs: int, inputs: int) -> Sequence[AnyMatrix]:
        return [self.read_matrix(f"{name}.{expert}", outputs, inputs) for expert in range(experts)]

    def tied_layers(self, embedding: str, head: str) -> tuple[str, str]:
        return embedding, embedding if self.format_of(head) == Plain() else head

    def has_tensors_under(self, root: str) -> bool:
        return True

    def warn_of_unused(self) -> None:
        """No tensor is made unless it is read."""

    def _note_progress(self, name: str) -> None:
        """A layer counts once its first norm is read, since a few other tensors are read out of order."""
        layer = _LAYER.match(name) if "norm" in name else None
        if self._on_progress and layer and int(layer[1]) >= self._layers_begun:
            self._layers_begun = int(layer[1]) + 1
            self._on_progress(self._layers_begun, self._spec.layers)


def _spread_of(name: str, inputs: int, spec: ModelSpec) -> float:
    """The standard deviation of its values. A vector has one input.

    A product keeps its input's size, and all layers together add about an embedding's size to the residual.
    """
    of_update: float = (spec.hidden_size * spec.layers) ** -0.5
    if name.endswith("bias"):
        return _SMALL_BIAS * of_update
    size = of_update if _ADDS_TO_RESIDUAL.search(name) else _SHARP_KEYS if _MAKES_KEYS.search(name) else 1.0
    return float(size * inputs**-0.5)
