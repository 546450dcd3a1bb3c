"""Small changes to a chat template's source, for what cannot be passed in as data."""

import re
from datetime import datetime

from tf_actor.actors.chat.formats.registry import FORMATS

DATES = "dates_by_format"
"""The variable that stands in for the clock."""

_CLOCK = re.compile(r"""strftime_now\(\s*(?P<literal>(["'])(?P<format>[^"'\\]*)\2)\s*\)""")
_CUT_AFTER_THOUGHT = re.compile(r"""\.split\((["'])</think>\1\)\[-1\]""")
_TEST_FOR_THOUGHT = re.compile(r"""(["'])</think>\1 in [\w.]*content\b(?=\s*-?%\})""")


def mended(source: str) -> str:
    """The result takes the date from `DATES`, and has the formats' own changes.

    It does not cut a turn at `</think>`, which would also cut an answer that only mentions that.
    """
    source = _CLOCK.sub(rf"{DATES}[\g<literal>]", source)
    if cuts_thoughts(source):
        source = _CUT_AFTER_THOUGHT.sub("", _TEST_FOR_THOUGHT.sub("false", source))
    for mend in dict.fromkeys(each.mend for each in FORMATS.values()):  # Two formats may share one.
        source = mend(source)
    return source


def cuts_thoughts(source: str) -> bool:
    return bool(_CUT_AFTER_THOUGHT.search(source))


def date_formats(source: str) -> set[str]:
    return {found["format"] for found in _CLOCK.finditer(source)}


def dates_by_format(formats: set[str], date: str) -> dict[str, str]:
    moment = datetime.fromisoformat(date) if date else datetime.now()
    return {format: moment.strftime(format) for format in formats}
