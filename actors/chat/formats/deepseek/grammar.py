"""The grammar of a reply from DeepSeek: the rest of its thought, then an answer or calls in DSML.

The lexer never goes back, so a terminal of free text includes the marker that ends it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tf_actor.actors.chat.formats.deepseek.parameters import Parameters, Value, parameters_of
from tf_actor.actors.chat.formats.deepseek.parser import CLOSE, DSML, OPEN
from tf_actor.actors.chat.grammars.terms import ReplySpec, literal, text_without
from tf_actor.actors.chat.request import ParsedRequest, Tool
from tf_actor.actors.chat.schemas.enforcing import reply_rule
from tf_actor.protocol.messages.from_preparer import Markup


class Tags(NamedTuple):
    block: str
    call: str
    parameter: str


V4_TAGS = Tags("tool_calls", "invoke", "parameter")
V41_TAGS = Tags(" calls", " invoke", " parameter")


def dsml_rules(tags: Tags, spec: ReplySpec) -> list[str]:
    request, markup = spec.request, spec.markup
    thought = "" if markup.reasoning == "none" else f"THOUGHT {spec.spell(markup.thought_markers[1])}"
    rules = [
        f"start: {thought} ({_answers(request)})",
        f"TEXT: {text_without(DSML)}",
        f"THOUGHT: TEXT & {text_without(markup.thought_markers[1])}",
    ]
    if request.reply_schema and not request.must_call:
        rules.append(f"reply: {reply_rule(request.reply_schema)}")
    return [*rules, *_CallRules(tags, request, markup).write()] if request.callable_tools else rules


def _answers(request: ParsedRequest) -> str:
    if request.must_call:
        return "OPENING calls"
    if request.reply_schema:
        return "reply | OPENING calls" if request.callable_tools else "reply"
    return "TEXT | TEXT_AND_OPENING calls"


class _CallRules:
    def __init__(self, tags: Tags, request: ParsedRequest, markup: Markup) -> None:
        self._tools, self._must_call = request.callable_tools, request.must_call
        self._tags = tags
        self._repeat = "" if markup.single_call else "+"
        self._names: dict[str, str] = {}

    def write(self) -> list[str]:
        block, call, parameter = (literal(f"{tag}>\n") for tag in self._tags)
        calls = " | ".join(map(self._call, self._tools))
        return [
            rf"OPENING: /\n{{0,2}}/ {literal(OPEN)}",
            f"TEXT_AND_OPENING: TEXT {literal(OPEN)}",
            f"calls: {block} call{self._repeat} BLOCK_END",
            f"call: ({calls}) CALL_END",
            f"BLOCK_END: {literal(f'{CLOSE}{self._tags.block}>')}",
            rf'CALL_END: "\n"? {literal(CLOSE)} {call}',
            f"VALUE_END: {literal(CLOSE)} {parameter}",
            *(f"{name}: {body}" for body, name in self._names.items()),
        ]

    def _call(self, tool: Tool) -> str:
        head = literal(f'{OPEN}{self._tags.call} name="{tool.name}">\n')
        return " ".join([head, *self._parameters(parameters_of(tool, self._must_call))])

    def _parameters(self, parameters: Parameters) -> Iterator[str]:
        start, end = literal(f'{OPEN}{self._tags.parameter} name="'), literal('" string="')
        for key, value in parameters.listed.items():
            head = self._named("HEAD", f"{start} {literal(key)} {end}")
            yield f"({head} {self._value(value)})" + ("" if key in parameters.required else "?")
        if parameters.others:
            unlisted = "".join(f" & ~{literal(key)}" for key in parameters.listed)
            head = self._named("HEAD", rf"{start} (/[^\x22\n]+/{unlisted}) {end}")
            yield f"({head} {self._value(parameters.others)})*"

    def _value(self, value: Value) -> str:
        forms = []
        if value.strings:
            strings = " | ".join(f"({pattern})" for pattern in value.strings)
            forms.append(self._named("STRING", rf'"true\">" ({strings}) VALUE_END'))
        if value.json:
            forms.append(rf'"false\">" {self._named("json", value.json)} VALUE_END')
        return self._named("value", " | ".join(forms))

    def _named(self, kind: str, body: str) -> str:
        """Most parameters are alike, and share their rules."""
        return self._names.setdefault(body, f"{kind}_{len(self._names)}")
