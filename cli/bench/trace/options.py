"""The options that say how a trace is fitted to a machine."""

import argparse

from tf_actor.cli.bench.options import count, seconds

MIXED = "mixed"
TRACE_HELP = f"trace files, folders of them, or `{MIXED}` for the built-in load"


def add_scaling_options(parser: argparse.ArgumentParser, duration: float) -> None:
    add = parser.add_argument_group(
        "scaling a trace",
        f"What is not given is fitted to the machine. `{MIXED}` is only fitted to the context.",
    ).add_argument
    add(
        "--duration",
        type=seconds,
        default=duration,
        metavar="SECONDS",
        help=f"about how long the traffic may last (default: {duration:g})",
    )
    add(
        "--load",
        type=seconds,
        default=0.8,
        metavar="SHARE",
        help="the share of that time which the turns would take, one at a time (default: 0.8)",
    )
    add("--conversations", type=count, metavar="N", help="keep this many, chosen by --seed")
    add("--length-scale", type=seconds, metavar="FACTOR", help="multiply prompts and replies by this")
    add("--time-scale", type=seconds, metavar="FACTOR", help="multiply arrival and think times by this")
