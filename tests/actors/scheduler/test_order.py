"""Who goes first."""

import pytest

from tests.actors.scheduler.worlds import (
    chunks_of,
    first_token_wait,
    make_world,
    run_until_ended,
    send,
    slower,
    start_streams,
)
from tf_actor.protocol.messages.to_gateway import Refused


@pytest.mark.parametrize("long_prompts", [1, 20])
@pytest.mark.parametrize("streams", [0, 3])
def test_a_short_prompt_overtakes_in_mid_chunk(long_prompts, streams):
    world = make_world()
    start_streams(world, streams)
    for index in range(long_prompts):
        send(world, f"long{index}", 6000, at=1)
    short = send(world, "short", 32, at=3.1)
    run_until_ended(world, short)
    assert first_token_wait(short) < 0.2
    overtaken = [ran for ran in world.history if ran.start < short.ended_at and "long0" in ran.names][-1]
    assert streams or overtaken.task.end_layer < world.timing.layers  # a chunk that rides is never parked


def test_a_mostly_cached_prompt_overtakes_a_shorter_cold_one():
    world = make_world()
    document = [index % 41 for index in range(6000)]
    send(world, "first", document)
    cold, again = send(world, "cold", 3000, at=20), send(world, "again", [*document, 1, 2, 3], at=21)
    world.run()
    assert again.cached == 5984
    assert first_token_wait(again) < 0.2
    assert again.ended_at < cold.ended_at


def test_short_prompts_share_a_chunk():
    world = make_world()
    for index in range(8):
        send(world, f"short{index}", 20)
    world.run()
    assert max(len(ran.names) for ran in world.history) >= 4


def test_equal_long_prompts_finish_one_after_another_not_all_at_the_end():
    world = make_world()
    longs = [send(world, f"long{index}", 3000) for index in range(4)]
    world.run()
    assert longs[0].ended_at < 0.3 * world.now


def test_a_flow_of_short_prompts_that_fills_the_device_does_not_starve_a_long_one():
    alone = make_world()
    run_until_ended(alone, send(alone, "long", 2000))
    world = make_world()
    long = send(world, "long", 2000, at=0.5)
    for index in range(1500):
        send(world, f"short{index}", 32, at=index * 0.025)
    run_until_ended(world, long)
    assert world.scheduler.stats().queued > 50
    assert first_token_wait(long) < 6 * alone.now


@pytest.mark.parametrize("policy", ["deadline", "whole"])
def test_lower_priority_values_go_first_whatever_their_size(policy):
    world = make_world(parallel=2, policy=policy)
    for index in range(2):
        send(world, f"busy{index}", 100, priority=-9)
    sizes = {5: 10, -1: 1500, 0: 200}
    clients = {
        priority: send(world, f"p{priority}", size, priority=priority) for priority, size in sizes.items()
    }
    world.run()
    assert clients[-1].ended_at <= clients[0].ended_at <= clients[5].ended_at


def test_one_callers_flood_does_not_push_another_back():
    world = make_world(parallel=4)
    flood = [send(world, f"flood{index}", 100, 5, caller="flooder") for index in range(300)]
    other = send(world, "other", 300, at=1, caller="other")
    run_until_ended(world, other)
    assert sum(1 < client.ended_at < other.ended_at for client in flood) <= 10


def test_a_callers_second_request_is_not_passed_for_ever_by_callers_with_one_each():
    world = make_world(parallel=2)
    for index in range(400):
        send(world, f"r{index}", 32, 5, at=index * 0.03, caller=f"caller{index}")
    pair = [send(world, f"mine{index}", 32, 5, at=1, caller="me") for index in range(2)]
    run_until_ended(world, *pair)
    assert pair[1].ended_at < 3 * pair[0].ended_at < 12  # the others go on arriving until then


def test_a_short_prompt_overtakes_whatever_its_caller_and_others_have_sent():
    world = make_world()
    for caller, size, time in [("a", 8000, 0), ("b", 12_000, 0), ("c", 4000, 18)]:
        send(world, caller, size, at=time, caller=caller)
    short = send(world, "short", 32, at=18.5, caller="a")
    run_until_ended(world, short)
    assert first_token_wait(short) < 0.2


def test_parked_chunks_leave_room_for_a_short_prompt():
    world = make_world(max_num_batched_tokens=64)
    for index in range(6):
        send(world, f"long{index}", 3000, caller=str(index), at=index * 0.02)
    shorts = [send(world, f"short{index}", 16, at=1 + index) for index in range(5)]
    run_until_ended(world, *shorts)
    assert max(map(first_token_wait, shorts)) < 0.12


def test_long_prompts_leave_the_last_slot_to_a_short_one():
    world = make_world()
    start_streams(world, 8)
    for index in range(8):
        send(world, f"long{index}", 6000, at=1)
    short = send(world, "short", 32, at=3)
    run_until_ended(world, short)
    assert first_token_wait(short) < 0.25


def test_a_full_queue_refuses_the_flooder_before_other_callers():
    world = make_world(parallel=1, max_queue=64)
    flood = [send(world, f"flood{index}", 100, caller="flooder") for index in range(100)]
    others = [send(world, f"other{index}", 100, caller=f"other{index}") for index in range(10)]
    world.run()
    assert flood[-1].ending == Refused("flood99", "queue_full", "Too many requests are waiting.")
    assert [len(client.tokens) for client in others] == [1] * 8 + [0] * 2


def test_four_prompts_at_once_but_only_one_over_the_threshold():
    limits = {
        "max_num_partial_prefills": 4,
        "max_long_partial_prefills": 1,
        "long_prefill_token_threshold": 10_000,
    }
    world = make_world(timing=slower(per_row=1e-4, per_pair=1e-8), **limits)
    for index, size in enumerate([12_000] * 3 + [9000] * 6):
        send(world, f"prompt{index}", size)
    seen = set()

    def note_prefills():
        sizes = [
            request.length for request in world.scheduler.requests.values() if request.state == "prefill"
        ]
        seen.add((len(sizes), sum(size > 10_000 for size in sizes)))

    world.after_event = note_prefills
    world.run()
    assert max(seen) == (4, 1)
    assert max(long for _, long in seen) == 1


@pytest.mark.parametrize("policy", ["deadline", "interleave", "whole"])
@pytest.mark.parametrize("limit", ["max_num_batched_tokens", "long_prefill_token_threshold"])
def test_row_limits_apply_under_every_policy(policy, limit):
    world = make_world(policy=policy, **{limit: 64})
    run_until_ended(world, send(world, "long", 1000))
    assert max(rows.count for rows in chunks_of(world, "long")) == 64
