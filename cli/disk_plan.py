"""The lines of `--dry-run` on the disk that each node needs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tf_actor.protocol.families.deepseek.shape import engram_of
from tf_actor.protocol.settings import ModelSettings
from tf_actor.recipes.setup.engram import holds_tables
from tf_actor.recipes.setup.preflight.findings import describe_size
from tf_actor.recipes.setup.shapes import PUBLISHED_BYTES, known_shape
from tf_actor.recipes.setup.weights import is_folder_name, stored_weights


def describe_disk(settings: ModelSettings, nodes: Sequence[str]) -> Iterator[str]:
    if settings.is_dummy:
        yield "# The weights are random, so no node needs any disk for them."
        return
    stored, known = stored_weights(settings.model, settings.revision), known_shape(settings)
    is_here = stored.complete or is_folder_name(settings.model)
    weights = stored.size if is_here else PUBLISHED_BYTES.get(settings.model)
    if known is None or weights is None:
        yield "# Disk is unknown until the model is here. `tf-actor doctor` asks the hub."
        return
    engram, need = engram_of(known[0]), f"weights {describe_size(weights)}"
    if engram and stored.folder and holds_tables(Path(stored.folder), engram):
        engram = None
    if engram:
        need += f" + Engram tables {describe_size(engram.table_bytes)} = {describe_size(weights + engram.table_bytes)}"
    yield f"# Disk, from {'its files' if is_here else 'its published size'}, with what a node has already:"
    yield from (f"#   {node}: {need}" for node in nodes)
    if engram and settings.engram is None:
        yield "# The model LACKS its Engram tables. Give --engram."
