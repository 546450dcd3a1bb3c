"""The options of `tf-actor selftest`. Its stages are imported only when it runs."""

import argparse

from tf_actor.cli.bench.options import count
from tf_actor.cli.flags import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands, "selftest", "check this machine's values, bits and speed, with no download"
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), help="the back end (default: cuda if there is a GPU)")
    add("--tp", type=count, metavar="N", help="ranks (default: two to compare with one, and one to serve on)")
    add("--stage", nargs="+", metavar="NAME", help="run only these stages (default: all)")
    add("--json", action="store_true", help="print the report as JSON")


def _run(args: argparse.Namespace) -> int:
    from tf_actor.cli.selftest import running

    return running.main(args)
