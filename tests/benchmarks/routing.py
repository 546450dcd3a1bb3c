"""The share of requests that meet both their targets under each routing policy. All of it is simulated."""

import argparse
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.benchmarks.simulated_pools import LONG, ROUTINGS, SHORT, share_on_target, traffic

# The pools, new conversations per second, and seconds.
LAYOUTS = {
    "4 + 2 H100s, light": ([LONG, SHORT], 0.8, 400),
    "4 + 2 H100s, busy": ([LONG, SHORT], 1.4, 400),
    "100 replicas, light": ([LONG] * 50 + [SHORT] * 50, 70, 45),
    "100 replicas, busy": ([LONG] * 50 + [SHORT] * 50, 110, 45),
}


def run(layout, seed, routing):
    pools, rate, seconds = LAYOUTS[layout]
    return share_on_target(ROUTINGS[routing], pools, traffic(random.Random(seed), rate, seconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    args = parser.parse_args()
    with ProcessPoolExecutor() as processes:
        for layout in args.layout or LAYOUTS:
            shares = processes.map(partial(run, layout, args.seed), ROUTINGS)
            print(
                f"{layout:20}",
                *(f"{name} {share:.1%} " for name, share in zip(ROUTINGS, shares, strict=True)),
                flush=True,
            )
