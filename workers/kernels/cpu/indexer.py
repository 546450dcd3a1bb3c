"""Scoring a row's entries, and picking the best.

A *place* counts the entries that are scored: all that the row sees, or those of its candidate blocks in order.
A `candidate_count` of 0 means all.
"""

from typing import Any

from tf_actor.workers.kernels.cpu.compiler import Floats, Ints, Kernel, helper
from tf_actor.workers.kernels.cpu.latents import shelved
from tf_actor.workers.kernels.cpu.norm import dot

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_HIGHEST_RANK = (1 << 32) - 1


@helper
def _places(seen: int, candidate_count: int, block: int) -> int:
    """The last candidate is the newest block, which may be short."""
    return seen - max(0, -(-seen // block) - candidate_count) * block if candidate_count else seen


@helper
def _entry(place: int, candidates: Any, candidate_count: int, block: int) -> int:
    entry: int = candidates[place // block] * block + place % block if candidate_count else place
    return entry


@Kernel
def score(
    item: int,
    scratch: Floats,
    slots: Ints,
    positions: Ints,
    keys: Floats,
    page_stride: int,
    table: Ints,
    table_stride: int,
    ratio: int,
    candidates: Ints,
    candidates_stride: int,
    candidate_count: int,
    block: int,
    queries: Floats,
    queries_stride: int,
    weights: Floats,
    weights_stride: int,
    heads: int,
    width: int,
    shares: int,
    out: Floats,
    out_stride: int,
) -> None:
    """An item is a share of a row's places."""
    row, share = item // shares, item % shares
    places = _places((positions[row] + 1) // ratio, candidate_count, block)
    pages = table + slots[row] * table_stride
    for place in range(places * share // shares, places * (share + 1) // shares):
        entry = _entry(place, candidates + row * candidates_stride, candidate_count, block)
        key, total = shelved(keys, page_stride, pages, ratio, width, entry), 0.0
        for head in range(heads):
            product = dot(queries + (row * queries_stride + head * width), key, width)
            total += max(product, 0.0) * weights[row * weights_stride + head]
        out[row * out_stride + place] = total


@helper
def _rank(score_bits: Any, unit: int, size: int, places: int, newest: int) -> int:
    """A block's best score, as a whole number in the same order. Both zeros are one, and a NaN is just some number."""
    if newest and (unit + 1) * size >= places:
        return _HIGHEST_RANK
    best = 0
    for place in range(unit * size, min(places, (unit + 1) * size)):
        magnitude = min(score_bits[place] & 0x7FFFFFFF, 0x7F800000)
        best = max(best, (1 << 31) + (-magnitude if score_bits[place] < 0 else magnitude))
    return best


@helper
def _least_picked(
    score_bits: Any, size: int, places: int, newest: int, wanted: int, counts: Any
) -> tuple[int, int]:
    """The lowest rank that is picked, found digit by digit, and how many of that very rank are."""
    least = 0
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        for digit in range(_DIGITS):
            counts[digit] = 0
        for unit in range(-(-places // size)):
            rank = _rank(score_bits, unit, size, places, newest) >> shift
            counts[rank % _DIGITS] += rank // _DIGITS == least
        digit = _DIGITS - 1
        while digit and counts[digit] < wanted:
            wanted -= counts[digit]
            digit -= 1
        least = least * _DIGITS + digit
    return least, wanted


@Kernel
def pick(
    row: int,
    counts: Ints,
    positions: Ints,
    ratio: int,
    candidates: Ints,
    candidates_stride: int,
    candidate_count: int,
    block: int,
    scores: Ints,
    scores_stride: int,
    out: Ints,
    out_stride: int,
    most: int,
    size: int,
    newest: int,
) -> None:
    own, places = scores + row * scores_stride, _places((positions[row] + 1) // ratio, candidate_count, block)
    least, ties = _least_picked(own, size, places, newest, most, counts)
    target = row * out_stride
    for unit in range(-(-places // size)):
        rank = _rank(own, unit, size, places, newest)
        if rank > least or (rank == least and ties > 0):
            out[target] = _entry(unit, candidates + row * candidates_stride, candidate_count, block)
            target, ties = target + 1, ties - (rank == least)
