"""The gated delta rule, as a float32 recurrence. Prefill and decode take the same steps, so no cut changes a bit.

A strip of a head's matrix is [key width, LANES]. It stays in the first-level cache while a run's steps pass, and each
of its columns is summed from the first key column to the last.
"""

import math
from typing import Any

from tf_actor.protocol.families.delta import STRIP
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.cpu.compiler import Floats, Ints, Kernel, helper
from tf_actor.workers.kernels.cpu.matmul import times_sigmoid
from tf_actor.workers.kernels.cpu.norm import dot
from tf_actor.workers.kernels.cpu.simd import LANES, Vector, fma, load, load_first, splat, store, store_first
from tf_actor.workers.kernels.hybrid import UNIT_EPS, Run

assert STRIP == LANES
_SLOT, _POSITION, _ROW, _ACCEPTED, _CERTAIN, _STEPS, _EARLIER_STEPS = map(int, Run)
_RUN_COLUMNS = len(Run)


@helper
def _copy(source: Any, target: Any, count: int) -> None:
    for at in range(0, count, LANES):
        store_first(target + at, load_first(source + at, count - at), count - at)


@helper
def _clear(target: Any, count: int) -> None:
    for at in range(count):
        target[at] = 0


@helper
def _locate(unit: int, keys: int, key_width: int, value_width: int) -> tuple[int, int]:
    """Return the first channel and the width of a head of queries, keys or values."""
    if unit < 2 * keys:
        return unit * key_width, key_width
    return 2 * keys * key_width + (unit - 2 * keys) * value_width, value_width


@helper
def _convolve(window: Any, taps: Any, count: int, channels: int, width: int, out: Any) -> None:
    for at in range(0, width, LANES):
        sums, rest = splat(0.0), width - at
        for tap in range(count):
            inputs = load_first(window + (tap * width + at), rest)
            sums = fma(load_first(taps + (tap * channels + at), rest), inputs, sums)
        store_first(out + at, times_sigmoid(sums, sums), rest)


@helper
def _to_unit_length(head: Any, width: int, length: float) -> None:
    scale = splat(length / math.sqrt(dot(head, head, width) + UNIT_EPS))
    for at in range(0, width, LANES):
        store_first(head + at, load_first(head + at, width - at) * scale, width - at)


@helper
def _softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


@Kernel
def prepare(
    item: int,
    scratch: Floats,
    runs: Ints,
    keys: int,
    values: int,
    key_width: int,
    value_width: int,
    pages: Floats,
    page_stride: int,
    table: Ints,
    table_stride: int,
    steps: Floats,
    x: Floats,
    x_stride: int,
    guesses: Floats,
    kept_guesses: int,
    taps: Floats,
    tap_count: int,
    rates: Floats,
    biases: Floats,
) -> None:
    """Write one head's part of a run's `steps`, which are laid out as the inputs. `pages` starts at the latest."""
    units, channels = 2 * keys + values, 2 * keys * key_width + values * value_width
    run, unit, inputs = runs + item // units * _RUN_COLUMNS, item % units, channels + 2 * values
    (first, width), head, kept = _locate(unit, keys, key_width, value_width), unit - 2 * keys, tap_count - 1
    start, certain, entries = run[_POSITION], run[_CERTAIN], table + run[_SLOT] * table_stride
    own_guesses = guesses + run[_SLOT] * kept_guesses * inputs
    _clear(scratch, kept * width)
    for tap in range(kept if start else 0):
        page = pages + entries[(start - 1) // PAGE_TOKENS] * page_stride
        _copy(page + (tap * channels + first), scratch + tap * width, width)
    for step in range(run[_STEPS]):
        row = own_guesses + step * inputs if step < run[_ACCEPTED] else x + (run[_ROW] + step) * x_stride
        out, entry = steps + (run[_EARLIER_STEPS] + step) * inputs, (start + step) // PAGE_TOKENS
        _copy(row + first, scratch + kept * width, width)
        _convolve(scratch, taps + first, tap_count, channels, width, out + first)
        _copy(scratch + width, scratch, kept * width)
        strength, time = channels + head, channels + values + head
        if head < 0:
            _to_unit_length(out + first, width, 1 / math.sqrt(width) if unit < keys else 1.0)
        else:
            out[strength] = 1 / (1 + math.exp(-row[strength]))
            out[time] = math.exp(-rates[head] * _softplus(row[time] + biases[head]))
        if step == certain - 1 or (
            step < certain and entries[entry] != entries[(start + step + 1) // PAGE_TOKENS]
        ):
            for tap in range(kept):
                page = pages + entries[entry] * page_stride
                _copy(scratch + tap * width, page + (tap * channels + first), width)
        elif certain <= step < certain + kept_guesses:
            guess = own_guesses + (step - certain) * inputs
            _copy(row + first, guess + first, width)
            if head >= 0:
                guess[strength], guess[time] = row[strength], row[time]


@helper
def _recall(strip: Any, key: Any, width: int) -> Vector:
    sums = splat(0.0)
    for at in range(width):
        sums = fma(splat(key[at]), load(strip + at * LANES), sums)
    return sums


@helper
def _step(
    strip: Any, target: Any, width: int, decay: Vector, change: Vector, heads: tuple[Any, Any, Any]
) -> tuple[Vector, Vector]:
    """Return what the new strip recalls for the query and for the next key, so that a step is one pass."""
    query, key, next_key = heads
    answer, recalled = splat(0.0), splat(0.0)
    for at in range(width):
        line = fma(splat(key[at]), change, load(strip + at * LANES) * decay)
        store(target + at * LANES, line)
        answer, recalled = fma(splat(query[at]), line, answer), fma(splat(next_key[at]), line, recalled)
    return answer, recalled


@Kernel
def recur(
    item: int,
    scratch: Floats,
    runs: Ints,
    keys: int,
    values: int,
    key_width: int,
    value_width: int,
    pages: Floats,
    page_stride: int,
    table: Ints,
    table_stride: int,
    steps: Floats,
    out: Floats,
    out_stride: int,
) -> None:
    """Take one strip through a run's steps. A certain step goes straight to its page, and a guess to `scratch`."""
    strips, channels = -(-value_width // LANES), 2 * keys * key_width + values * value_width
    run, own = runs + item // (values * strips) * _RUN_COLUMNS, item % (values * strips)
    if not run[_STEPS]:
        return
    head, column, inputs = own // strips, own % strips * LANES, channels + 2 * values
    start, entries, own_pages = (
        run[_POSITION],
        table + run[_SLOT] * table_stride,
        pages + own * key_width * LANES,
    )
    query = head // (values // keys) * key_width
    key, place = keys * key_width + query, head * value_width + column
    strip, row = scratch, steps + run[_EARLIER_STEPS] * inputs
    if start:
        strip = own_pages + entries[(start - 1) // PAGE_TOKENS] * page_stride
    else:
        _clear(strip, key_width * LANES)
    recalled = _recall(strip, row + key, key_width)
    for step in range(run[_STEPS]):
        is_certain, following = step < run[_CERTAIN], row + inputs * (step + 1 < run[_STEPS])
        target = own_pages + entries[(start + step) // PAGE_TOKENS] * page_stride if is_certain else scratch
        value = load_first(row + (2 * keys * key_width + place), value_width - column)
        decay = splat(row[channels + values + head])
        change = (value - recalled * decay) * splat(row[channels + head])
        answer, recalled = _step(
            strip, target, key_width, decay, change, (row + query, row + key, following + key)
        )
        if step >= run[_ACCEPTED]:
            store_first(out + ((run[_ROW] + step) * out_stride + place), answer, value_width - column)
        strip, row = target, following
