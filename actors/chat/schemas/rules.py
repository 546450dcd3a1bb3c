"""A schema as a rule of llguidance's, and whether llguidance takes it."""

import json
from functools import lru_cache

from tf_actor.actors.chat.request import Json

# With free whitespace, a model that dislikes the schema can pad for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Some formats ask about each parameter, and an agent sends the same tools in every request.
_REMEMBERED_RULES, _REMEMBERED_CHARS = 8192, 1024


def json_rule(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _ONE_LINE})


def problem_with(schema: Json) -> str:
    """Why llguidance cannot take the schema, or nothing if it can."""
    rule = json_rule(schema)
    return (_remembered_problem if len(rule) <= _REMEMBERED_CHARS else _problem)(rule)


def _problem(rule: str) -> str:
    from llguidance import LLMatcher  # Rank 0 imports the formats for their parsers, and must stay light.

    first, *rest = LLMatcher.validate_grammar(f"start: {rule}").split("\n")
    cause = next((line for line in rest if line.startswith("error: ")), first)  # A pattern's comes last.
    return cause.removeprefix("error: ").rpartition("failed to compile JSON schema: ")[2]


_remembered_problem = lru_cache(_REMEMBERED_RULES)(_problem)
