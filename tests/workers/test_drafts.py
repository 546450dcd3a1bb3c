"""Rounds with drafts give the bits of plain rounds, whether the guesses are right or wrong."""

import random

from tests.support.driver import GREEDY, Driver
from tests.workers.kernels.harness import affordable
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

SAMPLINGS = [GREEDY, Sampling(seed=2, top_k=30, top_p=0.9, top_logprobs=2, logit_bias={7: 3.0})]


def test_a_round_yields_the_right_guesses_and_one_token_more(kernels, tmp_path):
    folder = write_tiny_llama(tmp_path, num_hidden_layers=affordable(kernels, 3, 1))
    length, longest, rng = affordable(kernels, 120, 6), affordable(kernels, 15, 2), random.Random(0)
    driver = Driver(kernels, folder, slots=2, draft_rows=2 * longest)
    prompts = [rng.choices(range(300), k=size) for size in affordable(kernels, (200, 20), (30, 2))]
    samplings = affordable(kernels, SAMPLINGS, [Sampling(temperature=0), Sampling(seed=2)])
    expected = [driver.generate(prompts[slot], length, samplings[slot]) for slot in (0, 1)]
    replies = [driver.generate(prompts[slot], 1, samplings[slot], slot=slot) for slot in (0, 1)]

    while live := [slot for slot in (0, 1) if len(replies[slot]) < length]:
        groups, right = [], {}
        for slot in live:
            done = len(replies[slot])
            draft = [each.token for each in expected[slot][done:-1][: rng.randint(1, longest)]]
            right[slot] = rng.randint(0, len(draft))
            if right[slot] < len(draft):
                draft[right[slot]] ^= 1
            groups.append(Rows.of_round(slot, len(prompts[slot]) + done - 1, tuple(draft)))
        for slot, drawn in driver.run_for_all(groups).items():
            assert len(drawn) == right[slot] + 1
            replies[slot] += drawn
    assert replies == expected
