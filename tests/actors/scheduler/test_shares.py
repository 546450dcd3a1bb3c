"""How callers share the seats, the pages, the queue and the prefill time."""

import pytest

from tests.actors.scheduler.worlds import (
    chunks_of,
    first_token_wait,
    has_solo_tokens,
    longest_gap,
    make_world,
    run_until_ended,
    send,
    start_streams,
)
from tf_actor.protocol.messages.generation import AMONG_KEYS
from tf_actor.protocol.messages.to_coordinator import Pause
from tf_actor.protocol.messages.to_gateway import Refused
from tf_actor.protocol.messages.to_worker import streams_in

DISGUISES = {
    "none": lambda index: {"caller": "flooder"},
    "users": lambda index: {"caller": "flooder", "user": str(index)},
    "relayed keys": lambda index: {"caller": f"flooder/{index}"},
    "priority": lambda index: {"caller": "flooder", "priority": -1},
}
each_disguise = pytest.mark.parametrize("disguise", DISGUISES)


def flood(world, count, tokens=20, max_tokens=3000, disguise="none", **options):
    return [
        send(world, f"flood{index}", tokens, max_tokens, **DISGUISES[disguise](index) | options)
        for index in range(count)
    ]


def seated(world):
    return sorted(name for name, request in world.scheduler.requests.items() if request.seat.is_held)


def test_a_prompt_in_prefill_holds_no_seat():
    world = make_world(parallel=4)
    start_streams(world)
    long, short = send(world, "long", 6000, 50, at=1), send(world, "short", 32, 50, at=2)
    run_until_ended(world, short)
    assert first_token_wait(short) < 0.3 and not long.tokens
    assert world.scheduler.stats().pauses == 0


def test_a_prompt_that_finds_no_seat_waits_before_its_first_token_and_counts_as_queued():
    world = make_world(parallel=1, pages=100, contents=True)
    stream, late = (
        send(world, "stream", 20, 200, caller="a"),
        send(world, "late", 100, 20, at=0.2, caller="b"),
    )
    single = send(world, "single", 20, 1, at=0.2, caller="c")
    world.run_until(1.5)
    status, stats = world.scheduler.requests["late"].status(world.now), world.scheduler.stats()
    assert (status.state, status.prefilled_tokens, stats.running, stats.queued) == ("queued", 100, 1, 1)
    assert single.tokens and not late.tokens
    world.run()
    assert late.arrivals[0] >= stream.ended_at and longest_gap([stream, late]) <= 0.1
    assert has_solo_tokens(late)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_paused_stream_goes_on_with_the_same_tokens_and_computes_nothing_twice(prefix_cache):
    world = make_world(parallel=4, pages=200, contents=True, prefix_cache=prefix_cache)
    streams = flood(world, 6, max_tokens=200)
    guest = send(world, "guest", 20, 50, at=1, caller="guest")
    world.run_until(1.5)
    assert seated(world) == ["flood0", "flood1", "flood2", "guest"]
    assert world.scheduler.requests["flood3"].status(world.now).paused
    world.run()
    stats = world.scheduler.stats()
    assert (stats.pauses, stats.evictions, stats.missed_gaps) == (1, 0, {"share": 1})
    assert streams[3].ended_at < streams[4].ended_at and len(chunks_of(world, "flood3")) == 1
    assert all(map(has_solo_tokens, [*streams, guest]))


@each_disguise
def test_two_floods_settle_on_half_each_and_stay_there(disguise):
    world = make_world(parallel=16)
    flood(world, 80, disguise=disguise)
    for index in range(80):
        send(world, f"other{index}", 20, 3000, at=3, caller="other")
    world.run_until(6)
    settled = world.scheduler.stats()
    assert sum(name.startswith("other") for name in seated(world)) == 8 == settled.pauses
    world.run_until(12)
    assert (world.scheduler.stats().pauses, world.scheduler.stats().evictions) == (8, settled.evictions)


def test_an_only_stream_and_a_key_within_its_share_are_never_paused():
    world = make_world(parallel=4)
    for name in "a0", "a1", "b0", "c0":
        send(world, name, 20, 3000, caller=name[0])
    for time, name in enumerate(["b1", "d0", "e0"], 1):
        send(world, name, 20, 3000, at=time, caller=name[0])
    world.run_until(1.9)
    assert seated(world) == ["a0", "a1", "b0", "c0"]
    world.run_until(5)
    assert seated(world) == ["a0", "b0", "c0", "d0"]


@pytest.mark.parametrize(
    ("many", "one"),
    [({"user": "many"}, {"user": "one"}), ({"caller": "router/many"}, {"caller": "router/one"})],
    ids=["users", "behind a router"],
)
def test_those_under_one_key_share_its_seats(many, one):
    world = make_world(parallel=4)
    flood(world, 40, **{"caller": ""} | many)
    newcomer = send(world, "newcomer", 32, 10, at=2, **one)
    run_until_ended(world, newcomer)
    assert first_token_wait(newcomer) < 0.3


def test_a_stream_whose_reader_is_behind_gives_way_first_even_to_its_own_caller():
    world = make_world(parallel=2, pages=400, contents=True)
    streams = flood(world, 14, max_tokens=150)
    for stream in streams[:12]:
        world.at(0.7, Pause(stream.generation.id, paused=True))
        world.at(20, Pause(stream.generation.id, paused=False))
    world.run()
    assert streams[-1].ended_at < 20 and world.scheduler.stats().pauses == 0
    assert all(map(has_solo_tokens, streams))


@each_disguise
def test_one_key_alone_keeps_every_seat_busy_and_loses_no_work(disguise):
    world = make_world(parallel=4)
    streams = flood(world, 40, max_tokens=100, disguise=disguise)
    world.run()
    stats, rounds = (
        world.scheduler.stats(),
        [count for ran in world.history if (count := streams_in(ran.task))],
    )
    assert (stats.pauses, stats.evictions) == (0, 0) and all(len(each.tokens) == 100 for each in streams)
    assert sum(rounds) / len(rounds) > 3.9


@each_disguise
@pytest.mark.parametrize("max_tokens", [1, 3000])
def test_a_long_prompt_has_about_half_the_device_beside_a_flood_of_them(disguise, max_tokens):
    alone = make_world()
    run_until_ended(alone, send(alone, "long", 3000))
    world = make_world(parallel=4)
    flood(world, 40, 1500, max_tokens, disguise)
    long = send(world, "long", 3000, at=10, caller="other")
    run_until_ended(world, long)
    assert 1.5 * alone.now < first_token_wait(long) < 2.4 * alone.now


def test_a_key_that_sends_one_short_prompt_after_another_is_still_charged():
    world = make_world()
    longs = [send(world, name, 3000, caller=name) for name in ("oldest", "long")]
    sent = 0
    while not longs[1].ending:
        run_until_ended(world, send(world, f"short{sent}", 200, at=world.now, caller="eager"))
        sent += 1
    assert 200 * sent < 2 * 3000


@each_disguise
def test_a_key_that_fills_the_cache_gives_pages_to_a_newcomer(disguise):
    world = make_world(pages=64, contents=True)
    streams = flood(world, 8, 400, 300, disguise)
    newcomer = send(world, "newcomer", 500, 5, at=4, caller="other")
    world.run()
    assert newcomer.admissions[0] < 4.1 < streams[0].ended_at
    assert all(map(has_solo_tokens, [*streams, newcomer]))


def test_the_key_that_holds_most_pages_is_evicted_for_a_growing_stream():
    world = make_world(pages=40)
    flood(world, 3, 250, 600)
    small = send(world, "small", 20, 280, at=1.5, caller="other")
    run_until_ended(world, small)
    assert len(small.admissions) == 1 and world.scheduler.stats().evictions > 0


@each_disguise
@pytest.mark.parametrize("max_queue", [8, 64])
def test_a_flood_of_the_queue_leaves_other_keys_room(disguise, max_queue):
    world = make_world(parallel=1, max_queue=max_queue)
    refused = flood(world, 200, disguise=disguise)[-1]
    newcomer = send(world, "newcomer", 20, at=1, caller="other")
    run_until_ended(world, newcomer)
    assert isinstance(refused.ending, Refused) and len(newcomer.tokens) == 1


@pytest.mark.parametrize("policy", ["deadline", "whole"])
@pytest.mark.parametrize("is_allowed", [False, True])
def test_priority_counts_across_keys_only_if_it_is_allowed(policy, is_allowed):
    world = make_world(policy=policy, max_num_batched_tokens=256)
    send(world, "busy", 500, caller="third")
    plain = send(world, "plain", 1000, at=0.01, caller="plain")
    level = {"priority_level": AMONG_KEYS} if is_allowed else {}
    urgent = send(world, "urgent", 2000, at=0.02, caller="urgent", priority=-1, **level)
    world.run()
    assert (urgent.ended_at < plain.ended_at) == is_allowed


def test_one_keys_users_finish_prompts_that_are_near_their_end_one_after_another():
    world = make_world()
    prompts = [send(world, str(index), 2500 - index, at=index / 10, user=str(index)) for index in range(3)]
    short = send(world, "short", 200, at=1, user="short")
    world.run()
    assert prompts[0].ended_at < 0.4 * world.now < prompts[1].ended_at < 0.7 * world.now
    assert first_token_wait(short) < 0.4


def test_a_prompt_waits_for_the_ends_of_others_for_ten_seconds_at_most():
    world = make_world()
    earlier = [send(world, str(index), 3000, user=str(index)) for index in range(6)]
    later = send(world, "later", 600, at=0.1, user="later")
    world.run()
    assert earlier[0].ended_at < later.ended_at < 13 < earlier[-1].ended_at


@pytest.mark.parametrize("earlier", [[20_000], [2500] * 10], ids=["a huge prompt", "a backlog"])
def test_but_nobody_waits_for_the_end_of(earlier):
    world = make_world()
    for index, tokens in enumerate(earlier):
        send(world, str(index), tokens, user="earlier")
    later = send(world, "later", 1000, at=0.5, user="later")
    run_until_ended(world, later)
    assert first_token_wait(later) < 2.6  # it takes 1.3 s alone


def test_nor_for_a_prompt_that_huge_ones_keep_from_its_end():
    world = make_world()
    for index, tokens in enumerate([20_000, 20_000, 4000]):
        send(world, str(index), tokens, user=str(index))
    later = send(world, "later", 600, at=0.5, user="later")
    run_until_ended(world, later)
    assert first_token_wait(later) < 2


def test_a_users_long_prompt_is_admitted_beside_those_of_other_users():
    world = make_world(parallel=4)
    for index in range(3):
        send(world, f"huge{index}", 50_000, user=str(index))
    modest = send(world, "modest", 1700, at=1, user="modest")
    run_until_ended(world, modest)
    assert modest.admissions[0] < 1.1


@pytest.mark.parametrize("parallel", [4, 16])
def test_a_modest_prompt_is_admitted_beside_its_own_callers_huge_ones(parallel):
    world = make_world(parallel=parallel, pages=20_000)
    start_streams(world, parallel - 1)
    for index in range(5):
        send(world, f"huge{index}", 10_000, at=0.5)
    modest = send(world, "modest", 1100, at=2)
    world.run_until(2.3)
    assert modest.admissions


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_prompt_that_must_wait_for_a_seat_takes_no_pages_that_the_streams_will_need(prefix_cache):
    world = make_world(parallel=2, pages=2 * 20 + 8, prefix_cache=prefix_cache, speculate=False)
    streams = flood(world, 8, 320, 320)
    world.run()
    assert world.scheduler.stats().evictions == 0 and all(len(each.tokens) == 320 for each in streams)


def test_a_flood_gives_up_a_stream_if_other_keys_prompts_hold_the_spare_slots():
    world = make_world(parallel=4, pages=30_000)
    flood(world, 4)
    for index in range(7):
        send(world, f"long{index}", 8000, at=1, caller=f"key{index}")
    send(world, "medium", 1000, at=1.5, caller="medium")
    newcomer = send(world, "newcomer", 32, 50, at=2, caller="newcomer")
    run_until_ended(world, newcomer)
    assert first_token_wait(newcomer) < 0.5


def test_a_huge_prompt_that_does_not_fit_yet_keeps_no_other_key_waiting_and_still_runs():
    world = make_world(pages=64, speculate=False)
    stream = send(world, "stream", 300, 1500, caller="third")
    huge = send(world, "huge", 2000, 10, at=1, caller="hog")
    sent = 0
    while not huge.ending:
        newcomer = send(world, f"short{sent}", 32, 100, at=max(7, world.now), caller="newcomer")
        run_until_ended(world, newcomer)
        assert first_token_wait(newcomer) < 0.3 or newcomer.sent_at > stream.ended_at
        sent += 1
    assert sent > 3 and huge.admissions[0] < stream.ended_at + 2


def test_a_keys_only_stream_is_not_evicted_for_a_flood():
    world = make_world(pages=64, parallel=4, speculate=False)
    flood(world, 30, max_tokens=400)
    large = send(world, "large", 1100, 400, at=0.3, caller="other")
    run_until_ended(world, large)
    assert len(large.admissions) == 1


def test_a_users_only_stream_gets_its_seat_back_before_a_backlog_of_better_priority():
    world = make_world(parallel=2)
    streams = [send(world, user, 20, 500, caller="team", user=user) for user in "ab"]
    flood(world, 20, max_tokens=300, at=0.5, caller="team", user="batch", priority=-1)
    send(world, "guest", 20, 5, at=1, caller="guest")
    run_until_ended(world, *streams)
    assert world.scheduler.stats().pauses == 1 and longest_gap(streams) < 0.5


@pytest.mark.parametrize("owner", ["caller", "user"])
def test_large_requests_end_while_others_keep_a_small_cache_overfull(owner):
    world = make_world(parallel=16, pages=72, speculate=False)
    large = [send(world, f"large{index}", 1900, 50, at=2, **{owner: "large"}) for index in range(3)]
    fillers = {}
    while not all(each.ending for each in large) and world.now < 200:
        for name in map(str, range(12)):
            if name not in fillers or fillers[name].ending:
                fillers[name] = send(world, f"{name} {world.now}", 1, 512, at=world.now, **{owner: name})
        world.run(until=lambda: any(each.ending for each in fillers.values()))
    assert all(each.ending for each in large)
