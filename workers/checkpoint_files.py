"""Finding a tensor in a folder of safetensors files, under whichever name its trainer saved it."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.shards import Shards, Stored, missing_shards

Renames = Sequence[tuple[str, str]]
"""Patterns in stored names and their replacements, which are applied in order."""

FLOATS = torch.bfloat16, torch.float16, torch.float32

_PROGRESS_STEPS = 500
# What PEFT, DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(r"^(module\.)?(base_model\.model\.)?|_(orig_mod|(fsdp|checkpoint)_wrapped_module)\.")
_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save)\.")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
_STACKED_ENDINGS = {
    "weight": "",
    "weight_scale": "_weight_scale",
    "weight_scale_2": "_weight_scale_2",
    "weight_scale_inv": "_scale_inv",
}
"""A layer's tensors, and what is added to the name of a stack for each."""


class _Member(NamedTuple):
    """One expert's share of a tensor that holds all the experts."""

    stack: str
    ending: str
    expert: int
    is_transposed: bool

    @property
    def tensor(self) -> str:
        return self.stack + self.ending


class TensorFiles:
    def __init__(
        self, folder: Path, renames: Renames, on_progress: Callable[[int, int], None] | None, streamed: bool
    ) -> None:
        """If `streamed`, no shard is mapped or left in the page cache: for when the weights need that memory."""
        self._folder, self._is_streamed, self._on_progress = folder, streamed, on_progress
        self._stored = _by_our_names(_locate_whole(folder), renames)
        self.unread = set(self._stored)
        self._unstacked: dict[str, _Member] = {}
        self._open_stack: dict[str, Tensor] = {}
        self._open_path: Path | None = None
        self._open_file: Any = None

    def __contains__(self, name: str) -> bool:
        return name in self._stored or name in self._unstacked

    def dtype_of(self, name: str) -> str | None:
        """Return its type as safetensors spells it, without reading it."""
        name = self._unstacked[name].tensor if name in self._unstacked else name
        return self._stored[name].entry.dtype if name in self._stored else None

    def first_of(self, layer: str, *endings: str) -> str:
        """Return the name of the first of these tensors that the layer has, or else of the last."""
        names = [f"{layer}.{ending}" for ending in endings]
        return next((name for name in names if name in self), names[-1])

    def read_checked(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        return checked(name, self.read(name), shape, dtypes)

    def unstack(self, name: str, experts: int) -> list[str]:
        """Let a tensor of [experts, inputs, outputs] and its scales be read as layers, and return their names."""
        if (shape := self._stored[name].entry.shape)[:-2] != (experts,):
            raise OperatorError(f"{name} has shape {shape}, but config.json implies {experts} matrices.")
        return [self._member_layer(name, expert, is_transposed=True) for expert in range(experts)]

    def fused_expert(self, layer: str) -> tuple[str, int | None] | None:
        """transformers holds a layer's experts in two tensors, with gates above ups, and may save them so.

        If this layer is stored so, return the one to read instead, and which half of its outputs is meant.
        """
        if not (parts := _EXPERT.fullmatch(layer)):
            return None
        expert, half = int(parts[2]), _HALVES.get(parts[3])
        fused = f"{parts[1]}.{'down_proj' if half is None else 'gate_up_proj'}"
        shape = self._stored[fused].entry.shape if fused in self._stored else ()
        if len(shape) != 3 or expert >= shape[0]:
            return None
        return self._member_layer(fused, expert, is_transposed=False), half

    def _member_layer(self, stack: str, expert: int, is_transposed: bool) -> str:
        layer = f"{stack}.{expert}"
        for own, ending in _STACKED_ENDINGS.items():
            if stack + ending in self._stored:
                self._unstacked[f"{layer}.{own}"] = _Member(stack, ending, expert, is_transposed)
        return layer

    def read(self, name: str) -> Tensor:
        if name in self._unstacked:
            return self._read_member(self._unstacked[name])
        if name not in self._stored:
            raise OperatorError(f"The checkpoint in {self._folder} has no tensor {name}. Is a shard missing?")
        return self._open(name).get_tensor(self._stored[name].name)  # type: ignore[no-any-return]

    def _read_member(self, member: _Member) -> Tensor:
        """A stack is kept until the next, since safetensors reads all of a streamed tensor for each slice of it."""
        if member.tensor not in self._open_stack:
            kept = {name: each for name, each in self._open_stack.items() if name.startswith(member.stack)}
            self._open_stack = kept | {member.tensor: self.read(member.tensor)}
        stacked = self._open_stack[member.tensor]
        if (
            stacked.shape[:1] != self._stored[member.stack].entry.shape[:1]
        ):  # one scale may serve all the experts
            return stacked
        own = stacked[member.expert]
        return own.t() if member.is_transposed and own.dim() == 2 else own

    def _open(self, name: str) -> Any:
        self._note_reading(name)
        path = self._stored[name].path
        if path != self._open_path:  # opening parses a header, which may name thousands of experts
            self._leave_page_cache()
            try:
                file = safe_open(path, framework="pt", backend="pread" if self._is_streamed else "mmap")
            except (SafetensorError, OSError) as error:
                raise OperatorError(f"{path} is damaged or incomplete: {error}.") from error
            self._open_path, self._open_file = path, file
        return self._open_file

    def _leave_page_cache(self) -> None:
        if self._is_streamed and self._open_path:
            with self._open_path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _note_reading(self, name: str) -> None:
        if name not in self.unread:
            return
        self.unread.remove(name)
        total = len(self._stored)
        done = total - len(self.unread)
        if self._on_progress and done % (1 + total // _PROGRESS_STEPS) == 0:
            self._on_progress(done, total)


def checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if tensor.shape != shape:
        raise OperatorError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}.")
    if tensor.dtype not in dtypes:
        raise OperatorError(f"{name} is stored as {tensor.dtype}, which is not supported.")
    return tensor


def _locate_whole(folder: Path) -> dict[str, Stored]:
    if missing := missing_shards(folder, but_tables=True):
        raise OperatorError(f"The checkpoint in {folder} lacks {', '.join(missing)}.")
    if (shards := Shards(folder)).damaged:
        raise OperatorError(f"{folder / shards.damaged[0]} is damaged or incomplete.")
    if not (found := shards.tensors()):
        raise OperatorError(f"{folder} holds no model*.safetensors file.")
    if adapter := next(filter(_ADAPTER.search, found), None):
        raise OperatorError(
            f"The checkpoint in {folder} holds an adapter that is not merged ({adapter}). "
            "Save the model that PEFT's merge_and_unload() returns."
        )
    return found


def _by_our_names(found: dict[str, Stored], renames: Renames) -> dict[str, Stored]:
    patterns = [(_WRAPPERS, ""), *((re.compile(old), new) for old, new in renames)]
    renamed: dict[str, Stored] = {}
    for stored in found.values():
        name = stored.name
        for old, new in patterns:
            name = old.sub(new, name)
        if (other := renamed.setdefault(name, stored)) is not stored:
            raise OperatorError(
                f"{stored.path.parent} holds one tensor twice: {other.name} and {stored.name}."
            )
    return renamed
