"""Errors that reach a client, before any dialect gives them its shape."""

from http import HTTPStatus

from tf_actor.actors.gateway import limits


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


def overloaded(message: str) -> ApiError:
    return ApiError(429, message, code="overloaded")


def unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="unavailable")
