"""`tf-actor cache`: showing and clearing this node's `--cache-dir`. A server may be using it meanwhile."""

import argparse
import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from tf_actor.cli.flags import Commands, add_command, add_settings, read_pools, read_settings
from tf_actor.cli.printing import print_json
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.cache_folder import (
    CALLER_FILE,
    POOL_PREFIX,
    entry_files,
    model_folders,
    root_of,
)
from tf_actor.recipes.setup.preflight.findings import describe_size


class Holding(Struct):
    """One key's entries, of all the models and ranks here."""

    key: str
    """This is its name. It is empty without keys, and where keys share the prefix cache."""
    entries: int = 0
    bytes: int = 0
    last_used: float = 0.0


def register(commands: Commands) -> None:
    parser = add_command(commands, "cache", "show or clear the KV cache on this node's disk")
    parser.set_defaults(run=_run)
    parser.add_argument(
        "action", nargs="?", choices=("show", "clear"), default="show", help="(default: show)"
    )
    parser.add_argument("--key", metavar="NAME", help="only the entries of the key with this name")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_settings(parser, ["cache"])


def _run(args: argparse.Namespace) -> int:
    engines = read_settings(args), *(pool.settings for pool in read_pools(args))
    roots = {root_of(each.cache.cache_dir) for each in engines if each.cache.cache_dir}
    if not roots:
        raise OperatorError("Name the folder with --cache-dir, or give the recipe that does.")
    try:
        owners = dict(owner for root in sorted(roots) for owner in _owners(root))
        if args.key is not None:
            owners = {folder: name for folder, name in owners.items() if args.key in (name, *name.split("/"))}
        holdings = _holdings(owners)
        for folder in owners if args.action == "clear" else ():
            _delete(folder)
    except OSError as error:
        raise OperatorError(f"Cannot use {error.filename}: {error.strerror}.") from error
    if args.key is not None and not owners:
        # The name is not quoted, as it may be a key given in its place.
        raise OperatorError("No entry here belongs to a key of that name. `tf-actor cache` lists the names.")
    if args.json:
        print_json(holdings)
    else:
        _print(holdings, "Cleared" if args.action == "clear" else "In all:")
    return 0


def _owners(root: Path) -> Iterator[tuple[Path, str]]:
    """Yield each one's folder and name. A pool's own key means nothing to the operator, so it is left out."""
    pools = [each for each in _folders_in(root) if each.name.startswith(POOL_PREFIX)]
    for engine in (root, *pools):
        ranks = (rank for model in model_folders(engine) for rank in _folders_in(model))
        for folder in (owner for rank in ranks for owner in _folders_in(rank)):
            name = _caller_of(folder)
            yield folder, name if engine is root else name.partition("/")[2]


def _folders_in(folder: Path) -> list[Path]:
    """Unlike `glob`, this raises for a folder that cannot be read."""
    return [each for each in folder.iterdir() if each.is_dir()]


def _caller_of(folder: Path) -> str:
    try:
        return (folder / CALLER_FILE).read_text(errors="replace")
    except FileNotFoundError:
        return ""


def _holdings(owners: dict[Path, str]) -> list[Holding]:
    by_name: dict[str, Holding] = {}
    for folder, name in owners.items():
        for _, status in entry_files(folder):
            holding = by_name.setdefault(name, Holding(name))
            holding.entries, holding.bytes = holding.entries + 1, holding.bytes + status.st_size
            holding.last_used = max(holding.last_used, status.st_mtime)
    return sorted(by_name.values(), key=lambda holding: -holding.bytes)


def _delete(folder: Path) -> None:
    """A server may add and remove files meanwhile. It makes the folder again once it has been moved away."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(folder.with_name(f"cleared-{time.time_ns()}")))


def _print(holdings: list[Holding], summary: str) -> None:
    from tf_actor.cli.bench.output import print_lines, print_table

    rows = [
        [
            repr(each.key)[1:-1] or "(no key)",  # A name that a router relayed may hold control characters.
            f"{each.entries:,}",
            describe_size(each.bytes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.last_used)),
        ]
        for each in holdings
    ]
    if rows:
        print_table(["Key", "Entries", "Size", "Last used"], rows)
    entries, size = sum(each.entries for each in holdings), sum(each.bytes for each in holdings)
    print_lines([f"{summary} {entries:,} entries, {describe_size(size)}."])
