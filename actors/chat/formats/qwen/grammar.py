"""The grammar of Qwen's calls. It allows a string only where the parser will take it for one."""

from functools import partial

from tf_actor.actors.chat.formats.hermes import CALL_END, CALL_START
from tf_actor.actors.chat.formats.qwen.parser import (
    FUNCTION,
    FUNCTION_END,
    OPENERS,
    PARAMETER,
    PARAMETER_END,
    SCALARS,
    types_of_argument,
)
from tf_actor.actors.chat.grammars.terms import ANY_BYTES, ReplySpec, Rules, literal, text_without
from tf_actor.actors.chat.grammars.text import marked_grammar
from tf_actor.actors.chat.grammars.values import allowed_words, json_of_types, parameter_tags, string_terminal
from tf_actor.actors.chat.request import Json, Tool
from tf_actor.actors.chat.schemas.parameters import parameters_of
from tf_actor.actors.chat.schemas.strings import Strings, strings_of
from tf_actor.actors.http.errors import invalid


def xml_rules(spec: ReplySpec) -> list[str]:
    return marked_grammar(
        CALL_START, lambda spec: _CallRules(spec).write(), spec, {FUNCTION: "from_first_name"}
    )


class _CallRules:
    def __init__(self, spec: ReplySpec) -> None:
        self._spec, self._rules = spec, Rules()

    def write(self) -> list[str]:
        start, end = self._spec.spell(CALL_START), self._spec.spell(CALL_END)
        calls = " | ".join(map(self._call, self._spec.request.callable_tools))
        more = "" if self._spec.markup.single_call else f'("\\n" {start} FUNCTION call)*'
        tags = f"({literal(PARAMETER)} | {literal(FUNCTION_END)})"
        return [
            f"calls: {start} from_first_call",
            "from_first_call: FUNCTION from_first_name",
            f"from_first_name: call {more}",
            f'call: ({calls}) {literal(FUNCTION_END)} "\\n" {end}',
            f'FUNCTION: "\\n" {literal(FUNCTION)}',
            f'VALUE_END: "\\n" {literal(PARAMETER_END)} "\\n"',
            f'NO_TAG: {text_without(PARAMETER_END)} & ~(({ANY_BYTES} "\\n")? {tags} {ANY_BYTES})',
            *self._rules,
        ]

    def _call(self, tool: Tool) -> str:
        parameters = parameters_of(tool, self._spec.request.must_call)
        unfit = next((key for key in parameters.listed if {">", "\n"} & {*key}), None)
        if unfit and tool.strict:
            raise invalid("tools", f"cannot be enforced: no tag can name {literal(unfit)} in `{tool.name}`")
        tags = parameter_tags(parameters, partial(self._parameter, tool, parameters.root), r"/[^<>\n]+/")
        return " ".join([literal(f"{tool.name}>\n"), *tags])

    def _parameter(self, tool: Tool, root: Json, key: str | None, key_terminal: str, schema: Json) -> str:
        named = self._rules.named
        types = types_of_argument(self._spec.markup.argument_types[tool.name], key or "")
        others = [
            named("json", rule) for rule in json_of_types(schema, types - {"string", "boolean", "null"}, root)
        ]
        forms = [f"{each} VALUE_END" for each in (*others, *allowed_words(schema, types, root))]
        strings = strings_of(schema, root) if "string" in types else []
        if strings is None and tool.strict:
            raise invalid(
                "tools", f"cannot be enforced: the strings of `{key}` in `{tool.name}` are too intricate"
            )
        if strings is None or not (strings or forms):
            strings = [Strings()]
        if strings:
            forms.append(
                named("STRING", f"({string_terminal(strings)} & NO_TAG) VALUE_END {_untyped(types)}")
            )
        head = named("HEAD", f'{literal(PARAMETER)} {key_terminal} ">\\n"')
        return f"{head} {named('value', ' | '.join(forms))}"


def _untyped(types: frozenset[str]) -> str:
    """Bars a string that begins as one of the value's other types does. The lexer could not go back to that."""
    starts = [literal(opener) for kind, opener in OPENERS.items() if kind in types]
    starts += [f'/{pattern}/ "\\n"' for kind, pattern in SCALARS.items() if kind in types]
    return f"& ~(({' | '.join(starts)}) {ANY_BYTES})" if starts else ""
