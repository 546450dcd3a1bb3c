"""Which files hold a checkpoint's tensors, and whether they are all there, told from their headers."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from tf_actor.protocol.deepseek import Engram
from tf_actor.protocol.errors import OperatorError

ONLY_SHARD, INDEX, ANY_SHARD = "model.safetensors", "model.safetensors.index.json", "model*.safetensors"

_SHARD_NAME = re.compile(r"[^/\0]+\.safetensors")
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


def weight_files(folder: Path) -> list[Path]:
    """Those of the checkpoint's files of weights that are there. Leftovers of an earlier save are not among them.

    As in transformers, they are `model.safetensors`, or else the shards that the index names. A folder with
    neither has its `model*.safetensors`.
    """
    index = deciding_index(folder)
    if index is not None:
        paths = [folder / name for name in set(index.values())]
    else:
        paths = [folder / ONLY_SHARD] if (folder / ONLY_SHARD).exists() else [*folder.glob(ANY_SHARD)]
    return sorted(path for path in paths if path.is_file())


def deciding_index(folder: Path) -> dict[str, str] | None:
    """Each tensor's shard, unless there is no index, or a `model.safetensors` that it does not name."""
    if not (folder / INDEX).exists():
        return None
    index = read_index(folder)
    return None if (folder / ONLY_SHARD).exists() and ONLY_SHARD not in index.values() else index


def read_index(folder: Path) -> dict[str, str]:
    try:
        index = json.loads((folder / INDEX).read_text(encoding="utf-8-sig"))
        shards = msgspec.convert(index, _Index).weight_map
    except (OSError, ValueError, RecursionError) as error:
        raise OperatorError(f"{folder / INDEX} cannot be read: {error}.") from error
    for name in set(shards.values()):
        if not _SHARD_NAME.fullmatch(name):
            raise OperatorError(f"{folder / INDEX} names {name!r}, which is no .safetensors file beside it.")
    return shards


def missing_shards(folder: Path, *, but_tables: bool = False) -> list[str]:
    """Those that the index names.

    `but_tables` leaves out those that hold only Engram's tables, which `--engram` may supply.
    """
    shards = deciding_index(folder) or {}
    named = {shard for tensor, shard in shards.items() if not (but_tables and ".engram.embed." in tensor)}
    return sorted(name for name in named if not (folder / name).is_file())


def damaged_shards(folder: Path) -> Iterator[str]:
    """Those whose size is not what their header says."""
    return (path.name for path in weight_files(folder) if _read_header(path) is None)


def locate_all(folder: Path) -> dict[str, Stored]:
    """Each tensor that lies in a whole shard. Other shards may be missing."""
    index, copies = deciding_index(folder) or {}, defaultdict(list)
    for path in weight_files(folder):
        start, entries = _read_header(path) or (0, {})
        for name, entry in entries.items():
            copies[name].append(Stored(path, start + entry.data_offsets[0], entry))
    copies.pop("__metadata__", None)
    return {name: _chosen(name, found, index.get(name)) for name, found in copies.items()}


def _chosen(name: str, copies: list[Stored], indexed_shard: str | None) -> Stored:
    first, *others = [copy for copy in copies if copy.path.name == indexed_shard] or copies
    if others:
        raise OperatorError(
            f"{name} is in both {first.path} and {others[0].path.name}, and no index chooses between them. "
            "Delete the files of the earlier save."
        )
    return first


def locate(folder: Path, names: Collection[str]) -> dict[str, Stored]:
    return {name: stored for name, stored in locate_all(folder).items() if name in names}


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
