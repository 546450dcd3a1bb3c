"""The grammar of a reply that is a thought between markers, and then text, JSON or calls."""

from collections.abc import Callable

from tf_actor.actors.chat.grammars.terms import ANY_TEXT, ReplySpec, literal, text_without
from tf_actor.actors.chat.request import Tool
from tf_actor.actors.chat.schemas.enforcing import reply_rule

Forms = tuple[str, list[str]]
"""An expression for some part of a reply, and the rules that it names."""


def text_grammar(
    calls: Callable[[ReplySpec], list[str]], text_and_calls: Callable[[ReplySpec], Forms], spec: ReplySpec
) -> list[str]:
    """`calls` defines the rule of that name. `text_and_calls` is the answer of a model that is free to choose."""
    request = spec.request
    thought, thought_rules = _thought(spec)
    answer, rules = ("calls", calls(spec)) if request.callable_tools else ("", [])
    if request.must_call:
        more = []
    elif request.reply_schema:
        answer, more = "calls | reply" if answer else "reply", [f"reply: {reply_rule(request.reply_schema)}"]
    else:
        answer, more = text_and_calls(spec)
    return [f"start: {thought} ({answer})", *thought_rules, *rules, *more]


def marked_calls(spec: ReplySpec, marker: str, first: str, more: str, last: str = "") -> list[str]:
    """Defines `calls` as the marker, `first`, any number of `more`, and `last`."""
    rest = last if spec.markup.single_call else f"({more})* {last}"
    return [f"calls: {spec.spell(marker)} from_first_call", f"from_first_call: {first} {rest}"]


def text_and_marked_calls(marker: str, spec: ReplySpec) -> Forms:
    """It goes with `marked_calls`."""
    rules = [*_text_through(spec, "opening", marker), f"TEXT: {text_without(marker)}"]
    return "TEXT | opening from_first_call", rules


def json_call(spec: ReplySpec, tool: Tool, arguments: str, key: str = "arguments", rest: str = "") -> str:
    """Spell an object of the tool's name, its arguments under `key`, and `rest`."""
    head = ["{", '"name"', ": ", literal(tool.name), ", ", literal(key), ": "]
    # The lexer never goes back. Beside JSON the head must be cut as JSON is, and beside free text not at all.
    lexemes = head if spec.request.reply_schema else ["".join(head)]
    return f'{" ".join(map(literal, lexemes))} {arguments} {rest} "}}"'


def _thought(spec: ReplySpec) -> Forms:
    if not spec.has_thought:
        return "", []
    start, end = spec.markup.thought_markers
    rules = [*_text_through(spec, "thought", end), r"GAP: /\n{1,2}/"]
    if spec.markup.reasoning != "optional":
        return "thought GAP?", rules
    return f"({spec.spell(start)} thought GAP?)?", rules


def _text_through(spec: ReplySpec, rule: str, marker: str) -> list[str]:
    """Defines `rule` as any text up to the first `marker`, and the marker."""
    spelled = spec.spell(marker)
    if spelled == literal(marker):
        return [f"{rule}[lazy]: {ANY_TEXT} {spelled}"]
    return [f"{rule}: {rule.upper()} {spelled}", f"{rule.upper()}: {text_without(marker)}"]
