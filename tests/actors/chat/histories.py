"""Random histories, written out in each dialect. Every text in one is a word that occurs nowhere else."""

import itertools
import json
import random
from dataclasses import dataclass, field

TOOL_NAMES = "look", "fetch"
_SCHEMA = {"type": "object", "properties": {"what": {"type": "string", "description": "What."}}}
_FUNCTIONS = [{"name": name, "description": "A tool.", "parameters": _SCHEMA} for name in TOOL_NAMES]


@dataclass
class Call:
    id: str
    name: str
    argument: str
    result: list[str]


@dataclass
class Turn:
    role: str
    texts: list[str]
    thought: str = ""
    calls: list[Call] = field(default_factory=list)


def random_history(rng: random.Random, *, orderly: bool = False) -> list[Turn]:
    """An orderly one has a system prompt at most at its start, and the two sides take turns."""
    numbers = itertools.count(100)

    def words(least, most):
        return [f"w{next(numbers)}w" for _ in range(rng.randint(least, most))]

    def assistant():
        calls = [
            Call(f"call{next(numbers):05}", rng.choice(TOOL_NAMES), *words(1, 1), words(1, 2))
            for _ in range(rng.choice([0, 0, 1, 2, 3]))
        ]
        return Turn("assistant", words(not calls, 2), "".join(words(0, 1)), calls)

    turns = [Turn("system", words(1, 2))] if rng.random() < 0.6 else []
    for _ in range(rng.randint(1, 7)):
        last = turns[-1] if turns else Turn("system", [])
        due = "assistant" if last.role == "user" or last.calls else "user"
        role = due if orderly or rng.random() < 0.6 else rng.choice(["system", "user", "assistant"])
        turns.append(assistant() if role == "assistant" else Turn(role, words(1, 2)))
    is_answered = turns[-1].role == "assistant" and not turns[-1].calls
    return turns + [Turn("user", words(1, 1))] * is_answered


def texts_of(history):
    """All but the reasoning, which templates drop on purpose."""
    for turn in history:
        yield from turn.texts
        for call in turn.calls:
            yield from (call.argument, *call.result)


def bodies(history, rng=None):
    """With `rng`, each turn's results arrive in any order."""

    def arriving(calls):
        return rng.sample(calls, len(calls)) if rng else calls

    def written(write):
        return [message for turn in history for message in write(turn, arriving(turn.calls))]

    return {
        "chat": {
            "messages": written(_chat),
            "tools": [{"type": "function", "function": f} for f in _FUNCTIONS],
        },
        "messages": {
            "messages": written(_messages),
            "tools": [
                {"name": f["name"], "description": f["description"], "input_schema": _SCHEMA}
                for f in _FUNCTIONS
            ],
        },
        "responses": {"input": written(_responses), "tools": [{"type": "function"} | f for f in _FUNCTIONS]},
    }


def _parts(texts, type="text"):
    return [{"type": type, "text": text} for text in texts]


def _arguments(call):
    return json.dumps({"what": call.argument})


def _chat(turn, answered):
    message = {"role": turn.role, "content": _parts(turn.texts), "reasoning_content": turn.thought}
    message["tool_calls"] = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
        for call in turn.calls
    ]
    return [message, *({"role": "tool", "tool_call_id": c.id, "content": _parts(c.result)} for c in answered)]


def _messages(turn, answered):
    blocks = [{"type": "thinking", "thinking": turn.thought, "signature": ""}] * bool(turn.thought)
    blocks += _parts(turn.texts)
    blocks += [
        {"type": "tool_use", "id": c.id, "name": c.name, "input": {"what": c.argument}} for c in turn.calls
    ]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": _parts(c.result)} for c in answered]
    return [{"role": turn.role, "content": blocks}] + [{"role": "user", "content": results}] * bool(results)


def _responses(turn, answered):
    items = [{"type": "reasoning", "summary": _parts([turn.thought], "summary_text")}] * bool(turn.thought)
    kind = "output_text" if turn.role == "assistant" else "input_text"
    items += [{"role": turn.role, "content": _parts(turn.texts, kind)}] * bool(turn.texts)
    items += [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": _arguments(c)}
        for c in turn.calls
    ]
    outputs = ({"call_id": c.id, "output": _parts(c.result, "input_text")} for c in answered)
    return items + [{"type": "function_call_output"} | output for output in outputs]
