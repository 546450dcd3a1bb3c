"""How much of a GPU's memory a worker may take. The dry run, preflight and the worker all ask here."""

_OWN_UTILIZATION = 0.9
# On unified memory the system's own use counts as taken already, so less needs to be held back.
_UNIFIED_UTILIZATION = 0.95


def usable_bytes(free: int, total: int, utilization: float | None, *, unified: bool) -> int:
    """What is free, less the reserve. On unified memory, these are the host's `MemAvailable` and total."""
    share = utilization or (_UNIFIED_UTILIZATION if unified else _OWN_UTILIZATION)
    return int(free - (1 - share) * total)
