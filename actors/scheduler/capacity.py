"""What a router needs to know of a scheduler, to predict a request's wait here."""

from tf_actor.actors.scheduler.core import Scheduler
from tf_actor.protocol.messages.relay import Capacity
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import PAGE_TOKENS

_CHUNK, _DEPTH = 256, 4096


def capacity_of(scheduler: Scheduler, fingerprint: str) -> Capacity:
    machine, costs, stats = scheduler.machine, scheduler.costs, scheduler.stats()
    shallow, deep = (
        costs.slices.seconds(machine.slice_work([Rows(0, start, _CHUNK, False)], machine.steps)) / _CHUNK
        for start in (0, _DEPTH)
    )
    pair_seconds = (deep - shallow) / _DEPTH
    prompts = [request for request in scheduler.requests.values() if request.state != "decode"]
    backlog = sum(
        (each.length - each.prefilled) * (shallow + (each.length + each.prefilled) / 2 * pair_seconds)
        for each in prompts
    )
    streams = [Rows.of_round(0, each.planned) for each in scheduler.requests.values() if each.wants_round]
    policy, tiers = scheduler.policy, scheduler.tiers.all
    # The disk repeats what the device has, and host memory adds to it.
    reaches = {tier: tier.pages + stats.pages * (name == "host") for name, tier in tiers.items()}
    largest = max(reaches, key=reaches.__getitem__, default=None)
    return Capacity(
        context=machine.context,
        slots=scheduler.settings.streams,
        kv_tokens=stats.pages * PAGE_TOKENS,
        row_seconds=shallow,
        pair_seconds=pair_seconds,
        round_seconds=costs.rounds.seconds(machine.round_work(streams or [Rows.of_round(0, 0)])),
        prefill_share=1 - policy.decode_share if policy.name == "deadline" else 0.0,
        requests=len(scheduler.requests),
        streams=len(streams),
        kv_tokens_in_use=stats.pages_in_use * PAGE_TOKENS,
        backlog_seconds=backlog,
        fingerprint=fingerprint,
        stored_tokens=reaches[largest] * PAGE_TOKENS if largest else 0,
        restore_seconds=largest.read_seconds(0) / PAGE_TOKENS if largest else 0.0,
        outlives_restarts="disk" in tiers,
    )
