"""Which part of the model each rank holds.

Ranks divide a matrix's output columns, or whole heads. The product that ends a block is summed in *parts* of its
inputs, which ranks may divide too. The model alone decides those parts, so the number of ranks changes no bit.
"""

import math
from itertools import pairwise

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.shape import TRELLIS_BLOCK
from tf_actor.protocol.families.spec import INT8_GROUP, MXFP4_GROUP, ModelSpec

_COLUMN_UNIT = 16
_WIDE_MODEL = 8192
"""From this hidden size on, a model usually needs four GPUs, so its sums have four parts."""


def split(count: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by one at most."""
    return [range(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def split_columns(count: int, ranks: int, unit: int = _COLUMN_UNIT) -> list[range]:
    """Each rank's output columns, in whole units where there are enough."""
    if count < unit * ranks:
        return split(count, ranks)
    units = split(-(-count // unit), ranks)
    return [range(part.start * unit, min(count, part.stop * unit)) for part in units]


def column_unit(spec: ModelSpec) -> int:
    return TRELLIS_BLOCK if spec.stored_format and spec.stored_format.encoding == "exl3" else _COLUMN_UNIT


def summed_parts(spec: ModelSpec, inputs: int, quantization: str | None) -> list[range]:
    """Equal parts of the inputs of a product that ends a block. No scale or rotation may span two."""
    unit = math.lcm(column_unit(spec), INT8_GROUP if quantization else 1)
    if stored := spec.stored_format:
        unit = math.lcm(unit, stored.block[1] if stored.block else MXFP4_GROUP)
    counts = (4, 2) if spec.hidden_size >= _WIDE_MODEL else (2,)
    return split(inputs, next((count for count in counts if inputs % (count * unit) == 0), 1))


def split_heads(spec: ModelSpec, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and key heads. With more ranks than key heads, several hold the same one."""
    if ranks > spec.query_heads:
        raise OperatorError(f"--tp {ranks} is more than the model's {spec.query_heads} attention heads.")
    if spec.deepseek:
        return _split_output_groups(spec, spec.deepseek.output_groups, ranks)
    group = spec.query_heads // spec.key_heads
    if ranks <= spec.key_heads:
        return [(range(keys.start * group, keys.stop * group), keys) for keys in split(spec.key_heads, ranks)]
    return [
        (range(key * group + part.start, key * group + part.stop), range(key, key + 1))
        for key, holders in enumerate(split(ranks, spec.key_heads))
        for part in split(group, len(holders))
    ]


def _split_output_groups(spec: ModelSpec, groups: int, ranks: int) -> list[tuple[range, range]]:
    """DeepSeek's heads stay with the others of their group. Every rank holds the one key head."""
    narrowest = min(spec.hidden_size, spec.intermediate_size, spec.vocab_size)
    if ranks > (most := max(1, min(groups, narrowest // column_unit(spec)))):
        raise OperatorError(
            f"--tp {ranks} is more than the {most} parts that this model can be divided into."
        )
    heads = spec.query_heads // groups
    return [(range(part.start * heads, part.stop * heads), range(1)) for part in split(groups, ranks)]
