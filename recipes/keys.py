"""The API keys that the settings name, and whether a server may listen without any."""

import codecs
import ipaddress
import re
from collections.abc import Iterator
from pathlib import Path

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.settings import KEY_PATTERN, KEY_RULE, MAX_KEYS, AccessSettings, Settings

MAX_KEY_FILE_BYTES = 1024 * 1024

_NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)


def is_loopback(host: str) -> bool:
    """No name is looked up: it could lead elsewhere by the time the server listens."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def refuse_open_server(settings: Settings) -> None:
    access, host = settings.access, settings.server.host
    if access.auth and not (access.api_key or access.api_key_file or is_loopback(host)):
        raise OperatorError(
            f"Other machines could use a server on {host}, and it has no API key. Give it one with "
            "--api-key-file, TF_ACTOR_API_KEY or --api-key, or pass --no-auth to serve anyone."
        )


def read_keys(access: AccessSettings) -> dict[str, str]:
    """By name. One that has none is called by its place, since even a hash would help to guess it."""
    names = dict.fromkeys(access.api_key, "")
    if access.api_key_file:
        for name, key in _read_file(Path(access.api_key_file).expanduser()):
            if name and names.get(key):
                raise OperatorError(f"{access.api_key_file} gives {names[key]} and {name} the same key.")
            names[key] = name or names.get(key, "")
    if len(names) > MAX_KEYS:
        raise OperatorError(f"There are {len(names):,} API keys, and the limit is {MAX_KEYS:,}.")
    keys: dict[str, str] = {}
    for place, (key, given_name) in enumerate(names.items(), 1):
        name = given_name or f"key-{place}"
        if keys.setdefault(name, key) != key:
            raise OperatorError(f"{access.api_key_file}: two keys are called {name}.")
    return keys


def _read_file(path: Path) -> list[tuple[str, str]]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        raise OperatorError(f"Cannot read the API keys from {path}: {error.strerror}.") from error
    if len(data) > MAX_KEY_FILE_BYTES:
        raise OperatorError(f"{path} is larger than a file of keys may be ({MAX_KEY_FILE_BYTES:,} bytes).")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    if entries := list(_entries(path, data.decode(encoding, errors="replace"))):
        return entries
    raise OperatorError(f"{path} holds no API key. `openssl rand -hex 32` makes one.")


def _entries(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """No error quotes a line, which may hold a key."""
    for number, line in enumerate(text.splitlines(), 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        *name, key = words
        if len(name) > 1 or (name and not _NAME.fullmatch(name[0])):
            raise OperatorError(
                f"{path}, line {number}: expected KEY or NAME KEY, "
                "where a name is up to 64 ASCII letters, digits and `_.@-`."
            )
        if not re.match(KEY_PATTERN, key):
            raise OperatorError(f"{path}, line {number}: a key is {KEY_RULE}.")
        yield "".join(name), key
