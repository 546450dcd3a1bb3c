"""Checks of a request against the served model."""

from collections.abc import Collection

from tf_actor.actors.http.errors import ApiError, invalid
from tf_actor.protocol.messages.to_preparer import ServedModel


def check_model(served: ServedModel, name: str | None) -> None:
    if name and name != served.name:
        message = f"The model `{name}` does not exist. This server has `{served.name}`."
        raise ApiError(404, message, "model", "model_not_found")


def check_tokens(served: ServedModel, param: str, tokens: Collection[int]) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= served.vocab_size):
        raise invalid(param, f"holds a token id outside 0 to {served.vocab_size - 1}")
