"""Gates and partial rotations against PyTorch in float64, and each row's bits by itself."""

import pytest
import torch
from torch.nn import functional

from tests.workers.kernels.harness import activations, assert_close, assert_same_bits, guarded
from tf_actor.workers.kernels.hybrid import HybridKernels, Rotation
from tf_actor.workers.kernels.interface import Heads, in_parts

ROWS, EPS = 5, 1e-2
pytestmark = pytest.mark.cases_without_gpu(2)


@pytest.mark.parametrize(
    ("heads", "width", "gate_width", "normed"),
    [(9, 128, 128, True), (5, 256, 256, False), (1, 72, 1, False), (3, 20, 20, True)],
)
def test_gates(kernels, heads, width, gate_width, normed):
    x, gates = (
        activations(kernels, ROWS, heads * width),
        in_parts(activations(kernels, ROWS, heads * gate_width), heads),
    )
    gain, hybrid = (
        torch.randn(width).to(kernels.device) if normed else None,
        HybridKernels.of(kernels),
    )

    def gated(rows):
        with guarded(kernels, len(x[rows]), heads * width) as out:
            out.copy_(x[rows])
            kernels.run(lambda: hybrid.gate_heads(out, gates[:, rows], gain, EPS))
        return out

    values, opening = in_parts(x.double(), heads), gates.double()
    if normed:
        values = functional.rms_norm(values, [width], gain.double(), EPS) * opening
    assert_close(kernels, gated(slice(None)), (values * opening.sigmoid()).transpose(0, 1).flatten(1))
    assert_same_bits(gated(slice(3, 4)), gated(slice(None))[3:4])


@pytest.mark.parametrize(
    ("heads", "pairs"), [(Heads(6, 2, 256), 32), (Heads(1, 1, 6), 3), (Heads(4, 2, 24), 5)]
)
def test_rotation(kernels, heads, pairs):
    x = activations(kernels, ROWS, 2 * (heads.queries + heads.keys) * heads.width)
    gains, angles = torch.randn(2, heads.width), torch.rand(50, pairs) * 7
    axes, coordinates = torch.randint(3, (pairs,)).int(), torch.randint(50, (ROWS, 3)).int()
    hybrid, table = HybridKernels.of(kernels), torch.cat([angles.cos(), angles.sin()], dim=1)

    def rotated(rows):
        own_gains, *turning = (each.to(kernels.device) for each in (gains, table, axes, coordinates[rows]))
        with guarded(kernels, len(x[rows]), (heads.queries + 2 * heads.keys) * heads.width) as out:
            kernels.run(lambda: hybrid.rotate_heads(x[rows], heads, own_gains, EPS, Rotation(*turning), out))
        return out

    def expected_of(own, gain):
        normed = functional.rms_norm(own, [heads.width], gain.double(), EPS)
        turn = torch.exp(1j * angles[coordinates[:, axes], torch.arange(pairs)])[:, None]
        turned = torch.complex(normed[..., :pairs], normed[..., pairs : 2 * pairs]) * turn
        return torch.cat([turned.real, turned.imag, normed[..., 2 * pairs :]], dim=2)

    queries, keys, values = (
        x.cpu().double().view(ROWS, -1, heads.width).split([2 * heads.queries, heads.keys, heads.keys], 1)
    )
    expected = torch.cat([expected_of(queries[:, ::2], gains[0]), expected_of(keys, gains[1]), values], dim=1)
    assert_close(kernels, rotated(slice(None)), expected.flatten(1))
    assert_same_bits(rotated(slice(3, 4)), rotated(slice(None))[3:4])
