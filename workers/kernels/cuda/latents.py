"""DeepSeek's cache: rotating and rounding its rows, storing and pooling them, and attending to them.

The grid's first axis is the row, so no sum knows of the batch.
"""

import triton
import triton.language as tl

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.deepseek import Rounding

_PAGE = tl.constexpr(PAGE_TOKENS)
_FP8, _NVFP4 = tl.constexpr(Rounding.FP8.value), tl.constexpr(Rounding.NVFP4.value)
_EXPONENT, _FRACTION = tl.constexpr(0x7F800000), tl.constexpr(0x007FFFFF)


@triton.jit
def shelved(
    rows: tl.tensor,
    page_stride: tl.tensor,
    pages: tl.tensor,
    index: tl.tensor,
    present: tl.tensor,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Where a sequence's rows of these indexes lie. `pages` is the sequence's own table."""
    last = (index + 1) * RATIO - 1
    page = tl.load(pages + last // _PAGE, mask=present, other=0).to(tl.int64)
    return rows + page * page_stride + last % _PAGE // RATIO * WIDTH


@triton.jit
def _nearest(
    x: tl.tensor, BITS: tl.constexpr, LEAST_NORMAL: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    """Adding a number whose last place is the format's step rounds to it, ties to even."""
    x = tl.minimum(tl.maximum(x, -LARGEST), LARGEST)
    power = (x.to(tl.int32, bitcast=True) & _EXPONENT).to(tl.float32, bitcast=True)
    rounder = tl.maximum(power, LEAST_NORMAL) * (1.5 * (1 << (23 - BITS)))
    return (x + rounder) - rounder


@triton.jit
def _power_at_least(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + _FRACTION) & _EXPONENT).to(tl.float32, bitcast=True)


@triton.jit
def _rounded(values: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = 16 if ROUNDING == _NVFP4 else 32
    blocks = tl.reshape(values, (values.numel // SIZE, SIZE))
    top = tl.max(tl.abs(blocks), axis=1)[:, None]
    if ROUNDING == _FP8:
        scale = _power_at_least(tl.maximum(top, 1e-4) * (1 / 448))
        codes = _nearest(tl.div_rn(blocks, scale), 3, 2.0**-6, 448.0)
    else:
        if ROUNDING == _NVFP4:
            scale = _nearest(tl.div_rn(tl.maximum(top, 6 * 2.0**-9), 6.0), 3, 2.0**-6, 448.0)
        else:
            scale = _power_at_least(tl.maximum(top, 6 * 2.0**-126) * (1 / 6))
        codes = _nearest(tl.div_rn(blocks, scale), 1, 1.0, 6.0)
    return tl.reshape(codes * scale, values.shape)


@triton.jit
def _turned(
    heads: tl.tensor,
    partners: tl.tensor,
    rotary: tl.tensor,
    position: tl.tensor,
    DIRECTION: tl.constexpr,
    TURNED: tl.constexpr,
) -> tl.tensor:
    """Forwards (1) or back (-1). `partners` has the two values of each pair swapped."""
    column = tl.arange(0, heads.shape[1])[None, :] - (heads.shape[1] - TURNED)
    angles = rotary + position.to(tl.int64) * TURNED + column // 2
    cosine = tl.load(angles, mask=column >= 0, other=1.0)
    sine = tl.load(angles + TURNED // 2, mask=column >= 0, other=0.0) * DIRECTION
    return heads.to(tl.float32) * cosine + partners.to(tl.float32) * tl.where(column % 2 == 0, -sine, sine)


@triton.jit
def _load_turned(
    starts: tl.tensor,
    present: tl.tensor,
    rotary: tl.tensor,
    position: tl.tensor,
    TURNED: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Partners are loaded, not swapped in registers, which would make Triton lay a product's inputs out badly."""
    column = tl.arange(0, WIDTH)[None, :]
    heads = tl.load(starts + column, mask=present, other=0.0)
    partners = tl.load(starts + (column ^ 1), mask=present & (column >= WIDTH - TURNED), other=0.0)
    values = _turned(heads, partners, rotary, position, 1, TURNED).to(heads.dtype)
    if ROUNDING:
        values = _rounded(values.to(tl.float32), ROUNDING).to(heads.dtype)
    return values


@triton.jit
def turn(
    x: tl.tensor,
    x_stride: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    TURNED: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of heads)."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    starts = x + row * x_stride + head * WIDTH
    values = _load_turned(starts, head < heads, rotary, tl.load(positions + row), TURNED, ROUNDING, WIDTH)
    tl.debug_barrier()  # another thread may yet read what this one overwrites
    tl.store(starts + tl.arange(0, WIDTH)[None, :], values, mask=head < heads)


@triton.jit
def shelve(
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    rotary: tl.tensor,
    TURNED: tl.constexpr,
    ROUNDING: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    position, pages = tl.load(positions + row), table + tl.load(slots + row) * table_stride
    if (position + 1) % RATIO == 0:
        if rotary is None:
            values = tl.load(x + row * x_stride + column)
        else:
            values = _load_turned(
                x + row * x_stride, column >= 0, rotary, position + 1 - RATIO, TURNED, ROUNDING, WIDTH
            )
        target = shelved(rows, page_stride, pages, position // RATIO, position >= 0, RATIO, WIDTH)
        tl.store(target + column, values)


@triton.jit
def pool(
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    GATES: tl.constexpr = GROUPS * WIDTH
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    end, pages = tl.load(positions + row) + 1, table + tl.load(slots + row) * table_stride
    sums, totals = tl.zeros((WIDTH,), tl.float32), tl.full((WIDTH,), 1.0, tl.float32)
    tops = tl.full((WIDTH,), float("-inf"), tl.float32)
    for position in range(tl.maximum(end - GROUPS * RATIO, 0), tl.where(end % RATIO == 0, end, 0)):
        half = tl.where(position < end - RATIO, 0, GATES - WIDTH) + column
        values = shelved(rows, page_stride, pages, position, end > 0, 1, 2 * GATES) + half
        gate = tl.load(values + GATES)
        if bias is not None:
            gate += tl.load(bias + position % RATIO * GATES + half)
        top = tl.maximum(tops, gate)
        kept, weight = tl.exp(tops - top), tl.exp(gate - top)
        sums, totals, tops = sums * kept + tl.load(values) * weight, totals * kept + weight, top
    tl.store(out + row * out_stride + column, (sums / totals).to(out.dtype.element_ty))


@triton.jit
def _take_in(
    queries: tl.tensor,
    places: tl.tensor,
    present: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    """One step of a running softmax."""
    WIDTH: tl.constexpr = queries.shape[1]
    keys = tl.load(places[:, None] + tl.arange(0, WIDTH)[None, :], mask=present[:, None], other=0.0)
    scores = tl.where(present[None, :], tl.dot(queries, tl.trans(keys)) * WIDTH**-0.5, float("-inf"))
    higher = tl.maximum(top, tl.max(scores, axis=1))
    kept, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
    sums = tl.dot(weights.to(keys.dtype), keys, sums * kept[:, None])
    return higher, total * kept + tl.sum(weights, axis=1), sums


@triton.jit(do_not_specialize=["heads"])
def attend_latents(
    slots: tl.tensor,
    positions: tl.tensor,
    recent: tl.tensor,
    recent_stride: tl.tensor,
    recent_table: tl.tensor,
    table_stride: tl.tensor,
    entries: tl.tensor,
    entries_stride: tl.tensor,
    entries_table: tl.tensor,
    picks: tl.tensor,
    picks_stride: tl.tensor,
    queries: tl.tensor,
    queries_stride: tl.tensor,
    heads: tl.tensor,
    sinks: tl.tensor,
    rotary: tl.tensor,
    TURNED: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of heads)."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    end, own = tl.load(positions + row) + 1, tl.load(slots + row) * table_stride
    starts, is_head = queries + row * queries_stride + head[:, None] * WIDTH, head[:, None] < heads
    tile = _load_turned(starts, is_head, rotary, end - 1, TURNED, 0, WIDTH)
    top, total = tl.load(sinks + head, mask=head < heads, other=0.0), tl.full((TILE,), 1.0, tl.float32)
    sums = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(tl.maximum(end - WINDOW, 0), end, STEP):
        position = first + tl.arange(0, STEP)
        places = shelved(recent, recent_stride, recent_table + own, position, position < end, 1, WIDTH)
        top, total, sums = _take_in(tile, places, position < end, top, total, sums)
    if entries is not None:
        count = end // RATIO if picks is None else tl.minimum(end // RATIO, MOST)
        for first in range(0, count, STEP):
            entry = first + tl.arange(0, STEP)
            present = entry < count
            if picks is not None:
                entry = tl.load(picks + row * picks_stride + entry, mask=present, other=0)
            places = shelved(entries, entries_stride, entries_table + own, entry, present, RATIO, WIDTH)
            top, total, sums = _take_in(tile, places, present, top, total, sums)
    result = sums / total[:, None]
    even, odd = tl.split(tl.reshape(result, (TILE, WIDTH // 2, 2)))
    result = _turned(result, tl.interleave(odd, even), rotary, end - 1, -1, TURNED)
    tl.store(starts + tl.arange(0, WIDTH)[None, :], result.to(tile.dtype), mask=is_head)
