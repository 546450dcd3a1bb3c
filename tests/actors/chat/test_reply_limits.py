"""`allowed_tools` and `budget_tokens`, from a request's body to the tokens that a worker may draw."""

import pytest

from tests.actors.chat.formats import FORMATS, Checkpoint, checkpoint_in
from tests.actors.chat.test_grammars import FORMAT, ROME, TOOLS
from tests.actors.gateway.conversations import HERMES_TEMPLATE, MARKERS, SCHEMA, with_special_markers
from tf_actor.actors.chat.formats.deepseek.parser import OPEN

ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
MINISTRAL = "[THINK]", "[/THINK]"
JSON = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
TOOL = {"tools": [{"name": "weather", "input_schema": SCHEMA}]}


@pytest.mark.parametrize("format", FORMATS)
def test_only_an_allowed_tool_can_be_called(format, tiny, tmp_path):
    model = checkpoint_in(format, tiny, tmp_path)
    calls = [model.call({}, "time"), model.call({"city": "Rome"}), model.call({}, "other")]
    for mode, expected in ("auto", [1, 0, 0, 1]), ("required", [1, 0, 0, 0]):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "time"}}]}
        fields = TOOLS | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
        assert model.allows(fields, [*calls, model.answer("a b")]) == expected
        assert model.prepare(fields).generation.tokens == model.prepare(TOOLS).generation.tokens


def thinking(budget, max_tokens=200):
    return {"max_tokens": max_tokens, "thinking": {"type": "enabled", "budget_tokens": budget}}


def ministral(tiny):
    template = HERMES_TEMPLATE.partition("{{ reasoning_effort }}")[0] + "{# [THINK] [/THINK] #}"
    return Checkpoint(with_special_markers(tiny(template, MINISTRAL)))


@pytest.fixture(params=["tokens", "text", "ministral", "harmony", "dsml", "qwen_xml", "gemma4"])
def thinker(request, tiny, tmp_path):
    """A model, with what it writes before a thought and between that and its answer."""
    if request.param in ("tokens", "text"):
        return Checkpoint(tiny(HERMES_TEMPLATE, MARKERS if request.param == "tokens" else ())), "", "</think>"
    if request.param == "ministral":
        return ministral(tiny), *MINISTRAL
    model = checkpoint_in(request.param, tiny, tmp_path)
    if request.param == "dsml":
        return model, "", "</think>"
    if request.param == "qwen_xml":
        return model, "", "\n</think>"
    if request.param == "gemma4":
        return model, "<|channel>thought", "\n<channel|>"
    return model, ANALYSIS, f"{NEXT}<|channel|>final<|message|>"


@pytest.mark.parametrize("fields", [{}, JSON], ids=["alone", "with a schema"])
def test_a_thought_is_closed_at_its_budget_and_the_answer_follows(thinker, fields):
    model, opening, closing = thinker
    replies = [opening + "x" * length + closing + ROME for length in (0, 20, 21)]
    assert model.allows(thinking(20) | fields, replies, "messages") == [1, 1, 0]
    sampling = model.sampling(thinking(20) | fields, "messages")
    assert model.next_tokens(sampling, model.tokens(opening + "x" * 20)) == {model.tokens(closing)[0]}


def test_a_budget_rules_out_nothing_before_or_after_it(thinker):
    model, opening, closing = thinker
    sampling = model.sampling(thinking(20), "messages")
    for so_far in "", opening + "x" * 19, opening + "x" + closing + "x" * 30:
        assert model.next_tokens(sampling, model.tokens(so_far)) == set(range(model.size))


@pytest.mark.parametrize("fields", [{}, JSON], ids=["alone", "with a schema"])
def test_a_character_that_the_budget_cuts_is_finished(thinker, fields):
    model, opening, closing = thinker
    replies = [opening + thought + closing + ROME for thought in ("x😀", "x😀x")]
    assert model.allows(thinking(2) | fields, replies, "messages") == [1, 0]


def test_an_answer_without_a_thought_is_not_cut(tiny):
    model = ministral(tiny)
    assert model.allows(thinking(2), ["xxxx[THINK]xxxx", " [THINK]xxxx"], "messages") == [1, 0]


def test_harmonys_thoughts_share_one_budget(tiny, tmp_path):
    model = checkpoint_in("harmony", tiny, tmp_path)
    call = model.call({"city": "Rome"})
    replies = [
        f"{ANALYSIS}xx{NEXT}{ANALYSIS}xx{NEXT}{call}",
        f"{ANALYSIS}xx{NEXT}{ANALYSIS}xxxx{NEXT}{call}",
        f"{ANALYSIS}xxxxx{NEXT}{ANALYSIS}{NEXT}{call}",
    ]
    assert model.allows(thinking(5) | TOOL, replies, "messages") == [1, 0, 0]
    forced = thinking(5) | TOOL | {"tool_choice": {"type": "any"}}
    assert model.allows(forced, [f"{ANALYSIS}xxxxx{NEXT}{call}"], "messages") == [1]


def test_deepseeks_call_ends_its_thought(tiny, tmp_path):
    model = checkpoint_in("dsml", tiny, tmp_path)
    assert model.allows(thinking(5) | TOOL, [f"x{OPEN}{'x' * 9}", "x" * 9], "messages") == [1, 0]


@pytest.mark.parametrize("format", ["hermes", "qwen_xml", "gemma4"])
def test_a_budget_does_not_cut_a_call_inside_the_thought(format, tiny, tmp_path):
    model = checkpoint_in(format, tiny, tmp_path)
    thought = "<|channel>thought x" if format == "gemma4" else "x"
    call = model.call({"city": "Rome"}).removeprefix("</think>")
    replies = [thought + call, thought + "x" * 20 + call]
    for choice in "auto", "any":
        assert model.allows(thinking(20) | TOOL | {"tool_choice": {"type": choice}}, replies, "messages") == [
            1,
            0,
        ]


def test_a_budget_costs_nothing_where_it_cannot_matter(tiny, tmp_path):
    model = Checkpoint(tiny(HERMES_TEMPLATE, MARKERS))
    assert model.sampling(thinking(198), "messages").grammar
    assert model.sampling(thinking(199), "messages").grammar is None
    assert checkpoint_in("llama3", tiny, tmp_path).sampling(thinking(20), "messages").grammar is None


def test_a_grammar_takes_the_formats_own_thought_markers(tiny):
    replies = [f"[THINK]a[/THINK]{ROME}", ROME, f"<think>a</think>{ROME}"]
    assert ministral(tiny).allows(FORMAT, replies) == [1, 1, 0]
