"""Errors that reach a client, before any dialect gives them its shape."""

from http import HTTPStatus

from tf_actor.actors.http import limits

SHUTTING_DOWN = "The server is shutting down."
CLIENT_CLOSED_REQUEST = 499  # nginx's name for it; logged, and never sent


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        stream: bool = False,
    ) -> None:
        self.status = status
        self.message = message[: limits.MAX_ERROR_CHARS]  # it may quote the request
        self.param = param
        self.code = code
        self.stream = stream  # whether the request asked for a stream
        super().__init__(self.message)

    @property
    def outcome(self) -> str:
        """One word for the request log."""
        return self.code or HTTPStatus(self.status).name.lower()


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"`{param}` {problem}.", param)


def unsupported(param: str, problem: str = "is not supported") -> ApiError:
    return ApiError(400, f"`{param}` {problem}.", param, "unsupported_parameter")


def context_exceeded(max_model_len: int, detail: str) -> ApiError:
    """Clients match this wording and code to decide when to shorten a conversation."""
    message = f"This model's maximum context length is {max_model_len} tokens. {detail}"
    return ApiError(400, message, code="context_length_exceeded")


class PromptTooLongError(ApiError):
    def __init__(self, max_model_len: int, tokens: int, *, is_exact: bool = True) -> None:
        count = str(tokens) if is_exact else f"at least {tokens}"
        detail = f"However, your prompt has {count} tokens, which leaves no room for a reply."
        error = context_exceeded(max_model_len, detail)
        super().__init__(error.status, error.message, code=error.code)
        self.max_model_len, self.tokens = max_model_len, tokens


def overloaded(message: str) -> ApiError:
    return ApiError(429, message, code="overloaded")


def unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="unavailable")
