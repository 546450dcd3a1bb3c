"""The secret that ZeroMQ links over TCP are keyed by. It never appears on a command line."""

import contextlib
import os
import secrets
from pathlib import Path

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.text_files import read_text

VARIABLE = "TF_ACTOR_SECRET"
_SHORTEST, _LONGEST = 32, 4096


def new_secret() -> str:
    return secrets.token_urlsafe(32)


def read_secret(named_file: str | None, *, create: bool = False) -> str:
    """Read the named file, or else the variable, or else the usual file. With `create`, a missing file is made."""
    if not named_file and (text := os.environ.get(VARIABLE)):
        return _checked(text, VARIABLE)
    path = Path(named_file).expanduser() if named_file else _default_file()
    try:
        if create:
            _create(path)
        if path.stat().st_mode & 0o007:
            raise OperatorError(f"Every user can use {path}. Run `chmod 600` on it.")
        return _checked(read_text(path, "a secret"), str(path))
    except OSError as error:
        raise OperatorError(
            f"Cannot read the secret from {path}: {error.strerror}. Copy that file from rank 0, or set {VARIABLE}."
        ) from error


def _default_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "tf-actor" / "secret"


def _create(path: Path) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        contextlib.suppress(FileExistsError),
        open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        file.write(new_secret() + "\n")


def _checked(text: str, source: str) -> str:
    secret = text.strip()
    if not _SHORTEST <= len(secret) <= _LONGEST or not secret.isascii():
        raise OperatorError(
            f"The secret in {source} must be {_SHORTEST} to {_LONGEST} ASCII characters. "
            "`openssl rand -hex 32` makes one."
        )
    return secret
