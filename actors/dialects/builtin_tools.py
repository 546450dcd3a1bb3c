"""Tools that a client runs and lists by type alone, because the vendor's models know them. Ours need a schema."""

from tf_actor.actors.chat.request import Json

_TEXT: Json = {"type": "string"}
_INTEGER: Json = {"type": "integer"}
_TEXTS: Json = {"type": "array", "items": _TEXT}
_PAIR: Json = {"type": "array", "items": _INTEGER, "minItems": 2, "maxItems": 2}


def object_of(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": [*required]}


def _one_of(words: str) -> Json:
    return {"type": "string", "enum": words.split()}


_EDITING = {
    "view_range": _PAIR,
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _INTEGER,
    "insert_text": _TEXT,
}
_EDITING_HELP = (
    "`view` shows a file or lists a folder, `create` writes `file_text`, `str_replace` puts `new_str` in place "
    "of the one `old_str`, and `insert` adds `insert_text` after line `insert_line`."
)

BUILTIN_TOOLS: dict[str, tuple[str, Json]] = {
    "apply_patch": (
        "Creates, changes or deletes one file. Each line of `diff` starts with `+` if it is added, `-` if it is "
        "removed, or a space if it is context. A line `@@` starts each change.",
        object_of({"type": _one_of("create_file update_file delete_file"), "path": _TEXT}, diff=_TEXT),
    ),
    "shell": ("Runs shell commands, in order.", object_of({"commands": _TEXTS}, timeout_ms=_INTEGER)),
    "local_shell": (
        "Runs one program. `command` is its name and then its arguments.",
        object_of({"command": _TEXTS}, working_directory=_TEXT, timeout_ms=_INTEGER),
    ),
    "tool_search": ("Finds more tools.", object_of({"query": _TEXT})),
    "bash": (
        "Runs a command in a bash shell that keeps its state, or restarts that shell.",
        object_of({}, command=_TEXT, restart={"type": "boolean"}),
    ),
    "text_editor": (
        f"Reads and edits files. {_EDITING_HELP}",
        object_of({"command": _one_of("view create str_replace insert"), "path": _TEXT}, **_EDITING),
    ),
    "memory": (
        f"Keeps notes between conversations, in files under /memories. {_EDITING_HELP}",
        object_of(
            {"command": _one_of("view create str_replace insert delete rename")},
            path=_TEXT,
            old_path=_TEXT,
            new_path=_TEXT,
            **_EDITING,
        ),
    ),
    "computer": (
        "Uses the screen, mouse and keyboard. `coordinate` is in pixels, across and then down.",
        object_of(
            {"action": _one_of("screenshot mouse_move left_click right_click double_click type key scroll")},
            coordinate=_PAIR,
            text=_TEXT,
            scroll_direction=_one_of("up down left right"),
            scroll_amount=_INTEGER,
        ),
    ),
}
"""A description and parameters, by the tool's type without the date that Anthropic's end in."""
