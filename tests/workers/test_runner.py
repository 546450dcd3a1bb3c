"""However tasks cut and mix the work, tokens and logprobs keep every bit."""

import random

import pytest

from tests.support.driver import GREEDY, Driver
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.steps import LAYER_STEPS
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

pytestmark = pytest.mark.cases_without_gpu(0)  # tests/server/test_triton.py runs the interpreter whole

LAYERS, REPLY = 4, 12
STEPS = LAYERS * LAYER_STEPS
PROMPTS = [random.Random(length).choices(range(300), k=length) for length in (1, 31, 250, 515)]
SAMPLINGS = [
    Sampling(seed=1, top_logprobs=5, repetition_penalty=1.4, logit_bias={7: 4.0}),
    GREEDY,
    Sampling(seed=2, temperature=0.8, top_k=30, top_p=0.9, top_logprobs=2),
    Sampling(seed=3, frequency_penalty=1.0, stop_tokens=(2,), min_tokens=6, logit_bias={2: 20.0}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def alone(kernels, folder):
    return [
        Driver(kernels, folder).generate(prompt, REPLY, sampling)
        for prompt, sampling in zip(PROMPTS, SAMPLINGS, strict=True)
    ]


@pytest.fixture
def driver(kernels, folder):
    driver = Driver(kernels, folder)
    for slot, prompt in enumerate(PROMPTS):
        driver.open(slot, prompt, SAMPLINGS[slot])
    return driver


def whole_prompt(slot):
    return Rows(slot, 0, len(PROMPTS[slot]), True)


@pytest.mark.parametrize("chunk", [1, 7, 32, 33, 256])
def test_chunks_and_reused_slots(driver, alone, chunk):
    for prompt, sampling, expected in zip(PROMPTS, SAMPLINGS, alone, strict=True):
        assert driver.generate(prompt, REPLY, sampling, slot=0, chunk=chunk) == expected


def test_threads_and_room(configurations, folder, alone):
    for index, kernels in enumerate(configurations):
        driver = Driver(kernels, folder, context=len(PROMPTS[3]) + REPLY + 999 * index, slots=1, max_rows=100)
        assert driver.generate(PROMPTS[3], REPLY, SAMPLINGS[3]) == alone[3]


def test_prefill_of_a_reply_draws_what_decoding_drew(driver, alone):
    for prompt, sampling, expected in zip(PROMPTS, SAMPLINGS, alone, strict=True):
        for cut in (1, 5, REPLY - 1):
            generated = [sampled.token for sampled in expected[:cut]]
            assert driver.generate(prompt, REPLY - cut, sampling, generated=generated) == expected[cut:]


def test_parked_chunks_take_turns_with_decode_rounds(driver, alone):
    stream = [driver.prefill(0, 1)]
    chunks, drawn = [[whole_prompt(3)], [whole_prompt(2), whole_prompt(1)]], {}
    for layer in range(LAYERS):
        for chunk in chunks:
            drawn |= driver.run(chunk, layer, layer + 1)
            stream += driver.decode(0, len(stream), 1)
    assert stream == alone[0][: len(stream)]
    for slot in (1, 2, 3):
        assert [drawn[slot], *driver.decode(slot, len(PROMPTS[slot]), REPLY - 1)] == alone[slot]


@pytest.mark.parametrize("dropped", [1, 2, 3])
def test_a_member_dropped_from_a_parked_chunk(driver, alone, dropped):
    assert driver.run([whole_prompt(slot) for slot in (1, 2, 3)], 0, 2) == {}
    driver.runner.discard(dropped)
    assert driver.generate(PROMPTS[0], REPLY, SAMPLINGS[0], slot=dropped) == alone[0]
    kept = [slot for slot in (1, 2, 3) if slot != dropped]
    assert driver.run([whole_prompt(slot) for slot in kept], 2) == {slot: alone[slot][0] for slot in kept}


def test_a_member_dropped_in_the_middle_of_attention(driver, alone):
    driver.run_steps([], [whole_prompt(slot) for slot in (2, 3)], range(LAYER_STEPS + 3))
    driver.runner.discard(2)
    assert driver.run_steps([], [whole_prompt(3)], range(LAYER_STEPS + 3, STEPS)) == {3: alone[3][0]}


def test_one_row_tasks_of_every_kind_are_told_apart(driver, alone):
    """A decode round is replayed from a recording. Tasks with as many rows must not be taken for one."""
    driver.run([Rows(1, 0, 29, False)])
    assert driver.run([Rows(1, 29, 1, False)]) == {}
    assert driver.run([Rows(1, 30, 1, True)], 0, 1) == {}
    assert driver.run([Rows(1, 30, 1, True)], 1) == {1: alone[1][0]}


@pytest.mark.parametrize("seed", range(8))
def test_random_schedules(driver, alone, seed):
    chance, done, replies, parked = random.Random(seed), [0] * 4, [[] for _ in PROMPTS], []

    def next_rows(slot):
        left = len(PROMPTS[slot]) + len(replies[slot]) - done[slot]
        count = min(left, chance.choice([1, 5, 32, 90]))
        done[slot] += count
        return Rows(slot, done[slot] - count, count, count == left)

    while unfinished := [slot for slot in range(4) if len(replies[slot]) < REPLY]:
        busy = {group.slot for groups, _ in parked for group in groups}
        if idle := [slot for slot in unfinished if slot not in busy]:
            parked.append(
                ([next_rows(slot) for slot in chance.sample(idle, chance.randint(1, len(idle)))], 0)
            )
        groups, first = parked.pop(chance.randrange(len(parked)))
        end = chance.choice([STEPS, chance.randint(first + 1, STEPS)])
        busy |= {group.slot for each in (groups, *(each for each, _ in parked)) for group in each}
        riders = [next_rows(slot) for slot in unfinished if replies[slot] and slot not in busy]
        for slot, sampled in driver.run_steps(riders, groups, range(first, end)).items():
            replies[slot].append(sampled)
        if end < STEPS:
            parked.append((groups, end))
    assert replies == alone
