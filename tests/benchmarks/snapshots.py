"""The prompt tokens that a hybrid computes, over those of a plain model with the same memory. Both are simulated.

`python -m tests.benchmarks.snapshots TRACE...` replays the traces at full length. The plain model has only the
hybrid's attention layers, so all the memory that the hybrid's states take is KV cache to it. The last figure is
for a plain model with only as much KV cache as the hybrid, and so shows what the snapshots' places cost.

Replies are never cache hits in a trace, and decoding them is most of a simulation's work. So unless
`--whole-replies` is given, each is cut to a token, and the wait that follows it is longer by its time.
"""

import argparse
from bisect import bisect_right
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.replay import simulate_replay
from tf_actor.actors.simulator.timing import Description
from tf_actor.cli.bench.trace.reading import read_traces
from tf_actor.protocol.families.state import Paged, Recurrent
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import CacheSettings, SchedulerSettings

KIB, MIB, GIB = 2**10, 2**20, 2**30
BOUND_MS = 2000  # A wide bound makes few tasks.


class Hybrid(NamedTuple):
    token_bytes: int
    state_bytes: int
    machine: Description

    @property
    def page_bytes(self):
        return self.token_bytes * PAGE_TOKENS


# The speeds are guesses at one large GPU. They decide only how the conversations overlap.
HYBRIDS = {
    "27B": Hybrid(64 * KIB, 147 * MIB, Description(4, 6000, 60, 128_000, 32)),
    "35B-A3B": Hybrid(20 * KIB, 62 * MIB, Description(4, 16_000, 180, 128_000, 12)),
}
TIERS = {
    "none": CacheSettings(),
    "host": CacheSettings(cache_host_gib=32),
    "disk": CacheSettings(cache_dir_gib=100),
}


def state_of(model):
    return {
        Paged(): model.page_bytes,
        Recurrent((), round(model.state_bytes / model.page_bytes)): model.state_bytes,
    }


def beside_the_states(model, memory):
    """Return the bytes of KV cache that a hybrid has, out of so many."""
    state = state_of(model)

    def taken(pages):
        pools = Machine(1, pages, 1, tuple(state)).pool_pages(SchedulerSettings())
        return sum(count * size for count, size in zip(pools, state.values(), strict=True))

    return model.page_bytes * bisect_right(range(1, int(memory) // model.page_bytes + 1), memory, key=taken)


def computed(conversations, model, memory, tiers, *, is_hybrid, seed=0):
    """Return the prompt tokens that were not found in a cache, with so many bytes for the device's."""
    state = state_of(model) if is_hybrid else {Paged(): model.page_bytes}
    pages = int(beside_the_states(model, memory) if is_hybrid else memory) // model.page_bytes
    settings = SchedulerSettings(kv_cache_tokens=pages * PAGE_TOKENS, speculate=False, max_gap_ms=BOUND_MS)
    served, _ = simulate_replay(conversations, model.machine, settings, seed, cache=tiers, state=state)
    assert all(each.arrivals for each in served), "The memory cannot hold the longest turn."
    return sum(each.prompt_tokens - each.cached_tokens for each in served)


def compare(conversations, model, memory, tiers, seeds):
    plain, hybrid, smaller = (
        mean(computed(conversations, model, size, tiers, is_hybrid=kind, seed=seed) for seed in range(seeds))
        for kind, size in ((False, memory), (True, memory), (False, beside_the_states(model, memory)))
    )
    return f"{hybrid:,.0f} against {plain:,.0f}, {hybrid / plain:.2f}x; {hybrid / smaller:.2f}x with the same KV cache"


def without_replies(conversation, tokens_per_s):
    turns = conversation.turns
    seconds = [
        max((turns[each].output_tokens for each in turn.after), default=0) / tokens_per_s for turn in turns
    ]
    shortened = [
        replace(turn, output_tokens=1, wait=turn.wait + more)
        for turn, more in zip(turns, seconds, strict=True)
    ]
    return replace(conversation, turns=shortened)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--models", nargs="+", choices=HYBRIDS, default=list(HYBRIDS))
    parser.add_argument("--tiers", nargs="+", choices=TIERS, default=list(TIERS))
    parser.add_argument(
        "--shares",
        nargs="+",
        type=float,
        default=[1, 0.75, 0.5, 0.3],
        help="the device's memory, over the KV cache of every conversation's longest turn",
    )
    parser.add_argument("--whole-replies", action="store_true")
    parser.add_argument("--seeds", type=int, default=1, help="each figure is the mean of so many runs")
    args = parser.parse_args()
    trace = read_traces(args.traces)
    tokens = sum(max(turn.tokens for turn in each.turns) for each in trace)
    for name in args.models:
        rate = HYBRIDS[name].machine.decode_tokens_per_s
        conversations = trace if args.whole_replies else [without_replies(each, rate) for each in trace]
        for share in args.shares:
            for tiers in args.tiers:
                memory = share * tokens * HYBRIDS[name].token_bytes
                figures = compare(conversations, HYBRIDS[name], memory, TIERS[tiers], args.seeds)
                print(f"{name}, {share:g} ({memory / GIB:.1f} GiB), tiers: {tiers}: {figures}", flush=True)


if __name__ == "__main__":
    main()
