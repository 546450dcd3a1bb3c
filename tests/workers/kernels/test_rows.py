"""The kernels that treat each row by itself: embed, rms_norm and linear."""

from dataclasses import replace
from enum import IntEnum

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import silu

from tests.workers.kernels.harness import (
    STORAGES,
    activations,
    affordable,
    assert_close,
    assert_same_bits,
    embed,
    guarded,
    linear,
    matrix,
    rms_norm,
)
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.formats import quantised
from tf_actor.workers.formats.plain import cut_inputs
from tf_actor.workers.formats.quantised import Encoding, Quantised, join_outputs, pad_rows
from tf_actor.workers.formats.rounding import to_int4, to_int8
from tf_actor.workers.kernels.interface import STACKED_ROW_UNIT, in_parts
from tf_actor.workers.selftest.checkpoints.quantisers import FP4_VALUES

storages = pytest.mark.parametrize("storage", STORAGES, ids=str)
matrix_storages = pytest.mark.parametrize(
    "storage", [*STORAGES, *Encoding], ids=lambda each: getattr(each, "name", str(each))
)
endings = pytest.mark.parametrize("ending", ["plain", "biased", "added", "biased and added", "gated"])


@storages
@pytest.mark.parametrize(("vocabulary", "width"), [(1, 1), (33, 17), (301, 96)])
def test_embed_copies_each_rows_token(configurations, storage, vocabulary, width):
    table = matrix(vocabulary, width, storage)
    tokens = torch.stack([torch.randperm(400) % vocabulary for _ in range(3)])
    first = affordable(configurations[0], 0, 380)
    groups = [Rows(2, first, 400 - first, False), Rows(0, 399, 1, False), Rows(1, 7, 33, False)]
    expected = table[torch.cat([tokens[2, first:], tokens[0, 399:], tokens[1, 7:40]])]
    for kernels in configurations:
        out = embed(kernels, kernels.pack(table), tokens, groups)
        assert_same_bits(out.cpu(), expected.to(kernels.activation_dtype))


@pytest.mark.parametrize("width", [1, 15, 16, 17, 100, 577, 4096])
@pytest.mark.parametrize("eps", [1e-6, 0.5])
def test_rms_norm_values(kernels, width, eps):
    x, gain = activations(kernels, 5, width), torch.randn(width)
    x[1] *= 1000
    x[2] = 0
    exact = x.cpu().double()
    expected = exact / (exact.square().mean(dim=1, keepdim=True) + eps).sqrt() * gain
    assert_close(kernels, rms_norm(kernels, x, gain, eps), expected)


def test_rms_norm_bits_depend_on_the_row_alone(configurations):
    x, gain = activations(configurations[0], 70, 203), torch.randn(203)
    whole = rms_norm(configurations[0], x, gain, 1e-5)
    for kernels in configurations:
        for rows in ([69], [3, 3, 0], torch.randperm(70).tolist()):
            assert_same_bits(rms_norm(kernels, x, gain, 1e-5, rows), whole[rows])
            assert_same_bits(rms_norm(kernels, x[rows], gain, 1e-5), whole[rows])


def stored_matrix(outputs, inputs, storage):
    """As `pack` takes it, and its exact values."""
    if storage in STORAGES:
        stored = matrix(outputs, inputs, storage)
        return stored, stored.double()
    if storage == Encoding.INT8:
        stored = to_int8(matrix(outputs, inputs, torch.float32))
        values, scales = stored.codes, stored.scales
    elif storage == Encoding.FP8:
        values = (torch.randn(outputs, inputs) * 50).to(torch.float8_e4m3fn)
        scales = torch.rand(outputs, -(-inputs // 128)) / 50 * inputs**-0.5
        stored = Quantised(values.view(torch.uint8), scales, 128, storage)
    elif storage in (Encoding.UINT4, Encoding.UINT8, Encoding.INT4):
        return _stored_integers(outputs, inputs, storage)
    elif storage == Encoding.NVFP4:
        nibbles, factors = torch.randint(16, (outputs, inputs)), torch.rand(outputs) / 500 * inputs**-0.5
        codes = torch.randint(127, (outputs, inputs // 16), dtype=torch.uint8)
        values, scales = FP4_VALUES[nibbles], codes.view(torch.float8_e4m3fn).double() * factors[:, None]
        stored = Quantised(_paired(nibbles), codes, 16, storage, factors=factors)
    else:
        nibbles, exponents = (
            torch.randint(16, (outputs, inputs)),
            torch.randint(119, 122, (outputs, inputs // 32)),
        )
        values, scales = FP4_VALUES[nibbles], 2.0 ** (exponents - 127)
        stored = Quantised(_paired(nibbles), exponents.byte(), 32, storage)
    return stored, values.double() * scales.double().repeat_interleave(stored.group, dim=1)[:, :inputs]


def _paired(nibbles):
    return (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).byte()


def _stored_integers(outputs, inputs, encoding):
    """The size decides the group, the type of the scales and whether there are zero points, so that tests meet all."""
    levels, is_own = 256 if encoding == Encoding.UINT8 else 16, encoding == Encoding.INT4
    group = 32 if is_own else (32, 64, 128, 192)[outputs % 4]
    shape = outputs, -(-inputs // group)
    codes, zeros = torch.randint(levels, (outputs, inputs)), torch.randint(levels, shape).byte()
    zeros = None if is_own or outputs % 5 == 0 else zeros
    scales = (torch.randn(shape) / levels * inputs**-0.5).to(
        torch.bfloat16 if is_own else STORAGES[outputs % 3]
    )
    groups = torch.arange(inputs) // group
    values = (codes - (levels // 2 if zeros is None else zeros[:, groups])) * scales[:, groups].double()
    return Quantised(_paired(codes) if levels == 16 else codes.byte(), scales, group, encoding, zeros), values


def as_multiplied(x, storage):
    """For our own int4, a CPU rounds each 32 inputs to 255 steps."""
    if storage != Encoding.INT4 or x.dtype != torch.float32:
        return x.cpu().double()
    peaks = torch.cat(
        [each.abs().amax(1, keepdim=True).expand_as(each) for each in x.split(32, dim=1)], dim=1
    )
    return (x.double() * (127 / peaks.double()).float()).round() * peaks / 127


def test_every_fp8_and_fp4_code_has_its_value(kernels):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    fp8 = Quantised(codes[:, None], torch.ones(254, 1), 64, Encoding.FP8)
    fp4 = Quantised(
        torch.arange(16).byte()[:, None].repeat(1, 16), torch.full((16, 1), 127).byte(), 32, Encoding.MXFP4
    )
    for stored, expected in (fp8, codes.view(torch.float8_e4m3fn).float()), (fp4, FP4_VALUES):
        x = torch.eye(1, stored.shape[1]).to(kernels.device, kernels.activation_dtype)
        assert torch.equal(linear(kernels, x, kernels.pack(stored))[0].float().cpu(), expected)


def test_int8_is_within_half_a_step_of_each_groups_own_range():
    values = matrix(1030, 150, torch.bfloat16) * torch.tensor([1e4] * 64 + [0.0] * 64 + [1e-4] * 22)
    stored = to_int8(values)
    for group, part in enumerate(values.split(64, dim=1)):
        restored = stored.codes[:, 64 * group : 64 * group + 64] * stored.scales[:, group, None]
        assert ((restored - part).abs() <= part.abs().amax(dim=1, keepdim=True) / 253).all()


class Product:
    def __init__(self, kernels, ending, storage, rows, outputs, inputs):
        inputs += -inputs % {Encoding.MXFP4: 32, Encoding.NVFP4: 16, Encoding.UINT4: 2, Encoding.INT4: 2}.get(
            storage, 1
        )
        self._storage = storage
        self.x = activations(kernels, rows, inputs)
        self.first, self._first_values = stored_matrix(outputs, inputs, storage)
        self.up, self._up_values = (
            stored_matrix(outputs, inputs, storage) if ending == "gated" else (None, None)
        )
        self.bias = torch.randn(outputs).bfloat16() if "biased" in ending else None
        self.onto = activations(kernels, rows, outputs) if "added" in ending else None

    def computed(self, kernels, rows=slice(None)):
        gated = self.up is not None
        weight = kernels.pack_gated(self.first, self.up) if gated else kernels.pack(self.first, self.bias)
        return linear(kernels, self.x[rows], weight, None if self.onto is None else self.onto[rows])

    def exact(self):
        x = as_multiplied(self.x, self._storage)
        sums = x @ self._first_values.T
        if self.up is not None:
            return silu(sums) * (x @ self._up_values.T)
        return sums + sum(term.cpu().double() for term in (self.bias, self.onto) if term is not None)


@matrix_storages
@endings
@pytest.mark.cases_without_gpu(10)
def test_linear_values(kernels, ending, storage):
    for shape in [
        (1, 1, 1),
        (3, 15, 7),
        (12, 16, 16),
        (13, 17, 33),
        (7, 32, 64),
        (97, 49, 100),
        (200, 95, 1537),
        (5, 130, 2112),
    ]:
        product = Product(kernels, ending, storage, *shape)
        assert_close(kernels, product.computed(kernels), product.exact())


@matrix_storages
@endings
def test_linear_bits_depend_on_the_row_alone(configurations, ending, storage):
    product = Product(configurations[0], ending, storage, 200, 83, 1091)
    whole = product.computed(configurations[0])
    for kernels in configurations:
        for count in affordable(kernels, [*range(1, 15), 64, 65, 95, 96, 97, 200], [1, 13, 65]):
            rows = torch.randperm(200)[:count]
            assert_same_bits(product.computed(kernels, rows), whole[rows])


@matrix_storages
def test_a_product_in_parts_adds_up_to_the_whole(configurations, kernels, storage):
    product = Product(kernels, "added", storage, 19, 40, 256)
    halves = [cut_inputs(product.first, inputs) for inputs in (range(128), range(128, 256))]
    stacked = join_outputs(
        halves, lambda each: torch.cat([pad_rows(half, STACKED_ROW_UNIT) for half in each])
    )

    def computed(kernels, rows):
        x, weight = product.x[rows], replace(kernels.pack(stacked), outputs=40, parts=2)
        with guarded(kernels, len(x), 2 * 40) as parts, guarded(kernels, len(x), 40) as out:
            out[:] = product.onto[rows]
            kernels.run(lambda: kernels.linear(in_parts(x, 2), weight, in_parts(parts, 2)))
            kernels.run(lambda: kernels.add_parts(in_parts(parts, 2), out))
        assert_same_bits(parts[:, 40:], linear(kernels, x[:, 128:], kernels.pack(halves[1])))
        return out

    whole = computed(kernels, slice(None))
    assert_close(kernels, whole, product.exact())
    assert_same_bits(computed(configurations[-1], [7]), whole[[7]])


@pytest.mark.parametrize("storage", [torch.bfloat16, Encoding.INT4])
def test_linear_keeps_a_row_of_nan_to_itself(kernels, storage):
    product = Product(kernels, "plain", storage, 9, 40, 50)
    before = product.computed(kernels)
    product.x[4, 7] = torch.nan
    others = [0, 1, 2, 3, 5, 6, 7, 8]
    assert_same_bits(product.computed(kernels)[others], before[others])
    assert product.computed(kernels)[4].isnan().all()


def test_int4s_sums_hold_the_largest_codes_and_inputs(kernels):
    x = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 64).to(kernels.device, kernels.activation_dtype)
    stored = Quantised(
        torch.tensor([[0], [255]]).repeat(1, 32).byte(), torch.ones(2, 2).bfloat16(), 32, Encoding.INT4
    )
    expected = torch.tensor([[-512.0, 448], [512, -448], [0, 0]]).double()
    assert_close(kernels, linear(kernels, x, kernels.pack(stored)), expected)


def test_int4_errs_less_than_q4_0_and_rounds_a_row_alike_in_any_matrix():
    values = matrix(300, 160, torch.bfloat16) * torch.tensor([1e4] * 64 + [0.0] * 32 + [1e-9] * 64)
    stored, groups = to_int4(values), values.float().view(300, 5, 32)
    ours = (torch.stack([stored.codes % 16, stored.codes // 16], 2).view_as(groups) - 8.0) * stored.scales[
        ..., None
    ]
    steps = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    theirs = (groups / steps).nan_to_num().round().clamp(-8, 7) * steps
    our_errors, their_errors = ((each - groups).square().sum((0, 2)) for each in (ours, theirs))
    assert (our_errors <= 0.95 * their_errors).all()
    alone = to_int4(values[7:8, 96:])
    assert torch.equal(alone.codes, stored.codes[7:8, 48:]) and torch.equal(
        alone.scales, stored.scales[7:8, 3:]
    )


@pytest.mark.parametrize("storage", [Encoding.UINT4, Encoding.UINT8])
def test_reordered_groups_give_the_bits_of_inputs_that_are_in_order(kernels, storage):
    stored, x, order = stored_matrix(43, 320, storage)[0], activations(kernels, 19, 320), torch.randperm(320)
    reordered = kernels.pack(replace(stored, order=order.int()[None]))
    assert_same_bits(linear(kernels, x, reordered), linear(kernels, x[:, order], kernels.pack(stored)))


def test_the_gate_holds_over_its_whole_range(kernels):
    gates = torch.cat([torch.linspace(-120, 120, 2001), torch.tensor([-6e4, 6e4, 0])])
    x = torch.stack([gates, torch.ones_like(gates)], dim=1).to(kernels.device, kernels.activation_dtype)
    weight = kernels.pack_gated(*torch.eye(2).split(1))
    assert_close(kernels, linear(kernels, x, weight), silu(x[:, :1].double()))


def test_a_replayed_run_reads_its_tensors_afresh(kernels):
    weight, key = kernels.pack(matrix(40, 24, torch.bfloat16)), object()
    x, out = activations(kernels, 3, 24), activations(kernels, 3, 40)
    for _ in range(3):
        x.copy_(torch.randn(3, 24))
        kernels.run(lambda: kernels.linear(x, weight, out), key)
        assert_same_bits(out, linear(kernels, x, weight))


def test_layer_norm_head_norms_and_gelu(configurations):
    x, gain, bias = activations(configurations[0], 9, 100) + 3, torch.randn(100), torch.randn(100)
    exact, weights = x.cpu().double(), matrix(40, 100, torch.bfloat16)
    heads = functional.rms_norm(exact[:, :72].view(9, 3, 24), [24], eps=0.1).flatten(1) * gain[:72]
    expected = (
        functional.layer_norm(exact, [100], gain.double(), bias.double(), 0.1),
        torch.cat([heads, exact[:, 72:]], dim=1),
        functional.gelu(exact @ weights.double().T, approximate="tanh"),
    )

    def computed(kernels, rows):
        normed, in_place, gains = torch.empty_like(rows), rows.clone(), gain.to(kernels.device)
        kernels.run(lambda: kernels.layer_norm(rows, gains, bias.to(kernels.device), 0.1, normed))
        kernels.run(lambda: kernels.norm_heads(in_place, gains[:72].view(3, 24), 0.1))
        return normed, in_place, linear(kernels, rows, replace(kernels.pack(weights), gelu=True))

    first = computed(configurations[0], x)
    for ours, theirs, alone in zip(first, expected, computed(configurations[-1], x[7:8]), strict=True):
        assert_close(configurations[0], ours, theirs)
        assert_same_bits(alone, ours[7:8])


def test_an_encoding_that_a_back_end_lacks_is_not_taken_for_another(kernels, monkeypatch):
    novel = IntEnum("Novel", {"INT3": 9}).INT3
    stored = Quantised(torch.zeros(32, 64, dtype=torch.uint8), torch.ones(32, 1), 64, novel)
    with pytest.raises(KeyError, match="INT3"):
        kernels.pack(stored)
    monkeypatch.setitem(quantised.CODE_BITS, novel, 8)
    with pytest.raises(ValueError, match="no layout for the encoding"):
        kernels.pack(stored)


@pytest.mark.parametrize("inputs", [48, 96])
@pytest.mark.parametrize("add", [False, True], ids=["written", "added"])
@pytest.mark.cases_without_gpu(1)
def test_a_bias_is_added_last_however_few_steps_a_tile_takes(kernels, inputs, add):
    """The results are float32, since rounding to bfloat16 would hide nearly every difference."""
    weight = kernels.pack(matrix(70, inputs, torch.bfloat16), torch.randn(70))
    x, start = activations(kernels, 130, inputs), torch.randn(130, 70).to(kernels.device)

    def product(rows):
        out = start[:rows].clone()
        kernels.run(lambda: kernels.linear(x[:rows], weight, out, add=add))
        return out

    for rows in 7, 64:
        assert_same_bits(product(rows), product(130)[:rows])
