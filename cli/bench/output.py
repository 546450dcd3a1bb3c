"""Results go to stdout and progress to stderr. Nothing is read as markup: servers supply some of it."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tf_actor.cli.printing import printable

PIPE_COLUMNS = 160
"""A pipe has no width of its own, and wrapped cells are hard to search."""


def progress(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, figures: bool = True) -> None:
    """With `figures`, every column but the first is aligned right."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(
            Text(printable(title)), justify="right" if figures and index else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else PIPE_COLUMNS).print(table)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
