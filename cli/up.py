"""The options of `tf-actor up`. The server itself is imported only when it runs."""

import argparse

from tf_actor.cli.doctor import run_preflight
from tf_actor.cli.dry_run import describe_plan
from tf_actor.cli.flags import Commands, add_command, add_settings, print_notes, read_pools, read_settings
from tf_actor.protocol.errors import OperatorError
from tf_actor.recipes.pools import pin_pools


def register(commands: Commands) -> None:
    parser = add_command(commands, "up", "serve a model")
    parser.epilog = "A flag beats its variable (TF_ACTOR_MAX_GAP_MS and so on), which beats the recipe."
    parser.set_defaults(run=_run)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Print the settings and each node's command, and start nothing.",
    )
    add_settings(parser)


def _run(args: argparse.Namespace) -> int:
    settings, pools = read_settings(args), read_pools(args)
    print_notes(args)
    if args.dry_run:
        print(describe_plan(settings, pools))
        return 0
    if pools:
        from tf_actor.cli.router_process import route

        route(settings, pin_pools(pools))
        return 0
    if settings.router.backend:
        raise OperatorError("--backend is for `tf-actor route`, or for a recipe with pools.")
    run_preflight(settings)
    from tf_actor.cli.server import serve

    serve(settings)
    return 0
