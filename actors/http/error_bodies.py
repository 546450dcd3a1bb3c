"""The two shapes of an error. They are here because the server refuses some requests before any route sees them."""

from msgspec.json import encode

from tf_actor.actors.http.errors import ApiError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def openai_error(error: ApiError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return encode(
        {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
    )


def anthropic_error(error: ApiError) -> bytes:
    kind = "api_error" if error.status >= 500 else _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return encode({"type": "error", "error": {"type": kind, "message": error.message}})
