"""Writes and checks the llguidance grammar of a reply that must follow a schema or call a tool."""

from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLTokenizer
from msgspec.structs import replace

from tf_actor.actors.chat.formats.deepseek.grammar import dsml_rules
from tf_actor.actors.chat.formats.harmony.grammar import harmony_rules
from tf_actor.actors.chat.formats.llama3 import further_bare_calls, text_and_bare_calls
from tf_actor.actors.chat.formats.mistral import CALL_ID_PATTERN
from tf_actor.actors.chat.grammars.terms import ANY_TEXT, callable_tools, literal, text_without
from tf_actor.actors.chat.parsing.calls import ARGS, CALL_END, CALL_ID, CALL_START, TOOL_CALLS
from tf_actor.actors.chat.request import Conversation, ParsedRequest, Tool
from tf_actor.actors.chat.schemas.enforcing import ANY_OBJECT, arguments_rules, reply_rule
from tf_actor.actors.chat.thought_budgets import has_thought, thought_budget
from tf_actor.actors.http.errors import invalid, unsupported
from tf_actor.protocol.grammar import (
    ANY_TOKENS,
    compile_grammar,
    load_grammar_tokenizer,
    read_tokenizer_files,
)
from tf_actor.protocol.messages.from_preparer import Markup
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_preparer import ServedModel

# Forcing tokenises all the fixed text ahead for each mask. That is slow, and takes "<|im_end|>" for a token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_CHECKED_GRAMMARS = 32


def constraint_param(request: ParsedRequest) -> str | None:
    """The field that makes the reply follow a grammar, if one does."""
    tools = callable_tools(request)
    if tools and request.tool_choice.mode == "required":
        return "tools"
    if request.reply_schema:
        return request.reply_schema.param
    if tools and request.tool_choice.allowed:
        return "tool_choice"
    return "tools" if any(tool.strict for tool in tools) else None


class Grammars:
    def __init__(self, served: ServedModel) -> None:
        self._served = served
        # They are read now because they may have changed by the first request that needs a grammar.
        self._tokenizer_files = read_tokenizer_files(Path(served.folder))
        self._problem = lru_cache(_CHECKED_GRAMMARS)(self._find_problem)

    def constrain(
        self, sampling: Sampling, request: ParsedRequest, markup: Markup, may_think: bool
    ) -> Sampling:
        grammar, budget = (
            self._grammar(request, markup, may_think),
            thought_budget(request, markup, may_think),
        )
        return replace(sampling, grammar=grammar or (ANY_TOKENS if budget else None), thought_budget=budget)

    def _grammar(self, request: ParsedRequest, markup: Markup, may_think: bool) -> str | None:
        if (param := constraint_param(request)) is None:
            return None
        for name, value in ("ignore_eos", request.ignore_eos), ("min_tokens", request.sampling.min_tokens):
            if value:
                raise invalid(name, f"cannot go with `{param}`, which decides where the reply ends")
        for attempt in request, _with_strict_schemas_only(request):
            grammar = "\n".join([_NO_FORCING, *self._rules(attempt, markup, may_think)])
            if not (problem := self._problem(grammar)):
                return grammar
        raise invalid(param, f"cannot be enforced: {problem}")

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            return load_grammar_tokenizer(self._tokenizer_files, self._served.vocab_size)
        except ValueError as error:
            raise unsupported(
                "response_format", f"needs a tokenizer that llguidance can read: {error}"
            ) from None

    def _find_problem(self, grammar: str) -> str:
        matcher = compile_grammar(self._tokenizer, grammar)
        if not matcher.is_error():
            matcher.compute_bitmask()
        return matcher.get_error().partition("\n")[0]

    def _rules(self, request: ParsedRequest, markup: Markup, may_think: bool) -> list[str]:
        if markup.harmony:
            return harmony_rules(request, markup, self._marker)
        if markup.is_deepseek:
            return dsml_rules(request, markup, self._marker(markup.thought_markers[1]))
        thought, thought_rules = self._thought(markup, may_think)
        answers, answer_rules = self._answers(request, markup)
        return [f"start: {thought} ({' | '.join(answers)})", *thought_rules, *answer_rules]

    def _thought(self, markup: Markup, may_think: bool) -> tuple[str, list[str]]:
        """What may precede the answer, and the rules that it names."""
        if not has_thought(markup, may_think):
            return "", []
        start, end = markup.thought_markers
        rules = [*self._text_through("thought", end), r"GAP: /\n{1,2}/"]
        if markup.reasoning != "optional":
            return "thought GAP?", rules
        return f"({self._marker(start)} thought GAP?)?", rules

    def _answers(self, request: ParsedRequest, markup: Markup) -> tuple[list[str], list[str]]:
        """The forms that the answer may take, and the rules that they name."""
        tools, must_call = callable_tools(request), request.tool_choice.mode == "required"
        answers, rules = (["calls"], self._call_rules(request, markup)) if tools else ([], [])
        if must_call:
            return answers, rules
        if request.reply_schema:
            return [*answers, "reply"], [*rules, f"reply: {reply_rule(request.reply_schema)}"]
        if markup.tool_format == "llama3":
            return ["text_and_calls"], [*rules, *text_and_bare_calls(tools, markup)]
        start = _start_of_calls(markup)
        rules += [*self._text_through("opening", start), f"TEXT: {text_without(start)}"]
        return ["TEXT", "opening from_first_call"], rules

    def _call_rules(self, request: ParsedRequest, markup: Markup) -> list[str]:
        tools = enumerate(callable_tools(request))
        calls = (self._call(tool, f"arguments_{index}", request, markup) for index, tool in tools)
        rules = [f"call: {' | '.join(calls)}", *arguments_rules(request)]
        if markup.tool_format == "llama3":
            return [*rules, f"calls: call {further_bare_calls(markup)}"]
        start = self._marker(_start_of_calls(markup))
        if markup.tool_format == "mistral":
            first, more, last = '" "? "[" call', '", " call', '"]"'
        elif markup.tool_format == "mistral_args":
            first, more, last = "call", f"{start} call", ""
        else:
            first = f'"\\n" call "\\n" {self._marker(CALL_END)}'
            more, last = f'"\\n" {start} {first}', ""
        rest = last if markup.single_call else f"({more})* {last}"
        return [*rules, f"calls: {start} from_first_call", f"from_first_call: {first} {rest}"]

    def _call(self, tool: Tool, arguments: str, request: ParsedRequest, markup: Markup) -> str:
        """Mistral's templates show each call with an id, so the model may write one."""
        if markup.tool_format == "mistral_args":
            id_marker = self._marker(CALL_ID)
            id = "" if id_marker == literal(CALL_ID) else f"({id_marker} /{CALL_ID_PATTERN}/)?"
            return f"{literal(tool.name)} {id} {self._marker(ARGS)} {arguments}"
        key = "parameters" if markup.tool_format == "llama3" else "arguments"
        head = ["{", '"name"', ": ", literal(tool.name), ", ", literal(key), ": "]
        # The lexer never goes back. Beside JSON the head must be cut as JSON is, and beside free text not at all.
        lexemes = head if request.reply_schema else ["".join(head)]
        id = f'(/, "id": "{CALL_ID_PATTERN}"/)?' if markup.tool_format == "mistral" else ""
        return f'{" ".join(map(literal, lexemes))} {arguments} {id} "}}"'

    def _text_through(self, rule: str, marker: str) -> list[str]:
        """Rules for any text up to the first `marker`, and the marker."""
        spelled = self._marker(marker)
        if spelled == literal(marker):
            return [f"{rule}[lazy]: {ANY_TEXT} {spelled}"]
        return [f"{rule}: {rule.upper()} {spelled}", f"{rule.upper()}: {text_without(marker)}"]

    def _marker(self, marker: str) -> str:
        """Text in a grammar never matches a special token, so a marker that is one goes by its id."""
        tokens = self._tokenizer.tokenize_str(marker, parse_special=True)
        is_special = len(tokens) == 1 and self._tokenizer.is_special_token(tokens[0])
        return f"<[{tokens[0]}]>" if is_special else literal(marker)


def _with_strict_schemas_only(request: ParsedRequest) -> ParsedRequest:
    """Schemas that llguidance takes one by one can pass its limits together."""
    if not isinstance(prompt := request.prompt, Conversation):
        return request
    tools = tuple(tool if tool.strict else replace(tool, parameters=ANY_OBJECT) for tool in prompt.tools)
    return replace(request, prompt=replace(prompt, tools=tools))


def _start_of_calls(markup: Markup) -> str:
    return CALL_START if markup.tool_format == "hermes" else TOOL_CALLS
