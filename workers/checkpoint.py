"""Reading a checkpoint's tensors, each checked against its config."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import (
    DECODER_ROOTS,
    NESTED_ROOT,
    Exl3,
    Format,
    Grouped,
    Plain,
    StoredFormats,
)
from tf_actor.workers.checkpoint_files import FLOATS, Renames, TensorFiles
from tf_actor.workers.formats import exl3, mxfp4
from tf_actor.workers.formats.plain import AnyMatrix
from tf_actor.workers.formats.registry import record_of

log = logging.getLogger(__name__)

_NAMED_TENSORS = 5
# We compute the rotary tables, and round no activations as a checkpoint would. Only an FP8 cache reads its scales.
_NEEDLESS = (
    r"[._](inv_freq|input_(scale(_ub)?|global_scale|zero_point)|weight_shape)$"
    r"|\.((activation|[qkv]|kv|prob|output)_scale|[qkv]_(bias|zero_point))$"
)
_PACKED = "trellis", "qweight", "weight_packed"
_NOT_APPLIED = "pre_quant_scale", "svdquant_lora_a", "su", "sv"
"""A layer with one of these tensors would compute something else without it."""


class Naming(NamedTuple):
    """How a family's stored tensors differ from those that its model reads."""

    renames: Renames = ()
    skipped: tuple[str, ...] = ()
    """The model leaves the tensors that match these patterns unread on purpose."""


def nested_naming(*skipped: str, renames: Renames = ()) -> Naming:
    """Find a decoder under `NESTED_ROOT`, whether it was saved inside a larger model or by itself."""
    roots = "|".join(map(re.escape, DECODER_ROOTS))
    decoder = rf"^({roots})\.(?=layers\.|embed_tokens|norm\.|per_layer_)", f"{NESTED_ROOT}."
    return Naming((decoder, (r"^language_model\.(?=lm_head\.)", ""), *renames), skipped)


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        formats: StoredFormats,
        naming: Naming,
        on_progress: Callable[[int, int], None] | None,
        streamed: bool,
    ) -> None:
        self._files = TensorFiles(folder, naming.renames, on_progress, streamed)
        self._formats, self._records = formats, [record_of(format) for format in formats.quantised]
        self._skipped = re.compile("|".join((_NEEDLESS, *naming.skipped)))

    def tied_layers(self, embedding: str, head: str) -> tuple[str, str]:
        """The layers to read for these two, where the config ties them.

        As in transformers, either stands for both, and a head that was trained apart is used.
        """
        names = f"{embedding}.weight", f"{head}.weight"
        if names[0] not in self._files and names[1] in self._files:
            return head, head
        if self.format_of(head) != Plain():
            return embedding, head
        if names[1] not in self._files:
            return embedding, embedding
        table, matrix = map(self._files.read, names)
        return embedding, embedding if table.dtype == matrix.dtype and torch.equal(table, matrix) else head

    def has_tensors_under(self, root: str) -> bool:
        return any(name.startswith(f"{root}.") for name in self._files.unread)

    def warn_of_unused(self) -> None:
        """Name the tensors that the finished model has not read, and might have been meant to."""
        if unused := sorted(name for name in self._files.unread if not self._skipped.search(name)):
            log.warning(
                "The model that config.json describes does not use %d of the checkpoint's tensors: %s%s.",
                len(unused),
                ", ".join(map(ascii, unused[:_NAMED_TENSORS])),
                " and others" if len(unused) > _NAMED_TENSORS else "",
            )

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor at its stored precision. It may map its file, so whoever keeps it copies it."""
        return self._files.read_checked(name, shape, FLOATS)

    def read_indexes(self, name: str, shape: tuple[int, ...], count: int) -> Tensor:
        """Whole numbers, each of which picks one of `count` things."""
        indexes = self._files.read_checked(name, shape, (torch.int32, torch.int64))
        if not 0 <= indexes.min() <= indexes.max() < count:
            raise OperatorError(f"{name} holds an index outside 0 to {count - 1}.")
        return indexes

    def format_of(self, layer: str) -> Format:
        """Checkpoints mix formats, so each layer's own tensors choose among those that the config declares."""
        holding = [record.declared for record in self._records if record.holds(self._files, layer)]
        if len(holding) > 1 and (declared := self._formats.of(layer)) in holding:
            return declared
        return holding[0] if holding else Plain()

    def read_matrix(self, layer: str, outputs: int, inputs: int) -> AnyMatrix:
        """Read a linear layer's weight, which stays quantised if it is stored so."""
        if fused := self._files.fused_expert(layer):
            whole, half = fused
            if half is None:
                return self.read_matrix(whole, outputs, inputs)
            return self.read_matrix(whole, 2 * outputs, inputs)[half * outputs : (half + 1) * outputs]
        format = self.format_of(layer)
        lacking = (*_NOT_APPLIED, *(() if isinstance(format, Grouped) else ("weight_g_idx",)))
        if (name := self._files.first_of(layer, *lacking)) in self._files:
            raise OperatorError(f"{name} belongs to a kind of quantisation that is not supported.")
        if format == Plain():
            self._refuse_packed(layer, "is of a quantised format that config.json does not declare")
            if isinstance(self._formats.layers, Exl3):
                return exl3.read_unquantised(self._files, layer, outputs, inputs)
        return record_of(format).read(self._files, layer, outputs, inputs)

    def read_embedding(self, layer: str, tokens: int, width: int) -> Tensor:
        self._refuse_packed(layer, "is a quantised embedding, which is not supported")
        return self.read(f"{layer}.weight", tokens, width)

    def _refuse_packed(self, layer: str, fault: str) -> None:
        if (name := self._files.first_of(layer, *_PACKED)) in self._files:
            raise OperatorError(f"{name} {fault}.")

    def read_bias(self, layer: str, outputs: int) -> Tensor:
        return record_of(self.format_of(layer)).read_bias(self._files, layer, outputs)

    def read_cache_scales(self, attention: str, heads: int) -> Tensor:
        """float32 [heads, 2]: what an FP8 cache's keys and values are multiplied by. It is 1 where none is stored."""
        scales = torch.ones(heads, 2)
        for column, side in enumerate("kv"):
            endings = f"{side}_proj.{side}_scale", f"{side}_scale", "kv_scale", f"{side}_proj.output_scale"
            if (name := self._files.first_of(attention, *endings)) in self._files:
                stored = self._files.read(name).flatten().float()
                if len(stored) not in (1, heads) or not (stored.isfinite() & (stored > 0)).all():
                    raise OperatorError(
                        f"{name} is not one positive scale, or one for each of {heads} heads."
                    )
                scales[:, column] = stored
        return scales

    def stacks_experts(self, name: str) -> bool:
        """Whether one tensor of this name holds all the experts' matrices. `read_stacked` reads those."""
        return name in self._files or f"{name}_blocks" in self._files

    def read_stacked(self, name: str, experts: int, outputs: int, inputs: int) -> Sequence[AnyMatrix]:
        """In any format but MXFP4, the inputs come before the outputs."""
        if f"{name}_blocks" in self._files:
            return mxfp4.read_stacked(self._files, name, experts, outputs, inputs)
        layers = self._files.unstack(name, experts)
        return [self.read_matrix(layer, outputs, inputs) for layer in layers]
