"""Fuzzes the stream parsers, guided by coverage. Needs `pip install atheris`.

python -m tests.benchmarks.fuzz_markup -max_total_time=60
"""

import sys

import atheris

with atheris.instrument_imports(include=["tf_actor"]):
    from tests.actors.chat.test_markup import FRAGMENTS, MARKUPS, OPENINGS, check_any_split


def check(data):
    source = atheris.FuzzedDataProvider(data)
    markup, text, cuts = source.PickValueInList(MARKUPS), source.PickValueInList(OPENINGS), []
    while source.remaining_bytes():
        piece = source.PickValueInList([*FRAGMENTS, None]) or source.ConsumeUnicodeNoSurrogates(3)
        cuts.append(len(text) + source.ConsumeIntInRange(0, len(piece)))
        text += piece
    check_any_split(markup, text, cuts)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
