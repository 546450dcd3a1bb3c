import random

import pytest
import torch

from tests.workers.conftest import cpu_kernels
from tests.workers.kernels.harness import Sequences, affordable, assert_close, assert_same_bits, batch_of
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.kernels.interface import Heads, Sight

shapes = pytest.mark.parametrize(
    "heads",
    [
        Heads(6, 3, 16),
        Heads(5, 1, 48),
        Heads(9, 3, 64),
        Heads(2, 2, 80),
        Heads(14, 2, 128),
        Heads(2, 1, 160),
        Heads(4, 2, 256),
        Heads(8, 1, 512),
        Heads(3, 1, 22),
        Heads(4, 2, 22, is_fp8=True),
        Heads(6, 2, 128, is_fp8=True),
    ],
    ids=lambda heads: f"{heads.queries}-{heads.keys}-{heads.width}{'-fp8' * heads.is_fp8}",
)
# A key that lies halfway between two 16-bit values may round either way.
CACHE_ROUNDING = 1e-3


def exact_attention(sequences, cache_dtype):
    return torch.cat([_exact_sequence(qkv, sequences, cache_dtype) for qkv in sequences.qkv])


def _exact_sequence(qkv, sequences, cache_dtype):
    heads, length = sequences.heads, len(qkv)
    by_head = qkv.cpu().double().view(length, -1, heads.width).transpose(0, 1)
    queries, keys, values = by_head.split([heads.queries, heads.keys, heads.keys])
    turn = torch.complex(*sequences.rotary[:length].cpu().double().chunk(2, dim=1))

    def rotated(x):
        turned = torch.complex(*x.chunk(2, dim=-1)) * turn
        return torch.cat([turned.real, turned.imag], dim=-1)

    def cached(x, side):
        if heads.is_fp8:
            scales = sequences.scales[:, side, None, None].cpu()
            x = (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scales
        return (x if heads.is_fp8 else x.to(cache_dtype).double()).repeat_interleave(
            heads.queries // heads.keys, dim=0
        )

    scores = rotated(queries) @ cached(rotated(keys), 0).mT / heads.width**0.5
    sight, hidden = sequences.sight, torch.full((length, length), -torch.inf)
    scores += (0 if sight.length else hidden.triu(1)) + (hidden.tril(-sight.window) if sight.window else 0)
    sinks = torch.full([heads.queries], -torch.inf) if sight.sinks is None else sight.sinks.cpu()
    scores = torch.cat([scores, sinks[:, None, None].expand(-1, length, 1)], dim=-1)
    return (scores.softmax(dim=-1)[..., :-1] @ cached(values, 1)).transpose(0, 1).flatten(1)


def random_tasks(lengths, counts, seed):
    """Cover the sequences with tasks of shuffled groups, whose sizes come from `counts`."""
    chance, done = random.Random(seed), [0] * len(lengths)
    while unfinished := [slot for slot, length in enumerate(lengths) if done[slot] < length]:
        groups = []
        for slot in chance.sample(unfinished, chance.randint(1, len(unfinished))):
            groups.append(
                Rows(slot, done[slot], min(chance.choice(counts), lengths[slot] - done[slot]), False)
            )
            done[slot] += groups[-1].count
        yield groups


@shapes
def test_values(kernels, heads):
    sequences = Sequences(kernels, heads, affordable(kernels, [1, 31, 33, 257, 530], [1, 33, 515]))
    cache = sequences.empty_cache(kernels, scattered=True)
    out = sequences.attend(kernels, sequences.whole(), cache)
    assert_close(kernels, out, exact_attention(sequences, cache.pages.dtype), CACHE_ROUNDING)


@pytest.mark.parametrize("peak", [0, 255, 256, 511, 512, 599])
def test_one_towering_score_takes_all_the_weight(kernels, peak):
    sequences = Sequences(kernels, Heads(1, 1, 16), [600])
    sequences.rotary[:, :8], sequences.rotary[:, 8:] = 1, 0
    qkv = sequences.qkv[0]
    qkv[:, :16], qkv[peak, 16:32] = 8, 100
    out = sequences.attend(kernels, sequences.whole())
    assert_close(kernels, out[peak:], qkv[peak, 32:].double().expand(600 - peak, 16), CACHE_ROUNDING)


@pytest.mark.parametrize("heads", [Heads(4, 1, 512), Heads(3, 1, 256, is_fp8=True), Heads(4, 2, 22)], ids=str)
@pytest.mark.cases_without_gpu(1)
def test_no_table_rotates_nothing(kernels, heads):
    sequences = Sequences(kernels, heads, affordable(kernels, [1, 300], [1, 35]))
    sequences.rotary[:, : heads.width // 2], sequences.rotary[:, heads.width // 2 :] = 1, 0
    unturned = sequences.attend(kernels, sequences.whole())
    sequences.rotary = None
    assert_same_bits(sequences.attend(kernels, random_tasks(sequences.lengths, [1, 33], 0)), unturned)


def test_a_layer_that_borrows_keys_needs_only_queries(kernels):
    sequences = Sequences(kernels, Heads(4, 2, 16), [40], Sight(window=9))
    cache = sequences.empty_cache(kernels)
    own = sequences.attend(kernels, sequences.whole(), cache)
    sequences.qkv[0], sequences.sight = sequences.qkv[0][:, :64], Sight(window=9, borrows=True)
    assert_same_bits(
        sequences.attend(kernels, [[Rows(0, 0, 39, False)], [Rows(0, 39, 1, False)]], cache), own
    )


def test_heads_that_would_overrun_a_threads_scratch_are_refused():
    with pytest.raises(OperatorError, match="128 query heads of 512"):
        cpu_kernels(2).make_pages(1, 1, Heads(128, 1, 512))


def test_values_past_the_range_of_float16_stay_finite(kernels):
    sequences = Sequences(kernels, Heads(2, 1, 16), [40])
    sequences.qkv[0][3, 32:] = torch.tensor([1e6, -1e6] * 16).clamp(*_range_of(kernels.activation_dtype))
    assert sequences.attend(kernels, sequences.whole()).isfinite().all()


def test_an_fp8_cache_rounds_each_value_as_torch_does(kernels):
    """A lone key takes all the weight. The values are every code, every tie between two, and some beyond the range."""
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    sizes = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, torch.tensor([1e-5, 480, 1e4])])
    values, sequences = torch.cat([sizes, -sizes]), Sequences(kernels, Heads(4, 4, 128, is_fp8=True), [1])
    sequences.scales[:], sequences.qkv[0][0, -512:] = 0.5, values / 2
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float() / 2
    assert torch.equal(sequences.attend(kernels, sequences.whole())[0].float().cpu(), expected)


def _range_of(dtype):
    return torch.finfo(dtype).min, torch.finfo(dtype).max


@shapes
@pytest.mark.cases_without_gpu(2)
def test_bits_survive_chunks_batches_threads_and_scattered_pages(configurations, heads):
    sequences = Sequences(
        configurations[0], heads, affordable(configurations[0], [32, 256, 290, 800], [32, 545])
    )
    sizes = [[1, 2, 5, 13, 16], [1, 17, 31, 32, 33, 100, 255]]
    whole = sequences.attend(configurations[0], sequences.whole())
    for seed, kernels in enumerate(configurations):
        # Small tasks share a row's segments out among threads; large ones do not.
        for counts in affordable(kernels, sizes, sizes[1:]):
            cache = sequences.empty_cache(kernels, scattered=True)
            tasks = random_tasks(sequences.lengths, counts, seed)
            assert_same_bits(sequences.attend(kernels, tasks, cache), whole)


def test_decoding_gives_the_bits_of_prefill(configurations):
    heads, first = affordable(configurations[0], (Heads(9, 3, 64), 1), (Heads(3, 1, 64), 510))
    sequences = Sequences(configurations[0], heads, [516])
    whole = sequences.attend(configurations[0], sequences.whole())
    tasks = [[Rows(0, 0, first, False)], *([Rows(0, at, 1, False)] for at in range(first, 516))]
    for kernels in configurations:
        assert_same_bits(sequences.attend(kernels, tasks), whole)


def test_a_large_round_gives_the_bits_of_prefill(kernels):
    sequences = Sequences(kernels, Heads(2, 1, 16), [2] * 33 + [520])
    whole = sequences.attend(kernels, sequences.whole())
    prompts = [Rows(slot, 0, length - 1, False) for slot, length in enumerate(sequences.lengths)]
    last_rows = [Rows(rows.slot, rows.count, 1, False) for rows in prompts]
    assert_same_bits(sequences.attend(kernels, [prompts, last_rows]), whole)


@pytest.mark.parametrize("window", [0, 1030])
@pytest.mark.cases_without_gpu(1)
def test_riders_and_small_deep_chunks_give_the_same_bits_when_shared_out_in_bands(
    kernels, window, monkeypatch
):
    sequences = Sequences(kernels, Heads(2, 1, 16), [1290, 300, 3, 3, 3], Sight(window))
    whole = sequences.attend(kernels, sequences.whole())
    if kernels.activation_dtype == torch.bfloat16:
        monkeypatch.setattr(kernels, "_wanted_programs", 64)
    small = [Rows(slot, 0, 3, False) for slot in (2, 3, 4)]
    prompts = [Rows(0, 0, 1100, False), Rows(1, 0, 299, False)]
    tasks = [prompts, [Rows(1, 299, 1, False), *small, Rows(0, 1100, 190, False)]]
    assert_same_bits(sequences.attend(kernels, tasks), whole)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("first_bad", [1, 30, 256, 261])
def test_nan_in_later_rows_of_a_chunk_stays_masked(kernels, first_bad):
    sequences = Sequences(kernels, Heads(4, 2, 48), [270])
    clean = sequences.attend(kernels, sequences.whole())
    sequences.qkv[0][first_bad:] = torch.nan
    assert_same_bits(sequences.attend(kernels, sequences.whole())[:first_bad], clean[:first_bad])


def test_writes_leave_other_layers_and_slots_alone(kernels):
    heads, length = Heads(4, 2, 48), 70
    sequences, others = Sequences(kernels, heads, [length] * 2), Sequences(kernels, heads, [length] * 2)
    expected = sequences.attend(kernels, sequences.whole())[length - 1 : length]
    cache = sequences.empty_cache(kernels, scattered=True)
    sequences.attend(kernels, [[Rows(0, 0, length - 1, False)]], cache, layer=1)
    others.attend(kernels, others.whole(), cache, layer=0)
    others.attend(kernels, others.whole()[1:], cache, layer=1)
    assert_same_bits(sequences.attend(kernels, [[Rows(0, length - 1, 1, False)]], cache, layer=1), expected)


@pytest.mark.parametrize("window", [1, 5, 256, 300, 530, 40])
@pytest.mark.cases_without_gpu(1)
def test_a_window_with_sinks_reads_no_page_that_it_has_passed(configurations, window):
    kernels, length = configurations[0], affordable(configurations[0], 1220, 560)
    heads = affordable(kernels, Heads(14, 1, 48), Heads(2, 1, 16))
    sequences = Sequences(
        kernels, heads, [length], Sight(window, (torch.randn(heads.queries) * 2).to(kernels.device))
    )
    whole = sequences.attend(kernels, sequences.whole())
    for kernels in configurations:
        cache, parts = sequences.empty_cache(kernels), []
        for [rows] in random_tasks([length], affordable(kernels, [1, 3, 16, 70], [1, 20, 150]), window):
            cache.pages[: max(0, rows.start + 1 - window) // 32] = torch.nan
            parts.append(sequences.attend(kernels, [[rows]], cache))
        assert_same_bits(torch.cat(parts), whole)
    assert_close(kernels, whole, exact_attention(sequences, cache.pages.dtype), CACHE_ROUNDING)


def test_with_a_length_every_row_sees_all_that_was_stored(kernels):
    sequences = Sequences(kernels, Heads(2, 2, 24), [270], Sight(length=270))
    cache, batch = sequences.empty_cache(kernels, scattered=True), batch_of(kernels, sequences.whole()[0])
    kernels.run(
        lambda: kernels.store_keys(sequences.qkv[0], sequences.heads, sequences.rotary, cache, 1, batch)
    )
    whole = sequences.attend(kernels, sequences.whole(), cache)
    assert_close(kernels, whole, exact_attention(sequences, cache.pages.dtype), CACHE_ROUNDING)
    assert_same_bits(sequences.attend(kernels, random_tasks([270], [1, 9, 100], 0), cache), whole)
