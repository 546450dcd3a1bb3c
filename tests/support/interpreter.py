"""Triton's interpreter, for machines without a GPU."""

from functools import cache
from importlib.util import find_spec

import pytest

# Looked for but not imported: whether it interprets is fixed by its first import.
HAS_TRITON = find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not available on this platform")


@cache
def remember_types():
    """The interpreter spends a third of its time working out the same few types and shapes again."""
    import triton.language as tl
    from triton.runtime import interpreter

    make_block, make_tensor, numpy_type = (
        tl.block_type.__init__,
        tl.tensor.__init__,
        interpreter._get_np_dtype,
    )
    known = {}

    def block(self, element, shape):
        if (key := (element.name, *shape)) not in known:
            make_block(self, element, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    def tensor(self, handle, type):
        if type.name not in known:
            make_tensor(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle)

    def in_numpy(type):
        if (key := ("numpy", type.name)) not in known:
            known[key] = numpy_type(type)
        return known[key]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, in_numpy
