"""Speculation and int8 weights on the real server."""

import pytest

from tests.support.checkpoints import real_checkpoint
from tests.support.server import running_server

VERSE = " The tide came in, the boats went out, and the gulls flew over the harbour wall."
REQUESTS = [
    {
        "prompt": VERSE * 3,
        "max_tokens": 60,
        "logprobs": 2,
        "stream": True,
        "temperature": temperature,
        "seed": 1,
    }
    for temperature in (0, 0.7)
]


def replies(server):
    return [server.send(**request).tokens() for request in REQUESTS]


def test_speculation_changes_no_bit(server):
    before, drafted = server.stats()["accepted_drafts"], replies(server)
    assert server.stats()["accepted_drafts"] > before
    with running_server(real_checkpoint(), "--no-speculate") as plain:
        assert replies(plain) == drafted
        assert plain.stats()["drafted_tokens"] == 0


@pytest.mark.thorough
def test_int8_stays_close_and_is_the_same_on_two_ranks(server):
    scoring = {
        "prompt": VERSE,
        "max_tokens": 2,
        "echo": True,
        "logprobs": 0,
        "stream": True,
        "temperature": 0,
    }
    exact = [logprob for _, logprob, _ in server.send(**scoring).tokens()[1:]]
    found = []
    for ranks in 1, 2:
        with running_server(
            real_checkpoint(), "--quantization", "int8", "--tp", ranks, "--max-gap-ms", 1000
        ) as rounded:
            found.append([logprob for _, logprob, _ in rounded.send(**scoring).tokens()[1:]])
    assert found[0] == found[1]
    assert (
        0 < sum(abs(ours - theirs) for ours, theirs in zip(found[0], exact, strict=True)) / len(exact) < 0.15
    )
