"""Who asks and who may: API keys, end users, the Host and Origin of a server without keys, and CORS."""

import base64
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterator, Mapping

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from tf_actor.actors.http import limits
from tf_actor.actors.http.context import context_of
from tf_actor.actors.http.errors import ApiError
from tf_actor.protocol.keys import KeyAttributes, attributes_of, cache_scope_of
from tf_actor.protocol.messages.generation import AMONG_KEYS
from tf_actor.protocol.messages.to_preparer import Tenant
from tf_actor.protocol.settings import AccessSettings

_HOST_AND_PORT = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+))(?::\d*)?")
_HEADER_NAMES = re.compile(r"[\w, -]+", re.ASCII)
_PREFLIGHT_SECONDS = 600
_ID_HEADER = "X-OpenWebUI-User-Id"
_TOKEN_HEADER = "X-OpenWebUI-User-Jwt"  # sent in the other's place where Open WebUI has a secret to sign with


class Guard:
    def __init__(self, settings: AccessSettings, keys: Mapping[str, str], listening_host: str = "") -> None:
        """`keys` maps names to keys."""
        self._keys = [(_digest(key.encode()), name, attributes_of(key)) for name, key in keys.items()]
        self._shares_cache = settings.share_prefix_cache
        self.cache_scopes = {
            name: cache_scope_of(key) for name, key in keys.items() if not self._shares_cache
        }
        self._hosts = {_plain_name(host) for host in ("localhost", listening_host, *settings.allowed_hosts)}
        self._origins = {origin.lower().removesuffix("/") for origin in settings.allowed_origins}

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Every path is closed unless it is named here, so a new route is safe from the start."""
        if request.path == "/health":
            return await handler(request)
        if not self._keys:
            self._check_host(request)
            self._check_origin(request)
        if _is_preflight(request):  # browsers send no key with it
            return self._answer_preflight(request)
        if request.path != "/metrics":
            context = context_of(request)
            name, context.key = self._identify(request) if self._keys else ("", KeyAttributes())
            scope, user = self.cache_scopes.get(name, ""), _end_user_of(request)
            context.tenant = Tenant(name, scope, user, separates_users=not self._shares_cache)
            if context.key.priority:
                context.tenant = replace(context.tenant, priority_level=AMONG_KEYS)
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """This is for `on_response_prepare`: a middleware sees a stream only when its headers have left."""
        if response.status == 401 and _is_dashboard(request):
            response.headers["WWW-Authenticate"] = 'Basic realm="tf-actor"'
        if self._origins:
            response.headers.add("Vary", "Origin")
        if origin := self._allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"

    def _identify(self, request: web.Request) -> tuple[str, KeyAttributes]:
        """Digests hide a key's length, and comparing with every one hides which of them matched."""
        offered = [_digest(key) for key in _offered_keys(request)]
        matches = [
            (name, attributes)
            for digest in offered
            for known, name, attributes in self._keys
            if hmac.compare_digest(digest, known)
        ]
        if matches:
            return matches[0]
        problem = "The API key is not one of this server's." if offered else "This server needs an API key."
        advice = (
            "Give one as the password, with any user name."
            if _is_dashboard(request)
            else "Send one as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
        raise ApiError(401, f"{problem} {advice}", code="invalid_api_key")

    def _check_host(self, request: web.Request) -> None:
        """A web page can point its own name at this machine, but it cannot do so with an address."""
        host = request.headers.get("Host")
        if not host or "*" in self._hosts:
            return
        parts = _HOST_AND_PORT.fullmatch(host)
        name = _plain_name(parts["address"] or parts["name"]) if parts else ""
        if not name or not (name in self._hosts or _is_address(name)):
            message = f"The host {host!a} is not this server's. Start it with --allowed-hosts or --api-key."
            raise ApiError(403, message, code="foreign_host")

    def _check_origin(self, request: web.Request) -> None:
        origin, host = request.headers.get("Origin"), request.headers.get("Host", "").lower()
        is_own = origin is None or origin.lower() in (f"http://{host}", f"https://{host}")
        if not is_own and not self._allowed_origin(request):
            raise _foreign_origin(request)

    def _allowed_origin(self, request: web.Request) -> str | None:
        """Returns the operator's spelling, so that no text of the client's reaches the header."""
        origin = request.headers.get("Origin")
        if origin is None:
            return None
        return next((allowed for allowed in (origin.lower(), "*") if allowed in self._origins), None)

    def _answer_preflight(self, request: web.Request) -> web.Response:
        if not self._allowed_origin(request):
            raise _foreign_origin(request)
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        # The SDKs add headers of their own, and `*` would not cover Authorization.
        if wanted := _HEADER_NAMES.fullmatch(request.headers.get("Access-Control-Request-Headers", "")):
            headers["Access-Control-Allow-Headers"] = wanted[0]
        return web.Response(status=204, headers=headers)


def _offered_keys(request: web.Request) -> Iterator[bytes]:
    """Some clients fill in both headers, one of them with a placeholder."""
    scheme, _, credentials = _header_bytes(request, "Authorization").partition(b" ")
    if scheme.lower() == b"bearer":
        yield credentials.strip()
    # A browser repeats Basic credentials on any page's behalf, so they open only what is read-only.
    elif scheme.lower() == b"basic" and _is_dashboard(request):
        yield _basic_password(credentials)
    if key := _header_bytes(request, "x-api-key"):
        yield key


def _header_bytes(request: web.Request, name: str) -> bytes:
    return request.headers.get(name, "").encode(errors="surrogateescape").strip()


def _basic_password(credentials: bytes) -> bytes:
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _is_dashboard(request: web.Request) -> bool:
    return request.path == "/dashboard" or request.path.startswith("/dashboard/")


def _is_preflight(request: web.Request) -> bool:
    headers = request.headers
    return request.method == "OPTIONS" and "Origin" in headers and "Access-Control-Request-Method" in headers


def _plain_name(host: str) -> str:
    return host.lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _foreign_origin(request: web.Request) -> ApiError:
    origin = request.headers["Origin"]
    message = f"Pages from {origin!a} may not use this server. Start it with --allowed-origins."
    return ApiError(403, message, code="foreign_origin")


class _Claims(msgspec.Struct):
    sub: str


def _end_user_of(request: web.Request) -> str:
    """A front end may name one in a header. Like the `user` field, this is the key holder's word."""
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
