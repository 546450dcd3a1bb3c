"""Rounds with drafts give the bits of plain rounds, whether the guesses are right or wrong."""

import random

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from tests.support.driver import GREEDY, Driver
from tests.workers.kernels.harness import affordable
from tf_actor.protocol.grammar import ANY_TOKENS
from tf_actor.protocol.messages.generation import Sampling, ThoughtBudget
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

FEW = dict.fromkeys(range(40, 46), 6.0)  # These come again within one draft, so its own tokens are penalised.
WORDS = LLMatcher.grammar_from_regex(r"([a-c]{2}: [0-9]{3} (é|ü),)+")
BUDGET = ThoughtBudget(20, "<t>", ("</t>",), ("</t>",), written="<t>")
SAMPLINGS = {
    "plain": [GREEDY, Sampling(seed=2, top_k=30, top_p=0.9, top_logprobs=2, logit_bias={7: 3.0})],
    "penalties": [
        Sampling(temperature=0, frequency_penalty=0.2, logit_bias=FEW),
        Sampling(seed=2, presence_penalty=1, repetition_penalty=1.3, logit_bias=FEW),
    ],
    "grammars": [
        Sampling(temperature=0, grammar=WORDS),
        Sampling(seed=2, grammar=WORDS, frequency_penalty=1),
    ],
    "a budget": [GREEDY, Sampling(seed=2, grammar=ANY_TOKENS, thought_budget=BUDGET)],
}


@pytest.mark.parametrize("kind", SAMPLINGS)
def test_a_round_yields_the_right_guesses_and_one_token_more(kernels, tmp_path, kind):
    folder = write_tiny_llama(tmp_path, num_hidden_layers=affordable(kernels, 3, 1))
    length, longest, rng = affordable(kernels, 120, 6), affordable(kernels, 15, 2), random.Random(0)
    driver = Driver(kernels, folder, slots=2, draft_rows=2 * longest)
    prompts = [rng.choices(range(300), k=size) for size in affordable(kernels, (200, 20), (30, 2))]
    samplings = [replace(each, top_logprobs=affordable(kernels, 2, 0)) for each in SAMPLINGS[kind]]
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
