"""Writes and checks the llguidance grammar of a reply that must follow a schema or call a tool."""

import json
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLTokenizer

from tf_actor.actors.gateway.dialects.request import Conversation, Json, ParsedRequest, Tool
from tf_actor.actors.gateway.errors import invalid, unsupported
from tf_actor.actors.gateway.markup.reasoning import THINK_END, THINK_START
from tf_actor.actors.gateway.markup.tool_calls import CALL_END, CALL_START
from tf_actor.protocol.from_preparer import Markup
from tf_actor.protocol.grammar import compile_grammar, load_grammar_tokenizer
from tf_actor.protocol.to_preparer import ServedModel

# With free whitespace, a model that dislikes the schema can pad for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forcing tokenises all the fixed text ahead for each mask. That is slow, and takes "<|im_end|>" for a token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"
_CHECKED_GRAMMARS = 32
_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "if", "minProperties", "unevaluatedProperties"}


def constraint_param(request: ParsedRequest) -> str | None:
    """The field that makes the reply follow a grammar, if one does."""
    tools = _callable_tools(request)
    if tools and request.tool_choice.mode == "required":
        return "tools"
    if request.reply_schema:
        return request.reply_schema.param
    can_stop_freely = not (request.ignore_eos or request.sampling.min_tokens)
    return "tools" if can_stop_freely and any(tool.strict for tool in tools) else None


def _callable_tools(request: ParsedRequest) -> list[Tool]:
    choice = request.tool_choice
    if not isinstance(request.prompt, Conversation) or choice.mode == "none":
        return []
    return [tool for tool in request.prompt.tools if choice.name in (None, tool.name)]


class Grammars:
    def __init__(self, served: ServedModel) -> None:
        self._served = served
        self._problem = lru_cache(_CHECKED_GRAMMARS)(self._find_problem)

    def for_request(self, request: ParsedRequest, markup: Markup, may_think: bool) -> str | None:
        if (param := constraint_param(request)) is None:
            return None
        for name, value in ("ignore_eos", request.ignore_eos), ("min_tokens", request.sampling.min_tokens):
            if value:
                raise invalid(name, f"cannot go with `{param}`, which decides where the reply ends")
        thought, rules = self._thought(markup, may_think)
        answers, answer_rules = self._answers(request, markup)
        grammar = "\n".join([_NO_FORCING, f"start: {thought} ({' | '.join(answers)})", *rules, *answer_rules])
        if problem := self._problem(grammar):
            raise invalid(param, f"cannot be enforced: {problem}")
        return grammar

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            return load_grammar_tokenizer(Path(self._served.folder), self._served.vocab_size)
        except (ValueError, OSError) as error:
            raise unsupported(
                "response_format", f"needs a tokenizer that llguidance can read: {error}"
            ) from None

    def _find_problem(self, grammar: str) -> str:
        matcher = compile_grammar(self._tokenizer, grammar)
        if not matcher.is_error():
            matcher.compute_bitmask()
        return matcher.get_error().partition("\n")[0]

    def _thought(self, markup: Markup, may_think: bool) -> tuple[str, list[str]]:
        """What may precede the answer, and the rules that it names."""
        if markup.reasoning == "none" or (markup.reasoning == "optional" and not may_think):
            return "", []
        rules = [*self._text_through("thought", THINK_END), r"GAP: /\n{1,2}/"]
        if markup.reasoning == "open":
            return "thought GAP?", rules
        return f"({self._marker(THINK_START)} thought GAP?)?", rules

    def _answers(self, request: ParsedRequest, markup: Markup) -> tuple[list[str], list[str]]:
        """The forms that the answer may take, and the rules that they name."""
        tools, must_call = _callable_tools(request), request.tool_choice.mode == "required"
        answers, rules = (["calls"], self._call_rules(request, markup)) if tools else ([], [])
        if must_call:
            return answers, rules
        if request.reply_schema:
            return [*answers, "reply"], [*rules, f"reply: {_json_rule(request.reply_schema.schema)}"]
        if markup.tool_format == "llama3":
            return [*answers, "TEXT"], [*rules, *_text_unlike_a_bare_call(tools)]
        rules += [*self._text_through("opening", CALL_START), f"TEXT: {_text_without(CALL_START)}"]
        return ["TEXT", "opening from_first_call"], rules

    def _call_rules(self, request: ParsedRequest, markup: Markup) -> list[str]:
        key = "parameters" if markup.tool_format == "llama3" else "arguments"
        must_call = request.tool_choice.mode == "required"
        calls, rules = [], []
        for index, tool in enumerate(_callable_tools(request)):
            head = ["{", '"name"', ": ", _literal(tool.name), ", ", _literal(key), ": "]
            # The lexer never goes back. Beside JSON the head must be cut as JSON is, and beside free text not at all.
            lexemes = head if request.reply_schema else ["".join(head)]
            calls.append(f'{" ".join(map(_literal, lexemes))} arguments_{index} "}}"')
            rules.append(f"arguments_{index}: {_arguments_rule(tool, must_call)}")
        rules.append(f"call: {' | '.join(calls)}")
        if markup.tool_format == "llama3":
            return [*rules, "calls: call" + ("" if markup.single_call else ' ("; " call)*')]
        start, rest = self._marker(CALL_START), f'"\\n" call "\\n" {self._marker(CALL_END)}'
        more = "" if markup.single_call else f' ("\\n" {start} {rest})*'
        return [*rules, f"calls: {start} from_first_call", f"from_first_call: {rest}{more}"]

    def _text_through(self, rule: str, marker: str) -> list[str]:
        """Rules for any text up to the first `marker`, and the marker."""
        spelled = self._marker(marker)
        if spelled == _literal(marker):
            return [f"{rule}[lazy]: {_ANY_TEXT} {spelled}"]
        return [f"{rule}: {rule.upper()} {spelled}", f"{rule.upper()}: {_text_without(marker)}"]

    def _marker(self, marker: str) -> str:
        """Text in a grammar never matches a special token, so a marker that is one goes by its id."""
        tokens = self._tokenizer.tokenize_str(marker, parse_special=True)
        is_special = len(tokens) == 1 and self._tokenizer.is_special_token(tokens[0])
        return f"<[{tokens[0]}]>" if is_special else _literal(marker)


def _arguments_rule(tool: Tool, must_call: bool) -> str:
    if not (tool.strict or must_call):
        return _json_rule({"type": "object"})
    schema = _closed(tool.parameters) if tool.parameters else {"additionalProperties": False}
    # A tool that is not strict may use keywords that llguidance lacks. They are then left to the model.
    return _json_rule({"type": "object"} | schema, lenient=not tool.strict)


def _closed(schema: Json) -> Json:
    """Clients leave `additionalProperties` out, yet their functions take only the arguments that they list."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or _ADDS_PROPERTIES & schema.keys():
        return schema
    lists_all = all(isinstance(name, str) and name in properties for name in required)
    return {"additionalProperties": False} | schema if lists_all else schema


def _json_rule(schema: Json, lenient: bool = False) -> str:
    options = _ONE_LINE | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text_without(marker: str) -> str:
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} {_literal(marker)} {_ANY_TEXT})"


def _text_unlike_a_bare_call(tools: list[Tool]) -> list[str]:
    names = " | ".join(_literal(_literal(tool.name)) for tool in tools)
    other_starts = r"/\x22(arguments|parameters)\x22/ | /\x22type\x22\s*:\s*\x22function\x22/"
    return [
        rf"CALL_START: /\s*\{{\s*/ (/\x22name\x22\s*:\s*/ ({names}) | {other_starts})",
        f"TEXT: {_ANY_TEXT} & ~(CALL_START {_ANY_TEXT})",
    ]
