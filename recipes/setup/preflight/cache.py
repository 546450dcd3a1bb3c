"""Whether this node has room for the cache's tiers."""

import os
import shutil
from collections.abc import Iterator

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.settings import Settings
from tf_actor.protocol.system.cache_folder import root_of
from tf_actor.recipes.setup.preflight.findings import Finding, describe_size


def check_cache(settings: Settings, free_memory: int) -> Iterator[Finding]:
    cache = settings.cache
    if not settings.scheduler.prefix_cache and (cache.cache_dir or cache.cache_host_gib):
        yield Finding(
            "warning", "memory", "The prefix cache is off, so --cache-dir and --cache-host-gib do nothing."
        )
    if (cache.cache_host_gib or 0) * 2**30 > free_memory:
        advice = f"--cache-host-gib is more than the {describe_size(free_memory)} that are free. Lower it."
        yield Finding("problem", "memory", advice)
    if cache.cache_dir:
        try:
            yield _check_folder(cache.cache_dir, cache.cache_dir_gib or 0)
        except OperatorError as error:
            yield Finding("problem", "disk", str(error))
    elif cache.cache_dir_gib:
        yield Finding("problem", "disk", "--cache-dir-gib limits a folder. Name that with --cache-dir.")


def _check_folder(cache_dir: str, gibibytes: float) -> Finding:
    root = root_of(cache_dir).absolute()
    nearest = next(each for each in (root, *root.parents) if os.access(each, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding("problem", "disk", f"Cannot use {root} as --cache-dir: cannot write in {nearest}.")
    if gibibytes * 2**30 > (total := shutil.disk_usage(nearest).total):
        return Finding(
            "warning", "disk", f"--cache-dir-gib is more than its disk's {describe_size(total)}. Lower it."
        )
    return Finding("ok", "disk", f"{root} can hold the cache.")
