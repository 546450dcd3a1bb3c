"""Replaying requests after the workers die, and finding the one that kills them."""

import pytest

from tests.actors.scheduler.worlds import has_solo_tokens, make_world, send, start_streams
from tf_actor.actors.scheduler.events import Crash

PROMPT = [index % 41 for index in range(600)]


def note_crashes(world):
    """For each crash, whether the scheduler said that a request explains it."""
    handle, verdicts = world.scheduler.handle, []

    def noting(event, now):
        commands = handle(event, now)
        if isinstance(event, Crash):
            verdicts.append(commands.crash_explained)
        return commands

    world.scheduler.handle = noting
    return verdicts


def test_repeated_crashes_that_no_request_causes_fail_none():
    world = make_world(pages=100, contents=True)
    clients = [*start_streams(world, max_tokens=600), send(world, "long", 1500, 5, at=0.5)]
    for time in (1, 4, 10, 13):
        world.at(time, Crash())
    world.run()
    assert all(map(has_solo_tokens, clients))
    assert set(world.scheduler.stats().missed_gaps) == {"restart"}


@pytest.mark.parametrize("position", [300, 620], ids=["prefill", "decode"])
def test_a_request_that_keeps_killing_the_workers_fails_alone_and_is_not_run_again(position):
    world = make_world(pages=100, contents=True)
    verdicts = note_crashes(world)
    streams = start_streams(world, max_tokens=300)
    poison, retry = send(world, "poison", PROMPT, 50, at=0.5), send(world, "retry", PROMPT, 50, at=60)
    world.poison = "poison", position
    world.run()
    assert (poison.ending.reason, retry.ending.reason) == ("error", "harmful")
    assert verdicts == [False, False, True]
    assert all(map(has_solo_tokens, streams))


def test_a_second_conviction_with_no_success_between_explains_nothing():
    world = make_world()
    verdicts = note_crashes(world)
    for name in ("first", "second"):
        world.poison = name, 0
        send(world, name, 10, at=world.now)
        world.run()
    assert verdicts == [False, False, True, False, False, False]
