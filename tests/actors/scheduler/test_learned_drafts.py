"""When the learned drafter is used, and for how many guesses."""

import pytest

from tests.actors.scheduler.worlds import (
    NOVEL,
    REPEATING,
    first_token_wait,
    has_solo_tokens,
    longest_gap,
    make_world,
    run_until_ended,
    send,
    slower,
)
from tf_actor.actors.scheduler.events import Recovery
from tf_actor.actors.simulator.drafter import DrafterModel
from tf_actor.protocol.messages.to_coordinator import Cancel
from tf_actor.protocol.messages.to_worker import Round


def drafter(acceptance, per_pass=0.001):
    return DrafterModel(acceptance, per_pass, per_row=0.0001)


def replies(drafter, streams=1, prompt=32, tokens=400, sampling=NOVEL, **settings):
    """Return how long they took, and what the learned drafter did."""
    world = make_world(contents=True, pages=256, drafter=drafter, **settings)
    clients = [send(world, f"stream{at}", prompt, tokens, sampling=sampling) for at in range(streams)]
    run_until_ended(world, *clients)
    assert all(map(has_solo_tokens, clients))
    return max(each.ended_at for each in clients), world.scheduler.stats().drafters.get("learned")


def test_drafts_grow_and_replies_come_sooner_as_more_are_accepted():
    (plain, _), (fair, few), (good, many) = replies(None), replies(drafter(0.6)), replies(drafter(0.9))
    assert good < plain / 2 < fair < plain / 1.2
    assert 1 <= few.drafted_tokens / few.drafts < 3 < many.drafted_tokens / many.drafts


@pytest.mark.parametrize(
    ("useless", "scene"),
    [
        (drafter(0), {}),
        (drafter(0.9, per_pass=0.01), {}),
        (drafter(0.7), {"streams": 12, "tokens": 100}),
        (drafter(0.9), {"timing": slower(weights=0.0001, per_row=0.005)}),
    ],
    ids=["always wrong", "as slow as the model", "a full device", "rows cost as much as rounds"],
)
def test_a_drafter_that_does_not_pay_costs_next_to_nothing(useless, scene):
    assert replies(useless, **scene)[0] < 1.03 * replies(None, **scene)[0]


def test_a_copy_is_left_to_the_ngrams_if_they_do_better():
    assert replies(drafter(0.3), sampling=REPEATING)[0] < 1.05 * replies(None, sampling=REPEATING)[0]


@pytest.mark.parametrize(("tokens", "is_read"), [(4, False), (400, True)])
def test_a_prompt_is_read_only_for_a_reply_that_can_repay_it(tokens, is_read):
    assert bool(replies(drafter(0.8), prompt=600, tokens=tokens)[1].drafts) == is_read


SLOW, COSTLY = slower(weights=0.03, per_row=0.0003), DrafterModel(0.8, per_pass=0.003, per_row=0.001)


def open_ended_replies(drafter, length):
    """Each sets no useful limit, and is cancelled at this length. Return how long each took after its first token."""
    world, seconds = make_world(contents=True, pages=512, drafter=drafter, timing=SLOW), []
    for name in "abc":
        client = send(world, name, 600, 2000, sampling=NOVEL, at=world.now)
        world.run(until=lambda client=client: len(client.tokens) >= length)
        world.at(world.now, Cancel(name))
        run_until_ended(world, client)
        seconds.append(client.arrivals[length - 1] - client.arrivals[0])
    return seconds


@pytest.mark.parametrize(("length", "first", "later"), [(10, 1.02, 1.02), (25, 1.02, 1.02), (200, 0.8, 0.65)])
def test_a_long_prompt_is_read_at_once_only_where_replies_have_been_long(length, first, later):
    drafted, plain = open_ended_replies(COSTLY, length), open_ended_replies(None, length)
    assert drafted[0] < first * plain[0] and drafted[-1] < later * plain[-1]


def test_a_stream_goes_on_guessing_while_a_newcomer_is_read():
    world = make_world(contents=True, pages=512, drafter=COSTLY, timing=SLOW)
    clients = [
        send(world, "first", 32, 900, sampling=NOVEL),
        send(world, "new", 600, 300, sampling=NOVEL, at=2),
    ]
    run_until_ended(world, *clients)
    rounds = [ran.task.readings for ran in world.history if isinstance(ran.task, Round)]
    behind = [readings for readings in rounds if any(each.slot and not each.guesses for each in readings)]
    assert len(behind) > 5 and all(any(each.guesses for each in readings) for readings in behind)


def test_only_a_drafter_in_use_widens_the_bound_of_slow_rounds():
    def bound(drafter):
        world = make_world(contents=True, pages=64, drafter=drafter, timing=slower(weights=0.2))
        stream = send(world, "stream", 32, 200, sampling=NOVEL)
        world.run(until=lambda: len(stream.tokens) > 150)
        return world.scheduler.policy.bound

    plain, unused, used = bound(None), bound(drafter(0.8, per_pass=1)), bound(drafter(0.8, per_pass=0.01))
    assert unused == pytest.approx(plain, rel=0.05) and 1.2 * plain < used < 1.6 * plain


def test_a_drafter_that_new_workers_lack_is_not_planned():
    world = make_world(contents=True, pages=64, drafter=drafter(0.9))
    world.at(0.0, Recovery(64, has_drafter=False))
    run_until_ended(world, send(world, "stream", 32, 100, sampling=NOVEL, at=0.1))
    assert world.scheduler.stats().drafters["learned"].drafts == 0


def test_reading_a_prompt_is_spread_over_rounds_that_keep_the_bound():
    world = make_world(contents=True, pages=64, drafter=drafter(0.8), max_gap_ms=30)
    stream = send(world, "stream", 600, 300, sampling=NOVEL)
    run_until_ended(world, stream)
    readings = [each for ran in world.history if isinstance(ran.task, Round) for each in ran.task.readings]
    assert [each.guesses > 0 for each in readings[:3]] == [False] * 3 and readings[-2].guesses
    assert longest_gap([stream]) <= 0.03


def test_a_long_prompt_pays_nothing_and_drafts_come_back_after_it():
    def scene(drafter):
        world = make_world(contents=True, pages=256, drafter=drafter, max_gap_ms=100)
        stream = send(world, "stream", 32, 900, sampling=NOVEL)
        long = send(world, "long", 2500, at=1)
        run_until_ended(world, stream, long)
        assert longest_gap([stream]) <= 0.1
        drafted = [ran.start for ran in world.history if isinstance(ran.task, Round) and ran.task.readings]
        return first_token_wait(long), drafted, long

    (plain, _, _), (wait, drafted, long) = scene(None), scene(drafter(0.8))
    assert wait < 1.02 * plain
    assert drafted[0] < long.sent_at and drafted[-1] > long.ended_at
