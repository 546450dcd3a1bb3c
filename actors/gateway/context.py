"""What the layers around a handler know of a request."""

from dataclasses import dataclass, field

from aiohttp import web

from tf_actor.protocol.to_preparer import Tenant


@dataclass
class Context:
    """The guard fills in the tenant, and the handler the rest, as it learns it. No prompt text belongs here."""

    tenant: Tenant = field(default_factory=Tenant)
    id: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token_at: float | None = None
    """By `time.monotonic`."""
    outcome: str = ""
    """The finish reason, or the code of an error."""


_KEY = web.RequestKey("context", Context)


def context_of(request: web.BaseRequest) -> Context:
    if _KEY not in request:
        request[_KEY] = Context()
    return request[_KEY]
