"""What this machine's Hugging Face cache holds of a repository. Nothing here asks the hub."""

import contextlib
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

MAIN = "main"

_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def cached_repository(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}").expanduser().resolve()


def snapshot_folder(model: str, commit: str) -> Path:
    return cached_repository(model) / "snapshots" / commit


def cached_snapshots(model: str, revision: str | None) -> Iterator[Path]:
    """Yield the snapshots that may stand for the revision, the best first.

    The record of `main` moves before the new files come, and a node that was always told its commit has none.
    So `main` may also be any snapshot that no other branch or tag claims.
    """
    repository, revision = cached_repository(model), revision or MAIN
    refs = _read_refs(repository / "refs")
    commits = [revision if is_commit(revision) else refs.get(revision)]
    if revision == MAIN:
        newest = sorted(repository.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
        commits += [folder.name for folder in newest if folder.name not in refs.values()]
    folders = (snapshot_folder(model, commit) for commit in commits if commit)
    return (folder for folder in folders if (folder / "config.json").is_file())


def _read_refs(folder: Path) -> dict[str, str]:
    paths = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_text(errors="replace").strip() for path in paths}


def note_commit(model: str, revision: str, commit: str) -> None:
    """Record the commit as the library does, for a later start without a network. A cache may be read-only."""
    repository = cached_repository(model)
    ref, draft = repository / "refs" / revision, repository / f"{uuid.uuid4().hex}.ref"
    with contextlib.suppress(OSError):
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(commit)
        draft.replace(ref)


def files_listed_earlier(model: str, commit: str) -> list[str]:
    """List a commit's files, if `hf download` has kept their names."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(model, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return []
