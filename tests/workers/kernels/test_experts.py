"""Routing, grouped products and their combination."""

from dataclasses import replace

import pytest
import torch

from tests.workers.kernels.harness import (
    activations,
    affordable,
    assert_close,
    assert_same_bits,
    guarded,
    matrix,
)
from tf_actor.workers.kernels.interface import Clamp

EXPERTS, CHOSEN, INPUTS, OUTPUTS, PADDED = 5, 2, 70, 40, 64


class Mixture:
    def __init__(self, kernels, rows):
        self.x, self.scores = activations(kernels, rows, INPUTS), torch.randn(rows, EXPERTS)
        self.scores[:, 3] += 2  # so that its pairs fill several blocks
        self.gate, self.up = (2 * matrix(EXPERTS * PADDED, INPUTS, torch.bfloat16) for _ in range(2))
        self.biases = torch.randn(EXPERTS * PADDED), torch.randn(EXPERTS * PADDED)

    def computed(self, kernels, rows=slice(None), among_all=False):
        x, scores = self.x[rows], self.scores[rows].to(kernels.device)
        weight = kernels.pack_gated(self.gate, self.up, self.biases)
        weight = replace(weight, outputs=OUTPUTS, experts=EXPERTS, clamp=Clamp(1.702, 1.5))
        pairs = activations(kernels, CHOSEN * len(x), INPUTS)

        def calls():
            routing = kernels.route(scores, x, pairs, among_all=among_all)
            kernels.linear(pairs, weight, products, routing=routing)
            kernels.combine(products, routing, out)

        with guarded(kernels, len(pairs), OUTPUTS) as products, guarded(kernels, len(x), OUTPUTS) as out:
            out[:] = 1
            kernels.run(calls)
        return out

    def exact(self, among_all=False):
        gate, up = (
            (self.x.cpu().double() @ weights.double().T + bias).view(-1, EXPERTS, PADDED)[..., :OUTPUTS]
            for weights, bias in zip((self.gate, self.up), self.biases, strict=True)
        )
        gate, up = gate.clamp(max=1.5), up.clamp(-1.5, 1.5)
        left_out = self.scores.argsort(dim=1, descending=True, stable=True)[:, CHOSEN:]
        among = self.scores if among_all else self.scores.scatter(1, left_out, -torch.inf)
        shares = among.softmax(dim=1).scatter(1, left_out, 0)
        return 1 + (gate * (1.702 * gate).sigmoid() * (up + 1) * shares[..., None]).sum(dim=1)


@pytest.mark.parametrize("among_all", [False, True])
def test_values_with_ties_going_to_the_lowest_expert(kernels, among_all):
    mixture = Mixture(kernels, affordable(kernels, 230, 70))
    mixture.scores[:3] = torch.tensor([[0.0] * 5, [0, 1, 1, 0, 1], [0, 0, 1, 0, 0]])
    assert_close(kernels, mixture.computed(kernels, among_all=among_all), mixture.exact(among_all))


def test_bits_depend_on_the_row_alone_even_beside_nan(configurations):
    count = affordable(configurations[0], 230, 20)
    mixture = Mixture(configurations[0], count)
    whole = mixture.computed(configurations[0])
    mixture.x[0], mixture.scores[0] = torch.nan, torch.nan
    for kernels in configurations:
        for size in affordable(kernels, (1, 2, 13, 100), (3,)):
            rows = torch.randperm(count - 1)[:size] + 1
            assert_same_bits(mixture.computed(kernels, [0, *rows.tolist()])[1:], whole[rows])
