"""Small changes to a chat template's source, for what cannot be passed in as data."""

import re
from datetime import datetime

DATES = "dates_by_format"
"""The variable that stands in for the clock."""

_CLOCK = re.compile(r"""strftime_now\(\s*(?P<literal>(["'])(?P<format>[^"'\\]*)\2)\s*\)""")
_QUOTED_RESULT = re.compile(r"(?<=message\.content)\s*\|\s*tojson\b")
_HARMONY_CALL = re.compile(r"""(\{\{-?\s*["'])?<\|start\|>assistant to=""")
_HARMONY_PREAMBLE = '"<|start|>assistant<|channel|>commentary<|message|>" + message.preamble + "<|end|>"'
_MISTRAL_CALLS = re.compile(r"""(\{%-? for \w+ in message\.tool_calls %\}\s*)?\{\{-? ["']\[TOOL_CALLS\]""")
_CUT_AFTER_THOUGHT = re.compile(r"""\.split\((["'])</think>\1\)\[-1\]""")
_TEST_FOR_THOUGHT = re.compile(r"""(["'])</think>\1 in [\w.]*content\b(?=\s*-?%\})""")


def mended(source: str) -> str:
    """It takes the date from `DATES`, and shows a turn's `preamble` where its model writes text before calls.

    The result does not cut a turn at `</think>`, which would also cut an answer that only mentions that.
    """
    source = _CLOCK.sub(rf"{DATES}[\g<literal>]", source)
    if cuts_thoughts(source):
        source = _CUT_AFTER_THOUGHT.sub("", _TEST_FOR_THOUGHT.sub("false", source))
    if _HARMONY_CALL.search(source):
        # The template expects objects, and would quote and escape a result that is text. Harmony does not.
        source = _QUOTED_RESULT.sub("", source)
    for calls, preamble in (_HARMONY_CALL, _HARMONY_PREAMBLE), (_MISTRAL_CALLS, "message.preamble"):
        source = calls.sub(r"{{- " + preamble + r' if message.preamble else "" }}\g<0>', source)
    return source


def cuts_thoughts(source: str) -> bool:
    return bool(_CUT_AFTER_THOUGHT.search(source))


def date_formats(source: str) -> set[str]:
    return {found["format"] for found in _CLOCK.finditer(source)}


def dates_by_format(formats: set[str], date: str) -> dict[str, str]:
    moment = datetime.fromisoformat(date) if date else datetime.now()
    return {format: moment.strftime(format) for format in formats}
