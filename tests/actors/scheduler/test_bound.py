"""The gap, the streams' share and the cancel, on virtual time."""

import itertools

import pytest

from tests.actors.scheduler.worlds import (
    LAYERS,
    chunks_of,
    decode_share,
    first_token_wait,
    longest_gap,
    make_world,
    run_until_ended,
    send,
    slower,
    start_streams,
)
from tf_actor.actors.scheduler import margin
from tf_actor.protocol.messages.to_admin import SetSettings
from tf_actor.protocol.messages.to_coordinator import Cancel, Pause


@pytest.mark.parametrize("bound_ms", [30, 50, 100, 500])
@pytest.mark.parametrize("long_prompts", [1, 4])
def test_streams_keep_the_bound_and_their_share(bound_ms, long_prompts):
    world = make_world(max_gap_ms=bound_ms)
    streams = start_streams(world)
    longs = [send(world, f"long{index}", 4000 // long_prompts, at=1) for index in range(long_prompts)]
    run_until_ended(world, *longs)
    # The margin is a quantile of the noise, so a rare gap may pass the bound by a hair.
    missed = sum(gap > bound_ms / 1000 for stream in streams for gap in stream.gaps)
    assert longest_gap(streams) <= 1.02 * bound_ms / 1000 and missed <= len(streams)
    assert decode_share(world, 1, world.now) >= 0.24
    assert world.scheduler.stats().missed_gaps == ({"late": missed} if missed else {})


@pytest.mark.parametrize("share", [0.25, 0.5, 0.8])
def test_streams_get_the_share_asked_for_and_prefill_the_rest(share):
    world = make_world(decode_share=share, max_gap_ms=200)
    start_streams(world)
    run_until_ended(world, send(world, "long", 4000, at=1))
    assert decode_share(world, 1, world.now) == pytest.approx(share, abs=0.02)


@pytest.mark.thorough
def test_the_bound_holds_at_200k_tokens():
    world = make_world(
        timing=slower(weights=0.004, per_row=1e-5, per_pair=2e-8, per_key=1e-7), max_gap_ms=100
    )
    streams = start_streams(world, max_tokens=200_000)
    run_until_ended(world, send(world, "long", 200_000, at=1))
    assert longest_gap(streams) <= 0.1


def test_a_device_that_slows_down_is_learnt_again():
    world = make_world(max_gap_ms=100)
    streams = start_streams(world)
    long = send(world, "long", 6000, at=1)
    world.run(until=lambda: world.now > 3)
    world.timing = slower(weights=0.02, per_row=0.003, per_pair=1.5e-6)
    run_until_ended(world, long)
    settled = [pair for stream in streams for pair in itertools.pairwise(stream.arrivals) if pair[0] > 4]
    assert max(later - earlier for earlier, later in settled) <= 0.1


def test_the_margin_grows_on_a_disturbed_machine(monkeypatch):
    def missed_gaps():
        world = make_world(max_gap_ms=100, decode_share=0)
        start_streams(world)
        long = send(world, "long", 6000, at=1)
        world.timing = slower(weights=0.015, jitter=0.9)
        run_until_ended(world, long)
        return world.scheduler.stats().missed_gaps.get("late", 0)

    adapting = missed_gaps()
    monkeypatch.setattr(margin.Margin, "note_gap", lambda self, *_: setattr(self, "share", 0.05))
    assert adapting < missed_gaps() / 2


def test_a_tighter_bound_applies_to_a_chunk_under_way():
    world = make_world(max_gap_ms=2000, decode_share=0)
    streams = start_streams(world)
    long = send(world, "long", 6000, at=1)
    world.run(until=lambda: world.now > 6)
    assert longest_gap(streams) > 0.15
    world.at(world.now, SetSettings(max_gap_ms=40))
    run_until_ended(world, long)
    settled = [pair for stream in streams for pair in itertools.pairwise(stream.arrivals) if pair[0] > 8]
    assert max(later - earlier for earlier, later in settled) <= 0.04


def test_with_no_stream_the_device_never_idles_and_loses_little_to_slicing():
    sliced, whole = make_world(), make_world(policy="whole")
    for world in (sliced, whole):
        world.reply_delay = lambda: 0.001
        run_until_ended(world, send(world, "long", 6000))
    assert all(later.start == earlier.end for earlier, later in itertools.pairwise(sliced.history))
    assert sliced.now < 1.1 * whole.now


@pytest.mark.parametrize("streams", [0, 3])
@pytest.mark.parametrize("moment", [1.0, 1.31, 4.7, 12.2])
def test_a_cancel_frees_the_device_within_the_bound(streams, moment):
    world = make_world()
    start_streams(world, streams, max_tokens=500)
    long = send(world, "long", 6000, at=0.9)
    world.at(moment, Cancel("long"))
    world.run()
    assert (long.ending.reason, long.ended_at) == ("cancelled", moment)
    assert moment < long.worked_until <= moment + 0.1


def test_when_decoding_alone_exceeds_the_bound_prefill_goes_on_and_misses_are_counted():
    world = make_world(timing=slower(weights=0.15), max_gap_ms=100)
    streams = start_streams(world)
    run_until_ended(world, send(world, "long", 2000, at=2))
    assert 0.7 < decode_share(world, 2, world.now) < 0.85
    gaps = sum(len(stream.gaps) for stream in streams)
    assert world.scheduler.stats().missed_gaps == {"decoding": gaps}


def test_a_paused_stream_stops_alone_and_goes_on_later():
    world = make_world()
    paused, other = start_streams(world, 2, max_tokens=400)
    world.at(1, Pause("stream0", paused=True))
    world.at(3, Pause("stream0", paused=False))
    world.run()
    assert not any(1.05 < time < 3 for time in paused.arrivals)
    assert longest_gap([other]) <= 0.1
    assert len(paused.tokens) == 400
    assert not world.scheduler.stats().missed_gaps


def test_a_stream_that_lost_its_seat_while_its_reader_was_behind_counts_the_wait():
    world = make_world(parallel=2)
    for at, name in enumerate("abc"):
        send(world, name, 20, 600, caller=name, at=at / 2)
    world.at(2, Pause("a", paused=True))
    world.at(2.2, Pause("a", paused=False))
    world.run()
    assert world.scheduler.stats().missed_gaps == {"share": 1}


def test_a_full_cache_evicts_the_worst_priority_even_if_that_is_a_users_only_stream():
    world = make_world(pages=40, speculate=False)
    urgent = [send(world, f"urgent{index}", 100, 500, priority=-5, user="urgent") for index in range(2)]
    batch = send(world, "batch", 100, 500, priority=5, user="batch", at=0.1)
    world.run()
    assert [len(client.admissions) for client in urgent] == [1, 1] and len(batch.admissions) > 1


def test_whole_stalls_streams_and_newcomers_for_the_whole_prompt():
    world = make_world(policy="whole")
    streams = start_streams(world)
    long, short = send(world, "long", 6000, at=1), send(world, "short", 32, at=3)
    run_until_ended(world, long, short)
    world.run(until=lambda: streams[0].arrivals[-1] > long.ended_at)
    assert longest_gap(streams) > 0.95 * first_token_wait(long)
    assert short.ended_at >= long.ended_at
    assert set(world.scheduler.stats().missed_gaps) == {"policy"}


def test_interleave_runs_whole_chunks_with_up_to_the_given_decoding_between():
    world = make_world(prefill_interleave_ms=200)
    start_streams(world)
    run_until_ended(world, send(world, "long", 6000, at=1))
    assert [rows.count for rows in chunks_of(world, "long")] == [2048, 2048, 1904]
    slices = [ran for ran in world.history if "long" in ran.names]
    assert all(ran.task.end_layer == LAYERS for ran in slices)
    for earlier, later in itertools.pairwise(slices):
        assert later.start - earlier.end == pytest.approx(0.195, abs=0.02)
