"""Timing a matrix product in one of the stored formats, beside cuBLAS in bfloat16."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.dummy.matrices import random_fp8, random_mxfp4, random_trellis
from tf_actor.workers.dummy.noise import Noise
from tf_actor.workers.formats.exl3 import TrellisWeight, pack_trellises
from tf_actor.workers.formats.quantised import Matrix, to_int8
from tf_actor.workers.kernels.interface import Kernels, Routing, Weight
from tf_actor.workers.speed.sizes import Product
from tf_actor.workers.speed.stopwatch import Stopwatch, Timing

_FP8_GROUP, _TRELLIS_BITS = 128, 3


def time_product(stopwatch: Stopwatch, product: Product, row_counts: Sequence[int]) -> Iterator[Timing]:
    """Experts are chosen at random, and choosing is not timed.

    cuBLAS gets as many experts as were chosen, with the pairs spread evenly over them, as one batched product.
    """
    kernels, noise = stopwatch.kernels, Noise(stopwatch.kernels.device)
    random = partial(noise.uniform, spread=1, dtype=kernels.activation_dtype)
    weight, expert_bytes = _random_weight(kernels, noise, product)
    plain = random("plain", product.experts, product.outputs, product.inputs)
    for rows in row_counts:
        x, (routing, used) = random("x", rows, product.inputs), _route(kernels, noise, product, rows)
        out = x.new_empty(routing.places.numel() if routing else rows, product.outputs)
        even = random("even", used, max(1, round(len(out) / used)), product.inputs)
        theirs = partial(torch.bmm, even, plain[:used].mT) if routing else partial(torch.mm, x, plain[0].T)
        ours = partial(_multiply, kernels, x, weight, out, routing)
        yield stopwatch.compare(f"{product}, rows: {rows}", ours, theirs, used * expert_bytes)


def _multiply(
    kernels: Kernels, x: Tensor, weight: Weight | TrellisWeight, out: Tensor, routing: Routing | None
) -> None:
    if isinstance(weight, TrellisWeight):
        kernels.deepseek.linear(x, weight, out, routing)
    else:
        kernels.linear(x, weight, out, routing=routing)


def _route(kernels: Kernels, noise: Noise, product: Product, rows: int) -> tuple[Routing | None, int]:
    """Also how many experts are used."""
    if product.experts == 1:
        return None, 1
    scores = noise.octets("scores", rows, product.experts * 4).view(torch.int32).float() / 2**31
    batch = BatchBuffers(kernels, rows).describe([Rows(0, 0, rows, False)], sampling=False)
    routings: list[Routing] = []
    kernels.run(lambda: routings.append(kernels.route(scores, product.chosen, batch)))
    return routings[0], len(set(scores.topk(product.chosen).indices.flatten().tolist()))


def _random_weight(kernels: Kernels, noise: Noise, product: Product) -> tuple[Weight | TrellisWeight, int]:
    """Also the bytes that each expert is stored in."""
    outputs, inputs, spread = product.outputs, product.inputs, product.inputs**-0.5
    if product.format == "EXL3":
        experts = [
            random_trellis(noise, f"expert {number}", outputs, inputs, spread, _TRELLIS_BITS)
            for number in range(product.experts)
        ]
        return pack_trellises(experts, kernels.device), experts[0].tiles.nbytes
    matrix = _random_matrix(noise, product, spread)
    size = matrix.nbytes if isinstance(matrix, Tensor) else matrix.codes.nbytes + matrix.scales.nbytes
    return replace(kernels.pack(matrix), outputs=outputs, experts=product.experts), size // product.experts


def _random_matrix(noise: Noise, product: Product, spread: float) -> Matrix:
    """Every expert's outputs, one after another."""
    shape = product.experts * product.outputs, product.inputs
    if product.format == "MXFP4":
        return random_mxfp4(noise, "matrix", *shape, spread)
    if product.format == "FP8":
        return random_fp8(noise, "matrix", *shape, spread, _FP8_GROUP)
    plain = noise.uniform("matrix", *shape, spread=spread)
    return to_int8(plain) if product.format == "int8" else plain
