"""EXL3 products, against a decoder that reads bit by bit, which in turn is held to exllamav3's own."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.workers.kernels.harness import (
    activations,
    affordable,
    assert_close,
    assert_same_bits,
    guarded,
    rows_of_one_prompt,
)
from tf_actor.workers.formats.trellis import Trellis, pack_trellises
from tf_actor.workers.kernels.interface import in_parts
from tf_actor.workers.selftest.checkpoints.trellis import inner_matrix, plain_matrix, random_trellis

RECORDED = json.loads((Path(__file__).parents[1] / "recorded" / "exl3.json").read_text())


def stored(bits, outputs=128, inputs=256, codebook="mul1"):
    return random_trellis(np.random.RandomState(bits), outputs, inputs, bits, codebook=codebook)


def as_trellis(matrix, codebook="mul1"):
    return Trellis(
        matrix["trellis"], matrix["suh"], matrix["svh"], codebook, (len(matrix["svh"]), len(matrix["suh"]))
    )


def packed(kernels, *matrices, codebook="mul1"):
    return pack_trellises([as_trellis(each, codebook) for each in matrices], kernels.device)


def product(kernels, x, weight):
    with guarded(kernels, len(x), weight.outputs) as out:
        kernels.run(lambda: kernels.linear(x, weight, out))
    return out


@pytest.mark.parametrize("bits", range(1, 9))
def test_the_reference_decodes_as_exllamav3_does(bits):
    matrix, recorded = stored(bits), RECORDED["by_bits"][str(bits)]
    assert (
        hashlib.sha256(inner_matrix(matrix["trellis"]).numpy().tobytes()).hexdigest()
        == recorded["inner_sha256"]
    )
    assert plain_matrix(matrix)[::31, ::67].flatten().tolist() == pytest.approx(recorded["plain"], abs=1e-6)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.cases_without_gpu(8)
def test_values(kernels, bits):
    matrix, x = stored(bits, 256, 128), activations(kernels, 3, 128)
    assert_close(
        kernels, product(kernels, x, packed(kernels, matrix)), x.cpu().double() @ plain_matrix(matrix).T
    )


def test_bits_depend_on_the_row_alone(configurations, kernels):
    weight, x = (
        packed(kernels, stored(3, inputs=640)),
        activations(kernels, affordable(kernels, 230, 66), 640),
    )
    whole = product(kernels, x, weight)
    for each in configurations:
        for size in affordable(kernels, (1, 2, 13, 100), (2,)):
            rows = torch.randperm(len(x))[:size]
            assert_same_bits(product(each, x[rows], weight), whole[rows])


def test_each_expert_has_its_own_bits_and_scales(kernels):
    matrices, count = [stored(bits, 128, 128) for bits in (2, 5, 3)], affordable(kernels, 230, 9)
    weight, x = packed(kernels, *matrices), activations(kernels, count, 128)
    scores, batch = torch.randn(count, 3).to(kernels.device), rows_of_one_prompt(kernels, count)

    def calls():
        routing = kernels.route(scores, 2, batch)
        kernels.linear(x, weight, products, routing=routing)
        kernels.combine(products, routing, out)

    with guarded(kernels, 2 * count, 128) as products, guarded(kernels, count, 128) as out:
        kernels.run(calls)
    shares = scores.cpu().scatter(1, scores.cpu().argmin(1, keepdim=True), -torch.inf).softmax(1)
    each = torch.stack([x.cpu().double() @ plain_matrix(matrix).T for matrix in matrices], 1)
    assert_close(kernels, out, (each * shares[..., None]).sum(1))


def test_each_part_has_the_bits_of_its_own_product(configurations, kernels):
    matrices, x = [stored(bits, 128, 640) for bits in (2, 3)], activations(kernels, 3, 2 * 640)
    apart = [
        product(kernels, own, packed(kernels, matrix))
        for own, matrix in zip(x.chunk(2, 1), matrices, strict=True)
    ]
    for each in configurations:
        with guarded(each, 3, 2 * 128) as out:
            each.run(partial(each.linear, in_parts(x, 2), packed(each, *matrices), in_parts(out, 2)))
        assert_same_bits(out, torch.cat(apart, 1))


@pytest.mark.parametrize("kept", [slice(0, 200), slice(100, 140), slice(130, 384)], ids=str)
def test_any_outputs_of_a_padded_matrix_have_the_bits_of_the_whole(configurations, kernels, kept):
    matrix, x, bias = stored(3, 384, 640), activations(kernels, 3, 600), torch.randn(384)
    padded = replace(as_trellis(matrix), shape=(384, 600))
    whole = product(kernels, x, pack_trellises([padded], kernels.device, [bias]))
    assert_close(kernels, whole, x.cpu().double() @ plain_matrix(matrix)[:, :600].T + bias)
    for each in configurations:
        assert_same_bits(
            product(each, x, pack_trellises([padded[kept]], kernels.device, [bias[kept]])), whole[:, kept]
        )


@pytest.mark.parametrize("codebook", ["3inst", "mcg", "mul1"])
def test_weights_are_exactly_the_codebooks_values(kernels, codebook):
    """The tolerance of a product would hide an error in a weight's last place."""
    matrix = stored(4, 128, 128) | {name: torch.ones(128).half() for name in ("suh", "svh")}
    hadamard = torch.tensor(
        [[(-1.0) ** (a & b).bit_count() for a in range(128)] for b in range(128)]
    ).double()
    x, out = (
        hadamard[:16].to(kernels.device, kernels.activation_dtype),
        torch.empty(16, 128, device=kernels.device),
    )
    weight = packed(kernels, matrix, codebook=codebook)
    kernels.run(lambda: kernels.linear(x, weight, out))
    rotated_input = torch.tensor(128**0.5).to(
        torch.float32 if kernels.activation_dtype == torch.float32 else torch.half
    )
    decoded = out.cpu().double() @ hadamard / 128**0.5 / rotated_input
    assert (decoded - inner_matrix(matrix["trellis"], codebook)[:16]).abs().max() < 1e-5
