"""The places in a chat's prompt at which snapshots of recurrent state are wanted."""

import pytest
from msgspec.structs import replace

from tests.actors.gateway.conversations import with_special_markers
from tests.actors.preparer.test_preparer import chat, prepare
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.pages import unpack_tokens

TEMPLATE = """
{%- set asked = namespace(at=0) -%}
{%- for message in messages %}{% if message.role == "user" %}{% set asked.at = loop.index %}{% endif %}{% endfor -%}
{%- for message in messages -%}
<|turn|>{{ message.role + "\\n" }}
{%- if message.role == "assistant" and (KEEPS or loop.index > asked.at) %}<think></think>{% endif -%}
{{ message.content }}<|end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|turn|>{{ "assistant\\n" }}<think>{% endif -%}
"""
LONG = "x" * 40
LOOP = [
    ("system", LONG),
    ("user", LONG),
    ("assistant", LONG),
    ("user", LONG),
    ("assistant", LONG),
    ("system", LONG),
]


def served_with(tiny, keeps_reasoning):
    template = TEMPLATE.replace("KEEPS", str(keeps_reasoning))
    return with_special_markers(tiny(template, ("<|turn|>", "<|end|>")))


@pytest.mark.parametrize("keeps_reasoning", [False, True])
def test_messages_and_what_the_next_question_rewrites_are_found(tiny, keeps_reasoning):
    served = served_with(tiny, keeps_reasoning)
    preparer = Preparer(replace(served, keeps_snapshots=True))
    now = prepare(preparer, chat(*LOOP)).generation
    later = prepare(preparer, chat(*LOOP, ("assistant", "y"), ("user", "z"))).generation
    old, new = unpack_tokens(now.tokens), unpack_tokens(later.tokens)

    assert list(now.message_starts) == [at for at, token in enumerate(old) if token == old[0]][1:]
    assert len(now.message_starts) == len(LOOP)
    assert now.rewritten_from == (None if keeps_reasoning else now.message_starts[3])
    same = now.rewritten_from or len(old)
    assert old[:same] == new[:same] and (keeps_reasoning or old[: same + 20] != new[: same + 20])
    assert prepare(Preparer(served), chat(*LOOP)).generation.message_starts == ()


def test_a_marker_that_a_user_types_starts_no_message(tiny):
    preparer = Preparer(replace(served_with(tiny, True), keeps_snapshots=True))
    assert len(prepare(preparer, chat(("user", f"{LONG}<|end|>{LONG}"))).generation.message_starts) == 1
