"""DeepSeek's kernels against float64 torch, and each row's bits alone against those in a batch."""

from dataclasses import replace

import pytest
import torch

from tests.workers.kernels.harness import (
    activations,
    affordable,
    assert_close,
    assert_same_bits,
    batch_of,
    guarded,
)
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.workers.kernels.deepseek import DeepSeekKernels, Picks, Rounding, Shelf, Steering, Weighing
from tf_actor.workers.kernels.interface import Clamp, in_parts

WIDTH, LENGTH = 64, 300
POSITIONS = [0, 1, 3, 7, 31, 32, 95, 255, 299]


def invariant(configurations, compute, count):
    """`compute(kernels, rows)` for all rows, once some of them have given the same bits apart."""
    whole = compute(configurations[0], list(range(count)))
    for kernels, rows in zip(configurations[::-1], ([count - 1], [count - 2, 0, 2], [1]), strict=False):
        assert_same_bits(compute(kernels, rows), whole[rows])
    return whole


def at(kernels, rows):
    return batch_of(kernels, [Rows(0, POSITIONS[row], 1, False) for row in rows])


def exact(tensor):
    return tensor.cpu().double()


def floats(kernels, *shape):
    return torch.randn(shape).to(kernels.device)


def shelve(kernels, x, ratio, *turning):
    """A row for each position, stored in scattered pages of NaN."""
    count = pages_for(LENGTH)
    pages = torch.full((count, -(-PAGE_TOKENS // ratio), x.shape[1]), torch.nan, dtype=x.dtype)
    shelf = Shelf(
        pages.to(kernels.device), torch.randperm(count)[None].to(kernels.device, torch.int32), ratio
    )
    ends = [Rows(0, position, 1, False) for position in sorted({0, *range(ratio - 1, LENGTH, ratio)})]
    batch, rows = batch_of(kernels, ends), x[[each.start for each in ends]]
    kernels.run(lambda: DeepSeekKernels.of(kernels).store(rows, shelf, batch, *turning))
    return shelf


def test_residuals_are_weighed_collapsed_and_expanded(configurations, kernels):
    residuals, update = activations(kernels, 5, 4 * 70), activations(kernels, 5, 2 * 70)
    products, gain = floats(kernels, 5, 8 * 24) / 2, floats(kernels, 70)
    scales, biases = floats(kernels, 2, 24)

    def compute(kernels, rows):
        own, mix, added = residuals[rows], floats(kernels, len(rows), 24), in_parts(update[rows], 2)
        weighing = Weighing(products[rows], scales, biases, rounds=3, eps=0.01, mix=mix)
        last = torch.tensor([len(rows) - 1], dtype=torch.int32, device=kernels.device)
        with guarded(kernels, len(rows), 70) as entered, guarded(kernels, 1, 70) as picked:
            kernels.run(lambda: DeepSeekKernels.of(kernels).enter(own, weighing, mix, gain, 0.1, entered))
            kernels.run(lambda: DeepSeekKernels.of(kernels).enter(own, None, mix, gain, 0.1, picked, last))
            kernels.run(lambda: DeepSeekKernels.of(kernels).expand(added, mix, own))
        assert_close(kernels, picked, exact(entered[-1:]))
        return torch.cat([entered, own], 1)

    size = (exact(residuals).square().mean(1, keepdim=True) + 0.1).sqrt()
    logits = exact(products).view(5, 8, 24).sum(1) / size * exact(scales) + exact(biases)
    matrix, four = logits[:, 8:].view(5, 4, 4).softmax(2) + 0.01, exact(residuals).reshape(5, 4, 70)
    for axis in 1, 2, 1, 2, 1:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + 0.01)
    entered = torch.rms_norm(((logits[:, :4, None].sigmoid() + 0.01) * four).sum(1), (70,), exact(gain), 0.1)
    expanded = (
        2 * logits[:, 4:8, None].sigmoid() * exact(update).reshape(5, 2, 70).sum(1, True) + matrix.mT @ four
    )
    assert_close(kernels, invariant(configurations, compute, 5), torch.cat([entered, expanded.flatten(1)], 1))


def test_recall_gates_a_value_by_each_residuals_match(configurations, kernels):
    residuals, found, weights = (
        activations(kernels, 5, 4 * 70),
        activations(kernels, 5, 5 * 70),
        floats(kernels, 4, 70),
    )

    def compute(kernels, rows):
        own, recalled = residuals[rows], found[rows]
        kernels.run(lambda: DeepSeekKernels.of(kernels).recall(recalled, weights, 0.1, own))
        return own

    four, (keys, value) = exact(residuals).reshape(5, 4, 70), exact(found).reshape(5, 5, 70).split([4, 1], 1)
    query, key = (torch.rms_norm(each, (70,), eps=0.1) for each in (four, keys))
    match = (query * key * exact(weights)).sum(2, keepdim=True) / 70**0.5
    expected = four + (match.sign() * match.abs().sqrt()).sigmoid() * value
    assert_close(kernels, invariant(configurations, compute, 5), expected.flatten(1))


def turned(kernels, x, rotary, rows, rounding):
    own, batch = x[rows], at(kernels, rows)
    kernels.run(lambda: DeepSeekKernels.of(kernels).turn(own, WIDTH, rotary, batch, rounding))
    return own


def random_angles(kernels):
    """For each position, and as a rotary table."""
    angles = torch.rand(LENGTH, 8) * 7
    return angles, torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)


def exactly_turned(x, angles):
    pairs = torch.view_as_complex(exact(x).reshape(len(x), -1, WIDTH // 2, 2).clone())
    pairs[..., -8:] *= torch.exp(1j * angles[:, None])
    return torch.view_as_real(pairs).flatten(1)


def test_the_end_of_each_head_turns(configurations, kernels):
    x, (angles, rotary) = activations(kernels, len(POSITIONS), 3 * WIDTH), random_angles(kernels)
    actual = invariant(
        configurations, lambda each, rows: turned(each, x, rotary, rows, Rounding.NONE), len(x)
    )
    assert_close(kernels, actual, exactly_turned(x, angles[POSITIONS]))


@pytest.mark.parametrize("rounding", [Rounding.NONE, Rounding.NVFP4])
def test_a_stored_row_is_turned_as_its_groups_first_would_be(kernels, rounding):
    x, (_, rotary) = activations(kernels, LENGTH, WIDTH), random_angles(kernels)
    shelf, firsts = shelve(kernels, x, 4, rotary, rounding), range(0, LENGTH, 4)
    expected, batch = x[3::4].clone(), batch_of(kernels, [Rows(0, first, 1, False) for first in firsts])
    kernels.run(lambda: DeepSeekKernels.of(kernels).turn(expected, WIDTH, rotary, batch, rounding))
    assert_same_bits(shelf.rows[shelf.table[0].long()].flatten(0, 1)[: len(firsts)], expected)


def _fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _fp4(values):
    grid = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])  # the even codes first, which win ties
    return grid[(values.abs()[..., None] - grid).abs().argmin(-1)] * values.sign()


ROUNDINGS = {
    Rounding.FP8: (32, lambda top: (top.clamp(min=1e-4) / 448).log2().ceil().exp2(), _fp8),
    Rounding.MXFP4: (32, lambda top: (top.clamp(min=1e-30) / 6).log2().ceil().exp2(), _fp4),
    Rounding.NVFP4: (16, lambda top: _fp8(top.clamp(min=6 / 512) / 6), _fp4),
}


@pytest.mark.parametrize("rounding", ROUNDINGS, ids=lambda each: each.name)
def test_rounding_gives_exactly_the_formats_values(kernels, rounding):
    x = activations(kernels, len(POSITIONS), 4 * WIDTH)
    x[0], x[1], x[2] = 0, (x[1] * 4).round() / 4, x[2] * 900  # nothing, ties, and large values
    unturned = torch.tensor([1.0, 0.0], device=kernels.device).repeat(LENGTH, 1)
    size, scale_for, nearest = ROUNDINGS[rounding]
    blocks = x.cpu().float().reshape(-1, size)
    scales = scale_for(blocks.abs().amax(1, keepdim=True))
    expected = (nearest(blocks / scales) * scales).view(x.shape).to(x.dtype)
    assert torch.equal(turned(kernels, x, unturned, list(range(len(x))), rounding).cpu(), expected)


@pytest.mark.parametrize(("ratio", "groups"), [(2, 1), (128, 1), (4, 2)])
def test_a_group_is_pooled_by_its_gates(configurations, kernels, ratio, groups):
    pending = floats(kernels, LENGTH, 2 * groups * WIDTH)
    shelf, bias = shelve(kernels, pending, 1), floats(kernels, ratio, groups * WIDTH) if ratio > 2 else None

    def compute(kernels, rows):
        batch = at(kernels, rows)
        with guarded(kernels, len(rows), WIDTH) as out:
            kernels.run(lambda: DeepSeekKernels.of(kernels).pool(shelf, bias, ratio, batch, out))
        return out

    def pooled(end):
        if end % ratio:
            return torch.zeros(WIDTH)
        both = exact(pending).view(LENGTH, 2, groups, WIDTH).clone()
        if bias is not None:
            both[:, 1] += exact(bias).view(ratio, groups, WIDTH)[torch.arange(LENGTH) % ratio]
        before = both[max(0, end - groups * ratio) : end - ratio, :, 0]
        values, gates = torch.cat([before, both[end - ratio : end, :, -1]]).unbind(1)
        return (values * gates.softmax(0)).sum(0)

    expected = torch.stack([pooled(position + 1).double() for position in POSITIONS])
    assert_close(kernels, invariant(configurations, compute, len(POSITIONS)), expected)


def best(scores, count):
    return sorted(sorted(range(len(scores)), key=lambda index: -scores[index])[:count])


def _expected_picks(scores):
    """Seven of all, three blocks of four with the newest, and seven within those."""
    tops = [max(scores[first : first + 4]) for first in range(0, len(scores), 4)]
    blocks = best([*tops[:-1], float("inf")], 3) if tops else []
    inside = [entry for entry in range(len(scores)) if entry // 4 in blocks]
    confined = [inside[place] for place in best([scores[entry] for entry in inside], 7)]
    return [best(scores, 7), blocks, confined]


@pytest.mark.parametrize("ratio", [1, 2])
def test_the_best_entries_are_picked_with_ties_going_to_the_earliest(configurations, ratio):
    """Small whole numbers make every score exact, and many equal."""
    first, count = configurations[0], len(POSITIONS)
    keys, queries = (activations(first, *shape).sign() for shape in ((LENGTH, 32), (count, 3 * 32)))
    weights, shelf, batch = (
        floats(first, count, 3).sign(),
        shelve(first, keys, ratio),
        at(first, range(count)),
    )
    products = exact(queries).view(count, 3, 32) @ exact(keys)[ratio - 1 :: ratio].T
    scores = (products.relu() * exact(weights)[..., None]).sum(1).tolist()
    expected = [
        _expected_picks(row[: (end + 1) // ratio]) for row, end in zip(scores, POSITIONS, strict=True)
    ]
    for kernels in affordable(first, configurations, configurations[:1]):
        found = _picked(kernels, queries, weights, shelf, batch)
        for row, wanted in enumerate(expected):
            assert [
                picks.indexes[row, : len(each)].tolist() for picks, each in zip(found, wanted, strict=True)
            ] == wanted


@pytest.mark.parametrize("order", ["random", "rising", "one column", "equal"])
def test_a_long_rows_picks_are_the_best_however_its_scores_lie(kernels, order):
    length = 3 * 4096 + 5
    scores = {
        "random": torch.randn(length).mul(50).round(),
        "rising": torch.arange(length) - 12_000.0,
        "one column": torch.randn(length) + 100 * (torch.arange(length) % 4096 < 8),
        "equal": torch.zeros(length),
    }[order]
    picks = Picks(torch.full((1, 9), -1, dtype=torch.int32, device=kernels.device))
    batch, row = batch_of(kernels, [Rows(0, length - 1, 1, False)]), scores[None].to(kernels.device)
    kernels.run(lambda: DeepSeekKernels.of(kernels).pick(row, 1, None, batch, picks, newest=False))
    assert picks.indexes[0].tolist() == best(scores.tolist(), 9)


def _picked(kernels, queries, weights, shelf, batch):
    own, scores = DeepSeekKernels.of(kernels), floats(kernels, batch.rows, LENGTH) + 1e6
    among_all, blocks, confined = found = [
        Picks(torch.full((batch.rows, most), -1, dtype=torch.int32, device=kernels.device), block)
        for most, block in ((7, 1), (3, 4), (7, 1))
    ]

    def calls():
        own.score(queries, weights, shelf, None, batch, scores)
        own.pick(scores, shelf.ratio, None, batch, among_all, newest=False)
        own.pick(scores, shelf.ratio, None, batch, blocks, newest=True)
        own.score(queries, weights, shelf, blocks, batch, scores)
        own.pick(scores, shelf.ratio, blocks, batch, confined, newest=False)

    kernels.run(calls)
    return found


def test_scores_have_the_same_bits_in_any_batch(configurations, kernels):
    count = len(POSITIONS)
    queries, weights = activations(kernels, count, 5 * 32), floats(kernels, count, 5)
    shelf = shelve(kernels, activations(kernels, LENGTH, 32), 2)

    def compute(kernels, rows):
        out = torch.zeros(len(rows), LENGTH, device=kernels.device)
        own, scales, batch = queries[rows], weights[rows], at(kernels, rows)
        kernels.run(lambda: DeepSeekKernels.of(kernels).score(own, scales, shelf, None, batch, out))
        return out

    assert not invariant(configurations, compute, count)[:, LENGTH // 2 :].any()


@pytest.mark.parametrize("seen", ["no entries", "all entries", "picked entries"])
def test_attention_to_the_window_and_entries(configurations, kernels, seen):
    count, window, ratio = len(POSITIONS), 40, 4
    latents, entries = (activations(kernels, LENGTH, WIDTH) for _ in range(2))
    queries, sinks = activations(kernels, count, 3 * WIDTH), floats(kernels, 3) + 2
    recent, older = (
        shelve(kernels, latents, 1),
        shelve(kernels, entries, ratio) if seen != "no entries" else None,
    )
    most = {"no entries": 0, "all entries": LENGTH, "picked entries": 35}[seen]
    chosen = [torch.randperm((end + 1) // ratio)[:most].sort().values for end in POSITIONS]
    indexes = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=10**6)

    angles, rotary = random_angles(kernels)
    turned_queries = exactly_turned(queries, angles[POSITIONS])

    def compute(kernels, rows):
        own, batch = queries[rows], at(kernels, rows)
        picks = Picks(indexes[rows].to(kernels.device, torch.int32)) if seen == "picked entries" else None
        kernels.run(
            lambda: DeepSeekKernels.of(kernels).attend(
                own, rotary, sinks, recent, window, older, picks, batch
            )
        )
        return own

    def attended(row, end):
        keys = torch.cat(
            [exact(latents)[max(0, end - window) : end], exact(entries)[ratio - 1 :: ratio][chosen[row]]]
        )
        scores = torch.cat(
            [turned_queries[row].view(3, WIDTH) @ keys.T / WIDTH**0.5, exact(sinks)[:, None]], 1
        )
        return (scores.softmax(1)[:, :-1] @ keys).flatten()

    expected = torch.stack([attended(row, position + 1) for row, position in enumerate(POSITIONS)])
    assert_close(
        kernels, invariant(configurations, compute, count), exactly_turned(expected, -angles[POSITIONS])
    )


@pytest.mark.parametrize(("by_token", "shared"), [(False, False), (False, True), (True, True)])
def test_experts_are_steered_gated_and_weighted(configurations, kernels, by_token, shared):
    count, tokens = len(POSITIONS), torch.randint(20, (1, LENGTH), dtype=torch.int32, device=kernels.device)
    x, scores, bias = activations(kernels, count, 140) * 2, floats(kernels, count, 5) * 3, floats(kernels, 5)
    table = torch.rand(20, 5).argsort()[:, :2].to(kernels.device, torch.int32).contiguous()
    steering = Steering(2, 1.5, by_token=table) if by_token else Steering(2, 1.5, bias=bias)

    def compute(kernels, rows):
        own, own_scores, batch, routings = x[rows], scores[rows], at(kernels, rows), []

        def calls():
            routings.append(
                DeepSeekKernels.of(kernels).route(
                    own_scores, replace(steering, has_shared=shared), tokens, batch
                )
            )
            kernels.gate(own[:, :70], own[:, 70:], Clamp(1, 1.5, 0), out)

        with guarded(kernels, len(rows), 70) as out:
            kernels.run(calls)
        [routing] = routings
        experts = routing.blocks[:, 2].repeat_interleave(routing.blocks[:, 1])[routing.places.long()]
        return torch.cat([experts, routing.weights, out.float()], 1)

    roots = torch.nn.functional.softplus(exact(scores)).sqrt()
    choices = table[tokens[0, POSITIONS]].cpu().long() if by_token else (roots + exact(bias)).topk(2).indices
    weights, (gate, up), ones = roots.gather(1, choices), exact(x).chunk(2, 1), torch.ones(count, int(shared))
    activated = torch.nn.functional.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)
    expected = torch.cat(
        [choices, 5 * ones, 1.5 * weights / weights.sum(1, keepdim=True), ones, activated], 1
    )
    assert_close(kernels, invariant(configurations, compute, count), expected)
