"""The grammar of a reply from DeepSeek: the rest of its thought, then an answer or calls in DSML.

The lexer never goes back, so a terminal of free text includes the marker that ends it.
"""

from functools import partial
from typing import NamedTuple

from tf_actor.actors.chat.formats.deepseek.parser import CLOSE, DSML, OPEN
from tf_actor.actors.chat.grammars.terms import ReplySpec, Rules, literal, text_without
from tf_actor.actors.chat.grammars.values import parameter_tags, string_terminal
from tf_actor.actors.chat.request import Json, ParsedRequest, Tool
from tf_actor.actors.chat.schemas.enforcing import reply_rule, standing_alone
from tf_actor.actors.chat.schemas.parameters import parameters_of
from tf_actor.actors.chat.schemas.rules import json_rule
from tf_actor.actors.chat.schemas.strings import Strings, strings_of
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
        self._rules = Rules()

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
            *self._rules,
        ]

    def _call(self, tool: Tool) -> str:
        head = literal(f'{OPEN}{self._tags.call} name="{tool.name}">\n')
        parameters = parameters_of(tool, self._must_call)
        tags = parameter_tags(parameters, partial(self._parameter, parameters.root), r"/[^\x22\n]+/")
        return " ".join([head, *tags])

    def _parameter(self, root: Json, _: str | None, key: str, schema: Json) -> str:
        """A string that cannot stand bare is written as JSON."""
        start, end = literal(f'{OPEN}{self._tags.parameter} name="'), literal('" string="')
        named, strings, forms = self._rules.named, strings_of(schema, root) or [], []
        if strings:
            bare = f"{string_terminal(strings)} & {text_without(DSML)}"
            forms.append(named("STRING", rf'"true\">" ({bare}) VALUE_END'))
        if strings != [Strings()] or schema.get("type") != "string":
            forms.append(rf'"false\">" {named("json", json_rule(standing_alone(schema, root)))} VALUE_END')
        return f"{named('HEAD', f'{start} {key} {end}')} {named('value', ' | '.join(forms))}"
