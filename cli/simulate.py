"""`tf-actor simulate`: the real scheduler on virtual time."""

import argparse
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from typing import get_args

from msgspec import structs

from tf_actor.actors.simulator.timing import Description
from tf_actor.cli.bench.options import count, seconds
from tf_actor.cli.bench.trace.options import TRACE_HELP, add_scaling_options
from tf_actor.cli.flags import Commands, add_command, add_settings, read_settings
from tf_actor.cli.printing import print_json
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.settings import PolicyName

TWO_SPARKS = Description(
    layers=40,
    prefill_tokens_per_s=2100,
    decode_tokens_per_s=75,
    prompt_tokens=120_000,
    prompt_seconds=91,
    weights_ms=385,  # each node's 98 GiB at 273 GB/s
    token_bytes=4700,  # as `up --dry-run` plans it
)
"""DeepSeek-V4.1-Flash on two DGX Sparks, from what their operators report."""

_REPORTED_ON_TWO_SPARKS = [
    ["whole, reported", "90.1 s", "-", "-", "-", "91 s", "-", "-"],
    ["interleave, reported", "1.3 s", "-", "-", "-", "99 s", "-", "740 ms"],
]
_HEADER = [
    "Policy",
    "Longest gap",
    "Tokens/s",
    "Rate kept",
    "Short prompt",
    "Long prompt",
    "Long alone",
    "Cancel",
]


def register(commands: Commands) -> None:
    parser = add_command(commands, "simulate", "predict each policy's stall on a described machine")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--streams", type=count, default=3, metavar="N", help="live streams (default: 3)")
    add("--seed", type=int, default=0, metavar="N", help="of the run, or the first of --check (default: 0)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--check", type=count, metavar="N", help="instead, check the scheduler's rules on N random runs")
    add("--trace", nargs="+", metavar="FILE", help=f"instead, replay {TRACE_HELP}")
    parser.add_argument(
        "--share-prefix-cache",
        action=argparse.BooleanOptionalAction,
        help="let a trace's conversations reuse each other's prefixes, as on a server with this flag",
    )
    add_scaling_options(parser, duration=1800)
    add = parser.add_argument_group(
        "machine", "By default, DeepSeek-V4.1-Flash on two DGX Sparks."
    ).add_argument
    add(
        "--model",
        metavar="NAME|FOLDER",
        help="a trace keeps this model's kinds of state, if its shape is known",
    )
    add("--layers", type=count, metavar="N", help="the model's layers")
    add("--prefill-tokens-per-s", type=seconds, metavar="N", help="of one 2,048-token prompt")
    add("--decode-tokens-per-s", type=seconds, metavar="N", help="of one stream")
    add("--prompt-tokens", type=count, metavar="N", help="the long prompt's length")
    add("--prompt-seconds", type=seconds, metavar="N", help="the long prompt's time alone")
    add("--weights-ms", type=seconds, metavar="N", help="to read all weights once; 1 for a dense model")
    add("--expert-share", type=_share, metavar="SHARE", help="of a layer's experts, those that a token uses")
    add("--token-bytes", type=seconds, metavar="N", help="one token's KV cache on each node, for the tiers")
    add("--disk-gb-per-s", type=seconds, metavar="N", help="the speed of --cache-dir")
    add(
        "--acceptance",
        type=_share,
        metavar="SHARE",
        help="of a learned drafter's guesses (default: no drafter)",
    )
    add("--draft-cost", type=seconds, metavar="SHARE", help="a guess's time over a token's (default: 0.05)")
    add_settings(parser, ["scheduler", "cache"])


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text)) <= 1:
            return share
    raise argparse.ArgumentTypeError("must be a number from 0 to 1")


def _run(args: argparse.Namespace) -> int:
    if args.acceptance is None and args.draft_cost is not None:
        raise OperatorError("--draft-cost needs --acceptance, without which there is no drafter.")
    if args.acceptance is not None and not read_settings(args).scheduler.speculate:
        raise OperatorError("--acceptance describes a drafter, which --no-speculate turns off.")
    if args.trace:
        from tf_actor.cli.bench.trace import simulated

        return simulated.main(args, _described(args), read_settings(args))
    return _check(args) if args.check else _predict(args)


def _described(args: argparse.Namespace) -> Description:
    given = {name: value for name in asdict(TWO_SPARKS) if (value := getattr(args, name)) is not None}
    return replace(TWO_SPARKS, **given)


def _predict(args: argparse.Namespace) -> int:
    from tf_actor.actors.simulator.stall import simulate_stall
    from tf_actor.cli.bench.output import duration, print_lines, print_table

    machine, settings = _described(args), read_settings(args).scheduler
    names = [settings.policy] if settings.policy else reversed(get_args(PolicyName))
    variants = {
        each.chosen_policy: each for each in (structs.replace(settings, policy=name) for name in names)
    }
    outcomes = [simulate_stall(machine, variant, args.streams, args.seed) for variant in variants.values()]
    if args.json:
        print_json({"simulated": True, "machine": machine, "outcomes": outcomes})
        return 0
    rows = [
        [
            f"{outcome.policy}, simulated",
            duration(outcome.longest_gap_ms / 1000),
            f"{outcome.tokens_per_s:.1f}",
            f"{outcome.rate_kept:.0%}",
            *map(duration, (outcome.short_wait_ms / 1000, outcome.long_s, outcome.long_alone_s)),
            duration(outcome.cancel_ms / 1000),
        ]
        for outcome in outcomes
    ]
    print_table(_HEADER, rows + (_REPORTED_ON_TWO_SPARKS if machine == TWO_SPARKS else []))
    print_lines(
        [f"Simulated, not measured: {args.streams} streams and a {machine.prompt_tokens:,}-token prompt."]
    )
    if machine.acceptance is not None and not any(outcome.learned_drafts for outcome in outcomes):
        print_lines(
            ["The drafter was not used: with these figures, its guesses would cost more than they save."]
        )
    if machine == TWO_SPARKS:
        print_lines(["The reported figures are operators' own, from different runs on two DGX Sparks."])
    return 0


def _check(args: argparse.Namespace) -> int:
    from tf_actor.actors.simulator.random_runs import run_seed
    from tf_actor.actors.simulator.violations import Violation
    from tf_actor.cli.bench.output import print_lines, print_table

    seen: Counter[str] = Counter()
    failures: dict[int, str] = {}
    for seed in range(args.seed, args.seed + args.check):
        try:
            seen += run_seed(seed)
        except Exception as error:  # a crash of the scheduler needs its seed as much as a broken rule
            failures[seed] = str(error) if isinstance(error, Violation) else f"no {error!r}"
    if args.json:
        print_json({"runs": args.check, "failures": failures, "exercised": seen})
    else:
        print_table(["Exercised", "Count"], ([name, f"{seen[name]:,}"] for name in sorted(seen)))
        print_lines(f"Seed {seed} broke the rule: {rule}." for seed, rule in failures.items())
        print_lines([f"{args.check - len(failures):,} of {args.check:,} runs kept every rule."])
    return 1 if failures else 0
