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

from tf_actor.workers.formats.quantised import CODE_BITS, Encoding, Quantised, pad_columns

HEADROOM = tl.constexpr(2.0**40)
"""Weights are made this much too small, so that one bfloat16 holds both a scale and the factor that its codes lack."""
PAIRS_FMA = "fma.rn.bf16x2 $0, $1, $2, $3;"

_INT8, _FP8, _MXFP4 = (tl.constexpr(each.value) for each in (Encoding.INT8, Encoding.FP8, Encoding.MXFP4))
_NVFP4, _UNSIGNED = tl.constexpr(Encoding.NVFP4.value), (Encoding.INT4, Encoding.UINT4, Encoding.UINT8)
_IN_WORD = {Encoding.MXFP4: 4, Encoding.NVFP4: 4} | dict.fromkeys(_UNSIGNED, 2)
_BITS, _SCALES_IN_WORD = (
    tl.constexpr((0, *(table.get(each, 1) for each in Encoding))) for table in (CODE_BITS, _IN_WORD)
)
"""A kernel can index a tuple by the encoding, but not a dictionary."""
_FP8_FACTOR, _INTEGER_FACTOR = (tl.constexpr(2.0**power / HEADROOM.value) for power in (120, 133))
"""A code's bits are too small by these in bfloat16, apart from `HEADROOM`."""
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
    if CODE_BITS[matrix.encoding] == 4:
        first, second = stored.view(-1, 8 // run, 4, run // 2).transpose(1, 2).reshape(-1, 2, 2).unbind(2)
        halves = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], dim=1)
    else:
        stored = stored ^ 128 if matrix.encoding == Encoding.INT8 else stored
        halves = stored.view(-1, 4 // run, 4, run).transpose(1, 2).reshape(-1, 2, 2).mT
    words = halves.flatten().view(torch.int32).view(-1, 2, 8, stored.shape[1] // _PATCH_BYTES, 2, 4)
    return words.permute(0, 3, 2, 5, 4, 1).reshape(len(stored), -1)


def pack_scales(matrix: Quantised, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Return int32 [words, outputs], and the outputs' factors if they have any.

    A word is four bytes of FP4's scales, two float16 scales of unsigned codes, or else two bfloat16 terms of one scale.
    """
    scales, factors = matrix.scales.to(device), matrix.factors
    if matrix.encoding == Encoding.NVFP4:  # two neighbours then lie in the low bytes of the halves
        scales = pad_columns(scales, 4).view(len(scales), -1, 2, 2).mT.flatten(1)
    elif matrix.encoding in _UNSIGNED:
        # A power of two brings an output's scales into float16's range, where those of bfloat16 lose nothing.
        exponents = scales.float().abs().amax(dim=1).view(torch.int32) & 0x7F80_0000
        factors = exponents.view(torch.float32).clamp(min=2.0**-100) * 2.0**-14
        scales = (scales / factors[:, None]).half()
    elif matrix.encoding in (Encoding.INT8, Encoding.FP8):
        scales = scales * (_FP8_FACTOR if matrix.encoding == Encoding.FP8 else _INTEGER_FACTOR).value
        scales = torch.stack([scales, scales - scales.bfloat16()], dim=2).bfloat16().flatten(1)
    elif matrix.encoding != Encoding.MXFP4:
        raise ValueError(f"The GPU has no layout for the encoding {matrix.encoding!r}.")
    return in_words(scales), factors


def in_words(values: Tensor) -> Tensor:
    """Turn [outputs, groups] into int32 [words, outputs]."""
    return pad_columns(values, 4 // values.itemsize).flatten().view(torch.int32).view(len(values), -1).T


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
def _scaled(values: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Multiply by the sum of the halves of `terms`, of which the high one is the smaller."""
    rest = _fma(values, (terms >> 16) * _BOTH, _both(0x8000))
    return _halves(_fma(values, (terms & 0xFFFF) * _BOTH, rest))


@triton.jit
def _from_e4m3(words: tl.tensor) -> tl.tensor:
    """Of the low byte of each half."""
    return words << 8 & _both(0x8000) | words << 4 & _both(0x07F0)


@triton.jit
def _from_unsigned(words: tl.tensor, zeros: tl.tensor, terms: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Of the low bits of each half. The least 256 values of bfloat16 are evenly spaced, and `zeros` are negative."""
    return _scaled(_fma(words & _both((1 << BITS) - 1), _both(0x3F80), zeros), terms)


@triton.jit
def _in_two_terms(halves: tl.tensor) -> tl.tensor:
    """Split the float16 in the low half into two bfloat16 values, whose sum is exact."""
    scale = halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * _INTEGER_FACTOR
    high = scale.to(tl.uint32, bitcast=True) >> 16
    return (scale - (high << 16).to(tl.float32, bitcast=True)).to(tl.uint32, bitcast=True) | high


@triton.jit
def _from_fp4(words: tl.tensor, earlier: tl.tensor, later: tl.tensor) -> tl.tensor:
    """A word's first four codes and its last four each have their scales."""
    evens = tl.join(_from_nibbles(words, earlier, 0), _from_nibbles(words >> 8, later, 0))
    return tl.join(evens, tl.join(_from_nibbles(words, earlier, 4), _from_nibbles(words >> 8, later, 4)))


@triton.jit
def _from_integers(words: tl.tensor, zeros: tl.tensor, terms: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    values = tl.join(
        _from_unsigned(words, zeros, terms, BITS), _from_unsigned(words >> 8, zeros, terms, BITS)
    )
    if BITS == 4:
        odds = _from_unsigned(words >> 4, zeros, terms, BITS), _from_unsigned(words >> 12, zeros, terms, BITS)
        values = tl.join(values, tl.join(*odds))
    return values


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
    zeros: tl.tensor,
    scales_stride: tl.tensor,
    matrix: tl.tensor,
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
    """A matrix's weights over `HEADROOM`, from output `first` and input `at` on. Its scales start at `matrix`."""
    BITS: tl.constexpr = _BITS[ENCODING]
    PAIRS: tl.constexpr = 16 // BITS  # in a word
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
    SPAN: tl.constexpr = GROUP * _SCALES_IN_WORD[ENCODING]
    outputs, half = (
        matrix + first + tl.arange(0, COLUMNS),
        word // 2 % 2,
    )  # a word lies in one half of its patch
    own = _scales_of(scales + outputs, scales_stride, at, DEPTH // PATCH, SPAN, INPUTS, DEPTH)
    if ENCODING == _MXFP4:
        own = ((own >> ((2 * down + half) % 4 * 8).to(tl.uint32) & 255) + _FP4_EXPONENT) * _both(1 << 7)
        values = _from_fp4(words, own, own)
    elif ENCODING == _NVFP4:
        own = _fma(_from_e4m3(own >> (8 * half).to(tl.uint32)), _both(127 + 120 << 7), _both(0x8000))
        own = _fma(own, _both(127 + _FP4_EXPONENT << 7), _both(0x8000))
        values = _from_fp4(words, (own & 0xFFFF) * _BOTH, (own >> 16) * _BOTH)
    elif _SCALES_IN_WORD[ENCODING] == 2:
        start = at if GROUP % DEPTH == 0 else down * PATCH + half * (PATCH // 2)
        group = start.to(tl.uint32) // GROUP
        if zeros is None:
            points = _both(0x8000 + (1 << BITS - 1))
        else:
            points = _scales_of(zeros + outputs, scales_stride, at, DEPTH // PATCH, 4 * GROUP, INPUTS, DEPTH)
            points = (points >> group % 4 * 8 & 255) * _BOTH + _both(0x8000)
        values = _from_integers(words, points, _in_two_terms(own >> group % 2 * 16), BITS)
    elif ENCODING == _INT8:
        values = _from_integers(words, _both(0x8080), own, BITS)
    else:
        tl.static_assert(ENCODING == _FP8)
        values = tl.join(_scaled(_from_e4m3(words), own), _scaled(_from_e4m3(words >> 8), own))
    values = tl.reshape(values, (DEPTH // PATCH, ACROSS, 8, 4, 2, 2, 2, 2 * PAIRS // RUN, RUN // 2))
    return tl.reshape(tl.permute(values, (1, 5, 2, 0, 4, 7, 3, 8, 6)), (COLUMNS, DEPTH))
