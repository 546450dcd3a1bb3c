"""Quantised weights: how their codes and scales are laid out in words, and unpacked two at a time.

Codes lie in *patches* of 16 outputs by 32 bytes. A patch is four words for each thread of a warp, and those hold just
the weights that the thread gives the tensor cores, so none need move between threads. The two halves of a word go
through the same steps, and end as a pair of bfloat16 values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tf_actor.workers.formats.quantised import Encoding, Quantised

HEADROOM = tl.constexpr(2.0**40)
"""Weights are made this much too small, so that one bfloat16 holds both a scale and the factor that its codes lack."""
PAIRS_FMA = "fma.rn.bf16x2 $0, $1, $2, $3;"

_INT8, _FP8, _MXFP4 = (tl.constexpr(each.value) for each in (Encoding.INT8, Encoding.FP8, Encoding.MXFP4))
_PAIRS_FMA = tl.constexpr(PAIRS_FMA)
_BOTH = tl.constexpr(0x10001)
"""Times this, a half fills both halves of a word."""
_PATCH_ROWS, _PATCH_BYTES = tl.constexpr(16), 32
_OUTPUTS_AT_ONCE = 16_384  # so that a huge matrix needs little memory beside its own
_FP4_EXPONENT = tl.constexpr(126 - 40)


def packed_shape(matrix: Quantised) -> tuple[int, int]:
    """Outputs and words, both padded to whole patches."""
    outputs, size = matrix.codes.shape
    return outputs + -outputs % _PATCH_ROWS.value, (size + -size % _PATCH_BYTES) // 4


def pack_codes(matrix: Quantised, run: int, out: Tensor) -> None:
    """An output's four threads take `run` inputs each in turn. `out` is int32, of `packed_shape`."""
    for first in range(0, len(out), _OUTPUTS_AT_ONCE):
        outputs = slice(first, first + _OUTPUTS_AT_ONCE)
        out[outputs] = _patches(matrix[outputs], run, out.device)


def _patches(matrix: Quantised, run: int, device: torch.device) -> Tensor:
    stored = matrix.codes.view(torch.uint8).to(device)
    stored = functional.pad(stored, (0, -stored.shape[1] % _PATCH_BYTES, 0, -len(stored) % _PATCH_ROWS.value))
    if matrix.encoding == Encoding.MXFP4:
        first, second = stored.view(-1, 8 // run, 4, run // 2).transpose(1, 2).reshape(-1, 2, 2).unbind(2)
        halves = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], dim=1)
    else:
        stored = stored ^ 128 if matrix.encoding == Encoding.INT8 else stored
        halves = stored.view(-1, 4 // run, 4, run).transpose(1, 2).reshape(-1, 2, 2).mT
    words = halves.flatten().view(torch.int32).view(-1, 2, 8, stored.shape[1] // _PATCH_BYTES, 2, 4)
    return words.permute(0, 3, 2, 5, 4, 1).reshape(len(stored), -1)


def pack_scales(matrix: Quantised, device: torch.device) -> Tensor:
    """int32 [words, outputs]. A word is four of MXFP4's exponents, or two bfloat16 terms whose sum is a scale."""
    scales = matrix.scales.to(device)
    if matrix.encoding == Encoding.MXFP4:
        words = functional.pad(scales, (0, -scales.shape[1] % 4))
    else:
        scales = scales * ((2.0**120 if matrix.encoding == Encoding.FP8 else 2.0**133) / HEADROOM.value)
        words = torch.stack([scales, scales - scales.bfloat16()], dim=2).bfloat16()
    return words.flatten().view(torch.int32).view(len(scales), -1).T


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_PAIRS_FMA, "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1)


@triton.jit
def _both(HALF: tl.constexpr) -> tl.tensor:
    return tl.full((), HALF * _BOTH, tl.uint32)


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _from_nibbles(words: tl.tensor, scales: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    """The product makes two copies of a code: one with its sign in place, and one with its other bits."""
    values = (words & _both(15 << AT)) * (0x1040 >> AT) & _both(0x81C0)
    return _halves(_fma(values, scales, _both(0x8000)))


@triton.jit
def _from_bytes(words: tl.tensor, scales: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Of the low byte of each half."""
    if ENCODING == _INT8:  # the least 256 values of bfloat16 are evenly spaced
        values = _fma(words & _both(0xFF), _both(0x3F80), _both(0x8080))
    else:
        tl.static_assert(ENCODING == _FP8, "unknown encoding")
        values = words << 8 & _both(0x8000) | words << 4 & _both(0x07F0)
    rest = _fma(values, (scales >> 16) * _BOTH, _both(0x8000))
    return _halves(_fma(values, (scales & 0xFFFF) * _BOTH, rest))


@triton.jit
def _scales_of(
    scales: tl.tensor,
    stride: tl.tensor,
    at: tl.tensor,
    PATCHES: tl.constexpr,
    SPAN: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """For each word of a step's codes, the word with its scale. Each of those serves `SPAN` inputs."""
    COUNT: tl.constexpr = 1 if SPAN >= INPUTS else DEPTH // min(DEPTH, SPAN & -SPAN)
    ACROSS: tl.constexpr = scales.shape[0] // _PATCH_ROWS
    index = tl.minimum(at + tl.arange(0, COUNT) * (DEPTH // COUNT), INPUTS - 1) // SPAN
    found = tl.load(scales[None, :] + index[:, None] * stride).to(tl.uint32, bitcast=True)
    by_thread = tl.permute(tl.reshape(found, (COUNT, ACROSS, 2, 8)), (0, 1, 3, 2))[
        :, None, :, :, None, None, :
    ]
    spread = tl.broadcast_to(by_thread, (COUNT, PATCHES // COUNT, ACROSS, 8, 4, 2, 2))
    return tl.reshape(spread, (PATCHES * ACROSS, 128))


@triton.jit
def unpacked(
    codes: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    first: tl.tensor,
    at: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """A matrix's weights over `HEADROOM`, from output `first` and input `at` on."""
    PAIRS: tl.constexpr = 4 if ENCODING == _MXFP4 else 2  # in a word
    PATCH: tl.constexpr = 16 * PAIRS  # inputs
    LENGTH: tl.constexpr = (INPUTS + PATCH - 1) // PATCH
    ACROSS: tl.constexpr = COLUMNS // _PATCH_ROWS
    patch = tl.arange(0, DEPTH // PATCH * ACROSS)[:, None]
    down, across = at // PATCH + patch // ACROSS, first // _PATCH_ROWS + patch % ACROSS
    word = tl.arange(0, 128)[None, :]
    places = codes + (across * LENGTH + down) * 128 + word
    is_held = tl.full((), 1, tl.int1) if OUTPUTS % COLUMNS == 0 else across * _PATCH_ROWS < OUTPUTS
    if LENGTH * PATCH % DEPTH:
        is_held &= down < LENGTH
    words = tl.load(places, mask=is_held, other=0).to(tl.uint32, bitcast=True)
    SPAN: tl.constexpr = 4 * GROUP if ENCODING == _MXFP4 else GROUP
    own = _scales_of(
        scales + first + tl.arange(0, COLUMNS), scales_stride, at, DEPTH // PATCH, SPAN, INPUTS, DEPTH
    )
    if ENCODING == _MXFP4:
        own = ((own >> ((2 * down + word // 2 % 2) % 4 * 8).to(tl.uint32) & 255) + _FP4_EXPONENT) * _both(
            1 << 7
        )
        evens = tl.join(_from_nibbles(words, own, 0), _from_nibbles(words >> 8, own, 0))
        values = tl.join(evens, tl.join(_from_nibbles(words, own, 4), _from_nibbles(words >> 8, own, 4)))
    else:
        values = tl.join(_from_bytes(words, own, ENCODING), _from_bytes(words >> 8, own, ENCODING))
    values = tl.reshape(values, (DEPTH // PATCH, ACROSS, 8, 4, 2, 2, 2, 2 * PAIRS // RUN, RUN // 2))
    return tl.reshape(tl.permute(values, (1, 5, 2, 0, 4, 7, 3, 8, 6)), (COLUMNS, DEPTH))
