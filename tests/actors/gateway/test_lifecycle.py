"""Starting, closing, and preparers that fail."""

import asyncio
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.actors.gateway.harness import (
    CHAT,
    COMPLETIONS,
    EOS,
    HELLO,
    PATIENCE,
    ScriptedCoordinator,
    chunks,
    error_of,
    fork_preparers,
    listening_gateway,
    local_gateway,
)
from tests.actors.http.doorway import eventually
from tf_actor.actors.actor import Mailbox
from tf_actor.actors.gateway.channels import Switchboard
from tf_actor.actors.gateway.gateway import Listen
from tf_actor.actors.http import limits
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.actors.preparer.process import PreparerProcess
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_gateway import Availability

SLOW_ON_REQUEST = (
    "{% if messages[0].content == 'slow' %}"
    "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}a"
)


@pytest.fixture
def forked(monkeypatch):
    """The test of closing goes without this, and so spawns its preparers as the product does."""
    fork_preparers(monkeypatch)


def preparers(lane: str = "") -> list:
    return [child for child in multiprocessing.active_children() if child.name.startswith(f"preparer-{lane}")]


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        (
            "gateway.gateway",
            {"torch", "transformers", "tokenizers", "jinja2", "llguidance", "deepseek_recipe"},
        ),
        ("preparer.preparer", {"deepseek_recipe"}),
    ],
)
def test_a_process_imports_no_heavy_library_that_it_may_not_need(module, heavy):
    no_torch = "" if "torch" in heavy else "sys.modules['torch'] = None; "  # as in a preparer
    code = f"import sys; {no_torch}import tf_actor.actors.{module}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not heavy & set(modules.split())


async def test_nothing_is_served_before_the_model_is_loaded():
    async with listening_gateway() as server:
        await server.gateway.receive(Availability(ready=True))
        await error_of(await server.http.get("/health"), 503)
        await error_of(await server.http.get("/v1/models"), 503)
        await error_of(await server.post(CHAT, messages=HELLO), 503)


async def test_a_port_in_use_is_explained(tmp_path):
    async with listening_gateway() as server:
        coordinator = ScriptedCoordinator()
        second = local_gateway(coordinator, tmp_path)
        with pytest.raises(OperatorError, match="the port is in use"):
            await second.receive(Listen("127.0.0.1", server.port, Mailbox()))
        await second.close()


async def test_a_broken_template_fails_the_load(forked, tiny):
    async with listening_gateway() as server:
        with pytest.raises(OperatorError, match="chat template failed"):
            await server.load(tiny("{% if %}"))
        assert not preparers()


def test_a_missing_tokenizer_is_explained(tiny):
    served = tiny()
    Path(served.folder, "tokenizer.json").unlink()
    with pytest.raises(OperatorError, match=r"has no tokenizer\.json"):
        Preparer(served)


async def test_a_preparer_that_hangs_or_dies_fails_one_request(forked, tiny, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_PREPARE_SECONDS", 1.0)
    async with listening_gateway() as server:
        await server.make_ready(tiny(SLOW_ON_REQUEST))
        [large] = preparers("large")
        os.kill(large.pid, signal.SIGSTOP)
        padding = "x" * limits.SMALL_BODY_BYTES
        doomed = server.post(CHAT, messages=HELLO, padding=padding)
        assert (await server.serve(server.post(CHAT, messages=HELLO))).status == 200
        slow = server.post(CHAT, messages=[{"role": "user", "content": "slow"}])
        assert "took more than 1 s" in (await error_of(await slow, 400))["message"]
        assert not doomed.done()
        large.kill()
        await error_of(await doomed, 503)
        assert (await server.serve(server.post(CHAT, messages=HELLO))).status == 200
        assert (await server.serve(server.post(CHAT, messages=HELLO, padding=padding))).status == 200


SLOW = [{"role": "user", "content": "slow"}]
PADDING = "x" * limits.SMALL_BODY_BYTES
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}


async def keep_large_preparer_busy(server):
    """Returns its process, and the connection of the request that it works on."""
    [large] = (psutil.Process(child.pid) for child in preparers("large"))
    before = large.cpu_times().user
    _, connection = await server.connect(CHAT, messages=SLOW, padding=PADDING)
    await eventually(lambda: large.cpu_times().user > before + 0.05)
    return large, connection


async def test_a_large_body_holds_up_no_small_schema_and_is_dropped_with_its_client(
    forked, tiny, monkeypatch
):
    monkeypatch.setattr(limits, "LARGE_PREPARE_SECONDS", 3600.0)
    async with listening_gateway() as server:
        await server.make_ready(tiny(SLOW_ON_REQUEST))
        [large] = preparers("large")
        _, connection = await keep_large_preparer_busy(server)
        posted = server.post(CHAT, messages=HELLO, response_format=SCHEMA)
        generation = await server.coordinator.accept()
        await server.coordinator.emit(generation.id, [EOS], "stop")
        assert generation.sampling.grammar and (await posted).status == 200
        assert large.is_alive()
        connection.close()
        await eventually(lambda: large.exitcode == -signal.SIGKILL)
        assert (await server.serve(server.post(CHAT, messages=HELLO, padding=PADDING))).status == 200


async def test_a_stopped_or_starved_preparer_is_replaced_even_without_its_folder(forked, tiny, monkeypatch):
    async with listening_gateway() as server:
        await server.make_ready(tiny(SLOW_ON_REQUEST))
        [small] = preparers("small")
        os.kill(small.pid, signal.SIGSTOP)
        shutil.rmtree(server.gateway._runtime_dir)
        assert (await server.serve(server.post(CHAT, messages=HELLO))).status == 200
        assert small.exitcode == -signal.SIGKILL

        [starved], send = preparers("small"), PreparerProcess.send

        async def lose_once(*_):
            """The preparer then gets no processor time, though nothing has stopped it."""
            monkeypatch.setattr(PreparerProcess, "send", send)

        monkeypatch.setattr(PreparerProcess, "send", lose_once)
        monkeypatch.setattr(limits, "SMALL_PREPARE_SECONDS", 1.0)
        assert (await server.serve(server.post(CHAT, messages=HELLO))).status == 200
        assert starved.exitcode == -signal.SIGKILL


async def test_no_preparer_ever_reads_files_that_have_changed(forked, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tf_actor.actors.preparer.pool.ABANDONED_SECONDS", 0.0)
    async with listening_gateway() as server:
        await server.load(tiny(SLOW_ON_REQUEST))
        await server.gateway.receive(Availability(ready=True))
        tiny("b")
        (tmp_path / "tokenizer.json").unlink()
        large, connection = await keep_large_preparer_busy(server)
        connection.close()
        before = large.cpu_times().user
        await eventually(lambda: large.cpu_times().user > before + 0.3)  # the hang-up has not ended it
        assert server.supervisor.is_empty()
        large.kill()
        order = await asyncio.wait_for(server.supervisor.take(), PATIENCE)
        assert order.is_failure and "chat_template.jinja has changed" in order.cause
        await error_of(await server.post(CHAT, messages=HELLO, padding=PADDING), 503)
        assert (await server.serve(server.post(CHAT, messages=HELLO))).status == 200
        posted = server.post(CHAT, messages=HELLO, response_format=SCHEMA)  # the first to need llguidance
        await server.coordinator.emit((await server.coordinator.accept()).id, [EOS], "stop")
        assert (await posted).status == 200


async def fail(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("chore", ["forward_messages", "keep_time"])
async def test_a_chore_that_raises_ends_the_gateway(chore, monkeypatch, tmp_path):
    monkeypatch.setattr(Switchboard, chore, fail)
    coordinator = ScriptedCoordinator()
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(local_gateway(coordinator, tmp_path).run(), PATIENCE)


async def test_a_lane_that_raises_answers_its_requests_and_ends_the_gateway(forked, tiny, monkeypatch):
    monkeypatch.setattr(PreparerProcess, "send", fail)
    async with listening_gateway() as server:
        await server.make_ready(tiny())
        for _ in range(2):
            await error_of(await server.post(COMPLETIONS, prompt="a"), 503)
        with pytest.raises(ZeroDivisionError):
            await asyncio.wait_for(server.running, PATIENCE)


async def test_closing_ends_every_reply_and_every_process(tiny):
    async with listening_gateway() as server:
        await server.make_ready(tiny())
        finished = server.post(COMPLETIONS, prompt="a", stream=True)
        generation = await server.coordinator.accept()
        unfinished = server.post(COMPLETIONS, prompt="a", stream=True)
        await server.coordinator.accept()
        await asyncio.wait([finished, unfinished])
        await server.coordinator.emit(generation.id, [EOS], "stop")
        await server.gateway.close()
        assert (await chunks(await finished))[-1]["choices"][0]["finish_reason"] == "stop"
        assert "shutting down" in (await chunks(await unfinished))[-1]["error"]["message"]
        assert not preparers()
