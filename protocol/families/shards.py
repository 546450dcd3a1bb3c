"""Which files hold a checkpoint's tensors, and whether they are all there, told from their headers."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import zip_longest
from pathlib import Path

import msgspec
from msgspec import Struct

from tf_actor.protocol.errors import OperatorError

ONLY_SHARD, INDEX, ANY_SHARD = "model.safetensors", "model.safetensors.index.json", "model*.safetensors"

_SHARD_NAME = re.compile(r"[^/\0]+\.safetensors")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_PIECE_BYTES = 1 << 20


class _Index(Struct):
    weight_map: dict[str, str]


class Entry(Struct):
    """A tensor in a shard's header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_HEADER, _ENTRY = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.json.Decoder(Entry)


class Stored(Struct, frozen=True):
    path: Path
    name: str
    offset: int
    """It counts from the start of the file."""
    entry: Entry

    def pieces(self) -> Iterator[bytes]:
        start, end = self.entry.data_offsets
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for at in range(start, end, _PIECE_BYTES):
                yield file.read(min(_PIECE_BYTES, end - at))


def weight_files(folder: Path) -> list[Path]:
    """List the checkpoint's files of weights that are there, without the leftovers of an earlier save.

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
    """Map each tensor to its shard, unless there is no index, or it is left from an earlier save."""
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
    return any(is_table(stored.name) for stored in _read_header(path) or ())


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
    """Return the shards that the index names and the folder lacks.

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


class Shards:
    """The headers of a checkpoint's files, each parsed once. Some shards may be missing."""

    def __init__(self, folder: Path) -> None:
        headers = {path: _read_header(path) for path in weight_files(folder)}
        self._folder = folder
        self.whole = [path for path, header in headers.items() if header is not None]
        self.damaged = [path.name for path, header in headers.items() if header is None]
        """Their size is not what their header says."""
        self.copies: dict[str, list[Stored]] = {}
        for header in headers.values():
            for stored in header or ():
                self.copies.setdefault(stored.name, []).append(stored)

    def tensors(self) -> dict[str, Stored]:
        """Choose the copy of each tensor that counts. Shards with Engram's tables repeat a few of a pack's."""
        index, copies = deciding_index(self._folder) or {}, self.copies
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
    return {name: stored for name, stored in Shards(folder).tensors().items() if name in names}


def has_own_head(folder: Path) -> bool:
    """Whether an output head is stored beside the embedding, with other bytes."""
    found = Shards(folder).tensors()
    head = found.get("lm_head.weight")
    embedding = next((found[name] for name in found if name.endswith("embed_tokens.weight")), None)
    if head is None or embedding is None:
        return False
    return any(ours != theirs for ours, theirs in zip_longest(head.pieces(), embedding.pieces()))


def lacks_image_encoder(folder: Path) -> bool:
    """Some uploads keep the encoder's config and leave out its weights. Only a whole checkpoint can tell."""
    if not has_all_weights(folder):
        return False
    shards = Shards(folder)
    return not shards.damaged and not any(map(is_of_image_encoder, shards.copies))


def is_of_image_encoder(tensor: str) -> bool:
    return "visual." in tensor or "vision" in tensor


def _read_header(path: Path) -> list[Stored] | None:
    """Return the file's tensors, or None if it is damaged."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = _HEADER.decode(file.read(min(length, _MAX_HEADER_BYTES)))
        entries = {name: _ENTRY.decode(text) for name, text in header.items() if name != "__metadata__"}
        end = 8 + length + max((each.data_offsets[1] for each in entries.values()), default=0)
        found = [
            Stored(path, name, 8 + length + each.data_offsets[0], each) for name, each in entries.items()
        ]
        return found if path.stat().st_size == end else None
    except (OSError, ValueError, msgspec.MsgspecError):
        return None
