"""Writes a schema's patterns, which are JavaScript's, for llguidance, which reads Rust's and cannot look around."""

import re
from itertools import accumulate

from tf_actor.actors.chat.schemas.rules import problem_with

_ESCAPE = r"\\[pPux]\{[^}]*\}|\\."
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]|\{{\d+(?:,\d*)?\}}|\(\?<?[=!]|.", re.DOTALL)
_IN_CLASS = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_RUST_TOKENS = {"{": r"\{", "}": r"\}", "[^]": r"[\s\S]", r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_RUST_IN_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08", r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ONE_CHARACTER = re.compile(r"[\w -]|\\[^\w<>]|\\[dsw]|\[.+\]")
_COMPLEMENTS = {
    r".*\.\.": r"^\.?(?:[^.]+\.?)*$",  # in zod's email addresses
    "^[-+.]*$": "[^-+.]",  # in pydantic's decimals
}


def equivalent_patterns(pattern: str) -> list[str]:
    """Patterns that all match just where this one does. A lookahead at the start becomes one of its own."""
    if can_enforce(pattern):
        return [pattern]
    tokens, conditions = [*map(_for_rust, _TOKEN.findall(pattern))], []
    while tokens[:1] == ["^"] and tokens[1:2] in (["(?="], ["(?!"]) and not _has_alternatives(tokens):
        end = _end_of_group(tokens, 1)
        if (condition := _condition(tokens[1], tokens[2:end])) is None or end == len(tokens):
            break
        conditions.append(condition)
        del tokens[1 : end + 1]
    return ["".join(tokens), *conditions]


def without_looking_around(pattern: str) -> str:
    """It matches all that the pattern does, and more."""
    tokens, kept, index = _TOKEN.findall(pattern), [], 0
    while index < len(tokens):
        if tokens[index] in _LOOK_AROUND:
            index = _end_of_group(tokens, index)
        elif tokens[index] not in (r"\b", r"\B"):
            kept.append(tokens[index])
        index += 1
    return "".join(kept)


def matching_whole(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string. This one matches all of it."""
    tokens, alternatives = _TOKEN.findall(pattern), [list[str]()]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if (token, depth) == ("|", 0):
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return "|".join(_padded(each) for each in alternatives)


def _padded(tokens: list[str]) -> str:
    before, after = ("" if anchors & {*tokens} else "(?s:.*)" for anchors in ({"^", r"\A"}, {"$", r"\z"}))
    return f"{before}(?:{''.join(tokens)}){after}"


def can_enforce(pattern: str) -> bool:
    return not problem_with({"pattern": pattern})


def _for_rust(token: str) -> str:
    if token in _RUST_TOKENS or not (token.startswith("[") and token.endswith("]")):
        return _RUST_TOKENS.get(token, token)
    return "[" + "".join(_RUST_IN_CLASS.get(each, each) for each in _IN_CLASS.findall(token[1:]))


def _condition(opening: str, tokens: list[str]) -> str | None:
    body = "".join(tokens)
    if opening == "(?=":
        return f"^(?:{body[:-1]})$" if tokens[-1:] == ["$"] and "|" not in tokens else f"^(?:{body})"
    if len(tokens) == 1 and _ONE_CHARACTER.fullmatch(body):
        return f"^$|^[^{body}]"  # Rust lets a class stand in a class.
    return _COMPLEMENTS.get(body)


def _depths(tokens: list[str]) -> list[int]:
    """How many groups are open after each token."""
    return [*accumulate(token.startswith("(") - (token == ")") for token in tokens)]


def _has_alternatives(tokens: list[str]) -> bool:
    return ("|", 0) in zip(tokens, _depths(tokens), strict=True)


def _end_of_group(tokens: list[str], start: int) -> int:
    depth = 0
    for index in range(start, len(tokens)):
        depth += tokens[index].startswith("(") - (tokens[index] == ")")
        if not depth:
            return index
    return len(tokens)
