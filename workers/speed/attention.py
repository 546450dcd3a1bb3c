"""Timing paged attention beside PyTorch's."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import pages_for
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.interface import Heads, PagedCache
from tf_actor.workers.noise import Noise
from tf_actor.workers.speed.stopwatch import Stopwatch, Timing


def time_attention(stopwatch: Stopwatch, heads: Heads, rows: int, context: int) -> Timing:
    """PyTorch has less to do: its keys lie in one piece, and it neither rotates nor stores any.

    Deep in a context it goes without a mask, which would hide under 1% of the keys.
    """
    kernels, pages = stopwatch.kernels, pages_for(context)
    random = partial(Noise(kernels.device).uniform, spread=1, dtype=kernels.activation_dtype)
    table = torch.randperm(pages, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    cache = PagedCache(kernels.make_pages(pages, 1, heads).normal_(), table[None].to(kernels.device))
    batch = BatchBuffers(kernels, rows).describe([Rows(0, context - rows, rows, False)], sampling=False)
    qkv = random("qkv", rows, (heads.queries + 2 * heads.keys) * heads.width)
    rotary = random("rotary", context, heads.width).float()
    out = qkv.new_empty(rows, heads.queries * heads.width)
    queries = random("queries", 1, heads.queries, rows, heads.width)
    keys, values = (random(name, 1, heads.keys, context, heads.width) for name in ("keys", "values"))
    return stopwatch.compare(
        f"attention to {context} keys, rows: {rows}",
        partial(kernels.attention, qkv, heads, rotary, cache, 0, batch, out),
        partial(
            scaled_dot_product_attention, queries, keys, values, is_causal=rows == context, enable_gqa=True
        ),
        keys.nbytes + values.nbytes,
    )
