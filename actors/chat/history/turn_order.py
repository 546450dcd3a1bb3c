"""Rewrites turns for templates that refuse or drop some in the order that clients send them."""

from itertools import groupby

from tf_actor.actors.chat.request import Json

_BLANK = " "  # Some templates refuse an empty turn.


def system_as_user(turns: list[Json], *, spare_first: bool) -> list[Json]:
    return [
        turn | {"role": "user"} if turn["role"] == "system" and (index or not spare_first) else turn
        for index, turn in enumerate(turns)
    ]


def with_user_first(turns: list[Json]) -> list[Json]:
    start = int(turns[0]["role"] == "system")
    if start < len(turns) and turns[start]["role"] == "user":
        return turns
    return [*turns[:start], {"role": "user", "content": _BLANK}, *turns[start:]]


def alternating(turns: list[Json]) -> list[Json]:
    """Calls and results aside, the user speaks first and then takes turns with the assistant."""
    ordered: list[Json] = []
    due = "user"
    for speaker, group in groupby(turns, _speaker):
        if speaker is None:
            ordered += group
            continue
        if speaker != due:
            ordered.append({"role": due, "content": _BLANK})
        ordered.append(_merged([*group]))
        due = "assistant" if speaker == "user" else "user"
    return ordered


def _speaker(turn: Json) -> str | None:
    return turn["role"] if turn["role"] in ("user", "assistant") and "tool_calls" not in turn else None


def _merged(turns: list[Json]) -> Json:
    texts = {
        key: "\n\n".join(turn[key] for turn in turns if turn.get(key))
        for key in ("content", "reasoning_content")
    }
    return turns[0] | {"content": _BLANK} | {key: text for key, text in texts.items() if text}
