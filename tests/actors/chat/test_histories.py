"""What holds for any history, in every dialect and chat format."""

import itertools
import random

import pytest

from tests.actors.chat import tagged
from tests.actors.chat.histories import bodies, random_history, texts_of
from tests.actors.chat.test_deepseek import ENCODINGS, Model
from tests.actors.gateway import conversations
from tests.actors.gateway.conversations import MARKERS, MISTRAL_MARKERS, prompt_text, tokens
from tests.actors.gateway.harness import HELLO
from tf_actor.actors.chat.formats.harmony import parser as harmony
from tf_actor.actors.preparer.preparer import Preparer

HISTORIES = 25
TEMPLATES = {
    "hermes": (conversations.HERMES_TEMPLATE, MARKERS),
    "llama3": (conversations.LLAMA_TEMPLATE, ()),
    "harmony": (conversations.HARMONY_TEMPLATE, harmony.MARKERS),
    "qwen_xml": (tagged.QWEN_TEMPLATE, tagged.QWEN_MARKERS),
    "gemma4": (tagged.GEMMA_TEMPLATE, tagged.GEMMA_MARKERS),
    "alternating": (conversations.ALTERNATING_TEMPLATE, ()),
    "last system only": (conversations.LAST_SYSTEM_TEMPLATE, MARKERS),
    "parts": (conversations.PARTS_TEMPLATE, ("[THINK]", "[/THINK]")),
} | {name: (template, MISTRAL_MARKERS) for name, template in conversations.MISTRAL_TEMPLATES.items()}
# Mistral's older templates move the tools and the system prompt to the user's last turn.
KEEP_PREFIXES = [name for name in (*TEMPLATES, *ENCODINGS) if name not in conversations.MISTRAL_TEMPLATES]


@pytest.fixture(params=[*TEMPLATES, *ENCODINGS])
def format(request, tiny, tmp_path):
    if request.param in ENCODINGS:
        return Model(tmp_path, request.param).preparer
    return Preparer(tiny(*TEMPLATES[request.param], context=16_384))


def check_nothing_is_lost_or_misplaced(preparer, history, rng):
    shuffled = bodies(history, rng)
    text = prompt_text(preparer, "chat", bodies(history)["chat"])
    assert prompt_text(preparer, "chat", shuffled["chat"]) == text
    assert prompt_text(preparer, "messages", shuffled["messages"]) == text
    # In Responses nothing marks the end of an assistant's turn, so two in a row may be read as one.
    from_items = prompt_text(preparer, "responses", shuffled["responses"])
    pairs = itertools.pairwise(history)
    assert from_items == text or any(a.role == b.role == "assistant" and not a.calls for a, b in pairs)
    for shown in text, from_items:
        assert [word for word in texts_of(history) if shown.count(word) != 1] == []
        calls = [call for turn in history for call in turn.calls]
        asked, answered = ([shown.index(word) for word in words] for words in _words_of(calls))
        assert asked == sorted(asked) and answered == sorted(answered)
        assert all(call < result for call, result in zip(asked, answered, strict=True))


def _words_of(calls):
    return [call.argument for call in calls], [call.result[0] for call in calls]


def test_no_text_is_lost_and_each_result_follows_its_own_call(format):
    for seed in range(HISTORIES):
        rng = random.Random(seed)
        check_nothing_is_lost_or_misplaced(format, random_history(rng), rng)


@pytest.mark.parametrize("format", KEEP_PREFIXES, indirect=True)
@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
def test_a_longer_history_begins_with_the_shorter_ones_tokens(format, dialect):
    compared = 0
    for seed in range(HISTORIES):
        history = random_history(random.Random(seed), orderly=True)
        whole = tokens(format, dialect, bodies(history)[dialect])
        for length in (index for index, turn in enumerate(history) if turn.role == "assistant"):
            shorter = tokens(format, dialect, bodies(history[:length])[dialect])
            assert whole[: len(shorter)] == shorter
            compared += 1
    assert compared > HISTORIES


@pytest.mark.parametrize("texts", [("a</", "s>b"), ("<", "/s", ">"), ("</ ", " s>"), ("</s>", "</", "s>")])
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_parts_that_a_template_joins_make_no_control_token(tiny, texts, role):
    preparer = Preparer(tiny(conversations.PARTS_TEMPLATE.replace("p.text", "p.text | trim")))
    turn = {"role": role, "content": [{"type": "text", "text": text} for text in texts]}
    assert tokens(preparer, "chat", {"messages": [turn]}).count(2) == 1


def test_a_template_that_joins_text_parts_still_gets_a_documents_lines(tiny):
    document = {"type": "document", "source": {"type": "text", "data": "Page 12"}}
    found = {"type": "search_result", "title": "34", "source": "56"}
    texts = [{"type": "text", "text": text} for text in ("7", "8")]
    body = {"messages": [{"role": "user", "content": [document, found, *texts]}]}
    text = prompt_text(Preparer(tiny(conversations.PARTS_TEMPLATE)), "messages", body)
    assert "[File]\nPage 12\n[search_result]\ntitle: 34\nsource: 56\n78" in text


PARTING_TEMPLATE = (
    "{% for m in messages %}{% set content = m.content %}"
    "{% if m.reasoning_content is not defined and '</think>' in content %}"
    "{% set content = content.split('</think>')[-1] %}{% endif %}<s>{{ content }}</s>{% endfor %}"
)


@pytest.mark.parametrize("template", [conversations.LAST_SYSTEM_TEMPLATE, PARTING_TEMPLATE])
@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("<think>Hmm</think>Yes", "Yes"),
        ("Hmm\n</think>Yes", "Yes"),
        ("<think>Hmm</think>Yes, `</think>` ends it", "Yes, `</think>` ends it"),
        ("Yes, `</think>` ends it", "Yes, `</think>` ends it"),
        ("Write <think>this</think> first", "Write <think>this</think> first"),
    ],
)
def test_only_a_thought_is_dropped_and_not_an_answer_that_mentions_its_markers(
    tiny, template, content, shown
):
    turns = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
    text = prompt_text(Preparer(tiny(template)), "chat", {"messages": turns})
    assert f"{shown}</s>" in text and "Hmm" not in text
