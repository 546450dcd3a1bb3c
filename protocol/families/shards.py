"""Which files hold a checkpoint's tensors, and whether they are all there, told from their headers."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import zip_longest
from pathlib import Path

import msgspec
from msgspec import Struct

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.shape import Engram

ONLY_SHARD, INDEX, ANY_SHARD = "model.safetensors", "model.safetensors.index.json", "model*.safetensors"

_SHARD_NAME = re.compile(r"[^/\0]+\.safetensors")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_PIECE_BYTES = 1 << 20


class _Index(Struct):
    weight_map: dict[str, str]


class Entry(Struct):
    """A tensor in a shard's header."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


_HEADER, _ENTRY = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.json.Decoder(Entry)


class Stored(Struct, frozen=True):
    path: Path
    name: str
    offset: int
    """From the start of the file."""
    entry: Entry

    def pieces(self) -> Iterator[bytes]:
        start, end = self.entry.data_offsets
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for at in range(start, end, _PIECE_BYTES):
                yield file.read(min(_PIECE_BYTES, end - at))


def weight_files(folder: Path) -> list[Path]:
    """Those of the checkpoint's files of weights that are there. Leftovers of an earlier save are not among them.

    They are the shards that the index names, or else `model.safetensors`, or else every `model*.safetensors`.
    Engram's tables may have been copied in beside an index that does not name them.
    """
    index, others = deciding_index(folder), {*folder.glob(ANY_SHARD)}
    if index is None:
        named = {folder / ONLY_SHARD} if (folder / ONLY_SHARD).exists() else others
    else:
        named = {folder / name for name in index.values()}
    if not any(map(is_table, index or ())):
        named = named | {path for path in others - named if _has_tables(path)}
    return sorted(path for path in named if path.is_file())


def deciding_index(folder: Path) -> dict[str, str] | None:
    """Each tensor's shard, unless there is no index, or it is left from an earlier save."""
    if not (folder / INDEX).exists():
        return None
    index = read_index(folder)
    return index if is_current(index, lambda name: (folder / name).exists(), str(folder)) else None


def is_current(index: dict[str, str], has_file: Callable[[str], bool], checkpoint: str) -> bool:
    """Saving one file over shards, transformers deletes them and leaves their index.

    Saving shards over one file, it leaves that file and goes on to load it, while other servers load the shards.
    """
    shards = set(index.values())
    if ONLY_SHARD in shards or not has_file(ONLY_SHARD):
        return True
    if shards and all(map(has_file, shards)):
        raise OperatorError(
            f"{checkpoint} holds two sets of weights: {ONLY_SHARD}, and the shards that {INDEX} names. "
            "Give --model a folder with only the one that you mean."
        )
    return False


def is_table(tensor: str) -> bool:
    return ".engram.embed." in tensor


def _has_tables(path: Path) -> bool:
    _, entries = _read_header(path) or (0, {})
    return any(map(is_table, entries))


def read_index(folder: Path) -> dict[str, str]:
    try:
        index = json.loads((folder / INDEX).read_text(encoding="utf-8-sig"))
        shards = msgspec.convert(index, _Index).weight_map
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise OperatorError(f"{folder / INDEX} cannot be read: {error}.") from error
    for name in set(shards.values()):
        if not _SHARD_NAME.fullmatch(name):
            raise OperatorError(f"{folder / INDEX} names {name!r}, which is no .safetensors file beside it.")
    return shards


def missing_shards(folder: Path, *, but_tables: bool = False) -> list[str]:
    """Those that the index names.

    `but_tables` leaves out those that hold only Engram's tables, which `--engram` may supply.
    """
    named = named_shards(deciding_index(folder) or {}, but_tables=but_tables)
    return sorted(name for name in named if not (folder / name).is_file())


def named_shards(index: dict[str, str], *, but_tables: bool = False) -> set[str]:
    return {shard for tensor, shard in index.items() if not (but_tables and is_table(tensor))}


def has_all_weights(folder: Path, *, but_tables: bool = False) -> bool:
    """Without an index, nothing says that several shards are all there."""
    if deciding_index(folder) is None:
        return (folder / ONLY_SHARD).is_file()
    return not missing_shards(folder, but_tables=but_tables)


def damaged_shards(folder: Path) -> Iterator[str]:
    """Those whose size is not what their header says."""
    return (path.name for path in weight_files(folder) if _read_header(path) is None)


def locate_copies(folder: Path) -> dict[str, list[Stored]]:
    """Each tensor that lies in a whole shard, wherever it does. Other shards may be missing."""
    copies = defaultdict(list)
    for path in weight_files(folder):
        start, entries = _read_header(path) or (0, {})
        for name, entry in entries.items():
            copies[name].append(Stored(path, name, start + entry.data_offsets[0], entry))
    return dict(copies)


def locate_all(folder: Path) -> dict[str, Stored]:
    """The copy of each tensor that counts. Shards with Engram's tables repeat a few of a pack's tensors."""
    index, copies = deciding_index(folder) or {}, locate_copies(folder)
    with_tables = {copy.path for name in filter(is_table, copies) for copy in copies[name]}
    return {name: _chosen(found, index.get(name), with_tables) for name, found in copies.items()}


def _chosen(copies: list[Stored], indexed_shard: str | None, with_tables: set[Path]) -> Stored:
    first, *others = (
        [copy for copy in copies if copy.path.name == indexed_shard]
        or [copy for copy in copies if copy.path not in with_tables]
        or copies
    )
    if others:
        raise OperatorError(
            f"{first.name} is in both {first.path} and {others[0].path.name}, and no index chooses between them. "
            "Delete the files of the earlier save."
        )
    return first


def locate(folder: Path, names: Collection[str]) -> dict[str, Stored]:
    return {name: stored for name, stored in locate_all(folder).items() if name in names}


def has_own_head(folder: Path) -> bool:
    """Whether an output head is stored beside the embedding, with other bytes."""
    found = locate_all(folder)
    head = found.get("lm_head.weight")
    embedding = next((found[name] for name in found if name.endswith("embed_tokens.weight")), None)
    if head is None or embedding is None:
        return False
    return any(ours != theirs for ours, theirs in zip_longest(head.pieces(), embedding.pieces()))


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
            header = _HEADER.decode(file.read(min(length, _MAX_HEADER_BYTES)))
        entries = {name: _ENTRY.decode(text) for name, text in header.items() if name != "__metadata__"}
        end = 8 + length + max((each.data_offsets[1] for each in entries.values()), default=0)
        return (8 + length, entries) if path.stat().st_size == end else None
    except (OSError, ValueError, msgspec.MsgspecError):
        return None
