"""The delta rule against transformers' recurrence, and its bits however the rows are cut, guessed or resumed."""

import random

import pytest
import torch
from torch.nn import functional

from tests.workers.kernels.harness import activations, affordable, assert_close, assert_same_bits, guarded
from tf_actor.protocol.families.delta import DeltaHeads
from tf_actor.protocol.families.state import LONGEST_DRAFT
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.hybrid import DeltaRule, HybridKernels
from tf_actor.workers.kernels.interface import PagedCache
from tf_actor.workers.runs import Runs

SLOTS = 3
SHAPES = [
    DeltaHeads(2, 6, 128, 128, 4),
    DeltaHeads(3, 3, 64, 40, 1),
    DeltaHeads(1, 1, 7, 5, 11),
    DeltaHeads(1, 2, 20, 12, 4),
]
by_shape = pytest.mark.parametrize("heads", SHAPES, ids=str)
pytestmark = pytest.mark.cases_without_gpu(1)


class Layer:
    """Every slot has the same inputs. Pages start as NaN, and only the second layer of each is used."""

    def __init__(self, kernels, heads, length):
        torch.manual_seed(0)
        self.kernels, self.heads, self.x = kernels, heads, activations(kernels, length, heads.inputs)
        small = (
            torch.randn(heads.taps, heads.channels),
            torch.logspace(-3, 0, heads.values),
            torch.randn(heads.values),
        )
        guesses = self.x.new_full((SLOTS, LONGEST_DRAFT, heads.inputs), torch.nan)
        self.rule = DeltaRule(heads, *(each.to(kernels.device) for each in small), guesses)
        self.entries = pages_for(length + LONGEST_DRAFT)
        pages = torch.full(
            (SLOTS * self.entries, 2, heads.state_bytes // 4), torch.nan, device=kernels.device
        )
        table = torch.arange(len(pages), dtype=torch.int32, device=kernels.device).view(SLOTS, -1)
        self.cache, self.runs = PagedCache(pages, table), Runs(kernels, SLOTS * (length + LONGEST_DRAFT))
        self._batches = BatchBuffers(kernels, len(self.runs.table), self.runs)

    def run(self, groups, right=LONGEST_DRAFT):
        """Guesses past the first `right` are wrong. Returns each group's outputs."""
        inputs = [self.x[rows.start : rows.start + rows.count].clone() for rows in groups]
        for rows, own in zip(groups, inputs, strict=True):
            own[1 + right : 1 + len(rows.draft)] = 100
        is_round = all(rows.count == 1 + len(rows.draft) for rows in groups)
        batch = self._batches.describe_round(groups) if is_round else self._batches.describe(groups, False)
        hybrid, x = HybridKernels.of(self.kernels), torch.cat(inputs)
        with guarded(self.kernels, len(x), self.heads.value_columns) as out:
            self.kernels.run(lambda: hybrid.delta_rule(x, self.rule, self.cache, 1, batch, out))
        self.runs.finish(groups)
        assert self.cache.pages[:, 0].isnan().all()
        return out.split([rows.count for rows in groups])

    def whole(self):
        return self.run([Rows(0, 0, len(self.x), False)])[0]

    def reference(self):
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

        heads, (taps, rates, biases) = (
            self.heads,
            (each.cpu() for each in (self.rule.taps, self.rule.rates, self.rule.biases)),
        )
        channels, strengths, times = (
            self.x.cpu().float().split([heads.channels, heads.values, heads.values], 1)
        )
        mixed = functional.conv1d(
            functional.pad(channels.T, (heads.taps - 1, 0)), taps.T[:, None], groups=heads.channels
        )
        query, key, value = (
            functional.silu(mixed)
            .T[None]
            .split([heads.key_columns, heads.key_columns, heads.value_columns], 2)
        )
        out, _ = torch_recurrent_gated_delta_rule(
            query.unflatten(2, (heads.keys, -1)),
            key.unflatten(2, (heads.keys, -1)),
            value.unflatten(2, (heads.values, -1)),
            g=-rates * functional.softplus(times + biases)[None],
            beta=strengths.sigmoid()[None],
            use_qk_l2norm_in_kernel=True,
        )
        return out[0].flatten(1).double()


@by_shape
def test_values(kernels, heads):
    layer = Layer(kernels, heads, affordable(kernels, 300, 70))
    scale = heads.key_width**0.5
    assert_close(kernels, layer.whole().double() * scale, layer.reference() * scale)


@by_shape
@pytest.mark.parametrize("in_place", [False, True])
def test_cuts_neighbours_and_wrong_guesses_change_no_bit(configurations, heads, in_place):
    length = affordable(configurations[0], 300, 40)
    expected = Layer(configurations[0], heads, length).whole()
    for seed, kernels in enumerate(affordable(configurations[0], configurations, configurations[:1])):
        layer, chance, done = (
            Layer(kernels, heads, length),
            random.Random(seed),
            [0] * affordable(kernels, SLOTS, 1),
        )
        if in_place:
            layer.cache.table[:] = layer.cache.table[:, :1].clone()
        while slots := [slot for slot, start in enumerate(done) if start < length]:
            groups = [
                random_rows(chance, slot, done[slot], length) for slot in chance.sample(slots, len(slots))
            ]
            right = chance.choice([0, 1, 4, LONGEST_DRAFT])
            for rows, out in zip(groups, layer.run(groups, right), strict=True):
                done[rows.slot] += min(rows.count, 1 + right) if rows.draft else rows.count
                assert_same_bits(out[: done[rows.slot] - rows.start], expected[rows.start : done[rows.slot]])


def random_rows(chance, slot, start, length):
    count = min(length - start, chance.choice([1, 1, 2, 3, 8, 1 + LONGEST_DRAFT, length // 4]))
    is_drafted = count <= 1 + LONGEST_DRAFT and chance.random() < 0.7
    return Rows.of_round(slot, start, (0,) * (count - 1)) if is_drafted else Rows(slot, start, count, False)


@by_shape
@pytest.mark.parametrize("crossing", ["the last row", "a chunk", "accepted guesses"])
def test_a_page_that_is_left_behind_is_a_snapshot(kernels, heads, crossing):
    """Another slot goes on from it, twice, so that neither can have written to it."""
    layer, end = Layer(kernels, heads, PAGE_TOKENS + 6), PAGE_TOKENS
    expected = layer.whole()
    tasks = {
        "the last row": [Rows(1, 0, end - 1, False), Rows(1, end - 1, 1, False), Rows(1, end, 2, False)],
        "a chunk": [Rows(1, 0, end - 1, False), Rows(1, end - 1, 2, False)],
        "accepted guesses": [
            Rows(1, 0, end - 3, False),
            Rows.of_round(1, end - 3, (0,) * 7),
            Rows.of_round(1, end + 1),
        ],
    }
    for rows in tasks[crossing]:
        layer.run([rows], right=3)
    layer.cache.table[2, 0] = layer.cache.table[1, 0]
    for _ in range(2):
        assert_same_bits(layer.run([Rows(2, end, 6, False)])[0], expected[end:])
