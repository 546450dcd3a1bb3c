import asyncio

import pytest

from tf_actor.actors.fleet import group as group_module
from tf_actor.actors.fleet.group import WorkerGroup
from tf_actor.actors.fleet.ranks import Rank, RankFailure
from tf_actor.protocol.messages.to_coordinator import TaskDone
from tf_actor.protocol.messages.to_supervisor import Failed, Hello, Loaded, Loading
from tf_actor.protocol.messages.to_worker import Slice


class ScriptedRank(Rank):
    def __init__(self, number):
        super().__init__(number)
        self.end = asyncio.get_running_loop().create_future()

    async def launch(self, life):
        pass

    async def ended(self):
        return await asyncio.shield(self.end)

    async def halt(self):
        pass


async def discard(*_):
    pass


@pytest.fixture
async def ranks():
    return [ScriptedRank(0), ScriptedRank(1)]


@pytest.fixture
async def group(ranks, monkeypatch):
    monkeypatch.setattr(group_module, "PULSE_SECONDS", 0.001)
    monkeypatch.setattr(group_module, "_TASK_GRACE_SECONDS", 0.005)
    group = WorkerGroup(1, ranks, discard, print)
    for rank in ranks:
        await group.hear(bytes([rank.number]), Hello(rank.number, 1))
    await group.expect_from_all(Hello, 60, "start")
    return group


async def failure_within(group, seconds):
    try:
        await asyncio.wait_for(group.watch(), seconds)
    except RankFailure as failure:
        return str(failure)
    except TimeoutError:
        return None


def task(expected_seconds):
    return Slice(1, 0, 1, [], expected_seconds=expected_seconds)


async def test_a_task_that_is_never_answered_is_a_hang(group):
    await group.send(task(0))
    assert "hangs: a task has taken" in await failure_within(group, 60)


async def test_an_answered_task_or_one_expected_to_be_long_is_no_hang(group):
    await group.send(task(0))
    await group.hear(b"\0", TaskDone(1, 0.0, ()))
    assert await failure_within(group, 0.1) is None
    await group.send(task(60))
    assert await failure_within(group, 0.1) is None


async def test_a_failed_collective_is_blamed_on_the_rank_that_died(group, ranks):
    await group.hear(b"\0", Failed("reset by peer", lost_peer=True))
    asyncio.get_running_loop().call_soon(ranks[1].end.set_result, "was killed")
    assert await failure_within(group, 60) == "Worker 1 was killed."


async def test_a_failed_collective_is_the_cause_if_no_other_shows(group):
    await group.hear(b"\1", Failed("reset by peer", lost_peer=True))
    assert await failure_within(group, 60) == "Worker 1 lost the other workers: reset by peer"


async def test_a_load_may_outlast_its_limit_while_any_rank_makes_progress(group):
    await group.hear(b"\0", Loaded(7))
    loading = asyncio.ensure_future(group.expect_from_all(Loaded, 0.5, "load"))
    for step in range(20):
        await group.hear(b"\1", Loading("Loading weights", step, 20))
        await asyncio.sleep(0.04)
    await group.hear(b"\1", Loaded(5))
    assert await loading == [Loaded(7), Loaded(5)]


async def test_a_silent_load_is_blamed_on_the_rank_that_fell_silent_first(group):
    for address in (b"\1", b"\0"):
        await group.hear(address, Loading("Loading weights", 1, 20))
    with pytest.raises(RankFailure, match=r"Worker 1 did not load within 0\.01 s"):
        await group.expect_from_all(Loaded, 0.01, "load")
