"""The kernels that normalise a block's result, and those that scale or gate each value by itself."""

import pytest
import torch
from torch.nn import functional

from tests.workers.kernels.harness import activations, affordable, assert_close, guarded, rows_of_one_prompt
from tests.workers.kernels.test_deepseek import exact, invariant
from tf_actor.workers.kernels.interface import in_parts

ROWS, WIDTH, EPS = 5, 70, 0.1


@pytest.mark.parametrize(("parts", "add"), [(1, False), (2, True)])
def test_a_sum_of_parts_is_normalised_added_and_scaled(configurations, parts, add):
    first = configurations[0]
    x, start, gain = (
        activations(first, ROWS, parts * WIDTH),
        activations(first, ROWS, WIDTH),
        torch.randn(WIDTH),
    )

    def compute(kernels, rows):
        own, own_gain = in_parts(x[rows], parts), gain.to(kernels.device)
        with guarded(kernels, len(rows), WIDTH) as out:
            out[:] = start[rows] if add else torch.nan
            kernels.run(lambda: kernels.norm_parts(own, own_gain, EPS, out, add=add, scale=0.7))
        return out

    normed = functional.rms_norm(in_parts(exact(x), parts).sum(0), [WIDTH], gain.double(), EPS)
    assert_close(first, invariant(configurations, compute, ROWS), 0.7 * (normed + add * exact(start)))


def test_heads_are_normalised_into_other_columns(configurations):
    x, gains = activations(configurations[0], ROWS, 72), torch.randn(3, 24)

    def compute(kernels, rows):
        own, own_gains = x[rows], gains.to(kernels.device)
        with guarded(kernels, len(rows), 72) as out:
            kernels.run(lambda: kernels.norm_heads(own, own_gains, EPS, out))
        assert torch.equal(own, x[rows])
        return out

    expected = functional.rms_norm(exact(x).view(ROWS, 3, 24), [24], eps=EPS) * gains
    assert_close(configurations[0], invariant(configurations, compute, ROWS), expected.flatten(1))


@pytest.mark.parametrize("capped", [False, True])
def test_values_are_scaled_or_capped_however_large(configurations, capped):
    x = activations(configurations[0], ROWS, affordable(configurations[0], 8200, 1030)) * 4
    x[0, :3] = torch.tensor([1e30, -1e30, 0])

    def compute(kernels, rows):
        with guarded(kernels, len(rows), x.shape[1]) as out:
            out[:] = x[rows]
            kernels.run(lambda: kernels.rescale(out, 3.0, capped=capped))
        return out

    expected = 3 * ((exact(x) / 3).tanh() if capped else exact(x))
    assert_close(configurations[0], invariant(configurations, compute, ROWS), expected)


def test_a_gate_by_gelu_and_experts_with_factors(configurations):
    first = configurations[0]
    x, scores, factors = activations(first, ROWS, 2 * WIDTH) * 2, torch.randn(ROWS, 6), torch.rand(6) + 0.5

    def compute(kernels, rows):
        own, batch, routings = x[rows], rows_of_one_prompt(kernels, len(rows)), []
        own_scores, own_factors = scores[rows].to(kernels.device), factors.to(kernels.device)
        with guarded(kernels, len(rows), WIDTH) as out:
            kernels.run(lambda: kernels.gate(*own.chunk(2, dim=1), "gelu", out))
            kernels.run(lambda: routings.append(kernels.route(own_scores, 2, batch, factors=own_factors)))
        return torch.cat([out.float(), routings[0].weights], dim=1)

    (gate, up), best = exact(x).chunk(2, dim=1), scores.topk(2)
    expected = functional.gelu(gate, approximate="tanh") * up, best.values.softmax(1) * factors[best.indices]
    assert_close(first, invariant(configurations, compute, ROWS), torch.cat(expected, dim=1))
