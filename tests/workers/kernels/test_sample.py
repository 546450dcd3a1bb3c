import math

import pytest
import torch
from msgspec.structs import replace

from tests.workers.conftest import cpu_kernels
from tests.workers.kernels.harness import Drawer, affordable
from tf_actor.protocol.messages.generation import Sampling

GREEDY = Sampling(temperature=0)
PENALISED = Sampling(presence_penalty=0.4, frequency_penalty=0.3, repetition_penalty=1.3)
MIXED = [
    replace(GREEDY, top_logprobs=20),
    Sampling(seed=-(2**63), top_logprobs=3),
    Sampling(seed=2**63 - 1, temperature=0.7, top_k=40, top_p=0.9, min_p=0.01),
    replace(PENALISED, seed=5, logit_bias={3: 2.0}),
    replace(PENALISED, seed=6, stop_tokens=(4, 5), min_tokens=12, logit_bias={4: 30.0}),
]


def exact_probabilities(logits, sampling, prompt=(), generated=()):
    scores = logits.double().clone()
    for token, bias in sampling.logit_bias.items():
        scores[token] += bias
    for token in {*prompt, *generated}:
        scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token in set(generated):
        scores[token] -= sampling.presence_penalty + sampling.frequency_penalty * generated.count(token)
    if len(generated) < sampling.min_tokens:
        scores[list(sampling.stop_tokens)] = -math.inf
    ranked, order = (scores / (sampling.temperature or 1)).softmax(0).sort(descending=True, stable=True)
    ranked[1 if sampling.temperature == 0 else sampling.top_k or len(ranked) :] = 0
    ranked[ranked.cumsum(0) - ranked >= sampling.top_p * ranked.sum()] = 0
    ranked[ranked < sampling.min_p * ranked[0]] = 0
    return torch.zeros_like(ranked).scatter(0, order, ranked / ranked.sum())


def assert_distributed_as(tokens, probabilities):
    counts, possible = torch.tensor(tokens).bincount(minlength=len(probabilities)), probabilities > 0
    expected = probabilities * len(tokens)
    assert counts[~possible].sum() == 0
    assert counts[expected > 15].all()
    statistic = ((counts - expected).square() / expected)[possible].sum()
    assert torch.special.gammaincc((possible.sum().double() - 1) / 2, statistic / 2) > 1e-4  # chi-square


def tokens_drawn(kernels, logits, sampling, seeds=50, steps=20):
    seeds, steps = affordable(kernels, (seeds, steps), (min(seeds // 4, 10), min(steps, 4)))
    drawer = Drawer(kernels, len(logits), [replace(sampling, seed=seed) for seed in range(seeds)])
    return [sampled.token for _ in range(steps) for sampled in drawer.draw(logits)]


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(temperature=0.6),
        Sampling(temperature=3),
        Sampling(top_k=7),
        Sampling(top_k=1000),
        Sampling(top_p=0.6),
        Sampling(min_p=0.2),
        Sampling(temperature=1.5, top_k=20, top_p=0.8, min_p=0.05),
        Sampling(logit_bias={0: 2.0, 5: -1.0, 36: 1.0}),
        Sampling(stop_tokens=(1, 20, 36), min_tokens=1000),
    ],
    ids=lambda sampling: ",".join(
        f for f in sampling.__struct_fields__ if getattr(sampling, f) != getattr(Sampling(), f)
    ),
)
@pytest.mark.parametrize("offset", [0, -30])
@pytest.mark.cases_without_gpu(0)
def test_distribution(kernels, sampling, offset):
    logits = torch.randn(37) * 0.8 + offset
    tokens = tokens_drawn(kernels, logits, sampling, seeds=100, steps=100)
    assert_distributed_as(tokens, exact_probabilities(logits, sampling))


@pytest.mark.parametrize("vocabulary", [301, 9000])
def test_every_back_end_draws_what_the_cpu_does(kernels, vocabulary):
    """The interpreter is too slow to show a distribution, but inherits the CPU's by this."""
    samplings = [
        *MIXED,
        Sampling(seed=7, top_p=0.6),
        Sampling(seed=8, min_p=0.2),
        Sampling(seed=9, top_k=200),
    ]
    ours, theirs = (Drawer(each, vocabulary, samplings) for each in (kernels, cpu_kernels(1)))
    for logits in torch.randn(affordable(kernels, 50, 3), vocabulary) * 2:
        assert [each.token for each in ours.draw(logits)] == [each.token for each in theirs.draw(logits)]


@pytest.mark.cases_without_gpu(0)
def test_neighbouring_seeds_and_positions_draw_independently(kernels):
    tokens = torch.tensor(tokens_drawn(kernels, torch.zeros(6), Sampling(), seeds=100, steps=100)).view(
        100, 100
    )
    neighbours = [
        (tokens[::2], tokens[1::2]),
        (tokens[:, ::2], tokens[:, 1::2]),
        (tokens[::2, 1:], tokens[1::2, :-1]),
    ]
    for first, second in neighbours:
        assert_distributed_as((6 * first + second).flatten().tolist(), torch.full((36,), 1 / 36))


@pytest.mark.parametrize("tied", [1.5, 0.0, -2.0])
@pytest.mark.cases_without_gpu(1)
def test_ties_go_to_the_lowest_index(kernels, tied):
    logits = torch.full((50,), tied - 1)
    logits[[3, 17, 18, 33, 49]] = tied
    for sampling in GREEDY, Sampling(top_k=1):
        assert set(tokens_drawn(kernels, logits, sampling, steps=affordable(kernels, 20, 1))) == {3}
    logits[40] = tied + 0.5
    assert set(tokens_drawn(kernels, logits, Sampling(top_k=4))) == {40, 3, 17, 18}
    (sampled,) = Drawer(kernels, 50, [Sampling(top_logprobs=8)]).draw(logits)
    assert [token for token, _ in sampled.alternatives] == [40, 3, 17, 18, 33, 49, 0, 1]


@pytest.mark.parametrize(
    "penalties",
    [
        Sampling(presence_penalty=0.9),
        Sampling(frequency_penalty=0.3),
        Sampling(presence_penalty=-0.5, frequency_penalty=0.2),
        Sampling(repetition_penalty=1.8),
        Sampling(repetition_penalty=0.6),
        replace(PENALISED, logit_bias={1: 1.0, 7: -100.0}),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("offset", [0, -5])
def test_penalties_follow_the_prompt_and_each_token_drawn(kernels, penalties, offset):
    sampling, prompt, generated = replace(penalties, temperature=0), (1, 1, 2, 9, 12, 20), []
    drawer = Drawer(kernels, 21, [sampling], prompt)
    for logits in torch.randn(affordable(kernels, 60, 25), 21) + offset:
        expected = exact_probabilities(logits, sampling, prompt, generated).argmax().item()
        assert drawer.draw(logits)[0].token == expected
        generated.append(expected)
    assert drawer.sampler.state.tokens[0, : 6 + len(generated)].tolist() == [*prompt, *generated]


@pytest.mark.parametrize("min_tokens", [0, 1, 3])
def test_a_stop_token_waits_for_min_tokens(kernels, min_tokens):
    drawer = Drawer(kernels, 4, [replace(GREEDY, stop_tokens=(3, 2), min_tokens=min_tokens)], prompt=(0, 0))
    tokens = [drawer.draw(torch.arange(4.0))[0].token for _ in range(5)]
    assert tokens == [1] * min_tokens + [3] * (5 - min_tokens)


@pytest.mark.parametrize("vocabulary", [1, 7, 16, 301, 151_937])
def test_logprobs_are_the_models_own(kernels, vocabulary):
    logits = torch.randn(vocabulary) * 4 + 20
    sampling = replace(PENALISED, temperature=2, top_k=50, logit_bias={0: 50.0}, top_logprobs=20)
    (sampled,) = Drawer(kernels, vocabulary, [sampling]).draw(logits)
    exact = logits.double().log_softmax(0)
    best = exact.topk(min(20, vocabulary))
    assert (sampled.token, sampled.logprob) == (0, pytest.approx(exact[0].item(), abs=5e-5))
    assert [token for token, _ in sampled.alternatives] == best.indices.tolist()
    assert [logprob for _, logprob in sampled.alternatives] == pytest.approx(best.values.tolist(), abs=5e-5)


@pytest.mark.parametrize(
    "sampling",
    [Sampling(temperature=1e-5), Sampling(temperature=1e-44), Sampling(top_p=1e-9), Sampling(min_p=1)],
    ids=["cold", "denormal", "top_p", "min_p"],
)
def test_extreme_settings_leave_the_best_token(kernels, sampling):
    logits = torch.randn(100)
    assert set(tokens_drawn(kernels, logits, sampling)) == {logits.argmax().item()}


@pytest.mark.parametrize(
    "sampling", [GREEDY, Sampling(), Sampling(top_k=5, top_p=0.9), PENALISED], ids=range(4)
)
@pytest.mark.parametrize(
    ("rest", "winner"), [(-math.inf, -1e30), (math.nan, 0), (-3e38, 3e38), (0, math.inf), (1e4, 2e4)]
)
@pytest.mark.cases_without_gpu(7)
def test_extreme_logits(kernels, sampling, rest, winner):
    logits = torch.full((37,), float(rest))
    logits[21] = winner
    assert set(tokens_drawn(kernels, logits, sampling, seeds=8, steps=4)) == {21}


@pytest.mark.parametrize("value", [math.nan, -math.inf, math.inf])
def test_logits_without_a_number_still_give_tokens_of_the_vocabulary(kernels, value):
    for sampled in Drawer(kernels, 37, MIXED).draw(torch.full((37,), value)):
        assert all(0 <= token < 37 for token in (sampled.token, *dict(sampled.alternatives)))


def test_draws_depend_on_the_slot_alone(configurations):
    steps = torch.randn(affordable(configurations[0], 20, 3), len(MIXED), 301) * 2
    alone = [Drawer(configurations[0], 301, [sampling]) for sampling in MIXED]
    expected = [[drawer.draw(row)[0] for drawer, row in zip(alone, step, strict=True)] for step in steps]
    for kernels in configurations:
        together = Drawer(kernels, 301, MIXED)
        for logits, wanted in zip(steps, expected, strict=True):
            slots = torch.randperm(len(MIXED)).tolist()
            assert together.draw(logits[slots], slots) == [wanted[slot] for slot in slots]


@pytest.mark.parametrize("sampling", MIXED, ids=range(len(MIXED)))
@pytest.mark.parametrize("cut", [1, 11, 12, 25])
@pytest.mark.cases_without_gpu(1)
def test_a_replay_goes_on_as_the_first_run_did(kernels, sampling, cut):
    steps, prompt = torch.randn(40, 23), (3, 3, 8)
    first = Drawer(kernels, 23, [sampling], prompt)
    drawn = [first.draw(logits)[0] for logits in steps]
    replay = Drawer(kernels, 23, [sampling], prompt, [sampled.token for sampled in drawn[:cut]])
    assert [replay.draw(logits)[0] for logits in steps[cut:]] == drawn[cut:]


@pytest.mark.parametrize("sampling", [Sampling(top_k=90, top_p=0.99), replace(PENALISED, temperature=0)])
def test_a_mask_draws_as_if_the_other_tokens_were_impossible(kernels, sampling):
    logits, allowed = torch.randn(100), [0, 31, 32, 63, 99]
    bits = torch.tensor([1 - 2**31, 1 - 2**31, 0, 8], dtype=torch.int32)
    masked = Drawer(kernels, 100, [replace(sampling, grammar="any")], prompt=(5, 31))
    biased = Drawer(
        kernels,
        100,
        [replace(sampling, logit_bias={token: -1e4 for token in range(100) if token not in allowed})],
        prompt=(5, 31),
    )
    masked.sampler.allow(0, [bits])
    steps = range(affordable(kernels, 60, 3))
    assert [masked.draw(logits) for _ in steps] == [biased.draw(logits) for _ in steps]


def test_a_position_inside_the_prompt_is_scored_and_not_drawn(kernels):
    logits, drawer = torch.randn(100), Drawer(kernels, 100, [GREEDY], prompt=(5, 31, 7))
    drawer.position = 0
    drawn = [drawer.draw(logits)[0] for _ in range(3)]
    assert [sampled.token for sampled in drawn] == [31, 7, logits.argmax()]
    assert drawn[0].logprob == pytest.approx(logits.log_softmax(0)[31].item(), abs=1e-5)
