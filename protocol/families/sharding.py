"""Which part of the model each rank holds.

Ranks divide a matrix's output columns, or whole heads. The product that ends a block is summed in *parts* of its
inputs, which ranks may divide too. The model alone decides those parts, so the number of ranks changes no bit.
"""

from itertools import pairwise

COLUMN_UNIT = 16

HeadShares = list[tuple[range, range]]
"""Each rank's query heads and key heads."""


def split(count: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by one at most."""
    return [range(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def split_columns(count: int, ranks: int, unit: int = COLUMN_UNIT) -> list[range]:
    """Each rank's output columns, in whole units where there are enough."""
    if count < unit * ranks:
        return split(count, ranks)
    units = split(-(-count // unit), ranks)
    return [range(part.start * unit, min(count, part.stop * unit)) for part in units]


def split_grouped_heads(queries: int, keys: int, ranks: int) -> HeadShares:
    """With more ranks than key heads, several hold the same one."""
    group = queries // keys
    if ranks <= keys:
        return [(range(own.start * group, own.stop * group), own) for own in split(keys, ranks)]
    return [
        (range(key * group + part.start, key * group + part.stop), range(key, key + 1))
        for key, holders in enumerate(split(ranks, keys))
        for part in split(group, len(holders))
    ]
