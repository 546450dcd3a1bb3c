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
    rows_of_one_prompt,
)
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.deepseek import DeepSeekKernels, Steering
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
        weight = replace(weight, outputs=OUTPUTS, experts=EXPERTS, gating=Clamp(1.702, 1.5, 1))
        batch = rows_of_one_prompt(kernels, len(x))

        def calls():
            routing = kernels.route(scores, CHOSEN, batch, among_all=among_all)
            kernels.linear(x, weight, products, routing=routing)
            kernels.combine(products, routing, out, add=True)

        with guarded(kernels, CHOSEN * len(x), OUTPUTS) as products, guarded(kernels, len(x), OUTPUTS) as out:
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


def routed(kernels, route):
    routings = []
    kernels.run(lambda: routings.append(route()))
    [routing] = routings
    blocks = [block for block in routing.blocks.tolist() if block[1]]
    assert all(count <= routing.block_rows for _, count, _ in blocks)
    assert [at for first, count, _ in blocks for at in range(first, first + count)] == list(
        range(sum(count for _, count, _ in blocks))
    )
    return routing, torch.tensor([expert for _, count, expert in blocks for _ in range(count)])


@pytest.mark.parametrize(("rows", "experts"), [(1, 40), (300, 3), (70, 40)])
def test_every_pair_lies_in_one_block_of_its_expert(kernels, rows, experts):
    scores = torch.randn(rows, experts) + torch.linspace(0, 3, experts)
    batch, on_device = rows_of_one_prompt(kernels, rows), scores.to(kernels.device)
    routing, experts_by_place = routed(kernels, lambda: kernels.route(on_device, CHOSEN, batch))
    places = routing.places.cpu().long()
    assert torch.equal(experts_by_place[places], scores.topk(CHOSEN).indices)
    assert routing.sources.cpu()[places].tolist() == [[row] * CHOSEN for row in range(rows)]


@pytest.mark.parametrize("steered", [False, True])
def test_rows_that_pad_a_round_pick_no_experts(kernels, steered):
    rows = kernels.round_rows(5)
    batch = BatchBuffers(kernels, rows).describe_round(
        [Rows(0, 0, 1, True)] * 5, [Rows(0, 0, 1, True)] * (rows - 5)
    )
    scores, tokens = torch.randn(rows, 40).to(kernels.device), batch.slots[None]
    steering = Steering(CHOSEN, 1.0, bias=torch.zeros(40, device=kernels.device))
    routing, experts_by_place = routed(
        kernels,
        lambda: (
            DeepSeekKernels.of(kernels).route(scores, steering, tokens, batch)
            if steered
            else kernels.route(scores, CHOSEN, batch)
        ),
    )
    assert experts_by_place.tolist() == sorted(scores[:5].topk(CHOSEN).indices.flatten().tolist())
    products = activations(kernels, rows * CHOSEN, OUTPUTS)
    products[5 * CHOSEN :] = torch.nan
    with guarded(kernels, rows, OUTPUTS) as out:
        kernels.run(lambda: kernels.combine(products, routing, out))
    assert out[:5].isfinite().all() and not out[5:].any()
