"""Giving a scheduler another number of pages, between a crash and its recovery."""

from tf_actor.actors.scheduler.calibration import Machine
from tf_actor.actors.scheduler.core import Scheduler
from tf_actor.actors.scheduler.memory import PagePool


def resize_cache(scheduler: Scheduler, machine: Machine) -> None:
    memory = scheduler.memory
    assert memory.available == memory.capacity and machine.context == scheduler.machine.context
    scheduler.machine, memory.capacity = machine, machine.pages
    memory.pools = [PagePool(size) for size in machine.pool_pages(scheduler.settings)]
