"""What ranks compare as they join: their software and their checkpoint."""

import hashlib
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.shards import weight_files
from tf_actor.protocol.families.table_source import TableSource

NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
"""Where transformers saves a checkpoint's further templates, such as the one for requests with tools."""

_SAMPLES, _SAMPLE_BYTES = 64, 4096
_DECIDES_TEXT = re.compile(r"tokenizer(_config)?\.json|chat_template\.(json|jinja)|generation_config\.json")


def software_versions() -> dict[str, str]:
    """Ours includes a hash of the code that workers run, which differs between commits of one release."""
    ours = f"{version('tf-actor')} (code {code_digest(('protocol', 'workers'))})"
    return {"tf-actor": ours, "torch": version("torch").partition("+")[0]}


def code_digest(packages: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(Path(__file__).parents[1].with_name(package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def checkpoint_fingerprint(folder: Path, tables: TableSource | None = None) -> dict[str, str]:
    """By file name: the size, and a hash of evenly spread samples. Hashing it all would take minutes."""
    try:
        paths = [folder / "config.json", *weight_files(folder)]
        return {path.name: sample_file(path) for path in paths} | (_sample_tables(tables) if tables else {})
    except OSError as error:
        raise OperatorError(f"Cannot read {error.filename}: {error.strerror}.") from error


def output_fingerprint(folder: Path, settings: object, tables: TableSource | None = None) -> str:
    """Of all that decides a reply: the weights, the tokenizer and template, our code, and some `settings`."""
    paths = [path for path in folder.iterdir() if _DECIDES_TEXT.fullmatch(path.name)]
    texts = {path.name: sample_file(path) for path in sorted([*paths, *folder.glob(NAMED_TEMPLATES)])}
    return hashlib.sha256(
        repr((checkpoint_fingerprint(folder, tables), texts, software_versions(), settings)).encode()
    ).hexdigest()


def _sample_tables(tables: TableSource) -> dict[str, str]:
    return {f"--engram's {shard}": sample_file(Path(tables.folder, shard)) for shard in tables.shards}


def sample_file(path: Path) -> str:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size:,} bytes, hash {digest.hexdigest()[:12]}"
