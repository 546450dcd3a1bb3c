"""The checkpoints that the selftest runs: one of every family and of every stored format."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tf_actor.protocol.families.formats import TRELLIS_BLOCK
from tf_actor.workers.selftest.checkpoints import deepseek, families, formats
from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA
from tf_actor.workers.selftest.checkpoints.vision import write_tiny_idefics3, write_tiny_qwen3_5

MOST_RANKS = 8
_SERVED, _REFERENCE = "served", "reference"


@dataclass(frozen=True)
class Size:
    short: bool = False
    """Whether it has one layer of each kind and no more, for where layers are slow."""
    ranks: int = 2
    """How many it can at least be divided among."""


@dataclass(frozen=True)
class Case:
    name: str
    write: Callable[[Path, Size], object]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """These are fields of `Load`."""
    recorded: str | None = None
    """If transformers lacks the family, this names the recorded outputs that are its reference."""

    def checkpoint(self, root: Path, size: Size) -> Path:
        """Whichever process first needs it writes it, so no stage depends on an earlier one."""
        folder = root / f"{self.name}, {'short' if size.short else 'whole'}, for {max(2, size.ranks)}"
        if not folder.exists():
            with TemporaryDirectory(dir=root) as draft:
                torch.manual_seed(0)
                self.write(Path(draft), size)
                with contextlib.suppress(OSError):  # another rank has just written the same
                    Path(draft).rename(folder)
        return folder / _SERVED


def reference_checkpoint(served: Path) -> Path:
    """Return a checkpoint that holds the same values, but none of them quantised."""
    plain = served.with_name(_REFERENCE)
    return plain if plain.exists() else served


def _decoder_shape(size: Size) -> dict[str, Any]:
    heads = {"num_attention_heads": 12} if size.ranks > TINY_LLAMA["num_attention_heads"] else {}
    return heads | ({"num_hidden_layers": 2} if size.short else {})


def _write_family(family: str, folder: Path, size: Size, **options: Any) -> None:
    families.write_family(folder / _SERVED, family, **_decoder_shape(size), **options)


def _write_format(name: str, folder: Path, size: Size) -> None:
    formats.FORMATS[name].write(folder / _REFERENCE, folder / _SERVED, **_decoder_shape(size))


def _write_seeing(write: Callable[..., Path], folder: Path, size: Size) -> None:
    write(folder / _SERVED, **_decoder_shape(size))


def _write_deepseek(
    whole: deepseek.Config, short: deepseek.Config, format: str, folder: Path, size: Size
) -> None:
    """Each rank needs a group of heads, and a block of every matrix."""
    widths = dict.fromkeys(("vocab_size", "hidden_size", "moe_intermediate_size"), size.ranks * TRELLIS_BLOCK)
    wider = widths | {"o_groups": size.ranks, "num_attention_heads": 2 * size.ranks} if size.ranks > 2 else {}
    deepseek.write_deepseek(folder / _SERVED, (short if size.short else whole) | wider, format)


_V4 = partial(_write_deepseek, deepseek.V4, deepseek.SHORT_V4)
_V41 = partial(_write_deepseek, deepseek.V41, deepseek.SHORT_V41)
# The slowest come first, so that processes which share them out finish together.
_CASES = [
    Case("deepseek_v41 in exl3", partial(_V41, "exl3"), recorded="exl3"),
    Case("deepseek_v41 in fp8 and fp4", partial(_V41, "native"), recorded="native"),
    Case("deepseek_v41", partial(_V41, "plain"), recorded="plain"),
    Case("deepseek_v4", partial(_V4, "plain")),
    Case("idefics3", partial(_write_seeing, write_tiny_idefics3)),
    Case("qwen3_5 with images", partial(_write_seeing, write_tiny_qwen3_5)),
    *(Case(name, partial(_write_family, name)) for name in families.FAMILIES),
    *(Case(name, partial(_write_format, name), sample.settings) for name, sample in formats.FORMATS.items()),
    Case("float16", partial(_write_family, "llama3", dtype=torch.float16)),
    Case("float32", partial(_write_family, "llama3", dtype=torch.float32)),
]
CASES = {case.name: case for case in _CASES}
