"""Whether a checkpoint's files are all there, told without reading their tensors."""

from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from tf_actor.protocol.deepseek import Engram
from tf_actor.protocol.errors import OperatorError

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class _Index(Struct):
    weight_map: dict[str, str]


class Entry(Struct):
    """A tensor in a shard's header."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class Stored(Struct, frozen=True):
    path: Path
    offset: int
    """From the start of the file."""
    entry: Entry


def missing_shards(folder: Path, *, but_tables: bool = False) -> list[str]:
    """Those that the index names. A whole `model.safetensors` needs none.

    `but_tables` leaves out those that hold only Engram's tables, which `--engram` may supply.
    """
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return []
    try:
        shards = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except (OSError, ValueError, msgspec.MsgspecError):
        return [f"a readable {index.name}"]
    named = {shard for tensor, shard in shards.items() if not (but_tables and ".engram.embed." in tensor)}
    return sorted(name for name in named if not (folder / name).is_file())


def damaged_shards(folder: Path) -> Iterator[str]:
    """Those whose size is not what their header says."""
    for path in sorted(folder.glob("model*.safetensors")):
        if _read_header(path) is None:
            yield path.name


def locate(folder: Path, names: Collection[str]) -> dict[str, Stored]:
    """Those of the tensors that lie in a whole shard. Other shards may be missing."""
    found = {}
    for path in sorted(folder.glob("model*.safetensors"), reverse=True):  # Engram's tables come last
        start, entries = _read_header(path) or (0, {})
        for name in entries.keys() & names:
            found[name] = Stored(path, start + entries[name].data_offsets[0], entries[name])
        if len(found) == len(names):
            break
    return found


def locate_tables(folder: Path, engram: Engram) -> dict[str, Stored]:
    """Raises OperatorError unless each is there, with its type and shape."""
    found = locate(folder, engram.tensor_names)
    if missing := [name for name in engram.tensor_names if name not in found]:
        raise OperatorError(
            f"{folder} has no whole model*.safetensors with {', '.join(missing)}. See --engram."
        )
    for name, (dtype, shape) in engram.tensors.items():
        if ((entry := found[name].entry).dtype, entry.shape) != (dtype, shape):
            raise OperatorError(
                f"{name} in {found[name].path} is {entry.dtype} {entry.shape}, but must be {dtype} {shape}."
            )
    return found


def _read_header(path: Path) -> tuple[int, dict[str, Entry]] | None:
    """Where the tensors start, and their entries, unless the file is damaged."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = msgspec.json.decode(file.read(min(length, _MAX_HEADER_BYTES)), type=dict[str, Entry])
        end = 8 + length + max((each.data_offsets[1] for each in entries.values()), default=0)
        return (8 + length, entries) if path.stat().st_size == end else None
    except (OSError, ValueError, msgspec.MsgspecError):
        return None
