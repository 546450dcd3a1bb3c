"""Where a model's Engram tables come from, when its own checkpoint lacks them."""

from msgspec import Struct


class TableSource(Struct, frozen=True):
    name: str
    """A Hugging Face id, or a folder's full path."""
    revision: str | None
    """Its commit on the hub, if it comes from there."""
    shards: tuple[str, ...]
    """The files that hold the tables. No other is fetched."""
    folder: str
    """They are here on rank 0's node, or will be."""
