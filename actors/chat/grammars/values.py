"""Rules for the arguments of formats that do not write a call as JSON."""

import json
from collections.abc import Callable, Iterable, Iterator

from tf_actor.actors.chat.grammars.terms import ANY_TEXT, literal
from tf_actor.actors.chat.parsing.values import WORDS
from tf_actor.actors.chat.request import Json
from tf_actor.actors.chat.schemas.enforcing import is_barred, standing_alone
from tf_actor.actors.chat.schemas.parameters import Parameters
from tf_actor.actors.chat.schemas.rules import json_rule
from tf_actor.actors.chat.schemas.strings import Strings

WORD_TYPES = {"true": "boolean", "false": "boolean", "null": "null"}


def parameter_tags(
    parameters: Parameters, write: Callable[[str | None, str, Json], str], any_key: str
) -> Iterator[str]:
    """`write` gets a parameter's key, or None for the unlisted ones, the terminal of that, and its schema."""
    for key, schema in parameters.listed.items():
        yield f"({write(key, literal(key), schema)})" + ("" if key in parameters.required else "?")
    if parameters.others is not None:
        yield f"({write(None, unlisted_key(any_key, parameters.listed), parameters.others)})*"


def unlisted_key(any_key: str, listed: Iterable[str]) -> str:
    keys = " | ".join(map(literal, listed))
    return f"({any_key} & ~({keys}))" if keys else f"({any_key})"


def string_terminal(forms: Iterable[Strings]) -> str:
    return "(" + " | ".join(" & ".join(_conditions(form)) or ANY_TEXT for form in forms) + ")"


def _conditions(form: Strings) -> Iterator[str]:
    from llguidance import regex_to_lark  # Rank 0 imports the formats, and must stay light.

    if form.constants is not None:
        yield f"({' | '.join(map(literal, form.constants))})"
    if form.least or form.most is not None:
        yield f"/(?s:.){{{form.least},{'' if form.most is None else form.most}}}/"
    yield from (f"/{regex_to_lark(pattern, 'dw')}/" for pattern in form.patterns)


def json_of_types(schema: Json, types: Iterable[str], root: Json) -> list[str]:
    """Returns the rule for those of its values that have one of these types, if there are any."""
    names = sorted(types)
    narrowed = {"allOf": [schema, {"type": names}]}
    return [json_rule(standing_alone(narrowed, root))] if names and not is_barred(narrowed, root) else []


def allowed_words(schema: Json, types: Iterable[str], root: Json) -> list[str]:
    """Returns each spelling of true, false and null that the schema allows."""
    values = (value for value, kind in WORD_TYPES.items() if kind in types)
    allowed = {
        each for each in values if not is_barred({"allOf": [schema, {"const": json.loads(each)}]}, root)
    }
    return [literal(word) for word, value in WORDS.items() if value in allowed]
