"""The options that `bench` and `exact` share."""

import argparse
import math
import os
from pathlib import Path

DEFAULT_URL = "http://127.0.0.1:8000"
URL_HELP = f"the server, with or without /v1 (default: {DEFAULT_URL})"


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="the model to ask for (default: the first that the server lists)")
    parser.add_argument(
        "--api-key",
        default=os.environ.get("TF_ACTOR_API_KEY", "").split(",")[0].strip() or None,
        metavar="KEY",
        help="sent as a bearer token (default: the first key in TF_ACTOR_API_KEY)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_number(parser: argparse.ArgumentParser, flag: str, default: float | list[int], meaning: str) -> None:
    """The default's type decides whether the flag takes a count, several counts, or seconds."""
    values, nargs = (default, "+") if isinstance(default, list) else ([default], None)
    parse, metavar = (seconds, "SECONDS") if isinstance(default, float) else (count, "N")
    text = f"{meaning} (default: {' '.join(f'{value:g}' for value in values)})"
    parser.add_argument(flag, type=parse, nargs=nargs, default=default, metavar=metavar, help=text)


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be a positive number")
    return value


def output_file(text: str) -> Path:
    """The path is checked now, so that a run of minutes is not lost to a typing mistake."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return path
