"""`simulate --trace`: a replay on a described machine."""

import argparse

from tf_actor.actors.simulator.replay import simulate_replay
from tf_actor.actors.simulator.timing import Description
from tf_actor.cli.bench.output import print_lines
from tf_actor.cli.bench.trace.report import print_report, summarise
from tf_actor.cli.bench.trace.scaling import Pace, fit, load, needs_pace
from tf_actor.cli.flags import explicit_settings
from tf_actor.cli.printing import print_json
from tf_actor.protocol.families.spec import MAX_CONTEXT
from tf_actor.protocol.families.state import StateGroup
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import Settings
from tf_actor.recipes.setup.shapes import known_shape, rank_needs

_RATE_TOKENS = 2048
"""A description's prefill rate is of a prompt this long."""


def main(args: argparse.Namespace, machine: Description, all_settings: Settings) -> int:
    settings, shares_cache = all_settings.scheduler, all_settings.access.share_prefix_cache
    pace = Pace.through(
        (_RATE_TOKENS, _RATE_TOKENS / machine.prefill_tokens_per_s),
        (machine.prompt_tokens, machine.prompt_seconds),
        1 / machine.decode_tokens_per_s,
    )
    context = min(settings.kv_cache_tokens or MAX_CONTEXT, MAX_CONTEXT)
    conversations, scaling = fit(load(args), args, context, pace if needs_pace(args) else None)
    served, stats = simulate_replay(
        conversations,
        machine,
        settings,
        args.seed,
        shares_cache=shares_cache,
        cache=all_settings.cache,
        state=_state(args, all_settings),
    )
    run = summarise(f"{settings.chosen_policy}, simulated", served)
    if args.json:
        print_json({"simulated": True, "machine": machine, "scaling": scaling, "server": run, "stats": stats})
        return 0
    print_report(scaling, [run])
    missed = ", ".join(f"{count:,} {cause}" for cause, count in stats.missed_gaps.items() if count)
    print_lines(
        [
            f"Simulated, not measured. The device worked for {stats.busy_seconds:,.0f} s. "
            f"Evictions: {stats.evictions:,}. Missed gaps: {missed or 'none'}."
        ]
    )
    return 0


def _state(args: argparse.Namespace, settings: Settings) -> dict[StateGroup, int] | None:
    """Return the state groups of a model that was named and whose shape is known, with the bytes of a page."""
    if "model" not in explicit_settings(args) or not (known := known_shape(settings.model)):
        return None
    sizes = rank_needs(known[0], settings)[0].page_bytes
    scale = args.token_bytes * PAGE_TOKENS / sizes[0] if args.token_bytes else 1
    return {
        group: max(1, round(scale * size)) for group, size in zip(known[0].state_groups, sizes, strict=True)
    }
