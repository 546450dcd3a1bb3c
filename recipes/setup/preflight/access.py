"""Whether the server would be open to more people than its operator means."""

from collections.abc import Iterator
from pathlib import Path

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.settings import Settings
from tf_actor.protocol.system.network import is_loopback
from tf_actor.recipes.setup.keys import read_keys, refuse_open_server
from tf_actor.recipes.setup.preflight.findings import Finding

SHORTEST_SAFE_KEY = 16


def check_access(settings: Settings) -> list[Finding]:
    try:
        refuse_open_server(settings)
        keys = read_keys(settings.access)
    except OperatorError as error:
        return [Finding("problem", "access", str(error))]
    risks = _risks_with_keys(settings, keys) if keys else _risks_without_keys(settings)
    summary = f"Clients need an API key ({len(keys)} known)." if keys else "Only this machine can connect."
    return [Finding("warning", "access", risk) for risk in risks] or [Finding("ok", "access", summary)]


def _risks_with_keys(settings: Settings, keys: dict[str, str]) -> Iterator[str]:
    access = settings.access
    if not access.auth:
        yield "--no-auth has no effect: there are API keys, so clients need one."
    if access.api_key_file and Path(access.api_key_file).expanduser().stat().st_mode & 0o006:
        yield f"Every user can use {access.api_key_file}. Run `chmod 600` on it."
    short = [name for name, key in keys.items() if len(key) < SHORTEST_SAFE_KEY]
    if short and not is_loopback(settings.server.host):
        yield f"The API key called {short[0]} is short enough to guess. `openssl rand -hex 32` makes a good one."


def _risks_without_keys(settings: Settings) -> Iterator[str]:
    if not is_loopback(settings.server.host):
        yield f"Anyone who can reach {settings.server.host} can use this server. --api-key-file would stop that."
    if "*" in (*settings.access.allowed_origins, *settings.access.allowed_hosts):
        yield "With `*` allowed and no API key, any web page can use this server. Name the ones that may."
