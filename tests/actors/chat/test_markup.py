"""Reasoning and tool calls: what the parsers read, however the text is split."""

import json
import random
import re
import time
from itertools import accumulate, product

import pytest
from msgspec.structs import replace

from tests.actors.chat.tagged import GEMMA_MARKERS, QUOTE, gemma, qwen
from tf_actor.actors.chat.formats.deepseek.parser import CLOSE, OPEN
from tf_actor.actors.chat.formats.harmony import parser as harmony
from tf_actor.actors.chat.formats.registry import format_of
from tf_actor.protocol.messages.from_preparer import Markup

HERMES = Markup("optional", "hermes", ("f", "g"))
LLAMA = Markup("optional", "llama3", ("f", "g"))
MISTRAL = Markup("optional", "mistral_args", ("f", "g", "fg"))
HARMONY = Markup("none", "harmony", ("f", "g", "f g"))
DEEPSEEK = Markup("open", "dsml_v41", ("f", "g"))
TYPES = {"a": ("string",), "b": ("integer", "null", "string"), "c": ("array", "boolean", "object")}
QWEN = Markup("open", "qwen_xml", ("f", "g"), argument_types={"f": TYPES})
CODER = replace(QWEN, reasoning="optional")
GEMMA = Markup("optional", "gemma4", ("f", "g {"), thought_markers=("<|channel>thought", "<channel|>"))
MARKUPS = [
    HERMES,
    LLAMA,
    Markup("open"),
    Markup("optional"),
    Markup("none", "hermes", ("f",), single_call=True),
    Markup("open", "llama3", ("f",), single_call=True),
    MISTRAL,
    Markup("none", "mistral", ("f",), single_call=True),
    HARMONY,
    Markup("none", "harmony", ("f",), single_call=True, prompt_ending="closed_turn"),
    Markup(format="harmony", prompt_ending="open_turn"),
    DEEPSEEK,
    QWEN,
    CODER,
    replace(QWEN, reasoning="none", single_call=True),
    GEMMA,
    replace(GEMMA, reasoning="open", single_call=True),
    replace(GEMMA, reasoning="none", tool_names=()),
    replace(HERMES, has_reply_schema=True),
    Markup("none", "dsml_v4", ("f",), single_call=True),
    Markup("continued", "dsml_v4"),
]
INVOKE, INVOKED = f'{OPEN} calls>\n{OPEN} invoke name="f">\n', f"{CLOSE} invoke>\n"
STRING, NO_STRING = (f'{OPEN} parameter name="a" string="{flag}">' for flag in ("true", "false"))
VALUE_END = f"{CLOSE} parameter>\n"
F = '{"name": "f", "arguments": {"a": "}</tool_call>\\""}}'
F_PARTS = [("call", "f"), ("arguments", '{"a": "}</tool_call>\\""}')]
NO_ARGUMENTS = ("arguments", "{}")
UNOFFERED = '{"name": "h", "parameters": {}}'
MINISTRAL = Markup("optional", "mistral_args", ("f",), thought_markers=("[THINK]", "[/THINK]"))
FUNCTION, FUNCTION_END = "<tool_call>\n<function=f>\n", "</function>\n</tool_call>"
FRAGMENTS = [
    *("```", UNOFFERED, " to=a.b", "to=functions.h"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<tool", "</", F),
    *('{"name": "f"', '{"name": "h"', ', "arguments": ', '"parameters":', '"name":"g"', '"type": 1', "null"),
    *'{}[]"\\:,; \n<aé',
    *("[TOOL_CALLS]", "[TOOL_CALLS][", "[TOOL_CALLS]f[ARGS]", "[CALL_ID]", "[ARGS]", "f", "g"),
    *(*harmony.MARKERS, "<|channel|>analysis", "final", "assistant", " to=functions.f", "to", " json"),
    *(OPEN, CLOSE, OPEN[:3], INVOKE, INVOKED, STRING, NO_STRING, VALUE_END, f"{CLOSE}tool_calls>", '">'),
    *(
        FUNCTION,
        FUNCTION_END,
        "<function=f>",
        "</function>",
        "</parameter>",
        "\n</parameter>\n",
        "<parameter=",
    ),
    *(*(f"<parameter={key}>\n" for key in "abcd"), "None", "True", "12", "'", "\\u00", "\\ud83d"),
    *(*GEMMA_MARKERS[:5], "thought", "<|tool_call>call:f{", "a:", f"a:{QUOTE}b{QUOTE}", "}<tool_call|>"),
]
OPENINGS = [
    "",
    "<think>",
    "<tool_call>",
    '{"name": "f"',
    "[TOOL_CALLS]",
    " to=f<|message|>",
    INVOKE,
    INVOKE + STRING,
    *(f"{FUNCTION}<parameter={key}>\n" for key in "bc"),
    "<|channel>thought",
    "<|tool_call>call:f{",
]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>a{NEXT}"
ARGUMENTS = F_PARTS[1][1]
_HARMONY_MARKER = re.compile(f"({'|'.join(map(re.escape, harmony.MARKERS))})")


def parser_of(markup):
    return format_of(markup).parser(markup)


def harmony_parts(markup, pieces):
    """A marker is one token, so it comes whole, with the piece in which it starts."""
    parser, text, start = parser_of(markup), "".join(pieces), 0
    markers = [match.span() for match in _HARMONY_MARKER.finditer(text)]
    cuts = {cut for cut in accumulate(map(len, pieces)) if not any(a < cut < b for a, b in markers)}
    for end in sorted(cuts.union(*markers)):
        piece, start = text[start:end], end
        yield from parser.mark(piece) if piece in harmony.MARKERS else parser.feed(piece)
    yield from parser.feed("", is_last=True)


def text_parts(markup, pieces):
    parser = parser_of(markup)
    for index, piece in enumerate(pieces):
        yield from parser.feed(piece, is_last=index == len(pieces) - 1)


def parse(markup, pieces):
    """Neighbouring parts of one kind are joined."""
    joined = []
    for part in (harmony_parts if markup.format == "harmony" else text_parts)(markup, pieces):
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
    assert all(name and markup.tool_names for kind, name in whole if kind == "call")
    assert kinds.count("call") < 2 or not markup.single_call
    may_lose_text = (
        "call" in kinds
        or any(marker in text for marker in ("<think>", "<|", "<channel|>"))
        or (markup.format == "harmony" and "to=" in text)
    )
    if markup.reasoning not in ("open", "continued") and not may_lose_text:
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
        (HERMES, "<think>a <tool_call> </thi", [("reasoning", "a <tool_call> </thi")]),
        (Markup("open"), f"{call(F)}</think>", [("reasoning", call(F))]),
        (HERMES, f"<think>a\n{call(F)}", [("reasoning", "a"), *F_PARTS]),
        (
            HERMES,
            f"<think>{call(F)}a\n</think>\n\nb</think>{call(F)}",
            [*F_PARTS, ("reasoning", "a"), ("content", "b</think>"), *F_PARTS],
        ),
        (HERMES, "<think><tool_call>{a}</think>b", [("reasoning", "<tool_call>{a}"), ("content", "b")]),
        (
            MINISTRAL,
            "[THINK]a[TOOL_CALLS]f[ARGS]{}[/THINK]",
            [("reasoning", "a"), ("call", "f"), NO_ARGUMENTS],
        ),
        (replace(HERMES, has_reply_schema=True), f"[{call(F)}]", [("content", f"[{call(F)}]")]),
        (replace(HERMES, has_reply_schema=True), call(F), F_PARTS),
        (
            QWEN,
            f"a\n</think>\n\nb\n\n{qwen({}, 'f')}\n{qwen({}, 'h')}",
            [("reasoning", "a"), ("content", "b"), ("call", "f"), NO_ARGUMENTS, ("call", "h"), NO_ARGUMENTS],
        ),
        (QWEN, f"a\n{qwen({}, 'f')}\n</think>\n", [("reasoning", "a"), ("call", "f"), NO_ARGUMENTS]),
        (
            QWEN,
            "a <tool_call> <function=f></think>b",
            [("reasoning", "a <tool_call> <function=f>"), ("content", "b")],
        ),
        (CODER, f"a\n<function=f>\n{FUNCTION_END}", [("content", "a"), ("call", "f"), NO_ARGUMENTS]),
        (CODER, "a <function=h> <tool_call>b", [("content", "a <function=h> <tool_call>b")]),
        (CODER, f"{FUNCTION}<parameter=a>\nb", [("call", "f"), ("arguments", '{"a": "b"')]),
        (GEMMA, "<|channel>thought\na\n<channel|>b", [("reasoning", "a"), ("content", "b")]),
        (
            GEMMA,
            f"<|channel>thought\na{gemma({}, 'g {')}",
            [("reasoning", "a"), ("call", "g {"), NO_ARGUMENTS],
        ),
        (
            GEMMA,
            f"a{gemma({}, 'h')}<|tool_call>call:f<tool_call|>",
            [("content", "a"), ("call", "h"), NO_ARGUMENTS, ("call", "f"), NO_ARGUMENTS],
        ),
        (
            GEMMA,
            "a <|channel>thought\nb<channel|>c<channel|> d",
            [("content", "a "), ("reasoning", "b"), ("content", "c d")],
        ),
        (GEMMA, "<|turn>model\n<|channel>thought\na<channel|>b", [("reasoning", "a"), ("content", "b")]),
        (GEMMA, "a <|tool_call>f{}", [("content", "a <|tool_call>f{}")]),
        (GEMMA, f"<|tool_call>call:f{{a:{QUOTE}b", [("call", "f"), ("arguments", '{"a": "b')]),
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
        (HERMES, "a " + call('{"name": "other"}'), [("content", "a"), ("call", "other"), NO_ARGUMENTS]),
        (HERMES, call('{"name": ""}'), [("content", call('{"name": ""}'))]),
        (HERMES, call("no") + call(F), [("content", call("no")), *F_PARTS]),
        (MARKUPS[4], call(F) + call(F), F_PARTS),
        (LLAMA, f"<|python_tag|>{F}; {F}\n{F}", F_PARTS * 3),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', [("call", "g"), ("arguments", "{}")]),
        (LLAMA, ' {"name": "Paris", "size": 2}', [("content", ' {"name": "Paris", "size": 2}')]),
        (LLAMA, f"I will look.\n\n{F}", [("content", "I will look."), *F_PARTS]),
        (LLAMA, f"A {{b}} {{ <|python_tag|>{F} c", [("content", "A {b} { "), *F_PARTS, ("content", "c")]),
        (LLAMA, f"So: {UNOFFERED}", [("content", "So:"), ("call", "h"), NO_ARGUMENTS]),
        (LLAMA, '{"name": "f"}', [("call", "f"), NO_ARGUMENTS]),
        (replace(LLAMA, has_reply_schema=True), UNOFFERED, [("content", UNOFFERED)]),
        *(
            (LLAMA, text, [("content", text)])
            for text in (
                f"Like:\n```json\n{F}\n```\n",
                f'Here: {{"steps": [{F}]}} ',
                f" [{F}]",
                'Use {"name": "f"}.',
                '{"name": "Paris"}',
                '{"name": "h", "parameters": 3}',
                '{"name": "h", "parameters": {}, "size": 2}',
            )
        ),
        (MINISTRAL, "[THINK]a[/THINK]b", [("reasoning", "a"), ("content", "b")]),
        (
            MINISTRAL,
            "[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{}",
            [("reasoning", "a"), ("call", "f"), NO_ARGUMENTS],
        ),
        (Markup("continued"), " a</think>b", [("reasoning", " a"), ("content", "b")]),
        (MISTRAL, f'Sure. [TOOL_CALLS] [{F[:-1]}, "id": "a"}}, {F}]', [("content", "Sure."), *F_PARTS * 2]),
        (MISTRAL, f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]f[CALL_ID]a1[ARGS]{ARGUMENTS}", F_PARTS * 2),
        (MISTRAL, '[TOOL_CALLS]fg[ARGS]{"a', [("call", "fg"), ("arguments", '{"a')]),
        (MISTRAL, "a [TOOL_CALLS]h[ARGS]{}", [("content", "a"), ("call", "h"), NO_ARGUMENTS]),
        (MISTRAL, "[TOOL_CALLS]no call[ARGS]{}", [("content", "[TOOL_CALLS]no call[ARGS]{}")]),
        (MISTRAL, '[TOOL_CALLS][{"name": "h"}]', [("call", "h"), NO_ARGUMENTS]),
        (MARKUPS[7], f"[TOOL_CALLS][{F}, {F}]", F_PARTS),
        (HARMONY, f"{THOUGHT}<|channel|>final<|message|> b\n", [("reasoning", "a"), ("content", " b\n")]),
        (HARMONY, THOUGHT * 2 + "<|channel|>fin", [("reasoning", "a\n\na")]),
        (HARMONY, f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}", F_PARTS),
        (HARMONY, f"<|channel|>analysis to=functions.f<|constrain|>json<|message|>{ARGUMENTS}", F_PARTS),
        (HARMONY, f" to=functions.f<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>", F_PARTS),
        (
            HARMONY,
            f"<|channel|>commentary<|message|>Plan{NEXT} to=functions.f g<|channel|>commentary<|message|>",
            [("content", "Plan"), ("call", "f g"), ("arguments", "{}")],
        ),
        (HARMONY, "<|channel|>commentary to=functions.fg<|message|>{}", [("call", "fg"), NO_ARGUMENTS]),
        (
            HARMONY,
            "<|channel|>analysis to=browser.open<|message|> {}",
            [("call", "browser.open"), NO_ARGUMENTS],
        ),
        (HARMONY, "<|channel|>final to=user<|message|>{}", [("content", "{}")]),
        (HARMONY, "<|channel|>analysis to=python code<|message|>1 + 1", [("reasoning", "1 + 1")]),
        (HARMONY, f"{THOUGHT}<|channel|>commentary to=functions.f json", [("reasoning", "a")]),
        (HARMONY, "<|channel|>final No marker", [("content", "No marker")]),
        (HARMONY, " to", [("content", " to")]),
        (HARMONY, " today<|return|>and on", [("content", " today\n\nand on")]),
        (Markup(format="harmony", prompt_ending="open_turn"), " to=a", [("content", " to=a")]),
        (DEEPSEEK, "\n a \n</think>\n\n b\n", [("reasoning", " a "), ("content", " b\n")]),
        (MARKUPS[-1], f"\na</think>{INVOKE}", [("reasoning", "\na"), ("content", INVOKE)]),
        (DEEPSEEK, f"a\n\n{INVOKE}{INVOKED}", [("reasoning", "a"), ("call", "f"), ("arguments", "{}")]),
        (
            DEEPSEEK,
            f'</think>a\n{OPEN} invoke name="h">{INVOKED}',
            [("content", "a"), ("call", "h"), NO_ARGUMENTS],
        ),
        (DEEPSEEK, f'</think>a\n{OPEN} invoke name="">', [("content", f'a\n{OPEN} invoke name="">')]),
        (DEEPSEEK, f'{INVOKE}{STRING}"\n', [("call", "f"), ("arguments", '{"a": "\\"\\n')]),
        (DEEPSEEK, f"{INVOKE}{NO_STRING}1{VALUE_END}{OPEN} para", [("call", "f"), ("arguments", '{"a": 1')]),
        (
            MARKUPS[-2],
            f"{INVOKE}{NO_STRING}True{VALUE_END}{INVOKED}" * 2,
            [("call", "f"), ("arguments", '{"a": "True"}')],
        ),
    ],
)
def test_replies_divide(markup, text, expected):
    assert parse(markup, [text]) == parse(markup, list(text)) == expected


def arguments_in(markup, text):
    parts = parse(markup, [text])
    assert parse(markup, list(text)) == parts
    [name, (_, arguments)] = parts
    assert name == ("call", "f")
    return arguments


@pytest.mark.parametrize(
    ("key", "texts"),
    [
        ("a", {text: text for text in ("12", "None", "[1]", '"a"', "", "\n a\\n\n\n", "é<", "</function>")}),
        ("a", {text: text for text in ("<x>\n</parameter>\n</x>", "\n</parameter>", "b\n<parameter=z>\nc")}),
        ("b", {"12": 12, "-0": 0, "None": None, "null": None, "012": "012", "1.5": "1.5", "True": "True"}),
        ("b", {"12 a": "12 a", "None\n": "None\n", "[1]": "[1]", "": ""}),
        ("c", {"True": True, " false ": False, '[1,\n {"a": "\\u00e9\\""}]': [1, {"a": 'é"'}], "yes": "yes"}),
        ("c", {"{'a': None, 'b': ['\\'\"', True,],}": {"a": None, "b": ["'\"", True]}, '["a\nb"]': ["a\nb"]}),
        ("c", {'["</parameter><parameter=a>"]': ["</parameter><parameter=a>"]}),
        ("d", {"1.5e3": 1500, "False": False, '{"a": 1}': {"a": 1}, "[INFO] a": "[INFO] a", "NaN": "NaN"}),
    ],
)
def test_a_bare_value_has_its_schemas_type(key, texts):
    for text, value in texts.items():
        arguments = json.loads(arguments_in(CODER, qwen({key: text}, "f")))
        assert arguments == {key: value} and isinstance(arguments[key], bool) == isinstance(value, bool)


@pytest.mark.parametrize(
    "tags",
    [
        "<parameter=a>x</parameter><parameter=b>1</parameter></function></tool_call>",
        f"<parameter=a>\nx</parameter>\n<parameter=b>\n1\n</parameter>\n\n{FUNCTION_END}",
        f"<parameter=a>\nx\n<parameter=b>\n1\n{FUNCTION_END}",
        "<parameter=a>\nx\n</parameter>\n<parameter=b>\n1\n</parameter>\n</tool_call>",
        "<parameter=a>\nx\n</parameter>\n<parameter=b>\n1\n</function>",
    ],
)
def test_tags_may_be_missing_or_share_a_line(tags):
    assert arguments_in(CODER, FUNCTION + tags) == '{"a": "x", "b": 1}'


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (
            '{a:Q}"\\n\nQ,b:[1.5,true,None,null,{}],c:{d:[]}}',
            {"a": '}"\\n\n', "b": [1.5, True, None, None, {}], "c": {"d": []}},
        ),
        ("{ a : Q<tool_call|>Q ,\n b: -1, }", {"a": "<tool_call|>", "b": -1}),
        ("{xml:lang:QenQ,ids[]:[QQ],Qa:Q:b c,-n:1}", {"xml:lang": "en", "ids[]": [""], "a:": "b c", "-n": 1}),
        ("{/a/{id}:{List<T>:QbQ,<:1}}", {"/a/{id}": {"List<T>": "b", "<": 1}}),
        ('{a: "b\\n", "c": \'d\'}', {"a": "b\n", "c": "d"}),
        ("{a:" + "[" * 300 + "]" * 300 + "}", {"a": json.loads("[" * 300 + "]" * 300)}),
        *(
            (text, None)
            for text in ("{a}", "{a:}", "{a:1", "{a:[1}", "{a:QbQ c:1}", "{a{b:1}}", "{aQb:1Q}", '{"a" 1}')
        ),
    ],
)
def test_gemmas_arguments_become_json_unless_they_are_malformed(written, expected):
    arguments = arguments_in(GEMMA, f"<|tool_call>call:f{written.replace('Q', QUOTE)}<tool_call|>")
    if expected is None:
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)
    else:
        assert json.loads(arguments) == expected


@pytest.mark.parametrize(
    ("markup", "pieces", "expected"),
    [
        (CODER, [f"{FUNCTION}<parameter=a>\n1", "\n", "2"], ['f{"a": "1', "", "\\n2"]),
        (CODER, [f"{FUNCTION}<parameter=b>\nNone", " of", " it"], ['f{"b": ', '"None of', " it"]),
        (CODER, [f"{FUNCTION}<parameter=c>\n[", '"a', "b"], ['f{"c": [', '"a', "b"]),
        (GEMMA, ["<|tool_call>call:f{a:[", f"{QUOTE}b", '"'], ['f{"a": [', '"b', '\\"']),
    ],
)
def test_a_value_streams_while_it_is_written(markup, pieces, expected):
    parser = parser_of(markup)
    assert ["".join(part.text for part in parser.feed(piece)) for piece in pieces] == expected


def test_any_split_gives_the_same_parts():
    rng, seen = random.Random(0), set()
    for _ in range(14_000):
        text = rng.choice(OPENINGS) + "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 12)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
        markup = rng.choice(MARKUPS)
        seen.update((markup.format, kind) for kind in check_any_split(markup, text, cuts))
    formats = [each.format for each in (HERMES, LLAMA, MISTRAL, HARMONY, DEEPSEEK, QWEN, GEMMA)]
    assert seen >= {*product(formats, ["reasoning", "content", "call", "arguments"])}


def test_text_and_arguments_are_not_held_back():
    parser = parser_of(HERMES)
    pieces = ["Hi", " <", "b", '<tool_call>{"name": "f", "arguments": {"a', "b"]
    texts = [[part.text for part in parser.feed(piece)] for piece in pieces]
    assert ["".join(each) for each in texts] == ["Hi", "", " <b", 'f{"a', "b"]


@pytest.mark.parametrize(
    ("markup", "opening"),
    [
        *((HERMES, each) for each in ("", "a", "<think>", '<tool_call>{"', '<tool_call>{"arguments": {"')),
        *((CODER, f"{FUNCTION}<parameter={each}") for each in ("d>\n[", "a>\n</parameter>")),
        (GEMMA, "<|tool_call>call:f{a:1"),
    ],
)
def test_a_token_costs_no_more_after_many_held_ones(markup, opening):
    started = time.process_time()
    parse(markup, [opening, *[" " * 64] * 20_000])
    assert time.process_time() - started < 3  # rereading what is held would take minutes


def test_json_that_proves_to_be_no_call_is_not_read_again():
    """That would be one long step, which holds up every other stream."""
    parser = parser_of(Markup(format="llama3", tool_names=("f",)))
    held = '{"parameters": {' + '"a": [1], ' * 50 + '"b": 2}, "other"'
    assert parser.feed(held) == []
    assert [part.text for part in parser.feed(":")] == [held + ":"]
