"""Who is blamed for a crash."""

from tests.actors.scheduler.worlds import make_world, send
from tf_actor.actors.scheduler.events import Crash
from tf_actor.protocol.messages.to_coordinator import Cancel


def test_a_cancelled_culprits_last_crash_convicts_nobody_else():
    world = make_world()
    culprit, innocent = send(world, "culprit", 20), send(world, "innocent", 20)
    world.poison = "culprit", 10
    world.at(0, Crash())  # This one has no cause, and gives both a first strike.
    world.run(until=lambda: len(culprit.admissions) == 3)
    world.at(world.now, Cancel("culprit"))
    world.run()
    assert (culprit.ending.reason, innocent.ending.reason) == ("cancelled", "length")
