"""What is guessed, and when a round takes the guesses."""

from itertools import islice

import pytest

from tests.actors.scheduler.worlds import (
    NOVEL,
    REPEATING,
    has_solo_tokens,
    longest_gap,
    make_world,
    run_until_ended,
    send,
    slower,
)
from tf_actor.actors.scheduler.drafts.ngrams import NgramDrafter
from tf_actor.protocol.pages import pack_tokens


def guessed(prompt, reply, count=4):
    drafter = NgramDrafter(pack_tokens(prompt))
    for token in reply:
        drafter.observe(token, streams=1)
    return list(islice(drafter.guesses(), count))


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7], [1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8], [1, 2, 3, 4], [5, 6, 9, 3]),
        ([9], [1, 2, 1, 2], [1, 2, 1, 2]),
        ([1, 2, 3], [3, 2], []),
        ([1 << 8, 2 << 8, 0, 5], [1, 2], []),
    ],
    ids=["a copy", "the longer match", "a loop", "no match", "bytes that match across tokens"],
)
def test_guesses(prompt, reply, expected):
    assert [token for token, _ in guessed(prompt, reply)] == expected


def test_trust_follows_how_guesses_have_fared():
    misleading = [token for last in range(10, 40) for token in (1, 2, last)]
    assert guessed([0], [*misleading, 1, 2])[0][1] < 0.1
    assert guessed(range(100), range(60))[0][1] > 0.9


def reply_seconds(sampling, **settings):
    world = make_world(contents=True, pages=64, **settings)
    client = send(world, "stream", 32, 300, sampling=sampling)
    run_until_ended(world, client)
    assert has_solo_tokens(client)
    return client.ended_at, world.scheduler.stats().drafted_tokens


def test_a_repeating_reply_comes_sooner_and_a_novel_one_no_later():
    assert reply_seconds(REPEATING)[0] < reply_seconds(REPEATING, speculate=False)[0] / 1.5
    assert reply_seconds(NOVEL)[0] < reply_seconds(NOVEL, speculate=False)[0] * 1.02


@pytest.mark.parametrize(
    ("sampling", "settings"),
    [
        (REPEATING, {"speculate": False}),
        (REPEATING, {"timing": slower(weights=0.0001, per_row=0.005)}),
    ],
    ids=["off", "rows cost as much as rounds"],
)
def test_nothing_is_drafted(sampling, settings):
    assert reply_seconds(sampling, **settings)[1] == 0


def test_drafts_keep_the_bound_beside_a_prefill():
    world = make_world(contents=True, pages=128, max_gap_ms=50)
    streams = [send(world, f"stream{index}", 32, 250, sampling=REPEATING) for index in range(2)]
    run_until_ended(world, *streams, send(world, "long", 1500, at=0.3))
    assert world.scheduler.stats().accepted_drafts > 100
    assert longest_gap(streams) <= 0.05
