"""A whole model with recurrent layers, whose state cannot step back."""

import random

import pytest

from tests.support.driver import Driver
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.steps import LAYER_STEPS
from tf_actor.workers.selftest.checkpoints.families import write_family

PROMPT = random.Random(0).choices(range(300), k=29)
pytestmark = pytest.mark.cases_without_gpu(0)


@pytest.mark.parametrize("right", [0, 2, 3, 6])
def test_a_stream_goes_on_from_its_accepted_guesses_while_it_rides(kernels, tmp_path, right):
    """The draft crosses into another page, and the ride stops inside a recurrent layer."""
    driver = Driver(kernels, write_family(tmp_path, "qwen3_5_moe"), slots=2, context=128, draft_rows=8)
    reply = driver.generate(PROMPT, 11)
    driver.open(0, PROMPT)
    driver.prefill(0, len(PROMPT))
    draft = tuple((sampled.token + (at >= right)) % 300 for at, sampled in enumerate(reply[1:7]))
    assert list(driver.run_for_all([Rows.of_round(0, len(PROMPT), draft)])[0]) == reply[1 : right + 2]

    driver.open(1, PROMPT * 3)
    chunk, position = [Rows(1, 0, 3 * len(PROMPT), True)], len(PROMPT) + right + 1
    for turn, steps in enumerate([range(1), range(1, 4 * LAYER_STEPS)]):
        assert (
            driver.run_steps([Rows.of_round(0, position + turn)], chunk, steps)[0] == reply[right + 2 + turn]
        )


def test_a_slots_guesses_do_not_outlive_its_request(kernels, tmp_path):
    """The next request's cache hit ends among the positions that were guessed."""
    driver, prompt = Driver(kernels, write_family(tmp_path, "qwen3_5"), slots=1, context=128), PROMPT * 2
    driver.open(0, prompt)
    expected = driver.prefill(0, len(prompt))
    driver.runner.passes.runs.finish([Rows.of_round(0, len(PROMPT), (1,) * 6)])
    driver.open(0, prompt)
    assert driver.run([Rows(0, 32, len(prompt) - 32, True)])[0] == expected
