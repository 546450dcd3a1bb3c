"""A call, as the kind of item that its tool has in Responses."""

from typing import Literal

import msgspec
from msgspec import Struct

from tf_actor.actors.chat.request import Json
from tf_actor.protocol.messages.from_preparer import ClientTool, ToolKind


class _CreateFile(Struct, tag="create_file"):
    path: str
    diff: str


class _UpdateFile(_CreateFile, tag="update_file"):
    pass


class _DeleteFile(Struct, tag="delete_file"):
    path: str


class _ShellAction(Struct):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _LocalShellAction(Struct):
    command: list[str]
    type: Literal["exec"] = "exec"
    env: dict[str, str] | None = None
    timeout_ms: int | None = None
    user: str | None = None
    working_directory: str | None = None

    def __post_init__(self) -> None:
        self.env = self.env or {}


class _BuiltIn(Struct, frozen=True):
    """A tool whose item holds its arguments as an object of a fixed shape."""

    id_prefix: str
    field: str
    shape: object
    fixed: Json = {}


_BUILT_IN: dict[ToolKind, _BuiltIn] = {
    "apply_patch": _BuiltIn("apc_", "operation", _CreateFile | _UpdateFile | _DeleteFile),
    "shell": _BuiltIn("sh_", "action", _ShellAction, {"environment": None}),
    "local_shell": _BuiltIn("lsh_", "action", _LocalShellAction),
    "tool_search": _BuiltIn("tsc_", "arguments", dict[str, object], {"execution": "client"}),
}


def is_built_in(tool: ClientTool) -> bool:
    return tool.kind in _BUILT_IN


def call_item(tool: ClientTool, id: str, text: str, status: str) -> Json:
    """A built-in tool's arguments that do not fit its item make a function call.

    Clients drop an item that they cannot read, but answer such a call with an error that the model sees.
    """
    item: Json = {"call_id": f"call_{id}", "status": status}
    if (built_in := _BUILT_IN.get(tool.kind)) and (arguments := _fitted(text, built_in)) is not None:
        item |= {"id": built_in.id_prefix + id, "type": f"{tool.kind}_call", built_in.field: arguments}
        return item | built_in.fixed | ({"status": "completed"} if status == "incomplete" else {})
    item |= {"name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
    if tool.kind == "custom":
        return item | {"id": f"ctc_{id}", "type": "custom_tool_call", "input": text}
    return item | {"id": f"fc_{id}", "type": "function_call", "arguments": text}


def _fitted(arguments: str, built_in: _BuiltIn) -> object:
    try:
        return msgspec.json.decode(arguments, type=built_in.shape, strict=False)
    except (msgspec.DecodeError, RecursionError):
        return None
