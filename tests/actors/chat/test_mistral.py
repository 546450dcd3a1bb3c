"""Conversations as Mistral's templates need them, and its markers as special tokens."""

import re

import pytest
from tokenizers import Tokenizer

from tests.actors.chat.test_harmony import transcribe
from tests.actors.gateway.conversations import (
    BODIES,
    MISTRAL_MARKERS,
    MISTRAL_TEMPLATES,
    TOOLS,
    prepare,
    prompt_text,
    with_special_markers,
)
from tests.actors.gateway.harness import HELLO
from tf_actor.actors.preparer.preparer import Preparer


@pytest.fixture
def mistral(tiny):
    return Preparer(tiny(MISTRAL_TEMPLATES["mistral"], MISTRAL_MARKERS))


@pytest.mark.parametrize("format", MISTRAL_TEMPLATES)
def test_any_id_gets_nine_characters_that_its_result_shares(tiny, format):
    preparer = Preparer(tiny(MISTRAL_TEMPLATES[format], MISTRAL_MARKERS))
    [text] = {prompt_text(preparer, dialect, body) for dialect, body in BODIES.items()}
    first, second = re.findall(r"\(([a-zA-Z0-9]{9}) Warm", text)
    assert re.search(f"Paris.*Rome.*{first} Warm a", text) and text.index(first) < text.index(second)
    assert (text.count(first), text.count(second)) == (2, 2)
    assert prepare(preparer, "chat", BODIES["chat"]).options.markup.format == format


def test_the_system_prompt_outlasts_a_call(mistral):
    body = BODIES["chat"] | {"messages": BODIES["chat"]["messages"][:-1]}
    assert "[INST]Be brief.\n\nWhere is it warm?[/INST]" in prompt_text(mistral, "chat", body)


def test_turns_are_made_to_alternate_and_the_tools_are_listed_once(mistral):
    answer, late = {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "Late"}
    body = {"messages": [answer, *HELLO, late, answer, *HELLO, answer, *HELLO], "tools": TOOLS["chat"]}
    assert prompt_text(mistral, "chat", body) == (
        "[INST] [/INST]Hi</s>[INST]Hello\n\nLate[/INST]Hi</s>[INST]Hello[/INST]Hi</s>TOOLS [INST]Hello[/INST]"
    )


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        ("mistral", '[TOOL_CALLS][{"name": "weather", "arguments": {}}]</s>'),
        ("mistral_args", "[TOOL_CALLS]weather[CALL_ID]a23456789[ARGS]{}</s>"),
    ],
)
def test_the_parser_sees_markers_that_are_special_tokens(tiny, format, reply):
    served = with_special_markers(tiny(MISTRAL_TEMPLATES[format], MISTRAL_MARKERS))
    tokens = Tokenizer.from_file(f"{served.folder}/tokenizer.json").encode(reply).ids
    assert transcribe(Preparer(served), tokens) == ({"call": "weather", "arguments": "{}"}, "stop")
