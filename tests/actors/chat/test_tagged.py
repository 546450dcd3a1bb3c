"""Qwen's and Gemma's calls, which are not JSON: from a schema to a grammar, a reply, and the next prompt."""

import json
import random

import pytest
from transformers import AutoTokenizer

from tests.actors.chat import tagged
from tests.actors.chat.formats import Checkpoint, checkpoint_in
from tests.actors.chat.histories import bodies, random_history
from tests.actors.chat.schemas import INTEGER, NULL, TEXT, follows, random_arguments
from tests.actors.chat.test_grammars import FORMAT, NAMED, ROME, STRICT, TOOLS
from tests.actors.chat.test_harmony import transcribe
from tests.actors.chat.test_schemas import UUID4, forcing, holding, replying
from tests.actors.gateway import conversations
from tests.actors.gateway.conversations import prompt_text, tokens
from tests.actors.gateway.harness import HELLO
from tf_actor.actors.chat.schemas.types import ANY_TYPE, types_of_properties

SCHEMAS = 20
NO_THOUGHT = {"reasoning_effort": "none"}
THOUGHTS = {"qwen_xml": ("a", "\n</think>\n\n"), "gemma4": ("<|channel>thought\na", "\n<channel|>")}
ENDS = {"qwen_xml": "</s>", "gemma4": "<|tool_response>"}


@pytest.fixture(params=["qwen_xml", "gemma4"])
def model(request, tiny, tmp_path):
    return checkpoint_in(request.param, tiny, tmp_path)


@pytest.fixture
def gemma(tiny, tmp_path):
    return checkpoint_in("gemma4", tiny, tmp_path)


def written(model, arguments, name="weather"):
    return model.call(arguments, name).removeprefix("</think>")


def called(arguments, name="weather", id="a", **fields):
    call = {"id": id, "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "tool_calls": [call]} | fields,
        {"role": "tool", "tool_call_id": id, "content": "Ok"},
    ]


def check_round_trip(model, schema, arguments, text=""):
    fields = {"tools": [{"name": "weather", "parameters": schema, "strict": True}], "max_tokens": 9000}
    gap = "\n\n" if text and model.format == "qwen_xml" else ""
    reply = "".join([*THOUGHTS[model.format], text, gap, written(model, arguments)])
    assert model.allows(fields, [reply]) == [1], (schema, reply)
    reply = model.tokens(reply + ENDS[model.format])
    texts, reason = transcribe(model.preparer, reply, **fields)
    assert (reason, texts.get("content", "")) == ("stop", text)
    assert json.dumps(json.loads(texts["arguments"]), sort_keys=True) == json.dumps(arguments, sort_keys=True)
    if text and model.format == "gemma4":  # Its template shows the text after the calls.
        return
    turns = called(texts["arguments"], content=text, reasoning_content=texts["reasoning"])
    cached = tokens(model.preparer, "chat", fields | {"messages": HELLO}) + reply
    assert tokens(model.preparer, "chat", fields | {"messages": HELLO + turns})[: len(cached)] == cached


def test_a_valid_call_is_allowed_read_back_and_shown_again_as_the_same_tokens(model):
    for seed in range(SCHEMAS):
        check_round_trip(model, *random_arguments(random.Random(seed)), text="So." * (seed % 2))


def check_drawn_call(model, schema, rng):
    """Returns whether the reply ended. Half of its tokens head for the end of a value, where those are allowed."""
    fields = forcing(schema, strict=True) | NO_THOUGHT | {"max_tokens": 9000}
    favoured = ["\n</parameter>\n", "None\n", "12\n", "true\n", "[", '"', "}", "]", ":", tagged.QUOTE]
    favoured, planned = [model.tokens(each) for each in favoured], []

    def choose(allowed):
        if not (planned and planned[0] in allowed):
            runs = [run for run in favoured if run[0] in allowed]
            planned[:] = rng.choice(runs) if runs and rng.random() < 0.5 else [rng.choice(sorted(allowed))]
        return planned.pop(0)

    if reply := model.draw(model.sampling(fields | {"parallel_tool_calls": False}), choose, 600):
        texts, reason = transcribe(model.preparer, reply, **fields)
        assert reason == "stop" and texts.keys() == {"call", "arguments"}, texts
        assert follows(json.loads(texts["arguments"]), schema, schema), (schema, texts)
    return bool(reply)


def test_whatever_a_strict_call_draws_follows_its_schema(model):
    rngs = map(random.Random, range(SCHEMAS))
    assert sum(check_drawn_call(model, random_arguments(rng)[0], rng) for rng in rngs) > SCHEMAS // 2


def test_calls_and_answers_are_enforced_with_without_and_inside_a_thought(model):
    rome, oslo, time = (
        written(model, *each) for each in ([{"city": "Rome"}], [{"city": "Oslo"}], [{}, "time"])
    )
    answers = [rome, oslo, rome + "\n" * (model.format == "qwen_xml") + time, time, "a <b", ROME]
    thought, end = THOUGHTS[model.format]
    for fields, expected in [
        (TOOLS | {"tool_choice": "required"}, [1, 0, 1, 1, 0, 0]),
        (TOOLS | {"tool_choice": "required", "parallel_tool_calls": False}, [1, 0, 0, 1, 0, 0]),
        (TOOLS | NAMED, [1, 0, 0, 0, 0, 0]),
        (TOOLS | FORMAT, [1, 1, 1, 1, 0, 1]),
        (FORMAT, [0, 0, 0, 0, 0, 1]),
        (STRICT, [1, 0, 1, 1, 1, 1]),
    ]:
        assert model.allows(fields | NO_THOUGHT, answers) == expected, fields
        assert model.allows(fields, [thought + end + answer for answer in answers]) == expected, fields
        assert model.allows(fields, [thought + answer for answer in answers]) == [*expected[:4], 0, 0], fields


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("chat", {"messages": HELLO, "tool_choice": "required", "reasoning_effort": "none"}),
        ("messages", {"messages": HELLO, "tool_choice": {"type": "any"}, "thinking": {"type": "disabled"}}),
        ("responses", {"input": HELLO, "tool_choice": "required", "reasoning": {"effort": "none"}}),
    ],
)
def test_each_dialect_can_force_a_call_without_a_thought(model, dialect, fields):
    rome, oslo = (written(model, {"city": city}) for city in ("Rome", "Oslo"))
    replies = [rome, oslo, "".join([*THOUGHTS[model.format], rome])]
    assert model.allows(fields | {"tools": conversations.TOOLS[dialect]}, replies, dialect) == [1, 0, 0]


def test_markers_need_not_be_tokens(tiny):
    for template, write in (tagged.QWEN_TEMPLATE, tagged.qwen), (tagged.GEMMA_TEMPLATE, tagged.gemma):
        calls = [f"So <{write({'city': city})}" for city in ("Rome", "Oslo")]
        assert Checkpoint(tiny(template)).allows(STRICT | NO_THOUGHT, calls) == [1, 0]


def test_qwen_may_not_write_a_string_that_would_be_read_as_something_invalid(tiny, tmp_path):
    model = checkpoint_in("qwen_xml", tiny, tmp_path)
    schema = holding(a={"type": ["string", "integer", "array"], "minimum": 10, "maxItems": 1})
    valid, invalid = [12, "5 a", [1], "a</b>"], [5, [1, 2], "a\n<parameter=a>\n5"]
    calls = (model.call({"a": value}) for value in valid + invalid)
    assert model.allows(forcing(schema, strict=True), calls) == [1] * len(valid) + [0] * len(invalid)


def test_a_call_without_its_first_marker_does_not_escape_strict(tiny, tmp_path):
    model = checkpoint_in("qwen_xml", tiny, tmp_path)
    calls = [tagged.qwen({"city": city}).replace("<tool_call>", "So") for city in ("Rome", "Oslo")]
    assert model.allows(STRICT | NO_THOUGHT, calls) == [1, 0]


@pytest.mark.parametrize(
    ("format", "valid", "invalid"),
    [
        ("date", ["2024-02-29", "2023-12-31"], ["2023-02-30", "2024-04-31"]),
        ("date-time", ["2024-01-31T23:59:01.5+02:00"], ["2024-01-31T24:00:00Z", "2024-01-31"]),
        ("time", ["10:30:00Z"], ["10:30"]),
        ("duration", ["P1Y2MT3H", "P2W", "PT5S"], ["P", "P1S"]),
        ("email", ["a.b+c@d-e.fg"], ["a..b@c.de", "a"]),
        ("hostname", ["a-b.c"], ["-a"]),
        ("ipv4", ["10.0.0.255"], ["10.0.0.256"]),
        ("ipv6", ["::1", "fe80::", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
        ("uuid", [UUID4], [UUID4[1:]]),
        ("uri", ["https://u@[::1]:80/a%20b?c=/#d", "urn:a:b", "file:///a"], ["a b:c", "/a", "a:%"]),
    ],
)
def test_a_bare_string_has_its_format(model, format, valid, invalid):
    schema, values = TEXT | {"format": format, "maxLength": 200}, valid + invalid
    expected = [value in valid for value in values]
    assert model.allows(replying(schema) | NO_THOUGHT, map(json.dumps, values)) == expected
    calls = (model.call({"a": value}) for value in values)
    assert model.allows(forcing(holding(a=schema), strict=True), calls) == expected


def test_a_schema_may_hold_itself(model):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "size": INTEGER}}
    schema = {"$ref": "#/$defs/node", "$defs": {"node": node}}
    calls = (model.call({"next": {"next": {"size": size}}}) for size in (1, "a"))
    assert model.allows(forcing(schema, strict=True), calls) == [1, 0]


def test_gemma_writes_json_for_a_part_that_is_too_intricate_or_too_deep(gemma):
    pattern = {"type": "object", "patternProperties": {"^x": INTEGER}, "additionalProperties": False}
    replies = [f"<|tool_call>call:weather{{a:{value}}}<tool_call|>" for value in ('{"x": 1}', '{"y": 1}')]
    assert gemma.allows(forcing(holding(a=pattern), strict=True), replies) == [1, 0]
    links = {f"d{at}": {"properties": {"a": {"$ref": f"#/$defs/d{(at + 1) % 60}"}}} for at in range(60)}
    schema = holding(a={"$ref": "#/$defs/d0"}) | {"$defs": links}
    assert gemma.allows(forcing(schema, strict=True), [gemma.call({"a": {"a": {}}})]) == [1]


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"anyOf": [{"$ref": "#/$defs/count"}, NULL]}, {"integer", "null"}),
        ({"allOf": [{"type": "number"}, {"$ref": "#/$defs/count"}]}, {"integer"}),
        ({"oneOf": [{"const": "1"}, {"enum": [False]}]}, {"string", "boolean"}),
        ({"type": "STRING", "nullable": True}, {"string", "null"}),
        ({"type": ["int", "list"]}, {"integer", "array"}),
        ({"items": TEXT}, {"array"}),
        *(
            (each, ANY_TYPE)
            for each in ({}, True, "text", {"type": 1}, {"anyOf": 1}, {"$ref": "#/$defs/loop"})
        ),
    ],
)
def test_an_arguments_types_come_from_any_schema(schema, types):
    definitions = {"count": INTEGER, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
    root = {"allOf": [holding(a=schema)], "additionalProperties": TEXT, "$defs": definitions}
    assert types_of_properties(root) == {"a": types, "": {"string"}}


def test_a_call_that_was_cut_short_is_not_run_and_may_be_sent_back(model):
    reply = model.tokens(model.call({"city": "Rox"}).partition("x")[0] + ENDS[model.format])
    texts, reason = transcribe(model.preparer, reply)
    assert reason == "length"
    assert "Ro" in prompt_text(model.preparer, "chat", {"messages": HELLO + called(texts["arguments"])})


def test_a_begun_thought_is_continued(model):
    fields = {
        "messages": [*HELLO, {"role": "assistant", "reasoning_content": "a"}],
        "continue_final_message": True,
    }
    thought, end = THOUGHTS[model.format]
    opened = tokens(model.preparer, "chat", {"messages": HELLO}) + model.tokens(thought)
    for options in {}, NO_THOUGHT:
        assert tokens(model.preparer, "chat", fields | options) == opened
    assert transcribe(model.preparer, model.tokens(f" b{end}c"), **fields)[0] == {
        "reasoning": " b",
        "content": "c",
    }


@pytest.mark.parametrize("typed", [*tagged.QWEN_MARKERS, *tagged.GEMMA_MARKERS, "a</s", "<s", "/s", "s>"])
def test_typed_markers_stay_text_even_where_the_template_could_complete_them(model, typed):
    markers = {1, 2, *range(263, model.size)}

    def control_tokens(text):
        tool = {"name": text, "description": text, "parameters": {"properties": {text: TEXT}, text: text}}
        turns = [
            *({"role": role, "content": text} for role in ("system", "user")),
            *({"role": "assistant", "content": each} for each in (f"So {text}", ">")),
            *called({text: text, "b": [{text: text}]}, text, content=text, reasoning_content=text),
        ]
        prompt = tokens(model.preparer, "chat", {"messages": turns, "tools": [tool]})
        return [token for token in prompt if token in markers]

    assert control_tokens(typed) == control_tokens("a")


def test_a_greeting_may_come_first_where_the_template_only_needs_a_user_somewhere(tiny, tmp_path):
    preparer = checkpoint_in("qwen_xml", tiny, tmp_path).preparer
    greeting, system = {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "Greet"}
    texts = [prompt_text(preparer, "chat", {"messages": turns}) for turns in ([greeting, *HELLO], [system])]
    assert [text.count("<s>user") for text in texts] == [1, 1]


def test_ordinary_prompts_are_the_templates_own(model, tmp_path):
    reference = AutoTokenizer.from_pretrained(tmp_path)
    for seed in range(25):
        body = bodies(random_history(random.Random(seed), orderly=True))["chat"]
        for turn in body["messages"]:
            turn["content"] = " Vec<".join(part["text"] for part in turn["content"]) + " Vec<T" * (seed % 2)
            for call in turn.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        expected = reference.apply_chat_template(
            body["messages"], body["tools"], add_generation_prompt=True, return_dict=False
        )
        assert tokens(model.preparer, "chat", body) == expected


@pytest.mark.parametrize(
    "texts",  # transformers drops the private characters in the last.
    [("<turn", "|>"), ("<", "turn", " |> a"), ("<turn ", "", "|>"), ("<turn\U000f0000", "\U000f0000|>")],
)
def test_gemmas_texts_in_a_row_make_no_token(gemma, texts):
    turns = [*HELLO, *({"role": "assistant", "content": text} for text in texts), *HELLO]
    assert tokens(gemma.preparer, "chat", {"messages": turns}).count(*gemma.tokens("<turn|>")) == 3


def test_gemma_may_open_its_own_turn(gemma):
    header, thought = "<|turn>model\n", "".join(THOUGHTS["gemma4"])
    assert transcribe(gemma.preparer, gemma.tokens(f"{header}b<turn|>")) == ({"content": "b"}, "stop")
    rome, oslo = (gemma.call({"city": city}) for city in ("Rome", "Oslo"))
    replies = [header + each for each in ("b", rome, thought + rome, oslo)]
    assert gemma.allows(STRICT, replies) == [1, 1, 1, 0]


@pytest.mark.parametrize("before", ["<|turn>model\n", "So. ", "<|channel>thought<channel|>"])
def test_gemmas_budget_holds_wherever_a_thought_opens(gemma, before):
    fields = {"thinking": {"type": "enabled", "budget_tokens": 20}, "max_tokens": 200}
    replies = [f"{before}<|channel>thought{'x' * length}\n<channel|>b" for length in (10, 21)]
    assert gemma.allows(fields, replies, "messages") == [1, 0]


def test_gemmas_template_hides_nothing(gemma):
    schema = holding(description=TEXT, unit={"$ref": "#/$defs/unit"}) | {"$defs": {"unit": {"const": "cm"}}}
    first, second = called({}, "one", ""), called({}, "two", "")
    calls = {"role": "assistant", "tool_calls": first[0]["tool_calls"] + second[0]["tool_calls"]}
    turns = [
        *HELLO,
        {"role": "assistant", "content": "Say `<|channel>` so."},
        *HELLO,
        calls,
        first[1],
        second[1],
    ]
    text = prompt_text(
        gemma.preparer, "chat", {"messages": turns, "tools": [{"name": "f", "parameters": schema}]}
    )
    assert '"cm"}}} description unit' in text and "Say `<|channel>` so." in text
    assert text.endswith("<|tool_response>one Ok<|tool_response>two Ok")


def test_gemmas_thought_is_read_even_where_the_prompt_has_closed_one(gemma):
    reply = gemma.tokens("<|channel>thought\na<channel|>b<turn|>c")
    for fields in NO_THOUGHT, NO_THOUGHT | {"tools": []}:
        assert transcribe(gemma.preparer, reply, **fields) == ({"reasoning": "a", "content": "b"}, "stop")
