"""The options of `tf-actor route`. The router itself is imported only when it runs."""

import argparse

from tf_actor.cli.flags import Commands, add_command, add_settings, read_settings
from tf_actor.protocol.errors import OperatorError


def register(commands: Commands) -> None:
    parser = add_command(commands, "route", "sort requests among several engines, by length and load")
    parser.set_defaults(run=_run)
    add_settings(parser, ["router", "server", "access"])


def _run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    if not settings.router.backend:
        raise OperatorError(
            "Name each engine with --backend URL. For a recipe with pools, use `tf-actor up`."
        )
    from tf_actor.cli.router_process import route

    route(settings)
    return 0
