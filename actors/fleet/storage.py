"""What the workers are told of the cache's tiers, and what rank 0 makes of their answers."""

import hashlib
import logging
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from tf_actor.protocol.families.spec import LocalModel
from tf_actor.protocol.messages.to_coordinator import Moved
from tf_actor.protocol.messages.to_supervisor import Allocated
from tf_actor.protocol.messages.to_worker import TierSetup
from tf_actor.protocol.settings import CacheSettings, Settings
from tf_actor.protocol.tiers import Storage, owner_of

log = logging.getLogger(__name__)


def describe_tiers(
    settings: Settings,
    model: LocalModel,
    contents: str,
    device_kind: str,
    scopes: Mapping[str, str],
    engines: int,
) -> TierSetup:
    """`contents` stands for the checkpoint's files and the software. `scopes` has each key's, by its name."""
    if not settings.scheduler.prefix_cache:
        return TierSetup(CacheSettings(cache_host_gib=0))
    weights, workers = settings.model, settings.workers
    bits = (
        (contents, msgspec.json.encode(model.spec), weights.precision),
        (workers.device, device_kind, workers.tp, workers.allow_inexact),
    )
    callers = {owner_of(scope): name for name, scope in scopes.items()}
    return TierSetup(settings.cache, hashlib.sha256(repr(bits).encode()).hexdigest(), callers, engines)


def common_storage(answers: Sequence[Allocated]) -> list[Storage]:
    """A tier or an entry is of use only if every rank has it."""
    for note in dict.fromkeys(note for answer in answers for note in answer.storage_notes):
        log.warning("%s", note)
    found = []
    for first in answers[0].storage:
        ranks = [each for answer in answers for each in answer.storage if each.tier == first.tier]
        if len(ranks) == len(answers):
            found.append(_common(ranks))
            _announce(found[-1])
    return found


def _common(ranks: Sequence[Storage]) -> Storage:
    first = ranks[0]
    if len(ranks) == 1:
        return first
    shared = set(first.entries).intersection(*(each.entries for each in ranks))
    return Storage(
        first.tier,
        min(each.limit for each in ranks),
        tuple(map(max, *(each.entry_bytes for each in ranks))),
        [name for name in first.entries if name in shared],
        list({name for each in ranks for name in (*each.entries, *each.strays)} - shared),
    )


def _announce(storage: Storage) -> None:
    found = f", and has {len(storage.entries):,} entries" if storage.tier == "disk" else ""
    log.info("The %s cache may take %.3g GiB for each worker%s.", storage.tier, storage.limit / 2**30, found)


def common_transfer(ranks: Sequence[Moved]) -> Moved:
    """It gets only as far as on the rank where it got least far, and takes as long as on the slowest."""
    least = min(ranks, key=lambda each: (each.entries, each.trouble != "lost", not each.trouble))
    skipped = frozenset(name for each in ranks for name in each.skipped)
    return replace(least, seconds=max(each.seconds for each in ranks), skipped=skipped)
