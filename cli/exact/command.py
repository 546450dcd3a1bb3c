"""The options of `tf-actor exact`. The check itself is imported only when it runs."""

import argparse
from pathlib import Path

from tf_actor.cli.bench.options import DEFAULT_URL, URL_HELP, add_common_options, add_number, output_file
from tf_actor.cli.flags import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands, "exact", "check that load and caching change no token and no bit of a logprob"
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--url", default=DEFAULT_URL, help=URL_HELP)
    add_common_options(parser)
    add_number(parser, "--load-tokens", 6000, "the length of the long prompts, cut to the server's context")
    add_number(parser, "--concurrency", 16, "cases in flight at once")
    add("--record", type=output_file, metavar="FILE", help="save each case and its output alone")
    add("--compare", type=Path, metavar="FILE", help="run a recording's cases and compare with its outputs")


def _run(args: argparse.Namespace) -> int:
    from tf_actor.cli.exact import check

    return check.main(args)
