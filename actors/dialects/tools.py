"""Tools, the choice among them and a reply's format. The dialects differ only in where they put each field."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from tf_actor.actors.chat.request import Json, ReplySchema, Tool, ToolChoice
from tf_actor.actors.dialects.builtin_tools import BUILTIN_TOOLS, object_of
from tf_actor.actors.dialects.decoding import decode_field
from tf_actor.actors.dialects.fields import Label
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import invalid, unsupported
from tf_actor.protocol.messages.from_preparer import ClientTool

_DATED_TYPE = re.compile(r"(\w+)_\d{8}")


class _Definition(Struct):
    name: Label | None = None
    description: str | None = None
    parameters: Json | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    format: Json | None = None


class _Entry(_Definition):
    """Chat wraps a definition in a field named for its type."""

    type: Label | None = None
    function: _Definition | None = None
    custom: _Definition | None = None
    namespace: Label | None = None
    tools: "list[_Entry]" = []
    execution: Label | None = None
    defer_loading: bool | None = None

    @property
    def definition(self) -> _Definition:
        return self.function or self.custom or self


class ChoiceObject(_Entry):
    mode: Literal["auto", "required"] = "auto"
    allowed_tools: "ChoiceObject | None" = None
    disable_parallel_tool_use: bool | None = None


ChoiceField = Literal["none", "auto", "required"] | ChoiceObject | None


class _Schema(Struct):
    schema: Json | None = None
    name: Label | None = None
    description: str | None = None


class _Format(_Schema):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: _Schema | None = None


def flat_name(name: str, namespace: str | None) -> str:
    """The one name by which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def parse_tools(field: Raw, param: str = "tools", *, skip_hosted: bool = False) -> tuple[Tool, ...]:
    """Agents list their vendor's hosted tools unasked, so their dialects leave those out rather than refuse."""
    shape: type[list[_Entry]] = Annotated[list[_Entry], Meta(max_length=limits.MAX_TOOLS)]  # type: ignore[assignment]
    tools: dict[str, Tool] = {}
    entries = decode_field(field, shape, param) or []
    for index, entry in enumerate(entries):
        path = f"{param}[{index}]"
        found = [*_tools_of(entry, path)]
        if not (found or skip_hosted):
            raise unsupported(f"{path}.type", "must be `function` or `custom`")
        for tool in found:
            if tools.setdefault(tool.name, tool) != tool:
                raise invalid(path, "needs a name of its own")
    if any(map(_is_hosted_search, entries)):  # Nobody would run the search that finds the deferred tools.
        tools = {name: replace(tool, is_deferred=False) for name, tool in tools.items()}
    return within_limit(tools.values(), param)


def within_limit(tools: Iterable[Tool], param: str) -> tuple[Tool, ...]:
    if len(listed := tuple(tools)) > limits.MAX_TOOLS:
        raise invalid(param, f"brings the number of tools to over {limits.MAX_TOOLS}")
    return listed


def _tools_of(entry: _Entry, path: str) -> Iterator[Tool]:
    """Yield the functions that the model sees for the entry, which are none for a hosted tool."""
    match entry.type:
        case _ if entry.type in (None, "function") or entry.input_schema is not None:
            yield replace(_function(entry.definition, path), is_deferred=bool(entry.defer_loading))
        case "namespace":
            yield from _members(entry, path)
        case "custom":
            yield replace(_custom(entry.definition, path), is_deferred=bool(entry.defer_loading))
        case _ if _is_hosted_search(entry):
            return
        case "apply_patch" | "shell" | "local_shell" | "tool_search" as kind:
            description, parameters = BUILTIN_TOOLS[kind]
            client = ClientTool(kind, kind)
            yield Tool(kind, entry.description or description, entry.parameters or parameters, client=client)
        case _ if (dated := _DATED_TYPE.fullmatch(str(entry.type))) and dated[1] in BUILTIN_TOOLS:
            yield Tool(entry.name or dated[1], *BUILTIN_TOOLS[dated[1]])


def _is_hosted_search(entry: _Entry) -> bool:
    return str(entry.type).startswith("tool_search") and entry.execution != "client"


def _function(definition: _Definition, path: str) -> Tool:
    if not definition.name:
        raise invalid(path, "needs a name")
    parameters = definition.input_schema if definition.parameters is None else definition.parameters
    types = (parameters or {}).get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise invalid(path, "must take an object as its parameters")
    return Tool(definition.name, definition.description, parameters, bool(definition.strict))


def _custom(definition: _Definition, path: str) -> Tool:
    """It takes free text, which the model gives as a function's one argument."""
    format = definition.format or {}
    grammar = format["grammar"] if isinstance(format.get("grammar"), dict) else format
    about = "The tool's whole input, as plain text."
    if grammar.get("definition"):
        about += f" It must match this {grammar.get('syntax') or 'lark'} grammar:\n{grammar['definition']}"
    tool = _function(definition, path)
    parameters = object_of({"input": {"type": "string", "description": about}})
    return replace(tool, parameters=parameters, client=ClientTool(tool.name, "custom"))


def _members(namespace: _Entry, path: str) -> Iterator[Tool]:
    """The first also carries what the namespace says of them all."""
    preface = namespace.description
    for index, entry in enumerate(namespace.tools):
        for tool in _tools_of(entry, f"{path}.tools[{index}]"):
            yield replace(
                tool,
                name=flat_name(tool.name, namespace.name),
                description="\n\n".join(filter(None, [preface, tool.description])),
                client=replace(tool.client or ClientTool(tool.name), namespace=namespace.name),
            )
            preface = None


def parse_tool_choice(field: ChoiceField, tools: tuple[Tool, ...], parallel: bool | None) -> ToolChoice:
    given = field if isinstance(field, ChoiceObject) else ChoiceObject(type=field or "auto")
    parallel = parallel is not False and not given.disable_parallel_tool_use
    match given.type:
        case "none":
            return ToolChoice("none")
        case "auto":
            return ToolChoice("auto", parallel=parallel)
        case "required" | "any":
            if not tools:
                raise invalid("tool_choice", "requires a call, but `tools` holds no function")
            return ToolChoice("required", parallel=parallel)
        case "allowed_tools":
            return _among_allowed(given.allowed_tools or given, tools, parallel)
        case "function" | "tool" | "custom" | "apply_patch" | "shell" | "local_shell":
            if not (named := _named_by(given, tools)):
                raise invalid(
                    "tool_choice", f"names `{given.definition.name or given.type}`, which is not in `tools`"
                )
            return ToolChoice("required", named[0], parallel=False)
    raise unsupported("tool_choice.type", f"cannot be `{given.type}`")


def _among_allowed(choice: ChoiceObject, tools: tuple[Tool, ...], parallel: bool) -> ToolChoice:
    if len(choice.tools) > limits.MAX_TOOLS:
        raise invalid("tool_choice", f"may allow at most {limits.MAX_TOOLS} tools")
    allowed = tuple(dict.fromkeys(name for entry in choice.tools for name in _named_by(entry, tools)))
    if not allowed and choice.mode == "required":
        raise invalid("tool_choice", "requires a call, but allows no function of `tools`")
    return ToolChoice(choice.mode, parallel=parallel, allowed=allowed) if allowed else ToolChoice("none")


def _named_by(entry: _Entry, tools: tuple[Tool, ...]) -> list[str]:
    name = entry.definition.name or entry.type or ""
    clients = {tool.name: tool.client or ClientTool(tool.name) for tool in tools}
    if entry.type == "namespace":
        return [shown for shown, client in clients.items() if client.namespace == name]
    if (flat := flat_name(name, entry.namespace)) in clients:
        return [flat]
    return [shown for shown, client in clients.items() if client.name == name and not entry.namespace]


def parse_format(field: Raw, param: str) -> ReplySchema | None:
    format = decode_field(field, _Format, param)
    if format is None or format.type == "text" or format == _Format():
        return None
    given = format.json_schema or format
    if given.schema is not None:
        return ReplySchema(given.schema, param, name=given.name, description=given.description)
    if format.type != "json_object":
        raise invalid(param, "needs a `schema`")
    return ReplySchema({"type": "object"}, param, is_given=False)
