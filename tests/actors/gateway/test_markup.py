"""Reasoning and tool calls: what the parsers read, however the text is split."""

import json
import random
import time

import pytest

from tf_actor.actors.gateway.markup.parser import MarkupParser
from tf_actor.protocol.from_preparer import Markup

HERMES = Markup("optional", "hermes", ("f", "g"))
LLAMA = Markup("optional", "llama3", ("f", "g"))
MARKUPS = [
    HERMES,
    LLAMA,
    Markup("open"),
    Markup("optional"),
    Markup("none", "hermes", ("f",), single_call=True),
    Markup("open", "llama3", ("f",), single_call=True),
]
F = '{"name": "f", "arguments": {"a": "}</tool_call>\\""}}'
F_PARTS = [("call", "f"), ("arguments", '{"a": "}</tool_call>\\""}')]
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<tool", "</", F),
    *('{"name": "f"', '{"name": "h"', ', "arguments": ', '"parameters":', '"name":"g"', '"type": 1', "null"),
    *'{}[]"\\:,; \n<aé',
]


def parse(markup, pieces):
    """Neighbouring parts of one kind are joined."""
    parser, joined = MarkupParser(markup), []
    for index, piece in enumerate(pieces):
        for part in parser.feed(piece, is_last=index == len(pieces) - 1):
            if joined and joined[-1][0] == part.kind != "call":
                joined[-1] = part.kind, joined[-1][1] + part.text
            else:
                joined.append((part.kind, part.text))
    return joined


def check_any_split(markup, text, cuts):
    """Also the fuzzer's check."""
    whole = parse(markup, [text])
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert parse(markup, pieces) == whole
    kinds = [kind for kind, _ in whole]
    assert all(
        index and kinds[index - 1] == "call" for index, kind in enumerate(kinds) if kind == "arguments"
    )
    if markup.reasoning != "open" and "call" not in kinds and "<think>" not in text and "<|" not in text:
        assert "".join(text for _, text in whole) == text
    return kinds


def call(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.mark.parametrize(
    ("markup", "text", "expected"),
    [
        (HERMES, " a <b> \n", [("content", " a <b> \n")]),
        (HERMES, "\n<think>\na\n</think>\n\nb", [("reasoning", "a"), ("content", "b")]),
        (HERMES, "<think>\n\n</think>\n\nb <think>", [("content", "b <think>")]),
        (HERMES, f"<think>{call(F)} </thi", [("reasoning", f"{call(F)} </thi")]),
        (Markup("open"), "a</think>b", [("reasoning", "a"), ("content", "b")]),
        (Markup(), f"<think>{call(F)}", [("content", f"<think>{call(F)}")]),
        (HERMES, f"Sure.\n{call(F)}\n{call(F)}\n", [("content", "Sure."), *F_PARTS, *F_PARTS]),
        (
            HERMES,
            call('{"arguments": {"a": [1]}, "name": "g"}'),
            [("call", "g"), ("arguments", '{"a": [1]}')],
        ),
        (HERMES, call('{"name": "g"}'), [("call", "g"), ("arguments", "{}")]),
        (HERMES, call('{"name": "g", "arguments": null, "id": 1}'), [("call", "g"), ("arguments", "{}")]),
        (
            HERMES,
            call(json.dumps({"name": "g", "arguments": '{"a": 1}'})),
            [("call", "g"), ("arguments", '{"a": 1}')],
        ),
        (
            HERMES,
            '<tool_call>{"name": "g", "arguments": {"a": "b',
            [("call", "g"), ("arguments", '{"a": "b')],
        ),
        (HERMES, call('{"name": "g", "arguments": {"a": 1}'), [("call", "g"), ("arguments", '{"a": 1}')]),
        (HERMES, "a " + call('{"name": "other"}'), [("content", "a " + call('{"name": "other"}'))]),
        (HERMES, call("no") + call(F), [("content", call("no")), *F_PARTS]),
        (MARKUPS[4], call(F) + call(F), F_PARTS),
        (LLAMA, f"<|python_tag|>{F}; {F}\n{F}", F_PARTS * 3),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', [("call", "g"), ("arguments", "{}")]),
        (LLAMA, ' {"name": "Paris", "size": 2}', [("content", ' {"name": "Paris", "size": 2}')]),
        (LLAMA, f"Like {F}", [("content", f"Like {F}")]),
    ],
)
def test_replies_divide(markup, text, expected):
    assert parse(markup, [text]) == parse(markup, list(text)) == expected


def test_any_split_gives_the_same_parts():
    rng, seen = random.Random(0), set()
    for _ in range(6000):
        text = rng.choice(["", "<tool_call>", '{"name": "f"']) + "".join(
            rng.choices(FRAGMENTS, k=rng.randint(0, 12))
        )
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
        seen.update(check_any_split(rng.choice(MARKUPS), text, cuts))
    assert seen == {"reasoning", "content", "call", "arguments"}


def test_text_and_arguments_are_not_held_back():
    parser = MarkupParser(HERMES)
    pieces = ["Hi", " <", "b", '<tool_call>{"name": "f", "arguments": {"a', "b"]
    texts = [[part.text for part in parser.feed(piece)] for piece in pieces]
    assert ["".join(each) for each in texts] == ["Hi", "", " <b", 'f{"a', "b"]


@pytest.mark.parametrize("opening", ["", "a", "<think>", '<tool_call>{"', '<tool_call>{"arguments": {"'])
def test_a_token_costs_no_more_after_many_held_ones(opening):
    started = time.process_time()
    parse(HERMES, [opening, *[" " * 64] * 50_000])
    assert time.process_time() - started < 3  # rereading what is held would take minutes
