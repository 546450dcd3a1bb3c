"""`/dashboard/state`, which the page polls."""

import re

import pytest
from pytest import approx

from tests.actors.monitor.rig import Rig
from tests.actors.scheduler.worlds import LAYERS, send, start_streams
from tf_actor.actors.http.access import Guard
from tf_actor.actors.monitor.observer import MAX_ROWS
from tf_actor.actors.monitor.timeline import MAX_ENDED, MAX_SPANS, WATCH_SECONDS
from tf_actor.protocol.keys import ApiKey, KeyAttributes
from tf_actor.protocol.messages.relay import VIEWER_HEADER
from tf_actor.protocol.messages.to_worker import Round
from tf_actor.protocol.settings import AccessSettings


@pytest.fixture
async def rig():
    async with Rig().serving() as rig:
        await rig.state()  # recording starts with the first poll
        yield rig


async def test_polls_give_each_task_once_as_the_device_ran_it(rig):
    start_streams(rig.world, max_tokens=50)
    send(rig.world, "long", 800, at=0.2)
    rig.run_to(1)
    first = await rig.state()
    rig.world.run()
    spans = first["spans"] + (await rig.state(first["recorded"]))["spans"]

    assert len(spans) == len(rig.world.history) > len(first["spans"]) > 0
    for span, ran in zip(spans, rig.world.history, strict=True):
        assert (span["start"], span["end"]) == approx((ran.start, ran.end))
        if isinstance(task := ran.task, Round):
            assert (span["first_layer"], span["end_layer"], span.get("parts")) == (0, LAYERS, None)
            continue
        assert (int(span["first_layer"]), int(span["end_layer"])) == (task.first_layer, task.end_layer)
        assert [part["id"] for part in span["parts"]] == ran.names[task.riders :]
        assert span.get("riders", 0) == task.riders
    assert any("riders" in span for span in spans) and any(span["end_layer"] % 1 for span in spans)
    assert first["engine"]["running"]["start"] == approx(spans[len(first["spans"])]["start"])


async def test_nothing_is_recorded_once_no_page_asks(rig):
    stream = send(rig.world, "stream", 32, 10, at=WATCH_SECONDS + 1)
    rig.world.run()
    state = await rig.state()
    assert (len(stream.tokens), state["recorded"], state["engine"]["rows"]) == (10, 0, [])


async def test_only_the_latest_spans_are_kept(rig):
    send(rig.world, "stream", 32, MAX_SPANS + 100)
    for time in range(5, 20, 5):
        rig.run_to(time)
        state = await rig.state()
    assert state["recorded"] > len(state["spans"]) == MAX_SPANS
    assert state["spans"][-1]["end"] == rig.world.history[-1].end


async def test_rows_are_the_running_then_the_queued_then_the_last_to_end():
    async with Rig(parallel=2).serving() as rig:
        await rig.state()
        clients = [send(rig.world, str(index), 8, 5 + index, at=index / 1e6) for index in range(100)]
        rig.world.run(until=lambda: clients[9].ending)
        rows = (await rig.state())["engine"]["rows"]
    listed = [*range(10, 10 + MAX_ROWS), *range(9, 9 - MAX_ENDED, -1)]
    assert [int(row["status"]["id"]) for row in rows] == listed
    assert [row["ending"] for row in rows] == [None] * MAX_ROWS + ["length"] * MAX_ENDED
    assert rows[MAX_ROWS]["longest_gap"] == max(clients[9].gaps)


@pytest.mark.parametrize(("seen", "status"), [("x", 400), ("-1", 400), ("", 400), ("9" * 30, 200)])
async def test_any_count_gets_an_answer(rig, seen, status):
    assert (await rig.client.get("/dashboard/state", params={"seen": seen})).status == status


async def test_only_the_pages_own_files_are_served_and_only_read(rig):
    assert (await rig.client.get("/dashboard/")).url.path == "/dashboard"
    assert (await rig.client.get("/dashboard/dashboard.py")).status == 404
    assert (await rig.client.post("/dashboard/state")).status == 405


@pytest.mark.parametrize(
    ("key", "relayed", "visible"),
    [
        ("ana", "", ["ana", "ana/u", "ana/u/v"]),
        ("anabel", "", ["anabel"]),
        ("root", "", ["ana", "ana/u", "ana/u/v", "anabel"]),
        ("ana", "u", ["ana/u", "ana/u/v"]),
        ("anabel", "ana", []),
        ("root", "ana", []),
    ],
)
async def test_a_key_sees_its_own_requests_and_the_totals(key, relayed, visible):
    keys = {"ana": "ana", "anabel": "anabel", "root": ApiKey("root", KeyAttributes(operator=True))}
    headers = {"x-api-key": key, VIEWER_HEADER: relayed}
    async with Rig().serving(middlewares=[Guard(AccessSettings(), keys).check]) as rig:
        await rig.client.get("/dashboard/state", headers=headers)
        for caller in "ana", "ana/u", "ana/u/v", "anabel":
            send(rig.world, f"<{caller} ended>", 40, 1, caller=caller)
            send(rig.world, f"<{caller} open>", 3000, 1, caller=caller)
        rig.run_to(2)
        answer = await rig.client.get("/dashboard/state", headers=headers)
        text, state = await answer.text(), await answer.json()
    own = {f"<{caller} {stage}>" for caller in visible for stage in ("ended", "open")}
    assert set(re.findall("<.*?>", text)) == {row["status"]["id"] for row in state["engine"]["rows"]} == own
    assert (state["engine"]["stats"]["running"], state["engine"]["totals"]["prompt_tokens"]) == (4, 160)
    assert all("parts" in span for span in [*state["spans"], state["engine"]["running"]])
