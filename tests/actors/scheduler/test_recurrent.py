"""Recurrent state: where snapshots are kept, which give way, and what a small pool or a tier does with them."""

import random

import pytest
from msgspec.structs import replace

from tests.actors.scheduler.worlds import LAYERS, SMALL_CPU, chunks_of, has_solo_tokens, send, slower
from tf_actor.actors.scheduler.events import Crash
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.simulator import checks
from tf_actor.actors.simulator.contents import Contents
from tf_actor.actors.simulator.storage import SimulatedTier
from tf_actor.actors.simulator.world import World, make_generation
from tf_actor.protocol.families.state import Paged, Recurrent
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_admin import SetSettings
from tf_actor.protocol.messages.to_coordinator import Cancel
from tf_actor.protocol.settings import SchedulerSettings
from tf_actor.protocol.tiers import group_in

WEIGHT = 16
GENERATION_PROMPT = [1, 2, 3, 4, 5] * 8
"""It is longer than a page, so that the snapshots before it and at its end differ."""


def make_world(*tiers, pages=600, timing=slower(per_row=1e-4, per_pair=1e-8), **settings):  # noqa: B008
    """The pool has its least size: a page for each of 9 slots, and 4 more."""
    machine = Machine(LAYERS, pages, pages * 32, (Paged(), Recurrent((), WEIGHT)))
    limits = SchedulerSettings(**{"parallel": 1} | settings)
    world = World(limits, machine, timing, Contents(LAYERS, 2, recurrent=True), tiers=tiers)
    world.after_event = lambda: (checks.check_pages(world.scheduler), checks.check_restores(world))
    return world


def text(topic, tokens):
    return random.Random(topic).choices(range(50), k=tokens)


def start(world, *messages, max_tokens=3, rewritten_from=None, seed=0):
    starts = tuple(sum(map(len, messages[:count])) for count in range(1, len(messages) + 1))
    prompt = [token for message in messages for token in message] + GENERATION_PROMPT
    generation = make_generation(str(len(world.clients)), prompt, max_tokens, sampling=Sampling(seed=seed))
    return world.submit(world.now, replace(generation, message_starts=starts, rewritten_from=rewritten_from))


def ask(world, *messages, **options):
    client = start(world, *messages, **options)
    world.run()
    assert has_solo_tokens(client, groups=2)
    return client


def computed(world, client):
    return sum(rows.count for rows in chunks_of(world, client.generation.id))


def as_written(client):
    return GENERATION_PROMPT + [each.token for each in client.tokens]


SYSTEM, QUESTION = text("system", 700), text("question", 300)


@pytest.mark.parametrize("seed", [0, 1], ids=["plain", "with drafts"])
def test_a_next_turn_a_regenerated_reply_and_a_new_conversation_all_hit(seed):
    world = make_world()
    first = ask(world, SYSTEM, QUESTION, max_tokens=210, seed=seed)
    assert len(chunks_of(world, "0")) == 1 and bool(world.scheduler.stats().accepted_drafts) == bool(seed)
    assert ask(world, SYSTEM, QUESTION, seed=2).cached == 1024
    assert ask(world, SYSTEM, QUESTION, as_written(first), text("next", 50)).cached in (1216, 1248)
    assert ask(world, SYSTEM, text("other", 300)).cached == 672
    assert ask(world, SYSTEM, QUESTION, text("without reasoning", 50), text("next", 50)).cached == 992


def test_a_long_loop_of_calls_keeps_the_snapshot_from_which_its_reasoning_will_be_dropped():
    world, history = make_world(), [SYSTEM, QUESTION]
    for step in range(20):
        client = ask(world, *history, max_tokens=40, rewritten_from=1000)
        assert computed(world, client) <= 140 + 32 or step == 0
        history += [as_written(client), text(step, 100)]
    assert ask(world, SYSTEM, QUESTION, text("without reasoning", 200), text("next", 50)).cached == 992


def test_short_prompts_do_not_push_out_a_long_conversation():
    world = make_world()
    ask(world, SYSTEM, text("long", 3300))
    for topic in range(30):
        ask(world, text(topic, 100), text(topic, 100))
    assert ask(world, SYSTEM, text("long", 3300), QUESTION).cached == 4000


def test_prompts_without_messages_hit_near_their_end_at_checkpoints_and_where_they_have_branched():
    world, shared = make_world(), text("shared", 3000)

    def cached(prompt):
        client = send(world, str(len(world.clients)), prompt, at=world.now)
        world.run()
        assert has_solo_tokens(client, groups=2)
        return client.cached

    assert [cached(shared + text(topic, 100)) for topic in "ab"] == [0, 2944]
    assert [cached(shared[:1500] + text(topic, 500)) for topic in "cd"] == [1024, 1472]


def test_prompts_that_arrive_together_compute_what_they_share_once():
    world = make_world(parallel=4, max_num_batched_tokens=600)
    clients = [send(world, topic, text("shared", 1500) + text(topic, 400), 3) for topic in "abc"]
    world.run()
    assert sorted(computed(world, each) for each in clients) == [428, 428, 1900]
    assert all(has_solo_tokens(each, groups=2) for each in clients)


def test_a_cancelled_prompt_keeps_its_finished_chunks():
    world = make_world(max_num_batched_tokens=192, timing=SMALL_CPU)
    start(world, text("long", 3000))
    world.run(until=lambda: len(chunks_of(world, "0")) == 5)
    world.at(world.now, Cancel("0"))
    world.run()
    assert ask(world, text("long", 3000)).cached == chunks_of(world, "0")[4].start > 0


@pytest.mark.parametrize("caching", [True, False])
def test_a_chunk_that_is_cut_again_starts_from_the_state_before_it(caching):
    world = make_world(max_gap_ms=1000, timing=SMALL_CPU, prefix_cache=caching)
    client = start(world, text("long", 4500))
    world.run(until=lambda: len(chunks_of(world, "0")) == 2)
    world.at(world.now, SetSettings(max_gap_ms=20))
    world.run()
    _, dropped, again, *_ = chunks_of(world, "0")
    assert again.start == dropped.start > 0 and again.count < dropped.count
    assert has_solo_tokens(client, groups=2)


def test_full_slots_leave_the_pool_enough_for_every_prompt():
    world = make_world(parallel=4, max_num_batched_tokens=256, timing=SMALL_CPU)
    pool, least = world.scheduler.memory.groups[1].pool, []
    world.after_event = lambda: least.append(pool.available)
    clients = [send(world, str(at), text(at, 40 + 20 * at), 70, caller=str(at)) for at in range(16)]
    world.run()
    assert min(least) <= 3 and all(has_solo_tokens(each, groups=2) for each in clients)


@pytest.mark.parametrize("name", ["host", "disk"])
def test_a_tier_gets_few_snapshots_and_gives_back_one(name):
    tier = SimulatedTier(name, 10_000 << 20, (1 << 20, WEIGHT << 20), 1e10)
    world, topics = make_world(tier, pages=100), range(16)
    for topic in topics:
        ask(world, text(topic, 1200), max_tokens=100)
    assert 0 < sum(map(group_in, tier.entries)) <= 2 * len(topics)
    restored, write = [], world.memory.write_page
    world.memory.write_page = lambda group, *rest: (restored.append(group), write(group, *rest))
    assert ask(world, text(0, 1200), QUESTION).cached == 1184
    assert (restored.count(0), restored.count(1)) == (37, 1)


def test_a_replys_checkpoint_reaches_the_disk_while_a_prompt_runs_between_its_rounds():
    """The round that leaves the snapshot then comes long after the one that fills its page."""
    disk = SimulatedTier("disk", 10_000 << 20, (1 << 20, 4 << 20), 1e10)
    machine = Machine(LAYERS, 2000, 2000 * 32, (Paged(), Recurrent((), 4)))
    world = World(SchedulerSettings(max_gap_ms=50), machine, slower(active_share=0.05), tiers=[disk])
    stream = send(world, "stream", 1000, 200)
    world.run(until=lambda: len(stream.tokens) == 5)
    send(world, "long", 20_000, at=world.now)
    world.run(until=lambda: len(stream.tokens) > 100)
    world.at(world.now, Crash())
    world.run(until=lambda: stream.ending)
    assert next(rows.start for rows in chunks_of(world, "stream") if rows.start + rows.count > 1000) == 1024


def test_a_request_looks_at_no_more_keys_as_the_pool_fills(monkeypatch):
    machine = Machine(LAYERS, 12_000, 4096, (Paged(), Recurrent((), 1)))
    world, looks = World(SchedulerSettings(), machine, slower(per_row=1e-5)), []
    page_key = Request.page_key
    monkeypatch.setattr(Request, "page_key", lambda *both: looks.append(1) or page_key(*both))
    counts = []
    for topic in range(20):
        looks.clear()
        send(world, str(topic), 300, 40, at=world.now)
        world.run()
        counts.append(len(looks))
    assert len(world.scheduler.memory.groups[1].pool.snapshots) > 60 and counts[-1] == counts[1]


def host_memory():
    return SimulatedTier("host", 10_000 << 20, (1 << 20, WEIGHT << 20), 1e10)


def test_prompts_that_arrive_together_cost_no_snapshot_that_host_memory_has_room_for():
    world, topics = make_world(host_memory(), pages=4000), range(8)
    for topic in topics:
        ask(world, text(topic, 1200))
    for topic in range(10, 19):
        start(world, text(topic, 2400))
    world.run()
    assert [ask(world, text(topic, 1200), QUESTION).cached for topic in topics] == [1184] * len(topics)


def test_a_conversations_snapshots_do_not_pile_up_in_host_memory():
    tier, messages, kept = host_memory(), [SYSTEM], []
    world = make_world(tier)
    for turn in range(8):
        messages.append(text(turn, 200))
        ask(world, *messages)
        kept.append(sum(map(group_in, tier.entries)))
    assert kept[-1] == kept[3] > 0
