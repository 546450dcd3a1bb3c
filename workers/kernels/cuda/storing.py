"""Rotating keys, and writing them to the cache with their values.

A layer's part of a page is [key heads, 2, 32 tokens, width]: keys, then values. With `scales` they are
bytes in E4M3.
"""

import triton
import triton.language as tl

from tf_actor.protocol.pages import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_LARGEST_VALUE, _LARGEST_FP8 = tl.constexpr(65504.0), tl.constexpr(448.0)
FP8_FACTOR = tl.constexpr(256.0)
"""E4M3 is converted by moving its bits to or from a float16, which is too small by this."""


@triton.jit
def rotated(
    heads: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """`heads` points to a head for each row of the result."""
    HALF: tl.constexpr = WIDTH // 2
    at = tl.arange(0, PADDED)[None, :]
    inside = present[:, None] & (at < WIDTH)
    result = tl.load(heads[:, None] + at, mask=inside, other=0.0).to(tl.float32)
    if rotary is not None:
        angles = rotary + positions.to(tl.int64) * WIDTH
        partner = tl.load(heads[:, None] + (at + HALF) % WIDTH, mask=inside, other=0.0).to(tl.float32)
        cosine = tl.load(angles[:, None] + at % HALF, mask=inside, other=0.0)
        sine = tl.load(angles[:, None] + HALF + at % HALF, mask=inside, other=0.0)
        result = result * cosine + tl.where(at < HALF, -partner, partner) * sine
    return result


@triton.jit
def finite(values: tl.tensor) -> tl.tensor:
    """A tile multiplies later rows' values by a weight of zero, which must give zero."""
    return tl.where(values == values, tl.minimum(tl.maximum(values, -_LARGEST_VALUE), _LARGEST_VALUE), 0.0)


@triton.jit
def _to_fp8(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Adding a large number rounds away the bits that E4M3 lacks."""
    values = tl.minimum(tl.maximum(tl.div_rn(values, scales), -_LARGEST_FP8), _LARGEST_FP8)
    powers = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    rounder = tl.maximum(powers, 2.0**-6) * (1.5 * 2**20)
    bits = ((values + rounder - rounder) * (1 / FP8_FACTOR)).to(tl.float16).to(tl.int16, bitcast=True)
    return (bits >> 8 & 0x80 | bits >> 7 & 0x7F).to(tl.int8)


@triton.jit(do_not_specialize=["rows"])
def store_keys_and_values(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotary: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a tile of (row, key head) pairs."""
    pair = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row, head, present = (pair // KEYS).to(tl.int64), pair % KEYS, pair < rows * KEYS
    position = tl.load(positions + row, mask=present, other=0).to(tl.int64)
    slot = tl.load(slots + row, mask=present, other=0).to(tl.int64)
    page = tl.load(table + slot * table_stride + position // _PAGE, mask=present, other=0).to(tl.int64)
    at = tl.arange(0, PADDED)[None, :]
    inside = present[:, None] & (at < WIDTH)
    sources = qkv + row * qkv_stride + (QUERIES + head) * WIDTH
    keys = rotated(sources, rotary, position, present, WIDTH, PADDED)
    values = tl.load(sources[:, None] + KEYS * WIDTH + at, mask=inside, other=0.0).to(tl.float32)
    targets = (pages + page * page_stride + (head * 2 * _PAGE + position % _PAGE) * WIDTH)[:, None] + at
    keys, values = finite(keys), finite(values)
    if scales is not None:
        own = scales + 2 * head[:, None]
        keys, values = _to_fp8(keys, tl.load(own)), _to_fp8(values, tl.load(own + 1))
    tl.store(targets, keys.to(pages.dtype.element_ty), mask=inside)
    tl.store(targets + _PAGE * WIDTH, values.to(pages.dtype.element_ty), mask=inside)
