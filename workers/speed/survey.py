"""Timing the products of every format beside cuBLAS in bfloat16, and paged attention beside PyTorch's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tf_actor.protocol.families.formats import Exl3, Format, Fp8, Grouped, Int4, Int8, Mxfp4, Nvfp4, Plain
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import pages_for
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.formats.registry import record_of
from tf_actor.workers.formats.trellis import Trellis, pack_trellises
from tf_actor.workers.kernels.interface import AnyWeight, Heads, Kernels, PagedCache, Routing
from tf_actor.workers.noise import Noise
from tf_actor.workers.speed.sizes import Product, Sizes
from tf_actor.workers.speed.stopwatch import Bandwidth, Stopwatch, Timing

HEADING = f"{'':52} {'ours':>13} {'PyTorch':>13} {'speed':>8} {'of peak':>8}"
_FORMATS: dict[str, Format] = {
    "bf16": Plain(),
    "int8": Int8(),
    "int4": Int4(),
    "AWQ": Grouped("awq", 4, 128, symmetric=False),
    "GPTQ8": Grouped("gptq", 8, 128),
    "NVFP4": Nvfp4(),
    "FP8": Fp8((128, 128)),
    "MXFP4": Mxfp4(),
    "EXL3": Exl3(3),
}


def time_kernels(stopwatch: Stopwatch, sizes: Sizes) -> Iterator[Timing]:
    """Each comes as soon as it is measured, so that a run that is cut short still tells something."""
    for product in sizes.products:
        yield from time_product(stopwatch, product, sizes.rows)
    for rows, context in sizes.attention:
        yield time_attention(stopwatch, sizes.heads, rows, context)
        yield time_attention(stopwatch, replace(sizes.heads, is_fp8=True), rows, context)


def describe_timing(timing: Timing, bandwidth: Bandwidth) -> str:
    """Return a line to go under `HEADING`."""
    times = " ".join(f"{1e6 * seconds:10.1f} us" for seconds in (timing.seconds, timing.torch_seconds))
    speedup, bytes_per_second = timing.torch_seconds / timing.seconds, timing.bytes_read / timing.seconds
    return f"{timing.name:52} {times} {speedup:7.2f}x {bytes_per_second / bandwidth.peak:8.0%}"


def time_product(stopwatch: Stopwatch, product: Product, row_counts: Sequence[int]) -> Iterator[Timing]:
    """Experts are chosen at random, and choosing is not timed.

    cuBLAS gets as many experts as were chosen, with the pairs spread evenly over them, as one batched product.
    """
    kernels, noise = stopwatch.kernels, Noise(stopwatch.kernels.device)
    random = partial(noise.uniform, spread=1, dtype=kernels.activation_dtype)
    weight, expert_bytes = random_weight(kernels, noise, product)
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


def random_weight(kernels: Kernels, noise: Noise, product: Product) -> tuple[AnyWeight, int]:
    """Return the weight, and the bytes that each expert is stored in."""
    outputs, inputs, experts = product.outputs, product.inputs, product.experts
    random, spread = partial(record_of(_FORMATS[product.format]).random, noise), inputs**-0.5
    if product.format == "EXL3":
        made = (random(f"expert {number}", outputs, inputs, spread) for number in range(experts))
        weight = pack_trellises([each for each in made if isinstance(each, Trellis)], kernels.device)
        return weight, weight.words.nbytes // experts
    matrix = random("matrix", experts * outputs, inputs, spread)
    assert not isinstance(matrix, Trellis)
    size = (
        matrix.nbytes
        if isinstance(matrix, Tensor)
        else sum(each.nbytes for each in matrix.by_output.values())
    )
    return replace(kernels.pack(matrix), outputs=outputs, experts=experts), size // experts


def time_attention(stopwatch: Stopwatch, heads: Heads, rows: int, context: int) -> Timing:
    """PyTorch has less to do: its keys lie in one piece, and it neither rotates nor stores any.

    Deep in a context it goes without a mask, which would hide under 1% of the keys.
    """
    kernels, pages = stopwatch.kernels, pages_for(context)
    random = partial(Noise(kernels.device).uniform, spread=1, dtype=kernels.activation_dtype)
    table = torch.randperm(pages, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    held, scales = kernels.make_pages(pages, 1, heads), torch.ones(heads.keys, 2, device=kernels.device)
    held = held.normal_() if held.is_floating_point() else held.random_(-120, 120)
    cache = PagedCache(held, table[None].to(kernels.device), scales if heads.is_fp8 else None)
    batch = BatchBuffers(kernels, rows).describe([Rows(0, context - rows, rows, False)], sampling=False)
    qkv = random("qkv", rows, (heads.queries + 2 * heads.keys) * heads.width)
    rotary = random("rotary", context, heads.width).float()
    out = qkv.new_empty(rows, heads.queries * heads.width)
    queries = random("queries", 1, heads.queries, rows, heads.width)
    keys, values = (random(name, 1, heads.keys, context, heads.width) for name in ("keys", "values"))
    return stopwatch.compare(
        f"attention to {context} {'FP8 ' * heads.is_fp8}keys, rows: {rows}",
        partial(kernels.attention, qkv, heads, rotary, cache, 0, batch, out),
        partial(
            scaled_dot_product_attention, queries, keys, values, is_causal=rows == context, enable_gqa=True
        ),
        (keys.nbytes + values.nbytes) // (1 + heads.is_fp8),
    )
