"""Puts each tool result where templates look for it: after its own call's turn, in the order of the calls.

Most templates show no ids, so a result's place is all that tells the model which call it answers.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from tf_actor.actors.chat.request import Json


@dataclass
class _Call:
    id: str
    name: str
    result: Json | None = None

    def shown_result(self) -> Json:
        result = self.result or {"role": "tool", "content": ["[This call has no result.]"]}
        return result | {"name": self.name, "tool_call_id": self.id}


class _OpenCalls:
    """The calls that the assistant has made since anybody else spoke, and that have no result yet."""

    def __init__(self) -> None:
        self._by_id_and_name: defaultdict[tuple[str | None, str | None], deque[_Call]] = defaultdict(deque)
        """None stands for any."""

    def add(self, calls: list[_Call]) -> None:
        for call in calls:
            for key in product((call.id, None), (call.name, None)):
                self._by_id_and_name[key].append(call)

    def answered_by(self, id: str, name: str | None) -> _Call | None:
        """Matches by id. Where a client leaves ids out or repeats them, the tool's name and then position decide."""
        for key in product((id, "") if id else (None,), (name, None)):
            candidates = self._by_id_and_name[key]
            while candidates and candidates[0].result is not None:
                candidates.popleft()
            if candidates:
                return candidates[0]
        return None


def with_results_in_place(turns: list[Json]) -> list[Json]:
    placed: list[tuple[Json, list[_Call]]] = []
    open_calls, last_role = _OpenCalls(), ""
    tool_of_id: dict[str, str] = {}
    for turn in turns:
        if turn["role"] == "assistant" and last_role != "assistant":
            open_calls = _OpenCalls()
        last_role = turn["role"]
        if turn["role"] != "tool":
            calls = [_Call(call["id"], call["function"]["name"]) for call in turn.get("tool_calls", ())]
            open_calls.add(calls)
            tool_of_id |= {call.id: call.name for call in calls if call.id}
            placed.append((turn, calls))
        elif call := open_calls.answered_by(turn["tool_call_id"], turn.get("name")):
            call.result = turn
        elif tool_of_id or not placed or placed[-1][1]:
            placed.append((_as_late_result(turn, tool_of_id.get(turn["tool_call_id"])), []))
        else:  # This client keeps its calls in the assistant's text.
            placed.append((turn, []))
    return [shown for turn, calls in placed for shown in (turn, *_results(calls))]


def _results(calls: list[_Call]) -> Iterator[Json]:
    """A gap is filled, or the results after it would be taken for those of the calls before their own."""
    answered = max((index + 1 for index, call in enumerate(calls) if call.result is not None), default=0)
    return (call.shown_result() for call in calls[:answered])


def late_result_note(tool: str | None) -> str:
    return f"[The result of an earlier call of `{tool}`:]" if tool else "[The result of an earlier call:]"


def _as_late_result(turn: Json, name: str | None) -> Json:
    """It came after the model had gone on, or its call was trimmed from the history."""
    note = late_result_note(name or turn.get("name"))
    return {"role": "user", "content": [note, *turn["content"]], "tool_call_id": turn["tool_call_id"]}
