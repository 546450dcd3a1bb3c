"""Why a rank may not join."""

from collections.abc import Mapping

import msgspec

from tf_actor.protocol.messages.to_supervisor import Join
from tf_actor.protocol.settings import Settings

_SHARED_SECTIONS = ("model", "workers", "scheduler")


def mismatch(join: Join, settings: Settings, versions: Mapping[str, str]) -> str:
    """Explain why the rank may not join, or return an empty string if it may."""
    if not 0 < join.rank < settings.workers.tp:
        return f"Rank {join.rank} tried to join, but rank 0 was started with --tp {settings.workers.tp}."
    sections = msgspec.to_builtins(settings)
    ours = {name: value for section in _SHARED_SECTIONS for name, value in sections[section].items()}
    theirs = {name: value for name, value in join.settings.items() if name in ours}
    if theirs.get("device") == "auto":  # rank 0 has resolved its own by now
        del theirs["device"]
    found = differences(join.versions, versions) + differences(theirs, {name: ours[name] for name in theirs})
    return f"Worker {join.rank} does not match rank 0: {'; '.join(found)}." if found else ""


def differences(theirs: Mapping[str, object], ours: Mapping[str, object]) -> list[str]:
    return [
        f"{name} is {theirs.get(name, 'missing')!r} there and {ours.get(name, 'missing')!r} here"
        for name in sorted({*theirs, *ours})
        if theirs.get(name) != ours.get(name)
    ]
