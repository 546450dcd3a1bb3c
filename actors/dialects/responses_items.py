"""Reads the items of a Responses history. Any kind is taken, for the reason that `parts` gives."""

from tf_actor.actors.chat.request import Json, Tool
from tf_actor.actors.dialects.parts import Piece, read_content, string_in, tool_change
from tf_actor.actors.dialects.tools import flat_name
from tf_actor.actors.dialects.turns import Turns, name_in
from tf_actor.actors.http.errors import invalid

_ARGUMENTS_OF_BUILTIN_CALL = {
    "apply_patch_call": "operation",
    "shell_call": "action",
    "local_shell_call": "action",
    "computer_call": "action",
    "tool_search_call": "arguments",
}
_NOTES = {
    "item_reference": "[An earlier item was here. It was not stored.]",
    "compaction": "[A summary of the earlier conversation was here. It cannot be shown.]",
}


class History:
    """Items may also change the tools, the effort and the reply's format."""

    def __init__(self, tools: tuple[Tool, ...], effort: str | None) -> None:
        self.turns, self.effort = Turns(tools), effort
        self.format: object = None
        self._follows_answer = False

    def add(self, item: Json, path: str) -> None:
        kind = string_in(item, "type", path) or ("item_reference" if item.keys() == {"id"} else "message")
        follows_answer, self._follows_answer = self._follows_answer, False
        if kind == "message":
            self._add_message(item, path, follows_answer)
        elif kind == "reasoning":
            self.turns.add_reasoning(
                read_content(item.get("content") or item.get("summary"), f"{path}.content")
            )
        elif kind in ("function_call", "custom_tool_call", *_ARGUMENTS_OF_BUILTIN_CALL):
            self._add_call(kind, item, path)
        elif kind.endswith("_call_output") or kind == "tool_search_output":
            self._add_result(item, path)
        elif kind == "additional_tools":
            self._tell(self.turns.add_tools(item.get("tools"), f"{path}.tools"))
        elif kind == "configuration_update":
            self._update(item, path)
        elif kind in _NOTES:
            self.turns.add("user", [_NOTES[kind]])
        elif kind.endswith("_call"):  # The vendor ran it, so the item holds the result too.
            self.turns.add_to_assistants_turn(read_content(item, path))
        else:
            self.turns.add("user", read_content(item, path))

    def _add_message(self, item: Json, path: str, follows_answer: bool) -> None:
        role, content = item.get("role"), item.get("content")
        if role not in ("system", "developer", "user", "assistant"):
            raise invalid(f"{path}.role", "must be `system`, `developer`, `user` or `assistant`")
        if role == "assistant" and not follows_answer:
            self.turns.add_to_assistants_turn(read_content(content, f"{path}.content"))
        else:
            self.turns.add_message(role, content, f"{path}.content")
        self._follows_answer = role == "assistant"

    def _add_call(self, kind: str, item: Json, path: str) -> None:
        if kind in _ARGUMENTS_OF_BUILTIN_CALL:
            name = kind.removesuffix("_call")
            arguments = item.get(_ARGUMENTS_OF_BUILTIN_CALL[kind]) or {"actions": item.get("actions", [])}
        else:
            name = flat_name(name_in(item, path), string_in(item, "namespace", path))
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input", "")}
        self.turns.add_call(string_in(item, "call_id", path), name, arguments)

    def _add_result(self, item: Json, path: str) -> None:
        output = [*read_content(item.get("output"), f"{path}.output")]
        if item["type"] == "tool_search_output":
            output = self.turns.add_tools(item.get("tools"), f"{path}.tools") or ["[No tool was found.]"]
        failure = ["[The call failed.]"] if item.get("status") == "failed" else []
        id_key = "id" if item["type"] == "local_shell_call_output" and "call_id" not in item else "call_id"
        self.turns.add_result(
            string_in(item, id_key, path), [*failure, *output], string_in(item, "name", path)
        )

    def _tell(self, notes: list[Piece]) -> None:
        if notes:
            self.turns.add("system", notes)

    def _update(self, item: Json, path: str) -> None:
        if isinstance(reasoning := item.get("reasoning"), dict):
            self.effort = string_in(reasoning, "effort", f"{path}.reasoning") or self.effort
        if isinstance(text := item.get("text"), dict):
            self.format = text.get("format")
        if isinstance(change := item.get("tools"), dict):
            self._change_tools(change, f"{path}.tools")

    def _change_tools(self, change: Json, path: str) -> None:
        notes: list[Piece] = [] if change.get("replace") is None else ["[The earlier tools are withdrawn.]"]
        for key in "remove", "replace", "add":
            for entry in change[key] if isinstance(change.get(key), list) else ():
                fields = entry if isinstance(entry, dict) else {}
                if "definition" in fields:
                    notes += self.turns.add_tools([fields["definition"]], f"{path}.{key}")
                else:
                    notes.append(tool_change(fields.get("reference", fields), key != "remove"))
        self._tell(notes)
