"""Whether a checkpoint's files are all there, told without reading their tensors."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class _Index(Struct):
    weight_map: dict[str, str]


class _Entry(Struct):
    data_offsets: tuple[int, int] = (0, 0)


def missing_shards(folder: Path) -> list[str]:
    """Those that the index names. A whole `model.safetensors` needs none."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return []
    try:
        named = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
    except (OSError, ValueError, msgspec.MsgspecError):
        return [f"a readable {index.name}"]
    return sorted(name for name in named if not (folder / name).is_file())


def damaged_shards(folder: Path) -> Iterator[str]:
    """Those whose size is not what their header says."""
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                entries = msgspec.json.decode(
                    file.read(min(length, _MAX_HEADER_BYTES)), type=dict[str, _Entry]
                )
            is_whole = path.stat().st_size == 8 + length + max(
                (each.data_offsets[1] for each in entries.values()), default=0
            )
        except (OSError, ValueError, msgspec.MsgspecError):
            is_whole = False
        if not is_whole:
            yield path.name
