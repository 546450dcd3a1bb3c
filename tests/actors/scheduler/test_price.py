"""What a long prompt pays for the bound: riding, stops inside layers, the margin, and the automatic bound."""

from dataclasses import replace

import pytest

from tests.actors.scheduler.worlds import (
    LAYERS,
    SMALL_CPU,
    chunks_of,
    first_token_wait,
    has_solo_tokens,
    longest_gap,
    make_world,
    run_until_ended,
    send,
    slower,
    start_streams,
)
from tf_actor.actors.scheduler.cost import WEIGHT_TERMS
from tf_actor.actors.scheduler.packing import Cycle, best_packed
from tf_actor.actors.scheduler.price import describe_price, predict_price
from tf_actor.actors.simulator.timing import Timing
from tf_actor.protocol.messages.to_admin import SetSettings
from tf_actor.protocol.messages.to_coordinator import Cancel
from tf_actor.protocol.messages.to_worker import Round, Rows, Slice
from tf_actor.protocol.steps import BANDS

# About an 8B model on an H100, and a large mixture of experts on a much slower device.
DENSE_GPU = Timing(LAYERS, weights=0.006, active_share=1, per_row=2.2e-5, per_pair=1e-9, jitter=0.02)
EXPERTS = Timing(LAYERS, weights=0.3, active_share=0.03, per_row=2e-4, per_pair=3e-8, jitter=0.02)


def pass_beside(streams, tokens, timing, **settings):
    """Return the world, the streams, and the long prompt's time over its time alone."""
    waits = []
    for count in 0, streams:
        world = make_world(timing=timing, **settings)
        live, long = start_streams(world, count), send(world, "long", tokens, at=8)
        run_until_ended(world, long)
        waits.append(first_token_wait(long))
    return world, live, waits[1] / waits[0]


def round_seconds(timing, streams):
    return timing.expected(Round(0, [Rows.of_round(0, 500)] * streams))


def slices_of(world):
    return [ran.task for ran in world.history if isinstance(ran.task, Slice) and "long" in ran.names]


def test_on_a_dense_model_every_round_takes_a_small_chunk_through_all_the_layers():
    world, _, price = pass_beside(8, 10_000, DENSE_GPU)
    assert all(task.riders == 8 and task.steps == world.scheduler.machine.steps for task in slices_of(world))
    assert price < 1.28  # Rounds that ran apart would make it 1.33.


def test_short_prompts_that_arrive_together_share_a_ride():
    world = make_world(timing=DENSE_GPU, parallel=32)
    start_streams(world, 8)
    shorts = [send(world, f"short{index}", 100, at=1) for index in range(16)]
    run_until_ended(world, *shorts)
    rides = [ran.task for ran in world.history if ran.start >= 1 and isinstance(ran.task, Slice)]
    assert all(task.riders == 8 for task in rides) and max(len(task.chunk) for task in rides) >= 5


def test_with_experts_a_chunk_stays_large_however_deep_and_rounds_ride_with_a_part_of_it():
    world, streams, _ = pass_beside(2, 40_000, EXPERTS, max_gap_ms=150, decode_share=0)
    assert min(rows.count for rows in chunks_of(world, "long")[:-1]) > 1024
    assert any(0 < task.end_step < BANDS for task in slices_of(world))
    assert any(
        task.riders and len(task.steps) < len(world.scheduler.machine.steps) for task in slices_of(world)
    )
    assert longest_gap(streams) <= 0.15


@pytest.mark.parametrize(("bound_ms", "streams"), [(100, 1), (150, 3), (400, 8)])
def test_the_price_is_near_the_share_of_the_bound_that_a_round_takes(bound_ms, streams):
    *_, price = pass_beside(streams, 20_000, EXPERTS, max_gap_ms=bound_ms, decode_share=0)
    assert price <= 1.1 / (1 - round_seconds(EXPERTS, streams) / (bound_ms / 1000))


def test_a_chunk_shrinks_a_little_if_one_more_layer_then_fits_between_two_rounds():
    def halves(rows):
        return rows * 5e-6, 0.01 + rows * 5e-6

    assert best_packed(2000, halves, Cycle(spare=0.061, round_seconds=0.04)) == 2000  # Two layers take 60 ms.
    assert 1850 <= best_packed(2000, halves, Cycle(spare=0.058, round_seconds=0.04)) < 1950


def test_a_prompt_that_will_overload_the_round_breaks_no_gap_before_it_joins():
    world = make_world(timing=replace(EXPERTS, per_key=2e-6), max_gap_ms=60, decode_share=0)
    streams, long = start_streams(world, 2), send(world, "long", 20_000, 50, at=8)
    world.run(until=lambda: long.tokens)
    assert longest_gap(streams) <= 0.06


def test_one_stall_of_the_machine_does_not_shrink_later_chunks():
    world, delays = make_world(timing=EXPERTS), [1.0]
    start_streams(world, 1, max_tokens=300)
    send(world, "first", 3000, at=0.5)
    world.run_until(1.2)
    world.reply_delay = lambda: delays.pop() if delays else 0.0
    world.run_until(2.6)
    world.at(world.now, Cancel("stream0"))
    world.run()
    run_until_ended(world, send(world, "long", 8000, at=world.now + 600))
    assert len(chunks_of(world, "long")) == 4


def test_rows_that_cost_next_to_nothing_can_still_be_planned():
    world = make_world(timing=slower(per_row=1e-30, per_pair=0, per_key=0), max_num_batched_tokens=64)
    for cost in world.scheduler.costs.slices, world.scheduler._planner._riding._part:
        cost._rates = cost.scaled(0, range(len(WEIGHT_TERMS) + 1, len(cost._rates)))._rates
    start_streams(world, max_tokens=200)
    long = send(world, "long", 500, at=0.1)
    run_until_ended(world, long)
    assert len(long.tokens) == 1


def test_a_steady_device_pays_a_small_margin_and_a_noisy_one_a_large():
    steady, noisy = (pass_beside(3, 4000, slower(jitter=jitter))[0] for jitter in (0.01, 0.3))
    assert steady.scheduler.policy.margin.share < 0.05 < 0.3 < noisy.scheduler.policy.margin.share


@pytest.mark.parametrize(("streams", "widest"), [(1, 0.1), (6, 0.3), (15, 0.65)])
def test_auto_widens_only_as_far_as_leaves_prompts_three_quarters(streams, widest):
    world, live, price = pass_beside(streams, 20_000, EXPERTS)
    bounds = [ran.bound for ran in world.history if ran.start > 12]
    assert price <= 1.36
    assert longest_gap(live) <= max(ran.bound for ran in world.history) and max(bounds) <= widest
    assert not world.scheduler.stats().missed_gaps


def test_auto_narrows_again_once_no_prompt_waits():
    world = make_world(timing=EXPERTS)
    start_streams(world, 6)
    long = send(world, "long", 8000, at=3)
    world.run_until(5)
    assert world.scheduler.stats().gap_bound_ms > 200
    run_until_ended(world, long)
    assert world.scheduler.stats().gap_bound_ms == 100


@pytest.mark.parametrize(("weights", "least", "most"), [(0.4, 0.8, 1.0), (1.5, 1.5, 2.5)])
def test_auto_passes_a_second_only_if_a_round_does(weights, least, most):
    _, streams, _ = pass_beside(1, 3000, slower(weights=weights, jitter=0.02))
    assert least < longest_gap(streams) <= most


@pytest.mark.parametrize("moment", [4.0, 4.07, 4.19, 4.33])
def test_under_a_widened_bound_cancels_and_newcomers_are_still_seen_within_100_ms(moment):
    world = make_world(timing=EXPERTS)
    start_streams(world, 8)
    long, short = send(world, "long", 20_000, at=3), send(world, "short", 32, at=moment + 2)
    send(world, "other", 20_000, at=moment + 1)
    world.at(moment, Cancel("long"))
    run_until_ended(world, short)
    assert max(ran.bound for ran in world.history) > 0.3
    assert long.worked_until <= moment + 0.1
    started = next(ran.start for ran in world.history if "short" in ran.names)
    assert started <= short.sent_at + 0.1 + round_seconds(EXPERTS, 8)


def test_the_bound_can_be_set_and_made_automatic_again():
    world = make_world(timing=EXPERTS)
    start_streams(world, 6)
    send(world, "long", 40_000, at=3)
    world.at(4, SetSettings(max_gap_ms=120))
    world.at(6, SetSettings(max_gap_ms="auto"))
    world.run_until(5.9)
    assert world.scheduler.stats().gap_bound_ms == 120
    world.run_until(7)
    assert world.scheduler.stats().gap_bound_ms > 200


def test_rides_change_no_token():
    world = make_world(pages=200, contents=True, groups=2)
    clients = [*start_streams(world, max_tokens=100), send(world, "long", 700, 5, at=0.2)]
    world.run()
    assert any(task.riders for task in slices_of(world))
    assert all(has_solo_tokens(client, groups=2) for client in clients)


@pytest.mark.parametrize(
    ("timing", "streams", "tokens", "bound"),
    [
        (slower(jitter=0.04), 15, 2000, 50),
        (SMALL_CPU, 3, 2000, "auto"),
        (EXPERTS, 4, 8000, 100),
        (EXPERTS, 8, 8000, "auto"),
    ],
)
def test_start_up_predicts_the_price(timing, streams, tokens, bound):
    world, _, price = pass_beside(streams, tokens, timing, max_gap_ms=bound)
    fresh = make_world(timing=timing, max_gap_ms=bound).scheduler
    predicted, _ = predict_price(fresh.settings, fresh.machine, fresh.costs, streams)
    assert predicted == pytest.approx(price, rel=0.2)
    text = describe_price(world.scheduler.settings, fresh.machine, fresh.costs, streams)
    assert f"--max-gap-ms {bound}," in text and f"{predicted:.1f}x beside {streams} streams" in text
