"""The options of `tf-actor worker`. The agent itself is imported only when it runs."""

import argparse
import os

from tf_actor.cli.flags import Commands, add_command, add_settings, print_notes, read_settings
from tf_actor.cli.up import start_engine
from tf_actor.protocol.errors import OperatorError

# What torchrun, Slurm and Kubernetes' indexed jobs call each option.
_VARIABLES = {
    "rank": ("RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"),
    "world_size": ("WORLD_SIZE", "SLURM_NTASKS"),
    "local_rank": ("LOCAL_RANK", "SLURM_LOCALID"),
    "local_size": ("LOCAL_WORLD_SIZE",),
}
_MEANINGS = {
    "rank": "this worker's rank",
    "world_size": "the number of ranks; the same as --tp",
    "local_rank": "which of this node's GPUs it takes",
    "local_size": "how many workers share this node",
}


def register(commands: Commands) -> None:
    parser = add_command(commands, "worker", "join a server as one of its ranks")
    parser.epilog = (
        "Rank 0 is the server itself, as with `up --launch manual`, so one command serves every rank of a job. "
        "Other ranks take their settings from it. Any for the model, workers or scheduler that they are given "
        "must agree with its own, "
        "except that --model, --engram and --draft-model may name this node's own folders."
    )
    parser.set_defaults(run=_run)
    parser.add_argument("--head", metavar="HOST", help="rank 0's address on the link (default: MASTER_ADDR)")
    for name, variables in _VARIABLES.items():
        text = f"{_MEANINGS[name]} (default: {' or '.join(variables)})"
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=text)
    # For ssh: read the secret from the standard input, and end when that closes.
    parser.add_argument("--attached", action="store_true", help=argparse.SUPPRESS)
    add_settings(parser)


def _run(args: argparse.Namespace) -> int:
    for name, variables in _VARIABLES.items():
        if getattr(args, name) is None:
            setattr(args, name, _number_from(variables))
    args.head = args.head or os.environ.get("MASTER_ADDR")
    if args.rank is None or not args.head:
        raise OperatorError("A worker needs --rank and --head, or the variables RANK and MASTER_ADDR.")
    args.tp = args.tp or args.world_size
    args.local_rank, args.local_size = args.local_rank or 0, args.local_size or 1
    if args.rank == 0:
        args.launch, args.nodes = "manual", args.head
        print_notes(args)
        return start_engine(read_settings(args), args.local_size)
    from tf_actor.cli.joining import follow

    return follow(args)


def _number_from(variables: tuple[str, ...]) -> int | None:
    for variable in variables:
        if text := os.environ.get(variable):
            if not text.isdecimal():
                raise OperatorError(f"{variable} must be a whole number, not {text!r}.")
            return int(text)
    return None
