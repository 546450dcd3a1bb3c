"""The gated delta rule, as a float32 recurrence. Prefill and decode run the same compiled code, so any cut gives the
same bits.

`prepare` does all that is the same for every column of a head's matrix, with its steps side by side. `recur` then
holds a strip of a matrix in registers while the steps pass in turn. The strip is [COLUMNS, PIECES, PIECE]: a thread
has a few neighbouring key columns of every piece, so most of a sum over the keys stays within the thread.
"""

import triton
import triton.language as tl

from tf_actor.protocol import pages as paging
from tf_actor.workers.kernels import hybrid

PAGE_TOKENS = tl.constexpr(paging.PAGE_TOKENS)
UNIT_EPS, RUN_COLUMNS = tl.constexpr(hybrid.UNIT_EPS), tl.constexpr(len(hybrid.Run))
SLOT, POSITION, ROW, ACCEPTED, CERTAIN, STEPS, EARLIER_STEPS = (
    tl.constexpr(int(each)) for each in hybrid.Run
)
SPAN = tl.constexpr(64)
"""Programs of `prepare` share out a run in spans of so many steps. Only the first reads what the slot has kept."""

# Alignment decides how a head is spread over threads, and so the order of its sum. Hence one variant for all.
_ADDRESSING = ["runs", "table", "table_stride", "x", "x_stride", "guesses", "out", "out_stride"]


@triton.jit
def _inputs(
    sources: tl.tuple,
    step: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Load these steps' inputs from the accepted guesses or from the rows."""
    guesses, accepted, rows, stride = sources
    places = tl.where(step < accepted, guesses + step * INPUTS, rows + step.to(tl.int64) * stride)
    return tl.load(places + column, mask=inside & (step >= 0), other=0.0)


@triton.jit
def _channels(
    sources: tl.tuple,
    history: tl.tuple,
    step: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """The steps before the first come from the page's latest inputs."""
    latest_end, is_resumed = history
    before = tl.load(latest_end + step * CHANNELS + column, mask=inside & (step < 0) & is_resumed, other=0.0)
    return tl.where(step < 0, before, _inputs(sources, step, column, inside, INPUTS).to(tl.float32))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1 / 256, small - small * small / 2, tl.log(1 + small))


@triton.jit(do_not_specialize=_ADDRESSING[:-2], do_not_specialize_on_alignment=_ADDRESSING[:-2])
def prepare(
    runs: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    steps: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    guesses: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    KEPT_GUESSES: tl.constexpr,
    TAPS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    STEP_FLOATS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (runs, heads of queries, keys and values, spans). `pages` starts at the latest inputs."""
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_WIDTH + VALUES * VALUE_WIDTH
    INPUTS: tl.constexpr = CHANNELS + 2 * VALUES
    run, unit, span = runs + tl.program_id(0) * RUN_COLUMNS, tl.program_id(1), tl.program_id(2)
    count, start, slot = tl.load(run + STEPS), tl.load(run + POSITION), tl.load(run + SLOT).to(tl.int64)
    if span * SPAN >= count:
        return
    head, entries, own_guesses = (
        unit - 2 * KEYS,
        table + slot * table_stride,
        guesses + slot * KEPT_GUESSES * INPUTS,
    )
    lane, tile = tl.arange(0, PADDED)[None, :], tl.arange(0, TILE)[:, None]
    column = tl.where(head < 0, unit * KEY_WIDTH, 2 * KEYS * KEY_WIDTH + head * VALUE_WIDTH) + lane
    in_head = lane < tl.where(head < 0, KEY_WIDTH, VALUE_WIDTH)
    is_time = tl.arange(0, 2)[None, :]
    gate_column = CHANNELS + is_time * VALUES + head
    sources = own_guesses, tl.load(run + ACCEPTED), x + tl.load(run + ROW).to(tl.int64) * x_stride, x_stride
    page = tl.load(entries + tl.maximum(start - 1, 0) // PAGE_TOKENS).to(tl.int64)
    history = pages + page * page_stride + (TAPS - 1) * CHANNELS, start > 0
    own_steps = steps + tl.load(run + EARLIER_STEPS).to(tl.int64) * STEP_FLOATS

    end = tl.where(span == tl.num_programs(2) - 1, count, tl.minimum(count, (span + 1) * SPAN))
    for first in range(span * SPAN, end, TILE):
        step = first + tile
        inside, sums = in_head & (step < end), tl.zeros((TILE, PADDED), tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _channels(sources, history, step + (tap + 1 - TAPS), column, inside, CHANNELS, INPUTS)
            sums = tl.fma(inputs, tl.load(taps + tap * CHANNELS + column, mask=in_head, other=0.0), sums)
        result = sums * tl.sigmoid(sums)
        if head < 0:
            length = tl.where(unit < KEYS, KEY_WIDTH**-0.5, 1.0)
            result *= (length / tl.sqrt(tl.sum(result * result, axis=1) + UNIT_EPS))[:, None]
        else:
            raw = _inputs(sources, step, gate_column, step < end, INPUTS).to(tl.float32)
            decay = tl.exp(-tl.load(rates + head) * _softplus(raw + tl.load(biases + head)))
            gates = tl.where(is_time == 1, decay, tl.sigmoid(raw))
            tl.store(own_steps + step * STEP_FLOATS + gate_column, gates, mask=step < end)
        tl.store(own_steps + step * STEP_FLOATS + column, result, mask=inside)
    if span > 0:
        return

    # The first of these pages may be the one that the run started from, so it is written last.
    certain = tl.load(run + CERTAIN)
    written = certain
    while written > 0:
        entry = entries + (start + written - 1) // PAGE_TOKENS
        if (written == certain) | (tl.load(entry) != tl.load(entry + (written < certain))):
            is_kept = in_head & (tile < TAPS - 1)
            latest = _channels(sources, history, written + 1 - TAPS + tile, column, is_kept, CHANNELS, INPUTS)
            tl.debug_barrier()
            tl.store(
                pages + tl.load(entry).to(tl.int64) * page_stride + tile * CHANNELS + column, latest, is_kept
            )
        written = (start + written - 1) // PAGE_TOKENS * PAGE_TOKENS - start
    tl.debug_barrier()
    guessed = tl.minimum(count - certain, KEPT_GUESSES)
    for first in range(0, guessed, TILE):
        guess = first + tile
        inside, has_gates = in_head & (guess < guessed), (head >= 0) & (guess < guessed)
        kept = _inputs(sources, certain + guess, column, inside, INPUTS)
        tl.store(own_guesses + guess * INPUTS + column, kept, mask=inside)
        kept_gates = _inputs(sources, certain + guess, gate_column, has_gates, INPUTS)
        tl.store(own_guesses + guess * INPUTS + gate_column, kept_gates, mask=has_gates)


@triton.jit
def _load_pieces(
    places: tl.tensor, lane: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, PIECE: tl.constexpr
) -> tl.tuple:
    pieces: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, PIECE):
        pieces += (tl.load(places + first + lane, mask=inside & (first + lane < WIDTH), other=0.0),)
    return pieces


@triton.jit
def _recall(strip: tl.tuple, key: tl.tuple) -> tl.tensor:
    sums = strip[0] * key[0]
    for piece in tl.static_range(1, len(strip)):
        sums = tl.fma(strip[piece], key[piece], sums)
    return tl.sum(sums, axis=1, keep_dims=True)


@triton.jit
def _write(strip: tl.tuple, key: tl.tuple, change: tl.tensor, decay: tl.tensor) -> tl.tuple:
    written: tl.tuple = ()
    for piece in tl.static_range(len(strip)):
        written += (tl.fma(key[piece], change, strip[piece] * decay),)
    return written


@triton.jit(
    do_not_specialize=_ADDRESSING[:3] + _ADDRESSING[-2:],
    do_not_specialize_on_alignment=_ADDRESSING[:3] + _ADDRESSING[-2:],
)
def recur(
    runs: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    steps: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    STEP_FLOATS: tl.constexpr,
    PIECE: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid is (strips of a head, value heads, runs)."""
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_WIDTH + VALUES * VALUE_WIDTH
    run, head = runs + tl.program_id(2) * RUN_COLUMNS, tl.program_id(1)
    count, start, certain = tl.load(run + STEPS), tl.load(run + POSITION), tl.load(run + CERTAIN)
    if count == 0:
        return
    entries, accepted = table + tl.load(run + SLOT).to(tl.int64) * table_stride, tl.load(run + ACCEPTED)
    lane = tl.arange(0, PIECE)[None, :]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    is_value = column < VALUE_WIDTH
    matrix = pages + (head * VALUE_WIDTH + column) * KEY_WIDTH
    query, place = head // (VALUES // KEYS) * KEY_WIDTH, head * VALUE_WIDTH + column
    own_steps = steps + tl.load(run + EARLIER_STEPS).to(tl.int64) * STEP_FLOATS
    own_out = out + tl.load(run + ROW).to(tl.int64) * out_stride + place

    page = tl.load(entries + tl.maximum(start - 1, 0) // PAGE_TOKENS).to(tl.int64)
    strip = _load_pieces(matrix + page * page_stride, lane, is_value & (start > 0), KEY_WIDTH, PIECE)
    first = 0
    while first < count:
        entry = (start + first) // PAGE_TOKENS
        end = tl.where(first < certain, tl.minimum((entry + 1) * PAGE_TOKENS - start, certain), count)
        for step in tl.range(first, end, num_stages=STAGES):
            row = own_steps + step * STEP_FLOATS
            key = _load_pieces(row + KEYS * KEY_WIDTH + query, lane, True, KEY_WIDTH, PIECE)
            value = tl.load(row + 2 * KEYS * KEY_WIDTH + place, mask=is_value, other=0.0)
            strength, decay = tl.load(row + CHANNELS + head), tl.load(row + CHANNELS + VALUES + head)
            change = (value - _recall(strip, key) * decay) * strength
            strip = _write(strip, key, change, decay)
            answer = _recall(strip, _load_pieces(row + query, lane, True, KEY_WIDTH, PIECE))
            tl.store(
                own_out + step * out_stride, answer.to(out.dtype.element_ty), is_value & (step >= accepted)
            )
        if end <= certain:
            page = tl.load(entries + entry).to(tl.int64)
            if (end == certain) | (page != tl.load(entries + entry + (end < certain))):
                for piece in tl.static_range(len(strip)):
                    lanes = piece * PIECE + lane
                    tl.store(
                        matrix + page * page_stride + lanes, strip[piece], is_value & (lanes < KEY_WIDTH)
                    )
        first = end
