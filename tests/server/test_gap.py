"""The gap between a stream's tokens, as its client times it on the real model."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support.checkpoints import real_checkpoint
from tests.support.server import long_prompt, running_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions

PROMPT = [50 + at * at % 200 for at in range(1200)]


def longest_gap_beside_a_long_prompt(server):
    counting = {"prompt": "one, two, three,", "temperature": 0, "max_tokens": 5000}
    with (
        ThreadPoolExecutor() as pool,
        server.openai() as client,
        client.completions.create(
            model=server.model, stream=True, extra_body={"ignore_eos": True}, **counting
        ) as stream,
    ):
        next(stream)
        arrivals = [time.monotonic()]
        reply = pool.submit(server.send(**long_prompt(prompt=PROMPT, stream=False)).reply)
        while not reply.done():
            next(stream)
            arrivals.append(time.monotonic())
    assert reply.result()[0] == 200
    return max(later - earlier for earlier, later in pairwise(arrivals))


def test_the_default_policy_shortens_the_stall_that_a_whole_prompt_causes(server):
    """The ratio is loose, and both times grow with the machine's load. The simulator checks the bound itself."""
    sliced = longest_gap_beside_a_long_prompt(server)
    with running_server(real_checkpoint(), "--parallel", 2, "--policy", "whole", all_cores=True) as unsliced:
        whole = longest_gap_beside_a_long_prompt(unsliced)
    print(f"The longest gap is {sliced:.3f} s by default, and {whole:.3f} s with --policy whole.")
    assert sliced < whole / 3
