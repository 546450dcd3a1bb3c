"""Small templates for Qwen's XML and Gemma's format, as choosy as the publishers' own, and calls in both."""

import json

QWEN_MARKERS = "<think>", "</think>", "<tool_call>", "</tool_call>", "<|image_pad|>"
QWEN_TEMPLATE = (
    "{% macro shown(content) %}{% if content is string %}{{ content }}{% else %}"
    "{% for p in content %}{{ '<|image_pad|>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }}{% for key, v in (t.function.parameters or {}) | items %}"
    " <{{ key }}>{{ v | tojson }}{% endfor %}{% endfor %}"
    "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('No query') }}{% endif %}"
    "{% for m in messages %}{{ raise_exception('First only') if m.role == 'system' and not loop.first }}"
    "<s>{{ m.role }} {% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}"
    "{{ shown(m.content) | trim }}{% for c in m.tool_calls %}"
    "{{ '\n' if not loop.first else '\n\n' if shown(m.content) }}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, v in c.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant <think>{{ '\n\n</think>\n\n' if enable_thinking is false else '\n' }}"
    "{% endif %}"
)

QUOTE = '<|"|>'
GEMMA_MARKERS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    QUOTE,
    "<|tool_response>",
    "<turn|>",
    "<|turn>",
)
GEMMA_TEMPLATE = (
    "{% macro value(v) %}{% if v is string %}Q{{ v }}Q{% elif v is mapping %}{{ '{' }}"
    "{% for key, each in v | dictsort %}{{ key }}:{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is iterable %}[{% for each in v %}{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% macro strip_thinking(text) %}{{ text.split('<|channel>')[0] | trim }}{% endmacro %}"
    "{% set standard_keys = ['type', 'description'] %}{% for t in tools or [] %}{{ t.function.description }}"
    "{% for key, value in (t.function.parameters or {}).get('properties', {}) | items %}"
    "{% if key not in standard_keys %} {{ key }}{% endif %}{% endfor %}{% endfor %}"
    "{% set last = namespace(calls=[], role='') %}{% for message in messages %}{% if message.role == 'tool' %}"
    "{% set named = last.calls | selectattr('id', 'eq', message.tool_call_id) | list %}"
    "<|tool_response>{{ named[-1].function.name if named else message.name }} {{ message.content }}{% else %}"
    "{% if not message.role == last.role == 'assistant' %}<s>{{ message.role }} {% endif %}"
    "{% set last.calls, last.role = message.tool_calls or [], message.role %}"
    "{% if message.reasoning_content %}<|channel>thought\n{{ message.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in message.tool_calls %}{{ '<|tool_call>call:' + c.function.name }}"
    "{{ value(c.function.arguments | items | list and c.function.arguments or {}) }}<tool_call|>{% endfor %}"
    "{{ strip_thinking(message.content) }}"
    "{{ '<turn|>' if not message.tool_calls and not (loop.nextitem and loop.nextitem.role == message.role) }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' %}<s>assistant "
    "{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}{% endif %}"
).replace("Q", QUOTE)


def qwen(arguments, name="weather"):
    tags = "".join(
        f"<parameter={key}>\n{json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value}"
        "\n</parameter>\n"
        for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def gemma(arguments, name="weather"):
    return f"<|tool_call>call:{name}{_gemmas(arguments)}<tool_call|>"


def _gemmas(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemmas(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemmas, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)
