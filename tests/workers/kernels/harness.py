"""Calls each kernel through the interface alone. Every output sits inside a guard that must stay intact."""

from contextlib import contextmanager
from itertools import takewhile

import torch

from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Open, Rows
from tf_actor.protocol.pages import PAGE_TOKENS, pack_tokens, pages_for
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.interface import CAUSAL, Heads, PagedCache
from tf_actor.workers.sampler import Sampler

STORAGES = [torch.bfloat16, torch.float16, torch.float32]
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
_GUARD, _MARGIN = -768.0, 40


def is_interpreted(kernels):
    return type(kernels.host).__name__ == "Interpreter"


def affordable(kernels, thorough, interpreted):
    return interpreted if is_interpreted(kernels) else thorough


def assert_close(kernels, actual, expected, at_least=0.0):
    tolerance = max(TOLERANCES[kernels.activation_dtype], at_least)
    torch.testing.assert_close(actual.cpu().double(), expected.cpu(), atol=tolerance, rtol=tolerance)


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    assert not actual.isnan().any()
    assert torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def activations(kernels, rows, width):
    """Random rows with NaN around them, which a read past a row's end would pick up."""
    room = torch.full((rows + 1, width + _MARGIN), torch.nan, dtype=kernels.activation_dtype)
    room[:rows, :width] = torch.randn(rows, width)
    return room.to(kernels.device)[:rows, :width]


def matrix(outputs, inputs, dtype):
    return (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)


@contextmanager
def guarded(kernels, rows, width):
    shape = rows + 2 * _MARGIN, width + 2 * _MARGIN
    room = torch.full(shape, _GUARD, dtype=kernels.activation_dtype, device=kernels.device)
    inside = slice(_MARGIN, -_MARGIN), slice(_MARGIN, -_MARGIN)
    yield room[inside]
    outside = room.clone()
    outside[inside] = _GUARD
    assert (outside == _GUARD).all(), "a kernel wrote outside its output"


def batch_of(kernels, groups):
    """The single rows that it starts with are decode rows."""
    riders = len(list(takewhile(lambda group: group.count == 1 and group.start, groups)))
    return BatchBuffers(kernels, sum(group.count for group in groups)).describe(groups, True, riders)


def rows_of_one_prompt(kernels, count):
    return batch_of(kernels, [Rows(0, 0, count, False)])


def embed(kernels, table, tokens, groups):
    batch, tokens = batch_of(kernels, groups), tokens.to(kernels.device, torch.int32)
    with guarded(kernels, batch.rows, table.inputs) as out:
        kernels.run(lambda: kernels.embed(table, tokens, batch, out))
    return out


def rms_norm(kernels, x, gain, eps, rows=None):
    picks = None if rows is None else torch.tensor(rows, dtype=torch.int32, device=kernels.device)
    gain = gain.to(kernels.device)
    with guarded(kernels, len(x if rows is None else rows), x.shape[1]) as out:
        kernels.run(lambda: kernels.rms_norm(x, gain, eps, out, picks))
    return out


def linear(kernels, x, weight, onto=None):
    with guarded(kernels, len(x), weight.outputs) as out:
        out[:] = torch.nan if onto is None else onto
        kernels.run(lambda: kernels.linear(x, weight, out, add=onto is not None))
    return out


class Sequences:
    """Random queries, keys and values for a few slots, and the rotary table to go with them."""

    def __init__(self, kernels, heads: Heads, lengths, sight=CAUSAL):
        self.heads, self.lengths, self.sight = heads, lengths, sight
        self.qkv = [activations(kernels, n, (heads.queries + 2 * heads.keys) * heads.width) for n in lengths]
        angles = torch.rand(max(lengths), heads.width // 2, dtype=torch.float64) * 7
        self.scales = (torch.rand(heads.keys, 2) / 20 + 0.005).to(kernels.device) if heads.is_fp8 else None
        self.rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device, torch.float32)

    def whole(self):
        return [[Rows(slot, 0, length, False)] for slot, length in enumerate(self.lengths)]

    def empty_cache(self, kernels, scattered=False):
        """Two layers of NaN. One page is spare, and the table's unused entries point to it."""
        needed = [pages_for(length) for length in self.lengths]
        order = torch.randperm(sum(needed) + 1) if scattered else torch.arange(sum(needed) + 1)
        table = torch.full((len(needed), max(needed) + 256 // PAGE_TOKENS), order[-1], dtype=torch.int32)
        for slot, pages in enumerate(order[:-1].split(needed)):
            table[slot, : len(pages)] = pages
        pages = kernels.make_pages(len(order), 2, self.heads)
        pages.fill_(torch.nan if pages.is_floating_point() else 127)
        return PagedCache(pages, table.to(kernels.device), self.scales)

    def attend(self, kernels, tasks, cache=None, layer=1):
        """Run the tasks in turn. Returns every slot's rows, joined in the order of slots."""
        cache = cache or self.empty_cache(kernels)
        results = [[] for _ in self.lengths]
        for groups in tasks:
            out = self._attend_once(kernels, groups, cache, layer)
            for group, rows in zip(groups, out.split([group.count for group in groups]), strict=True):
                results[group.slot].append(rows)
        return torch.cat([rows for slot in results for rows in slot])

    def _attend_once(self, kernels, groups, cache, layer):
        qkv = torch.cat([self.qkv[group.slot][group.start : group.start + group.count] for group in groups])
        batch = batch_of(kernels, groups)
        with guarded(kernels, batch.rows, self.heads.queries * self.heads.width) as out:
            kernels.run(
                lambda: kernels.attention(qkv, self.heads, self.rotary, cache, layer, batch, out, self.sight)
            )
        return out


class Drawer:
    """One slot for each of `samplings`, all with the same tokens so far."""

    def __init__(self, kernels, vocabulary, samplings: list[Sampling], prompt=(0,), generated=()):
        self._kernels, self.position = kernels, len(prompt) + len(generated) - 1
        self.sampler = Sampler(kernels, len(samplings), self.position + 1024, vocabulary)
        self._slots = range(len(samplings))
        for slot, sampling in enumerate(samplings):
            self.sampler.open(Open(slot, pack_tokens([*prompt, *generated]), len(prompt), sampling))

    def draw(self, logits, slots=None):
        """`logits` is one row for every slot, or a row for each."""
        kernels, slots = self._kernels, slots or self._slots
        room = torch.full((len(slots), logits.shape[-1] + _MARGIN), 1e30, device=kernels.device)
        rows = room[:, :-_MARGIN].copy_(logits)
        batch = batch_of(kernels, groups := [Rows(slot, self.position, 1, True) for slot in slots])
        self.sampler.count_certain_tokens(groups)
        kernels.run(lambda: self.sampler.draw(rows, batch))
        self.position += 1
        start, read = kernels.host.mark(), self.sampler.fetch(slots)
        kernels.host.mark().seconds_since(start)  # waits for the device
        return read()
