"""The end user that a front end names in a header. Like the `user` field, this is the key holder's word."""

import base64

import msgspec
from aiohttp import web

from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import ApiError

_ID_HEADER = "X-OpenWebUI-User-Id"
_TOKEN_HEADER = "X-OpenWebUI-User-Jwt"  # sent in the other's place where Open WebUI has a secret to sign with


class _Claims(msgspec.Struct):
    sub: str


def end_user_of(request: web.Request) -> str:
    sent = request.headers.get(_ID_HEADER, "").encode(errors="surrogateescape")
    user = sent.strip().decode(errors="backslashreplace") or _subject(request.headers.get(_TOKEN_HEADER, ""))
    if len(user) > limits.MAX_LABEL_CHARS:
        raise ApiError(400, f"The user's id in the headers is over {limits.MAX_LABEL_CHARS} characters.")
    return user


def _subject(token: str) -> str:
    """Its signature is not checked, because the API key already vouches for it."""
    if not token:
        return ""
    try:
        _, claims, _ = token.split(".")
        return msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="), type=_Claims).sub
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise ApiError(400, f"The {_TOKEN_HEADER} header is not a token with a subject.") from None
