"""The default of `--parallel`."""

import pytest

from tests.actors.scheduler.worlds import SMALL_CPU, make_world, slower
from tf_actor.actors.scheduler.sizing import choose_streams

# An 8B model on an H100: a round takes 6.5 ms for one stream, and 9 ms for 64.
FAST_GPU = slower(weights=0.0065, per_row=2e-5, per_pair=1e-9, per_key=2e-8, jitter=0.01)
LARGE_MODEL = slower(weights=0.04, per_row=1e-4, per_pair=1e-9, per_key=5e-8, jitter=0.01)


@pytest.mark.parametrize(
    ("timing", "pages", "bound", "least", "most"),
    [
        (SMALL_CPU, 16_384, "auto", 16, 16),
        (FAST_GPU, 16_384, "auto", 96, 256),
        (FAST_GPU, 16_384, 20, 16, 80),
        (FAST_GPU, 2048, "auto", 32, 32),
        (FAST_GPU, 64, "auto", 16, 16),
        (LARGE_MODEL, 16_384, "auto", 24, 128),
    ],
)
def test_it_follows_the_round_and_the_cache(timing, pages, bound, least, most):
    scheduler = make_world(timing=timing, pages=pages, parallel=256, max_gap_ms=bound).scheduler
    assert least <= choose_streams(scheduler.settings, scheduler.machine, scheduler.costs.rounds) <= most
