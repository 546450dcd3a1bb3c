"""The grammar of a reply that is a thought between markers, and then text, JSON or calls."""

from collections.abc import Callable, Mapping
from functools import partial

from tf_actor.actors.chat.grammars.terms import ReplySpec, literal, text_without
from tf_actor.actors.chat.history.thoughts import token_and_label
from tf_actor.actors.chat.request import Tool
from tf_actor.actors.chat.schemas.enforcing import reply_rule

Forms = tuple[str, list[str]]
"""An expression for some part of a reply, and the rules that it names."""


def text_grammar(
    calls: Callable[[ReplySpec], list[str]],
    text_and_calls: Callable[[ReplySpec], Forms],
    spec: ReplySpec,
    call_marker: str = "",
    header: str = "",
) -> list[str]:
    """`calls` defines the rule of that name. `text_and_calls` is the answer of a model that is free to choose.

    Calls that follow `call_marker` may come inside the thought too, and are held to the same rules there.
    `header` is an expression that may come before all else.
    """
    request = spec.request
    answer, rules = ("calls", calls(spec)) if request.callable_tools else ("", [])
    if request.must_call:
        more = []
    elif request.reply_schema:
        answer, more = "calls | reply" if answer else "reply", [f"reply: {reply_rule(request.reply_schema)}"]
    else:
        answer, more = text_and_calls(spec)
    start, thought_rules = _with_thought(spec, call_marker if request.callable_tools else "")
    start = f"({header})? ({start})" if header else start
    return [f"start: {start}", f"answer: {answer}", *thought_rules, *rules, *more]


def marked_grammar(
    marker: str,
    calls: Callable[[ReplySpec], list[str]],
    spec: ReplySpec,
    other_starts: Mapping[str, str] = {},
    header: str = "",
) -> list[str]:
    """It goes with `marked_calls`. `other_starts` are further markers of a call, each with the rule that follows."""
    starts = {marker: "from_first_call", **other_starts}
    return text_grammar(calls, partial(_text_and_marked_calls, starts), spec, marker, header)


def marked_calls(spec: ReplySpec, marker: str, first: str, more: str, last: str = "") -> list[str]:
    """Defines `calls` as the marker, `first`, any number of `more`, and `last`."""
    rest = last if spec.markup.single_call else f"({more})* {last}"
    return [f"calls: {spec.spell(marker)} from_first_call", f"from_first_call: {first} {rest}"]


def _text_and_marked_calls(starts: Mapping[str, str], spec: ReplySpec) -> Forms:
    forms, rules = _text_up_to(spec, "TEXT", starts)
    return f"TEXT | {forms}", rules


def json_call(spec: ReplySpec, tool: Tool, arguments: str, key: str = "arguments", rest: str = "") -> str:
    """Spell an object of the tool's name, its arguments under `key`, and `rest`."""
    head = ["{", '"name"', ": ", literal(tool.name), ", ", literal(key), ": "]
    # The lexer never goes back. Beside JSON the head must be cut as JSON is, and beside free text not at all.
    lexemes = head if spec.request.reply_schema else ["".join(head)]
    return f'{" ".join(map(literal, lexemes))} {arguments} {rest} "}}"'


def _with_thought(spec: ReplySpec, call_marker: str) -> Forms:
    if not spec.has_thought:
        return "answer", []
    start, end = spec.markup.thought_markers
    ends = {end: "GAP? answer"} | ({call_marker: "from_first_call"} if call_marker else {})
    forms, rules = _text_up_to(spec, "THOUGHT", ends)
    rules.append(r"GAP: /\n{1,2}/")
    if spec.markup.reasoning != "optional":
        return forms, rules
    token, label = token_and_label(start)
    return f"{spec.spell(token)} {literal(label) if label else ''} ({forms}) | answer", rules


def _text_up_to(spec: ReplySpec, text: str, ends: Mapping[str, str]) -> Forms:
    """Defines the terminal `text` as free of the markers in `ends`. Each form is that, a marker, and its sequel."""
    forms, rules = [], [f"{text}: {text_without(*ends)}"]
    for index, (marker, sequel) in enumerate(ends.items()):
        through = f"{text} {spec.spell(marker)}"
        if spec.spell(marker) == literal(marker):  # The lexer never goes back, so the two are one terminal.
            rules.append(f"{text}_THROUGH_{index}: {through}")
            through = f"{text}_THROUGH_{index}"
        forms.append(f"{through} {sequel}")
    return " | ".join(forms), rules
