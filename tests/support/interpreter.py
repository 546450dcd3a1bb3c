"""Triton's interpreter, for machines without a GPU."""

from importlib.util import find_spec

import pytest

# Looked for but not imported: whether it interprets is fixed by its first import.
HAS_TRITON = find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not available on this platform")
