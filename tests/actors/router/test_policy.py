"""Where the routing policy sends a request, and what that gains in the simulator."""

import random

import pytest
from msgspec.structs import replace

from tests.benchmarks.simulated_pools import LONG, ROUTINGS, SHORT, share_on_target, traffic
from tf_actor.actors.router.policy import Demand, Load, choose
from tf_actor.protocol.messages.relay import Capacity

ENGINE = Capacity(8192, 16, 131_072, 1e-3, 1e-7, 0.01, prefill_share=0.75, fingerprint="same")
CHAT = Demand(50, 100)


def pools():
    return Load(replace(ENGINE, context=2048)), Load(ENGINE)


def send(loads, demand, now=0.0):
    load = choose(loads, demand, now, long_prompt_tokens=512)
    load.start(demand, now)
    return load


def conversation(tokens):
    return Demand(tokens, 100, tuple(b"%d" % block for block in range(tokens // 64)), 64)


def test_short_requests_fill_both_pools_until_a_long_prompt_comes():
    short, long = loads = pools()
    assert {send(loads, CHAT, now) for now in (0, 0.1)} == {short, long}
    assert send(loads, Demand(6000, 10), 0.2) is long
    assert {send(loads, CHAT, 1 + step / 10) for step in range(4)} == {short}


def test_a_long_prompt_takes_the_short_pool_only_while_that_is_idle():
    short, long = loads = pools()
    long.start(Demand(8000), 0)
    assert choose(loads, Demand(1500, 10), 0, 512) is short
    short.start(CHAT, 0)
    assert choose(loads, Demand(1500, 10), 1, 512) is long
    assert choose([short], Demand(1500, 10), 1, 512, longest=8192) is None


def test_a_long_prompt_in_prefill_takes_no_slot_from_a_short_request():
    def cost_beside_three_streams_and_a_long_prompt(slots):
        load = Load(replace(ENGINE, slots=slots))
        for _ in range(3):
            load.note_first_token(load.start(CHAT, 0), 0)
        load.start(Demand(8000), 0)
        return load.cost(CHAT, 0)

    crowded, full, roomy = map(cost_beside_three_streams_and_a_long_prompt, (3, 4, 16))
    assert crowded > full == roomy


@pytest.mark.parametrize(
    ("tiers", "after_others", "after_a_restart"),
    [
        ({}, False, False),
        ({"stored_tokens": 10**6, "restore_seconds": 1e-5}, True, False),
        ({"stored_tokens": 10**6, "restore_seconds": 1e-5, "outlives_restarts": True}, True, True),
        ({"stored_tokens": 10**6, "restore_seconds": 1e-2, "outlives_restarts": True}, False, False),
    ],
    ids=["no tier", "host", "disk", "a disk slower than prefill"],
)
def test_a_conversation_goes_back_to_where_it_can_be_restored(tiers, after_others, after_a_restart):
    other, home = loads = [Load(replace(ENGINE, kv_tokens=4096, **tiers)) for _ in range(2)]
    home.end(home.start(conversation(3000), 0))
    home.end(home.start(Demand(4096, 1, tuple(b"other %d" % block for block in range(64)), 64), 0))
    assert choose(loads, conversation(3100), 100, 512) is (home if after_others else other)
    home.forget_prefixes()
    assert choose(loads, conversation(3100), 100, 512) is (home if after_a_restart else other)


def test_a_request_goes_only_where_it_and_its_reply_fit():
    _, long = loads = pools()
    long.start(Demand(8000), 0)
    assert choose(loads, Demand(2048), 0, 10_000) is choose(loads, Demand(100, 4000), 0, 10_000) is long
    assert choose(loads, Demand(8192), 0, 10_000) is None


def test_a_conversation_stays_with_its_cache_until_it_outgrows_the_pool():
    short, long = loads = pools()
    short.end(short.start(conversation(500), 0))
    for tokens, expected in (900, short), (1300, short), (1700, short), (2100, long):
        assert choose(reversed(loads), conversation(tokens), tokens, 512) is expected
        expected.end(expected.start(conversation(tokens), tokens))


def test_load_that_the_router_did_not_send_counts_too():
    for report in {"backlog_seconds": 9.0}, {"requests": 40, "streams": 16}, {"kv_tokens_in_use": 131_072}:
        busy, idle = Load(ENGINE), Load(ENGINE)
        busy.note_report(replace(ENGINE, **report), 0)
        assert choose([busy, idle], Demand(400), 0, 512) is idle


def test_an_engine_that_reports_nothing_is_timed():
    slow, fast = loads = [Load(replace(ENGINE, fingerprint="")) for _ in range(2)]
    for load, seconds in (slow, 4), (fast, 0.5):
        flight = load.start(Demand(1000), 0)
        load.note_first_token(flight, seconds)
        load.end(flight)
    assert choose(loads, Demand(1000), 5, 2048) is fast


@pytest.mark.thorough
def test_it_beats_the_usual_policies_on_simulated_h100s():
    arrivals = traffic(random.Random(1), 1.4, 90)
    shares = {name: share_on_target(routing, [LONG, SHORT], arrivals) for name, routing in ROUTINGS.items()}
    assert shares.pop("tf-actor") > max(shares.values())
