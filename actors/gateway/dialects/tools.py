"""Tools, the choice among them and a reply's format. The dialects differ only in where they put each field."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.dialects.decoding import decode_field
from tf_actor.actors.gateway.dialects.fields import Label
from tf_actor.actors.gateway.dialects.request import Json, ReplySchema, Tool, ToolChoice
from tf_actor.actors.gateway.errors import invalid, unsupported


class _Function(Struct):
    name: Label | None = None
    description: str | None = None
    parameters: Json | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _Tool(_Function):
    type: Label | None = None
    function: _Function | None = None


class ChoiceObject(Struct):
    type: Label
    name: Label | None = None
    function: _Function | None = None
    disable_parallel_tool_use: bool | None = None


ChoiceField = Literal["none", "auto", "required"] | ChoiceObject | None


class _Schema(Struct):
    schema: Json | None = None


class _Format(_Schema):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: _Schema | None = None


def parse_tools(field: Raw, *, skip_hosted: bool = False) -> tuple[Tool, ...]:
    """Agents list their vendor's hosted tools unasked, so their dialects leave those out rather than refuse."""
    shape: type[list[_Tool]] = Annotated[list[_Tool], Meta(max_length=limits.MAX_TOOLS)]  # type: ignore[assignment]
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(decode_field(field, shape, "tools") or ()):
        if entry.type not in (None, "function") and entry.input_schema is None:
            if skip_hosted:
                continue
            raise unsupported(f"tools[{index}].type", "must be `function`")
        function = entry.function or entry
        if not function.name or function.name in tools:
            raise invalid(f"tools[{index}]", "needs a name of its own")
        parameters = function.input_schema if function.parameters is None else function.parameters
        if parameters and parameters.get("type", "object") != "object":
            raise invalid(f"tools[{index}]", "must take an object as its parameters")
        tools[function.name] = Tool(function.name, function.description, parameters, bool(function.strict))
    return tuple(tools.values())


def parse_tool_choice(field: ChoiceField, tools: tuple[Tool, ...], parallel: bool | None) -> ToolChoice:
    given = field if isinstance(field, ChoiceObject) else ChoiceObject(field or "auto")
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
        case "function" | "tool":
            name = (given.function or given).name
            if all(tool.name != name for tool in tools):
                raise invalid("tool_choice", f"names `{name}`, which is not in `tools`")
            return ToolChoice("required", name, parallel=False)
    raise unsupported("tool_choice.type", f"cannot be `{given.type}`")


def parse_format(field: Raw, param: str) -> ReplySchema | None:
    format = decode_field(field, _Format, param)
    if format is None or format.type == "text" or format == _Format():
        return None
    schema = (format.json_schema or format).schema
    if schema is None and format.type != "json_object":
        raise invalid(param, "needs a `schema`")
    return ReplySchema({"type": "object"} if schema is None else schema, param, schema is not None)
