"""Rewrites a conversation into what Mistral's templates accept, and show in full."""

import hashlib
import re

from tf_actor.actors.chat.request import Json

CALL_ID_PATTERN = "[a-zA-Z0-9]{9}"


def for_mistral(turns: list[Json], keeps_system: bool) -> list[Json]:
    """`keeps_system` is whether the template shows the system prompt even when no user's turn is last."""
    turns = [*map(_with_short_ids, turns)]
    if not keeps_system:
        turns = _system_in_last_question(turns)
    # The tools are listed before every turn that equals the user's last.
    return [turn | {"position": position} for position, turn in enumerate(turns)]


def _with_short_ids(turn: Json) -> Json:
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]}
    return (
        turn | {"tool_call_id": _short_id(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn
    )


def _short_id(id: str) -> str:
    """A function of the id alone, so that a call and its result agree, and the cache holds."""
    return id if re.fullmatch(CALL_ID_PATTERN, id) else hashlib.sha256(id.encode()).hexdigest()[:9]


def _system_in_last_question(turns: list[Json]) -> list[Json]:
    """Where such a template puts it when a user's turn is last."""
    questions = [position for position, turn in enumerate(turns) if turn["role"] == "user"]
    if not questions or turns[0]["role"] != "system":
        return turns
    last = questions[-1]
    question = turns[last] | {"content": f"{turns[0]['content']}\n\n{turns[last]['content']}"}
    return [*turns[1:last], question, *turns[last + 1 :]]
