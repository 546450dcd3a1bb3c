"""Takes a tool's schema apart, for formats that write each argument in a tag of its own."""

from typing import NamedTuple

from tf_actor.actors.chat.request import Json, Tool
from tf_actor.actors.chat.schemas.enforcing import arguments_schema, can_stand_alone, is_barred
from tf_actor.actors.chat.schemas.references import COMBINING, as_object, target_of
from tf_actor.actors.http.errors import invalid

ACROSS_PROPERTIES = {
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}


class Parameters(NamedTuple):
    listed: dict[str, Json]
    required: set[str]
    others: Json | None
    root: Json
    """The plain schema that these are parts of."""


def parameters_of(tool: Tool, must_call: bool) -> Parameters:
    root = arguments_schema(tool, must_call)
    schema = root if "properties" in root else target_of(root, root.get("$defs", {})) or root
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if tool.strict and (keywords := (COMBINING | ACROSS_PROPERTIES) & schema.keys()):
        raise invalid("tools", f"cannot be enforced: `{min(keywords)}` is at the top of `{tool.name}`")
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    listed = properties | {key: others for key in required if key not in properties}
    if not can_stand_alone(listed, root):
        if tool.strict:
            raise invalid("tools", f"cannot be enforced: `{tool.name}` has too many references")
        listed = dict.fromkeys(listed, True)
    return Parameters(
        {
            key: as_object(each)
            for key, each in listed.items()
            if key in required or not is_barred(each, root)
        },
        set(required),
        None if is_barred(others, root) else as_object(others),
        root,
    )
