"""What comes back from host memory and the disk, and what that costs the others."""

import random
from itertools import pairwise

import pytest

from tests.actors.scheduler.worlds import (
    LAYERS,
    SMALL_CPU,
    chunks_of,
    first_token_wait,
    has_solo_tokens,
    longest_gap,
    run_until_ended,
    send,
)
from tf_actor.actors.scheduler.events import Crash
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator import checks
from tf_actor.actors.simulator.contents import Contents
from tf_actor.actors.simulator.storage import SimulatedTier
from tf_actor.actors.simulator.world import World
from tf_actor.protocol.families.state import Paged, Windowed
from tf_actor.protocol.messages.to_coordinator import Cancel
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

PAGE_BYTES = 2**24  # Sixteen make a batch.
each_tier = pytest.mark.parametrize("name", ["host", "disk"])
each_state = pytest.mark.parametrize("window", [0, 64], ids=["paged", "windowed"])


def tier(name, pages=10_000, pages_a_second=500, window=0, **options):
    sizes = (PAGE_BYTES,) * (2 if window else 1)
    return SimulatedTier(name, pages * PAGE_BYTES, sizes, pages_a_second * PAGE_BYTES, **options)


def make_world(*tiers, pages=48, window=0, seed=0, **settings):
    groups = (Paged(), Windowed((), window, spacing=2)) if window else (Paged(),)
    machine = Machine(LAYERS, pages, pages * PAGE_TOKENS, groups)
    limits = SchedulerSettings(**{"max_num_batched_tokens": 128, "parallel": 4} | settings)
    world = World(limits, machine, SMALL_CPU, Contents(LAYERS, len(groups), window), seed, tiers)
    world.after_event = lambda: (checks.check_pages(world.scheduler), checks.check_restores(world))
    return world


def text(topic, tokens):
    return random.Random(topic).choices(range(50), k=tokens)


def ask(world, topic, tokens=1000, max_tokens=3):
    """Run a request to its end, and all that follows from it."""
    client = send(world, f"{topic} {len(world.clients)}", text(topic, tokens), max_tokens, at=world.now)
    world.run()
    assert has_solo_tokens(client, len(world.scheduler.memory.groups))
    return client


def computed(world, client):
    return sum(rows.count for rows in chunks_of(world, client.generation.id))


def restart(world):
    world.at(world.now, Crash())
    world.run()


@each_tier
@each_state
def test_a_conversation_that_others_pushed_out_comes_back(name, window):
    world = make_world(tier(name, window=window), window=window)
    cold, *_ = [ask(world, topic) for topic in "abcd"]
    again = ask(world, "a", 1100)
    assert (again.cached, computed(world, again)) == (992, 108)
    assert first_token_wait(again) < first_token_wait(cold) / 4
    assert world.scheduler.stats().tiers[name].restored_tokens == 992


def test_host_memory_adds_to_the_device_even_if_it_is_smaller():
    world = make_world(tier("host", pages=70), pages=96)
    for topic in "abcd":
        ask(world, topic)
    assert ask(world, "a").cached == 992


def test_a_restore_does_not_push_out_what_it_has_yet_to_read():
    """The first conversation is the oldest in host memory, which is full."""
    world = make_world(tier("host", pages=96), pages=48)
    for topic in "abcd":
        ask(world, topic)
    assert ask(world, "a").cached == 992


def test_conversations_that_take_turns_lose_no_page_to_each_others_restores():
    world = make_world(tier("host"), pages=100)
    for turn in range(3):
        for topic in "abc":
            assert ask(world, topic, 2048 + 320 * turn).cached == (turn and 2048 + 320 * (turn - 1))


@each_state
def test_only_the_disk_outlives_the_workers(window):
    for name, cached in ("host", 0), ("disk", 992):
        world = make_world(tier(name, window=window), window=window)
        ask(world, "a"), ask(world, "b")
        restart(world)
        assert ask(world, "a").cached == cached


@each_state
def test_a_stream_comes_back_from_the_disk_after_a_crash(window):
    world = make_world(tier("disk", window=window), window=window)
    stream = send(world, "stream", 800, 400)
    world.run(until=lambda: len(stream.tokens) == 300)
    restart(world)
    assert computed(world, stream) <= 800 + 2 * PAGE_TOKENS
    assert has_solo_tokens(stream, 2 if window else 1)


def test_a_windowed_prompt_that_a_crash_cut_short_goes_on_from_a_checkpoint():
    world = make_world(tier("disk", window=64), window=64)
    prompt = send(world, "prompt", 1400)
    world.run(until=lambda: computed(world, prompt) > 1000)
    restart(world)
    starts = [rows.start for rows in chunks_of(world, "prompt")]
    assert [later for earlier, later in pairwise(starts) if later <= earlier] == [768]
    assert has_solo_tokens(prompt, 2)


@each_tier
def test_an_evicted_stream_comes_back(name):
    def recomputed(*tiers):
        world = make_world(*tiers, pages=40, speculate=False)
        streams = [send(world, str(index), 300, 700) for index in range(2)]
        world.run()
        assert world.scheduler.stats().evictions and all(map(has_solo_tokens, streams))
        return sum(computed(world, each) for each in streams) - 600

    assert recomputed(tier(name)) < recomputed() / 2


def test_a_disk_that_is_slower_than_computing_is_given_up_and_later_tried_again():
    disk = tier("disk")
    world = make_world(disk)
    cold, *_ = [ask(world, topic) for topic in "abcde"]
    disk.bytes_a_second = 2 * PAGE_BYTES
    tried, spared = (
        send(world, topic, text(topic, 1000), at=world.now + at) for topic, at in (("a", 0), ("b", 6))
    )
    run_until_ended(world, tried, spared)
    assert 0 < tried.cached < 200 and first_token_wait(tried) < first_token_wait(cold) + 2
    assert spared.cached == 0
    world.run()
    disk.bytes_a_second, world.now = 500 * PAGE_BYTES, world.now + 600
    assert ask(world, "c").cached == 992


def test_a_slow_restore_shows_its_progress_delays_nobody_else_and_can_be_cancelled():
    world = make_world(tier("disk", pages_a_second=40), pages=120)
    ask(world, "a", 3000)
    restart(world)
    start = world.now
    stream = send(world, "stream", 20, 200, at=start)
    slow = send(world, "slow", text("a", 3000), at=start + 0.1)
    short = send(world, "short", 32, at=start + 0.5)
    world.run_until(start + 1.2)
    status = world.scheduler.requests["slow"].status(world.now)
    assert status.activity == "restore" and 0 < status.prefilled_tokens < 2000
    world.at(world.now, Cancel("slow"))
    world.run()
    assert slow.ended_at < start + 1.3 and first_token_wait(short) < 0.2 and longest_gap([stream]) < 0.1
    assert world.scheduler.stats().pages_in_use == 0


def test_requests_with_one_prefix_restore_it_once():
    world = make_world(tier("disk"), pages=200)
    ask(world, "a")
    restart(world)
    twins = [send(world, str(index), text("a", 1000), 3, at=world.now) for index in range(4)]
    world.run()
    assert [each.cached for each in twins] == [992] * 4 and all(map(has_solo_tokens, twins))
    assert world.scheduler.stats().tiers["disk"].restored_tokens == 992


@each_state
def test_a_prompt_that_shares_only_its_start_waits_for_little_of_a_long_restore(window):
    world = make_world(tier("disk", pages_a_second=40, window=window), pages=140, window=window)
    ask(world, "a", 4000)
    restart(world)
    long = send(world, "long", text("a", 4000), at=world.now)
    short = send(world, "short", text("a", 40) + text("b", 30), at=world.now + 0.1)
    world.run()
    assert first_token_wait(short) < 0.5 < 3 < first_token_wait(long)


def test_entries_that_were_deleted_are_written_again_when_they_are_next_used():
    world = make_world(disk := tier("disk"))
    ask(world, "a")
    for name in list(disk.entries):
        disk.drop(name)
    ask(world, "a")
    restart(world)
    assert ask(world, "a").cached == 992


def test_a_lost_entry_costs_what_follows_it_and_is_written_again():
    world = make_world(disk := tier("disk"))
    ask(world, "a")
    restart(world)
    disk.drop(list(disk.entries)[-11])
    assert ask(world, "a").cached == 10 * PAGE_TOKENS
    restart(world)
    assert ask(world, "a").cached == 992


def test_a_full_disk_lets_go_of_the_end_of_what_was_used_longest_ago():
    world = make_world(tier("disk", pages=80), pages=200)
    for topic in "aba":
        ask(world, topic)
    ask(world, "c")
    restart(world)
    assert [ask(world, topic).cached // PAGE_TOKENS for topic in "acb"] == [31, 31, 18]


def test_a_prompt_on_the_disk_is_not_held_back_as_a_long_one():
    world = make_world(tier("disk"), pages=200, max_long_partial_prefills=1)
    ask(world, "a", 2000)
    restart(world)
    long, known = (
        send(world, "long", 3000, at=world.now),
        send(world, "known", text("a", 2000), at=world.now + 0.1),
    )
    run_until_ended(world, known)
    assert not long.tokens


@pytest.mark.parametrize("seed", range(24))
def test_conversations_get_their_own_tokens_whatever_the_tiers_do(seed):
    rng, window = random.Random(seed), 64 * (seed % 2)
    tiers = [
        tier(
            name, rng.choice([20, 60, 1000]), rng.choice([100, 2000]), window, fault_rate=rng.choice([0, 0.2])
        )
        for name in [["host"], ["disk"], ["host", "disk"]][seed % 3]
    ]
    world, preamble = (
        make_world(*tiers, pages=30, window=window, seed=seed),
        text("preamble", rng.choice([0, 100])),
    )
    for index in range(24):
        time = index // 3 * 1.5
        prompt = preamble + text(rng.choice("abcd"), rng.choice([300, 330, 600]))
        send(world, str(index), prompt, rng.choice([1, 5, 70]), at=time)
        if rng.random() < 0.2:
            world.at(time + rng.uniform(0, 0.1), Cancel(str(index)))
    world.at(rng.uniform(5, 20), Crash())
    world.run()
    checks.check_endings(world, world.memory, world.scheduler.machine)
