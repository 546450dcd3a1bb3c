"""Whose request this is: which end user's, and with whom it shares cached prefixes."""

import re

from msgspec import msgpack

from tf_actor.actors.chat.request import ParsedRequest
from tf_actor.protocol.messages.to_preparer import Tenant

# An agent ends its user's id with that of the conversation, or puts both in a JSON object.
_CONVERSATION_ID = re.compile(r'_session_[0-9a-f-]{36}$|"\w*session_id"\s*:\s*"[^"]*"')


def end_user(tenant: Tenant, request: ParsedRequest) -> str:
    """It is the same in all of one person's conversations, so that a new one finds its system prompt cached."""
    return tenant.user or _CONVERSATION_ID.sub("", request.caller)


def cache_salt(tenant: Tenant, request: ParsedRequest) -> bytes:
    """A cache hit shows that somebody sent the same text, so only requests with one salt share prefixes."""
    scopes = (
        tenant.cache_scope,
        end_user(tenant, request) if tenant.separates_users else "",
        request.cache_salt,
    )
    return msgpack.encode(scopes) if any(scopes) else b""
