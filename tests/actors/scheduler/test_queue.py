"""Jobs last in the queue while their ranks change, and events alone replay a run."""

from tests.actors.scheduler.worlds import make_world, run_until_ended, send, start_streams
from tf_actor.actors.scheduler.queue import BLOCKED, Job, JobQueue
from tf_actor.protocol.messages.to_admin import SetSettings
from tf_actor.protocol.messages.to_worker import Round, Slice


class Idle(Job):
    is_done = False
    cut = advance = None


def test_the_lowest_rank_comes_first_and_ties_go_to_the_earlier_job():
    queue, (early, late, urgent) = JobQueue(), (Idle(), Idle(), Idle())
    for job in early, late, urgent:
        queue.push(job)
    assert queue.first() is None

    queue.rerank({late: (0, 1), early: (0, 1), urgent: (-1,)})
    assert queue.in_order() == [urgent, early, late]
    queue.rerank({urgent: BLOCKED})
    assert queue.first() is early

    early.is_done = True
    queue.rerank({})
    assert queue.in_order() == [late, urgent]


def test_a_prompt_of_one_token_is_still_a_slice():
    world = make_world()
    run_until_ended(world, send(world, "one", 1, max_tokens=2))
    assert [type(ran.task) for ran in world.history] == [Slice, Round]


def test_events_alone_replay_a_run_that_was_retuned():
    world, log = make_world(), []
    handle = world.scheduler.handle

    def logged(event, now):
        log.append((event, now, handle(event, now)))
        return log[-1][2]

    world.scheduler.handle = logged
    start_streams(world, max_tokens=100)
    send(world, "long", 1000)
    world.at(0.5, SetSettings(max_gap_ms=30))
    world.run()

    def replay(entries):
        fresh = make_world().scheduler
        return (fresh.handle(event, now).to_workers == sent.to_workers for event, now, sent in entries)

    assert all(replay(log))
    assert not all(replay(entry for entry in log if not isinstance(entry[0], SetSettings)))
