"""Reading a checkpoint's tensors, each checked against its config."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.shape import TRELLIS_BLOCK
from tf_actor.protocol.families.spec import MXFP4_GROUP, StoredFormat
from tf_actor.workers.checkpoint_files import Renames, TensorFiles
from tf_actor.workers.formats.exl3 import MULTIPLIER, TILE, Trellis
from tf_actor.workers.formats.quantised import GROUP_UNIT, Encoding, Matrix, Quantised

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FP8, _EXPONENT = torch.float8_e4m3fn, torch.float8_e8m0fnu
# Rotary tables, which we compute, and the scales of activations and of the cache, which we do not round.
_NEEDLESS = r"\.(inv_freq|input_scale(_ub)?|(activation|[kv]|kv)_scale)$"


class Weights(Protocol):
    """Where a model's tensors come from. Each comes whole, on any device. `Checkpoint` explains the methods."""

    def read(self, name: str, *shape: int) -> Tensor: ...

    def read_indexes(self, name: str, shape: tuple[int, ...], count: int) -> Tensor: ...

    def read_matrix(self, layer: str, outputs: int, inputs: int, format: StoredFormat | None) -> Matrix: ...

    def has_trellis(self, layer: str) -> bool: ...

    def read_trellis(self, layer: str, outputs: int, inputs: int) -> Trellis: ...

    def read_mxfp4(self, name: str, experts: int, outputs: int, inputs: int) -> list[Matrix]: ...

    def tied_layers(self, embedding: str, head: str) -> tuple[str, str]: ...

    def unused(self) -> list[str]: ...


class Naming(NamedTuple):
    """How a family's stored tensors differ from those that its model reads."""

    renames: Renames = ()
    skipped: tuple[str, ...] = ()
    """Patterns of the tensors that it leaves unread on purpose."""


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        on_progress: Callable[[int, int], None] | None = None,
        *,
        naming: Naming = Naming(),  # noqa: B008
        streamed: bool = False,
    ) -> None:
        self._files = TensorFiles(folder, naming.renames, on_progress, streamed)
        self._skipped = re.compile("|".join((_NEEDLESS, *naming.skipped)))

    def tied_layers(self, embedding: str, head: str) -> tuple[str, str]:
        """The layers to read for these two, where the config ties them.

        As in transformers, either stands for both, and a head that was trained apart is used.
        """
        names = f"{embedding}.weight", f"{head}.weight"
        if names[0] not in self._files and names[1] in self._files:
            return head, head
        if names[1] not in self._files:
            return embedding, head if self.has_trellis(head) else embedding
        table, matrix = map(self._files.read, names)
        return embedding, embedding if table.dtype == matrix.dtype and torch.equal(table, matrix) else head

    def unused(self) -> list[str]:
        """The tensors that have not been read, and might have been meant to be."""
        return sorted(name for name in self._files.unread if not self._skipped.search(name))

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor at its stored precision. It may map its file, so whoever keeps it copies it."""
        return _checked(name, self._files.read(name), shape, _DTYPES)

    def read_indexes(self, name: str, shape: tuple[int, ...], count: int) -> Tensor:
        """Whole numbers, each of which picks one of `count` things."""
        indexes = _checked(name, self._files.read(name), shape, (torch.int32, torch.int64))
        if not 0 <= indexes.min() <= indexes.max() < count:
            raise OperatorError(f"{name} holds an index outside 0 to {count - 1}.")
        return indexes

    def read_matrix(self, layer: str, outputs: int, inputs: int, format: StoredFormat | None) -> Matrix:
        """A linear layer's weight, which stays in FP8 or FP4 if it is stored so."""
        name, is_fp8 = f"{layer}.weight", format is not None and format.encoding == "fp8"
        weight = self._files.read(name)
        if format and format.fp4_experts and weight.dtype in (torch.int8, torch.uint8):
            codes = _checked(name, weight.view(torch.uint8), (outputs, inputs // 2), (torch.uint8,))
            name, shape = f"{layer}.scale", (outputs, inputs // MXFP4_GROUP)
            exponents = _checked(name, self._files.read(name), shape, (_EXPONENT,)).view(torch.uint8)
            return Quantised(codes, exponents, MXFP4_GROUP, Encoding.MXFP4)
        _checked(name, weight, (outputs, inputs), (*_DTYPES, _FP8) if is_fp8 else _DTYPES)
        return self._with_scales(layer, weight, format) if format and weight.dtype == _FP8 else weight

    def _with_scales(self, layer: str, weight: Tensor, format: StoredFormat) -> Quantised:
        # Despite its name, the first is what codes are multiplied by too.
        names = [f"{layer}.{name}" for name in ("weight_scale_inv", "scale", "weight_scale")]
        name = next((name for name in names if name in self._files), names[-1])
        stored, (outputs, inputs) = self._files.read(name), weight.shape
        rows, group = fp8_block(format, outputs if stored.numel() == 1 else 1, inputs)
        stored = stored.reshape(-1, 1) if stored.dim() < 2 else stored
        scales = _checked(
            name, stored, (-(-outputs // rows), -(-inputs // group)), (*_DTYPES, _EXPONENT)
        ).float()
        return Quantised(
            weight.view(torch.uint8), scales.repeat_interleave(rows, dim=0)[:outputs], group, Encoding.FP8
        )

    def has_trellis(self, layer: str) -> bool:
        return f"{layer}.trellis" in self._files

    def read_trellis(self, layer: str, outputs: int, inputs: int) -> Trellis:
        """An EXL3 matrix. Its bits are its own: they are told by its shape."""
        check_trellis_sides(layer, outputs, inputs)
        if f"{layer}.bias" in self._files:
            raise OperatorError(f"{layer} has a bias, which is not supported in EXL3.")
        marker = (
            self._files.read(f"{layer}.mul1").flatten().tolist() if f"{layer}.mul1" in self._files else []
        )
        if [value % 2**32 for value in marker] != [MULTIPLIER]:
            raise OperatorError(f"{layer} does not use EXL3's mul1 codebook, the only one that is supported.")
        tiles = self._files.read(name := f"{layer}.trellis")
        bits = tiles.numel() * 16 / (outputs * inputs)
        _checked(name, tiles, (inputs // TILE, outputs // TILE, *tiles.shape[-1:]), (torch.int16,))
        if bits not in range(1, 9):
            raise OperatorError(
                f"{name} has {bits:g} bits a weight. Whole numbers from 1 to 8 are supported."
            )
        scales = (
            _checked(name, self._files.read(name), (size,), (torch.float16,))
            for name, size in ((f"{layer}.suh", inputs), (f"{layer}.svh", outputs))
        )
        return Trellis(tiles, *scales)

    def read_mxfp4(self, name: str, experts: int, outputs: int, inputs: int) -> list[Matrix]:
        """Each expert's matrix."""
        shape = experts, outputs, inputs // MXFP4_GROUP
        blocks, scales = f"{name}_blocks", f"{name}_scales"
        codes = _checked(
            blocks, self._files.read(blocks), (*shape, MXFP4_GROUP // 2), (torch.uint8,)
        ).flatten(2)
        exponents = _checked(scales, self._files.read(scales), shape, (torch.uint8,))
        return [
            Quantised(codes[expert], exponents[expert], MXFP4_GROUP, Encoding.MXFP4)
            for expert in range(experts)
        ]


def fp8_block(format: StoredFormat, outputs: int, inputs: int) -> tuple[int, int]:
    """The outputs and inputs that share a scale: the format's own block, or else all of these."""
    return format.block or (outputs, -(-inputs // GROUP_UNIT) * GROUP_UNIT)


def check_trellis_sides(layer: str, outputs: int, inputs: int) -> None:
    if outputs % TRELLIS_BLOCK or inputs % TRELLIS_BLOCK:
        raise OperatorError(f"{layer} is {outputs} by {inputs}, which EXL3 pads. That is not supported.")


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if tensor.shape != shape:
        raise OperatorError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}.")
    if tensor.dtype not in dtypes:
        raise OperatorError(f"{name} is stored as {tensor.dtype}, which is not supported.")
    return tensor
