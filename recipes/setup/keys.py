"""The API keys that the settings name, and whether a server may listen without any."""

from pathlib import Path

from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.keys import ApiKey, KeyAttributes, attributes_of
from tf_actor.protocol.settings import MAX_KEYS, AccessSettings, Settings
from tf_actor.protocol.system.network import is_loopback
from tf_actor.recipes.setup.key_file import Entry, read_key_file


def refuse_open_server(settings: Settings) -> None:
    access, host = settings.access, settings.server.host
    if access.auth and not (access.api_key or access.api_key_file or is_loopback(host)):
        raise OperatorError(
            f"Other machines could use a server on {host}, and it has no API key. Give it one with "
            "--api-key-file, TF_ACTOR_API_KEY or --api-key, or pass --no-auth to serve anyone."
        )


def read_keys(access: AccessSettings) -> dict[str, str]:
    """Return them by name. One that has none is called by its place, since even a hash would help to guess it."""
    entries = {key: Entry("", ApiKey(key, KeyAttributes())) for key in access.api_key}
    for entry in read_key_file(Path(access.api_key_file).expanduser()) if access.api_key_file else ():
        earlier = entries.get(entry.key)
        if earlier is None or not earlier.name:
            entries[entry.key] = entry
        elif entry.name:
            raise OperatorError(f"{access.api_key_file} gives {earlier.name} and {entry.name} the same key.")
    if len(entries) > MAX_KEYS:
        raise OperatorError(f"There are {len(entries):,} API keys, and the limit is {MAX_KEYS:,}.")
    keys: dict[str, str] = {}
    for place, (given_name, key) in enumerate(entries.values(), 1):
        name = given_name or f"key-{place}"
        if keys.setdefault(name, key) != key:
            raise OperatorError(f"{access.api_key_file}: two keys are called {name}.")
    for name in access.priority_keys:
        if name not in keys:  # It is not quoted, as it may be a key given in place of its name.
            raise OperatorError("--priority-keys takes the names of this server's keys, such as key-1.")
        keys[name] = ApiKey(keys[name], replace(attributes_of(keys[name]), priority=True))
    return keys
