"""Errors in the shape of Anthropic's Messages API."""

from msgspec.json import encode

from tf_actor.actors.http.errors import ApiError, PromptTooLongError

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


def too_long_message(error: PromptTooLongError) -> str:
    """Agents match this wording. A prompt that fills the context exactly is over it by its reply's first token."""
    limit = error.max_model_len
    return f"prompt is too long: {max(error.tokens, limit + 1)} tokens > {limit} maximum"
