"""One conversation with reasoning and two tool calls, in each dialect."""

import json

from tf_actor.protocol.pages import unpack_tokens
from tf_actor.protocol.to_preparer import Prepare

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": SCHEMA}
TOOLS = {
    "chat": [{"type": "function", "function": WEATHER}],
    "messages": [{"name": "weather", "description": WEATHER["description"], "input_schema": SCHEMA}],
    "responses": [{"type": "function", **WEATHER}],
}
_CALLS = {"a": {"city": "Paris"}, "b": {"city": "Rome"}}
_CACHE = {"cache_control": {"type": "ephemeral"}}

BODIES = {
    "chat": {
        "tools": TOOLS["chat"],
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": "Where is it warm?"},
            {
                "role": "assistant",
                "content": "Looking.",
                "reasoning": "Two cities.",
                "tool_calls": [
                    {
                        "id": id,
                        "type": "function",
                        "function": {"name": "weather", "arguments": json.dumps(input)},
                    }
                    for id, input in _CALLS.items()
                ],
            },
            *({"role": "tool", "tool_call_id": id, "content": f"Warm {id}"} for id in _CALLS),
            {"role": "user", "content": "So?"},
        ],
    },
    "messages": {
        "tools": [*TOOLS["messages"], {"type": "web_search_20250305", "name": "web_search"}],
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
            {"type": "text", "text": "Be brief.", **_CACHE},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Where is it warm?", **_CACHE}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Two cities.", "signature": ""},
                    {"type": "text", "text": "Looking."},
                    *(
                        {"type": "tool_use", "id": id, "name": "weather", "input": input}
                        for id, input in _CALLS.items()
                    ),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": "Warm a"},
                    {
                        "type": "tool_result",
                        "tool_use_id": "b",
                        "content": [{"type": "text", "text": "Warm b"}],
                    },
                    {"type": "text", "text": "So?"},
                ],
            },
        ],
    },
    "responses": {
        "tools": [*TOOLS["responses"], {"type": "web_search"}, {"type": "custom", "name": "patch"}],
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Where is it warm?"}]},
            {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "Two cities."}],
            },
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Looking."}],
            },
            *(
                {"type": "function_call", "call_id": id, "name": "weather", "arguments": json.dumps(input)}
                for id, input in _CALLS.items()
            ),
            *({"type": "function_call_output", "call_id": id, "output": f"Warm {id}"} for id in _CALLS),
            {"role": "user", "content": "So?"},
        ],
    },
}

# Small templates that show calls as the two families do.
HERMES_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }} {{ m.reasoning_content }} {{ m.content }}"
    '{% for c in m.tool_calls %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{{ reasoning_effort }}{% if add_generation_prompt %}<s>{% if enable_thinking is false %}<think></think>\n"
    "{% elif enable_thinking %}<think>\n{% endif %}{% endif %}"
)
LLAMA_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('One call') }}{% endif %}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
)
MARKERS = "<think>", "</think>", "<tool_call>", "</tool_call>"


def prepare(preparer, dialect, body, **order):
    return preparer.prepare(Prepare("id", dialect, **order), json.dumps(body).encode())


def tokens(preparer, dialect, body):
    return list(unpack_tokens(prepare(preparer, dialect, body).generation.tokens))


def prompt_text(preparer, dialect, body):
    answer = prepare(preparer, "detokenize", {"tokens": tokens(preparer, dialect, body)})
    return json.loads(answer.body)["prompt"]
