"""Timing a matrix product in one of the stored formats, beside cuBLAS in bfloat16."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import Exl3, Format, Fp8, Int8, Mxfp4, Plain
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.formats.registry import record_of
from tf_actor.workers.formats.trellis import Trellis, pack_trellises
from tf_actor.workers.kernels.interface import AnyWeight, Kernels, Routing
from tf_actor.workers.noise import Noise
from tf_actor.workers.speed.sizes import Product
from tf_actor.workers.speed.stopwatch import Stopwatch, Timing

_FORMATS: dict[str, Format] = {
    "bf16": Plain(),
    "int8": Int8(),
    "FP8": Fp8((128, 128)),
    "MXFP4": Mxfp4(),
    "EXL3": Exl3(3),
}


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
        ours = partial(kernels.linear, x, weight, out, routing=routing)
        yield stopwatch.compare(f"{product}, rows: {rows}", ours, theirs, used * expert_bytes)


def _route(kernels: Kernels, noise: Noise, product: Product, rows: int) -> tuple[Routing | None, int]:
    """Return the routing, and how many experts it uses."""
    if product.experts == 1:
        return None, 1
    scores = noise.octets("scores", rows, product.experts * 4).view(torch.int32).float() / 2**31
    batch = BatchBuffers(kernels, rows).describe([Rows(0, 0, rows, False)], sampling=False)
    routings: list[Routing] = []
    kernels.run(lambda: routings.append(kernels.route(scores, product.chosen, batch)))
    return routings[0], len(set(scores.topk(product.chosen).indices.flatten().tolist()))


def _random_weight(kernels: Kernels, noise: Noise, product: Product) -> tuple[AnyWeight, int]:
    """Return the weight, and the bytes that each expert is stored in."""
    outputs, inputs, experts = product.outputs, product.inputs, product.experts
    random, spread = partial(record_of(_FORMATS[product.format]).random, noise), inputs**-0.5
    if product.format == "EXL3":
        made = (random(f"expert {number}", outputs, inputs, spread) for number in range(experts))
        weight = pack_trellises([each for each in made if isinstance(each, Trellis)], kernels.device)
        return weight, weight.words.nbytes // experts
    matrix = random("matrix", experts * outputs, inputs, spread)
    assert not isinstance(matrix, Trellis)
    size = matrix.nbytes if isinstance(matrix, Tensor) else matrix.codes.nbytes + matrix.scales.nbytes
    return replace(kernels.pack(matrix), outputs=outputs, experts=experts), size // experts
