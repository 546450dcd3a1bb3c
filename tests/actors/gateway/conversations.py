"""One conversation with reasoning and two tool calls, in each dialect."""

import json
from pathlib import Path

from tf_actor.protocol.messages.to_preparer import Order
from tf_actor.protocol.pages import unpack_tokens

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
        "tools": [*TOOLS["responses"], {"type": "web_search"}],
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

# These are as choosy as the publishers' own.
HARMONY_TEMPLATE = (
    "<|start|>system<|message|>Effort {{ reasoning_effort }}. {{ messages[0].content if messages[0].role == 'system' }}"
    "{% for t in tools or [] %}{{ ' ' + t.function.description }}"
    "{% for p in (t.function.parameters or {}).get('properties', {}).values() if p.enum and p.default is defined %}"
    "{{ ' or ' + p.default }}{% endfor %}{% endfor %}<|end|>{% set last = namespace() %}"
    "{% for message in messages %}{% if 'tool_calls' in message %}{% set last.call = message.tool_calls[0].function %}"
    "{% if message.thinking and message.content %}{{ raise_exception('Not both') }}{% endif %}"
    "{% for text in [message.thinking, message.content] if text %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ text }}<|end|>{% endfor %}"
    "<|start|>assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>"
    "{{ last.call.arguments | tojson }}<|call|>"
    "{% elif message.role == 'assistant' %}"
    "{% if '<|channel|>final' in message.content %}{{ raise_exception('No markers') }}{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ message.content }}<|end|>"
    "{% elif message.role == 'tool' %}<|start|>functions.{{ last.call.name }}<|message|>"
    "{{ message.content|tojson }}<|end|>"
    "{% elif message.role == 'user' %}<|start|>user<|message|>{{ message.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_MISTRAL_TEMPLATE = (
    "{% set spoken = messages | selectattr('role', 'in', ['user', 'assistant']) | rejectattr('tool_calls') | list %}"
    "{% for m in spoken %}{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Alternate') }}"
    "{% endif %}{% endfor %}{% set question = spoken | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages %}"
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id or 'x' * 9] %}"
    "{% if id | length != 9 %}{{ raise_exception('Nine') }}{% endif %}{% endfor %}"
    "{% if m.role == 'system' %}{{ raise_exception('First only') if not loop.first }}"
    "{% elif m.role == 'user' %}{{ 'TOOLS ' if tools and m == question }}[INST]"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}({{ m.tool_call_id }} {{ m.content }})"
    "{% elif m.tool_calls %}CALLS</s>{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
MISTRAL_TEMPLATES = {
    "mistral": _MISTRAL_TEMPLATE.replace(
        "CALLS",
        "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %}]",
    ),
    "mistral_args": _MISTRAL_TEMPLATE.replace(
        "CALLS",
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    ),
}
MISTRAL_MARKERS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
ALTERNATING_TEMPLATE = (
    "{% for m in messages %}{% if m.role != ['assistant', 'user'][loop.index % 2] %}"
    "{{ raise_exception('Alternate') }}{% endif %}<s>{{ m.role }} {{ m.content + '</s>' }}{% endfor %}<s>assistant"
)
LAST_SYSTEM_TEMPLATE = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    "{% for m in messages if m.role != 'system' %}<s>{{ m.role }} {{ m.content.split('</think>')[-1] }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant {{ '<think>\\n' if enable_thinking }}{% endif %}"
)
PARTS_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}{{ '<s>assistant ' if add_generation_prompt }}"
)


def with_special_markers(served):
    path = Path(served.folder, "tokenizer.json")
    tokenizer = json.loads(path.read_text())
    for token in tokenizer["added_tokens"]:
        token.update(special=True, normalized=False)
    path.write_text(json.dumps(tokenizer))
    return served


def prepare(preparer, dialect, body, **order):
    return preparer.prepare(Order("id", dialect, **order), json.dumps(body).encode())


def tokens(preparer, dialect, body):
    return list(unpack_tokens(prepare(preparer, dialect, body).generation.tokens))


def prompt_text(preparer, dialect, body):
    answer = prepare(preparer, "detokenize", {"tokens": tokens(preparer, dialect, body)})
    return json.loads(answer.body)["prompt"]
