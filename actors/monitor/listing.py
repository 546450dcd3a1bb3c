"""Listing requests for a screen, which has room for only a few of a long queue."""

from itertools import chain, islice

from tf_actor.actors.scheduler.core import Scheduler
from tf_actor.actors.scheduler.request import Request


def may_see(viewer: str, caller: str) -> bool:
    """A caller is a key's name, and behind a router, that of the key shown there. The empty viewer sees all."""
    return not viewer or caller == viewer or caller.startswith(f"{viewer}/")


def foremost(scheduler: Scheduler, limit: int, viewer: str = "") -> list[Request]:
    """List the running requests and then the queued, each in order of arrival."""
    requests = scheduler.requests.values()
    running = (request for request in requests if request.shown_state != "queued")
    queued = (request for request in requests if request.shown_state == "queued")
    # Knowing how many run ends the search early: they are mostly among the oldest.
    ordered = chain(islice(running, scheduler.stats().running), queued)
    return list(islice((each for each in ordered if may_see(viewer, each.generation.caller)), limit))
