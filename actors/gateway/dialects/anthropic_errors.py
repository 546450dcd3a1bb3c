"""Errors in the shape of Anthropic's Messages API."""

from msgspec.json import encode

from tf_actor.actors.gateway.errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: ApiError) -> bytes:
    kind = "api_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    return encode({"type": "error", "error": {"type": kind, "message": error.message}})
