"""Admission, eviction and the prefix cache."""

import pytest

from tests.actors.scheduler.worlds import (
    LAYERS,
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
from tf_actor.actors.simulator.checks import check_pages
from tf_actor.protocol.messages.to_coordinator import Cancel

DOCUMENT = [index * index % 43 for index in range(1500)]


def rows_computed(world, *names):
    return sum(rows.count for name in names for rows in chunks_of(world, name))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_repeated_prompt_computes_only_its_last_page(groups):
    world = make_world(pages=100, contents=True, groups=groups)
    first, second = send(world, "first", DOCUMENT, 5), send(world, "second", DOCUMENT, 5, at=10)
    world.run()
    assert (first.cached, second.cached, rows_computed(world, "second")) == (0, 1472, 28)
    assert has_solo_tokens(second, groups)


def test_a_prompt_of_whole_pages_still_computes_its_last_token():
    world = make_world(pages=100, contents=True)
    send(world, "first", DOCUMENT[:64])
    second = send(world, "second", DOCUMENT[:64], at=10)
    world.run()
    assert second.cached == 32
    assert has_solo_tokens(second)


def test_the_next_turn_finds_the_generated_tokens_cached():
    world = make_world(pages=100, contents=True)
    first = send(world, "first", DOCUMENT[:40], 100)
    world.run()
    history = [*DOCUMENT[:40], *(sampled.token for sampled in first.tokens), 7, 7]
    second = send(world, "second", history, 5, at=10)
    world.run()
    assert second.cached == 128
    assert has_solo_tokens(second)


@pytest.mark.parametrize(("salt", "settings"), [(b"other", {}), (b"", {"prefix_cache": False})])
def test_a_salt_or_the_switch_keeps_prompts_apart(salt, settings):
    world = make_world(**settings)
    send(world, "first", DOCUMENT)
    others = [
        send(world, "beside", DOCUMENT, salt=salt),
        send(world, "after", DOCUMENT, at=20, salt=salt * 2),
    ]
    world.run()
    assert [client.cached for client in others] == [0, 0]


def test_a_retry_goes_on_from_where_a_cancelled_prefill_got_to():
    world = make_world(pages=100, contents=True)
    send(world, "first", DOCUMENT)
    world.at(1.3, Cancel("first"))
    retry = send(world, "retry", DOCUMENT, 3, at=2)
    world.run()
    finished = [ran for ran in world.history if ran.names == ["first"] and ran.task.end_layer == LAYERS]
    assert retry.cached == sum(ran.task.groups[0].count for ran in finished) > 500
    assert has_solo_tokens(retry)


@pytest.mark.parametrize("policy", ["deadline", "whole"])
@pytest.mark.parametrize("pages", [60, 400])
def test_identical_prompts_that_arrive_together_are_computed_once(policy, pages):
    world = make_world(pages=pages, contents=True, policy=policy)
    twins = [
        send(world, f"twin{index}", DOCUMENT, 3, caller=str(index), priority=-index) for index in range(4)
    ]
    world.run()
    assert rows_computed(world, *world.clients) == len(DOCUMENT) + 3 * 28
    assert all(map(has_solo_tokens, twins))


def test_what_can_never_fit_is_refused_at_once():
    world = make_world(pages=10)
    huge = send(world, "huge", 320)
    world.run()
    assert (huge.ending.reason, huge.ended_at, world.history) == ("too_long", 0, [])


def test_a_prompt_that_must_wait_for_pages_does_not_block_short_ones():
    world = make_world(pages=64)
    stream = send(world, "stream", 1000, 900)
    long = send(world, "long", 1500, at=2)
    for index in range(10):
        send(world, f"medium{index}", 1000, at=2)
    shorts = [send(world, f"short{index}", 32, 5, at=3 + index) for index in range(7)]
    world.run()
    assert long.admissions[0] >= stream.ended_at > shorts[-1].ended_at
    assert max(map(first_token_wait, shorts)) < 0.2


def test_a_prompt_that_needs_most_of_the_pool_is_not_starved_by_overlapping_streams():
    world = make_world(pages=64)
    for index in range(120):
        send(world, f"stream{index}", 100, 100, at=index * 0.5)
    long = send(world, "long", 1900, at=1)
    run_until_ended(world, long)
    assert long.admissions[0] < 15


@pytest.mark.parametrize("streams", [0, 1])
def test_a_huge_prompts_pages_come_back_and_admit_the_next(streams):
    world = make_world(pages=3000, timing=slower(per_row=1e-5, per_pair=1e-10), prefix_cache=False)
    start_streams(world, streams, max_tokens=3000)
    world.after_event = lambda: check_pages(world.scheduler)
    huge = [send(world, f"huge{index}", 80_000) for index in range(2)]
    run_until_ended(world, *huge)
    assert huge[0].ended_at <= huge[1].admissions[0] < huge[0].ended_at + 0.1


def test_cached_pages_go_before_anyone_is_evicted():
    world = make_world(pages=50)
    send(world, "first", DOCUMENT)
    send(world, "stream", 32, 500, at=5)
    again = send(world, "again", DOCUMENT, at=20)
    world.run()
    assert world.scheduler.stats().evictions == 0
    assert again.cached == (50 - 17) * 32


def test_an_unfinished_prefill_is_evicted_before_a_younger_live_stream():
    world = make_world(pages=52, contents=True, decode_share=0.8)
    long, stream = send(world, "long", DOCUMENT, 2), send(world, "stream", 10, 400, at=0.1)
    world.run()
    assert (len(long.admissions), len(stream.admissions)) == (2, 1)
    assert long.cached == 0  # the pages that it found again were its own work
    assert longest_gap([stream]) <= 0.1
    assert has_solo_tokens(long)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_streams_that_outgrow_the_pool_all_finish_with_their_own_tokens(prefix_cache):
    world = make_world(pages=12, contents=True, prefix_cache=prefix_cache)
    streams = [send(world, f"stream{index}", 20, 330) for index in range(4)]
    world.run()
    assert 0 < world.scheduler.stats().evictions < 20
    assert len(streams[0].admissions) == 1
    assert all(map(has_solo_tokens, streams))
    assert set(world.scheduler.stats().missed_gaps) == {"eviction"}
