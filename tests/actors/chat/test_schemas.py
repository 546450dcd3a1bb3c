"""Schemas as generators write them, and what is kept of one that llguidance cannot take."""

import decimal
import enum
import json
import pathlib
import random
import re
import sys
from typing import Annotated, Literal

import pydantic
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from tests.actors.chat.formats import FORMATS, Checkpoint, checkpoint_in
from tests.actors.chat.test_grammars import FORMAT, NAMED, ROME, STRICT, TOOLS, hermes, llama
from tests.actors.gateway.conversations import HERMES_TEMPLATE, MARKERS
from tf_actor.actors.chat.schemas.patterns import can_enforce, equivalent_patterns

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
ADDRESS = "^(?!-)[a-z.-]+@[a-z]+$"
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
UUID4, UUID1 = "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-12d3-a456-426614174000"


@pytest.fixture
def model(tiny):
    return Checkpoint(replace(tiny(HERMES_TEMPLATE, MARKERS), max_model_len=1 << 20))


@pytest.fixture(params=FORMATS)
def each(request, tiny, tmp_path):
    return checkpoint_in(request.param, tiny, tmp_path)


def replying(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def forcing(schema, **fields):
    return {"tools": [{"name": "weather", "parameters": schema} | fields]} | NAMED


def holding(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": NUMBER}


def judged(model, schema, values):
    return model.allows(replying(schema), [json.dumps(value, ensure_ascii=False) for value in values])


GENERATED = [
    (record(TEXT), [{}, {"a": 1}], [{"a": "b"}]),
    (record(TEXT | {"enum": ["a", "b"]}) | {"required": ["a"]}, [{"a": 1, "b": 2}], [{}, {"a": 1, "c": 2}]),
    (record(TEXT | {"pattern": "^x-"}), [{"x-a": 1}], [{"a": 1}, {"x-a": "b"}]),
    (record(TEXT | {"minLength": 1, "maxLength": 2}), [{"é": 1}], [{"": 1}, {"abc": 1}]),
    (TEXT | {"format": "starts_with", "pattern": r"^a\/.*"}, ["a/b"], ["b"]),
    (TEXT | {"format": "email", "pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a@c"]),
    (TEXT | {"format": "time", "pattern": r"^\d\d:\d\d$"}, ["10:30"], ["10"]),
    (TEXT | {"format": "duration", "pattern": r"^P(?:(\d+W)|(?!.*W)(\d+D)?)$"}, ["P1W"], ["P", "1W"]),
    (TEXT | {"pattern": r"^[^[\]]+{{[^]}}$"}, ["a{{\n}}"], ["[{{a}}", "a"]),
    (NUMBER | {"minimum": -sys.float_info.max, "maximum": sys.float_info.max}, [6e23, -1.5], ["a"]),
    (NUMBER | {"minimum": 0, "maximum": 3.4e38}, [1.5], [-1, 10**39]),
    ({"type": "array", "items": {"anyOf": [{"not": {}}, TEXT]}, "uniqueItems": False}, [["a"]], [[1]]),
    (TEXT | {"enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    ({"oneOf": [holding(t={"const": 1}), holding(t={"const": 2}, a=TEXT)]}, [{"t": 1}], [{"t": 2}, {"t": 3}]),
    (
        {"allOf": [holding(a=TEXT), holding(b=TEXT)], "unevaluatedProperties": False},
        [{"a": "", "b": ""}],
        [{"a": ""}, {"a": "", "b": "", "c": ""}],
    ),
    (
        holding(a={"oneOf": [TEXT, NUMBER], "nullable": True}, b={"$ref": "#/properties/a/oneOf/1"}),
        [{"a": None, "b": 1}],
        [{"a": None, "b": ""}],
    ),
    (holding(a={"$id": "T0", "type": "array", "items": {"$ref": "T0"}}), [{"a": [[], [[]]]}], [{"a": [1]}]),
    ({"$ref": "#/components/a~1b", "components": {"a/b": {"$anchor": "c"} | TEXT}}, ["a"], [1]),
    ({"$id": "urn:a", "$ref": "#c", "$defs": {"a": {"$anchor": "c"} | TEXT}}, ["a"], [1]),
    (
        holding(pattern=TEXT, nullable={"const": {"not": {}}}),
        [{"pattern": "", "nullable": {"not": {}}}],
        [{}],
    ),
]
"""In the shapes that zod 3 and 4, TypeBox and OpenAPI's converters write."""


def test_generated_schemas_are_enforced(model):
    for schema, valid, invalid in GENERATED:
        assert judged(model, schema, valid + invalid) == [True] * len(valid) + [False] * len(invalid), schema


class Unit(enum.StrEnum):
    METRE = "m"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    next: Annotated["Branch | Leaf", pydantic.Field(discriminator="kind")]


def test_a_reply_is_allowed_just_where_pydantic_takes_it(model):
    def is_valid(adapter, value):
        try:
            adapter.validate_json(json.dumps(value))
        except pydantic.ValidationError:
            return False
        return True

    for annotation, values in [
        (dict[Unit, int], [{"m": 1}, {"a": 1}]),
        (dict[pydantic.UUID4, int], [{UUID4: 1}, {UUID1: 1}]),
        (pydantic.UUID4, [UUID4, UUID1]),
        (pathlib.Path, ["a/b", 1]),
        (pydantic.IPvAnyAddress, ["10.0.0.1", "::1", "a"]),
        (pydantic.Base64Str, ["YQ==", "Y"]),
        (decimal.Decimal, [1.5, "1.5", None]),
        (Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)], [-5, 2**63]),
        (Branch, [{"kind": "branch", "next": next} for next in ({"kind": "leaf"}, {}, {"kind": "branch"})]),
    ]:
        adapter = pydantic.TypeAdapter(annotation)
        expected = [is_valid(adapter, value) for value in values]
        assert set(expected) == {True, False}
        assert judged(model, adapter.json_schema(), values) == expected, annotation


def test_a_step_allows_its_multiples_and_nothing_else(model):
    numbers = [decimal.Decimal(hundredths) / 100 for hundredths in (*range(-7, 30), 70, 115, 700, 1001, 1002)]
    for step in "0.07", "0.14", "0.23", "0.01", "0.035":
        # llguidance has a number written with as many decimals as its step.
        written = [str(number.quantize(decimal.Decimal(step))) for number in numbers]
        allowed = model.allows(replying(NUMBER | {"multipleOf": float(step)}), written)
        assert allowed == [number % decimal.Decimal(step) == 0 for number in numbers], step


@pytest.mark.parametrize(
    "pattern",
    [ADDRESS, EMAIL, r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^(?=.*a)(?![\d.])(?=.{2,4}$).*$", r"^(?=a|-$).+"],
)
def test_a_leading_lookahead_becomes_patterns_that_match_the_same(model, pattern):
    assert all(map(can_enforce, equivalent_patterns(pattern)))
    choose = random.Random(0).choices
    texts = ["".join(choose(["a", "-", ".", "1", "@a", "a@a.aa"], k=index % 4)) for index in range(120)]
    expected = [bool(re.search(pattern, text)) for text in texts]
    assert set(expected) == {True, False}
    assert judged(model, TEXT | {"pattern": pattern}, texts) == expected


UNENFORCEABLE = [
    (TEXT | {"pattern": r"^[a-z]+(?<!x)\b$", "maxLength": 2}, "ax", ["A", "abc"]),
    (TEXT | {"pattern": r"^(a)\1$", "maxLength": 2}, "b", ["abc"]),
    ({"type": "array", "items": NUMBER, "uniqueItems": True}, [1, 1], [["a"]]),
    (
        {"type": "object", "patternProperties": {"a": NUMBER, "b": NUMBER}, "additionalProperties": False},
        {"a": 1},
        [1],
    ),
    ({"oneOf": [NUMBER, {"type": "integer"}]}, 1, ["a"]),
    ({"type": "integer", "minimum": 2, "maximum": 1}, 1, ["a"]),
    ({"type": "int", "enum": [1]}, 1, [2]),
    (NUMBER | {"$ref": "https://example.invalid/a.json"}, 1, ["a"]),
    ({"type": "object", "properties": {"a": "string"}, "required": True}, {"a": 1}, [1]),
    (holding(a=NUMBER) | {"dependencies": {"a": ["b"]}}, {"a": 1}, [{}]),
]


def test_a_tool_that_is_not_strict_keeps_all_that_can_be_enforced(each):
    for part, valid, invalid in UNENFORCEABLE:
        schema = holding(a=part, b={"enum": [1]})
        calls = [{"a": valid, "b": 1}, {"a": valid, "b": 2}, *({"a": value, "b": 1} for value in invalid)]
        assert each.allows(forcing(schema), map(each.call, calls)) == [1, 0, *[0] * len(invalid)], part
        for promise in forcing(schema, strict=True), replying(schema):
            refusal = each.prepare(promise)
            assert refusal.status == 400 and "cannot be enforced" in refusal.message


def test_every_format_takes_a_lookahead_a_record_and_a_step(each):
    schema = holding(a=TEXT | {"pattern": ADDRESS}, b=record(TEXT), c=NUMBER | {"multipleOf": 0.07})
    valid = {"a": "a-@b", "b": {"c": 1}, "c": 0.21}
    values = [valid, valid | {"a": "-a@b"}, valid | {"b": {"c": ""}}, valid | {"c": 0.2}]
    for strict in False, True:
        assert each.allows(forcing(schema, strict=strict), map(each.call, values)) == [1, 0, 0, 0]
    assert each.allows(replying(schema), [each.answer(json.dumps(value)) for value in values]) == [1, 0, 0, 0]


def test_an_optional_parameter_that_nothing_follows_is_left_out(each):
    schema = {"properties": {"a": {"not": {}}, "b": TEXT | {"const": 1}, "c": NUMBER}}
    calls = map(each.call, [{"c": 1}, {"c": ""}, {"a": 1}, {"b": 1}])
    assert each.allows(forcing(schema), calls) == [1, 0, 0, 0]


def test_tools_that_are_too_much_together_can_still_be_called(model):
    def tool(number):
        properties = {f"p{at}": TEXT | {"maxLength": 400 * number + at + 1} for at in range(400)}
        return {"name": f"t{number}", "parameters": {"properties": properties}}

    fields = {"tools": [*map(tool, range(40)), *STRICT["tools"]], "tool_choice": "required"}
    assert model.allows(fields, [hermes('{"p0": 1}', "t0"), hermes(ROME), hermes("{}")]) == [1, 1, 0]


def test_a_tag_beyond_any_float_does_not_crash_the_preparer(model):
    union = {"oneOf": [holding(tag={"const": tag}) for tag in (1, 10**400)]}
    assert model.allows(forcing(holding(a=union)), [hermes('{"a": {"tag": 1}}')]) == [1]


def test_a_refusal_names_the_tool_the_keyword_and_the_cause(model):
    message = model.prepare(forcing(holding(a=TEXT | {"pattern": "a(?!b)"}), strict=True)).message
    assert '`pattern` in `weather` is "a(?!b)" (look-around' in message


@pytest.mark.parametrize("field", [{"min_tokens": 1}, {"ignore_eos": True}])
def test_strict_is_never_turned_off(model, field):
    refusal = model.prepare(STRICT | field)
    assert (refusal.status, refusal.param) == (400, *field)
    assert model.sampling(TOOLS | field).grammar is None


def test_llama_3_may_write_a_sentence_and_then_only_a_valid_call(tiny, tmp_path):
    model = checkpoint_in("llama3", tiny, tmp_path)
    replies = [
        f"So: {llama(ROME)}",
        f'{{"name": "Bob", "age": 3}} {{"name": "Ann"}} {llama(ROME)}; {llama(ROME)}',
        f"So: {llama('{}')}",
        f"So: {llama('{}', 'other')}",
        'So: {"type": "tool", "name": "weather"}',
    ]
    assert model.allows(STRICT, replies) == [1, 1, 0, 0, 0]
    many = [*STRICT["tools"], *({"name": f"tool_{number}"} for number in range(300))]
    assert model.allows({"tools": many}, replies) == [1, 1, 0, 0, 0]


def saved_by_a_trainer(served, change):
    path = f"{served.folder}/tokenizer.json"
    tokenizer = Tokenizer.from_file(path)
    change(tokenizer)
    tokenizer.save(path)
    return served


@pytest.mark.parametrize("spare_rows", [0, 1, 70])
def test_schemas_work_whatever_a_trainer_left_in_the_tokenizer(tiny, spare_rows):
    def change(tokenizer):
        tokenizer.add_special_tokens([f"[PAD{number}]" for number in range(40)])
        tokenizer.enable_padding(length=64, pad_id=tokenizer.token_to_id("[PAD0]"), pad_token="[PAD0]")
        tokenizer.enable_truncation(1)

    served = saved_by_a_trainer(tiny(HERMES_TEMPLATE, MARKERS), change)
    model = Checkpoint(replace(served, vocab_size=served.vocab_size + spare_rows))
    assert model.allows(FORMAT, [f"<think>a</think>{ROME}", "{}"]) == [1, 0]
    assert model.allows(TOOLS | NAMED, [hermes(ROME), hermes("{}")]) == [1, 0]
    assert max(model.next_tokens(model.sampling(STRICT), [])) < served.vocab_size


def test_a_marker_that_only_the_tokenizers_config_lists_is_its_token(tiny):
    served = tiny(HERMES_TEMPLATE, MARKERS[:3])
    path = pathlib.Path(served.folder, "tokenizer_config.json")
    listed = {"added_tokens_decoder": {str(served.vocab_size): {"content": MARKERS[3], "special": False}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | listed))
    model = Checkpoint(replace(served, vocab_size=served.vocab_size + 1))
    tokens = [*model.tokens(hermes(ROME).removesuffix(MARKERS[3])), served.vocab_size]
    assert model.follows(model.sampling(TOOLS | NAMED), tokens)


def test_no_text_is_barred_where_the_end_of_text_has_an_unusual_name(tiny):
    served = tiny(HERMES_TEMPLATE)
    for path in pathlib.Path(served.folder).glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("</s>", "<stop>"))
    path = pathlib.Path(served.folder, "tokenizer.json")
    tokenizer = json.loads(path.read_text().replace("<unk>", "unknown"))
    path.write_text(json.dumps(tokenizer | {"added_tokens": tokenizer["added_tokens"][1:]}))
    model = Checkpoint(served)
    assert 0 in model.next_tokens(model.sampling(replying(TEXT)), model.tokens('"'))
