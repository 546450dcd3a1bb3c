"""The real router, with keys, in front of two mocks of another engine."""

import asyncio
import contextlib
import json

import aiohttp
import pytest
import pytest_asyncio

from tests.support.backends import MockEngine, running_router

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY, BACKEND_KEY = "the-clients-key", "the-routers-key"


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Fleet:
    def __init__(self, router, short, long, http):
        self.router, self.short, self.long, self.http = router, short, long, http

    def post(self, **body):
        return self.http.post("/v1/completions", json={"prompt": "a"} | body)

    def admin(self, **message):
        return asyncio.to_thread(self.router.admin, message)

    async def wait_for_states(self, *states):
        while [each["state"] for each in (await self.admin(op="backends"))["backends"]] != [*states]:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    @property
    def open(self):
        return self.short.open | self.long.open


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_fleet():
    async with MockEngine(100) as short, MockEngine(100_000) as long:
        flags = (
            "--backend",
            short.url,
            "--backend",
            f"{long.url}/v1",
            "--api-key",
            KEY,
            "--backend-api-key",
            BACKEND_KEY,
        )
        starting = running_router(*flags)
        router = await asyncio.to_thread(starting.__enter__)
        try:
            options = {"headers": {"x-api-key": KEY}, "connector": aiohttp.TCPConnector(limit=0)}
            async with aiohttp.ClientSession(f"http://127.0.0.1:{router.port}", **options) as http:
                yield Fleet(router, short, long, http)
        finally:
            starting.__exit__(None, None, None)


@pytest_asyncio.fixture(loop_scope="module")
async def fleet(shared_fleet):
    await shared_fleet.wait_for_states("up", "up")
    for engine in shared_fleet.short, shared_fleet.long:
        engine.requests.clear()
        engine.release.clear()
        engine.status = 200
    yield shared_fleet
    await until(lambda: not shared_fleet.open)
    assert "Traceback" not in shared_fleet.router.log


async def last_events(response):
    *_, error, done, _ = (await response.text()).split("\n\n")
    return json.loads(error.removeprefix("data: "))["error"], done


async def test_keys_stop_at_the_router_and_the_longest_context_is_listed(fleet):
    assert (await fleet.http.post("/v1/completions", headers={"x-api-key": "wrong"})).status == 401
    assert (await (await fleet.http.get("/v1/models")).json())["data"][0]["max_model_len"] == 100_000
    assert (await fleet.post(prompt="word " * 5000, guided_regex="only it knows")).status == 200
    [(headers, body)] = fleet.long.requests
    assert (headers["Authorization"], body["guided_regex"]) == (f"Bearer {BACKEND_KEY}", "only it knows")
    assert KEY not in str(headers)


async def test_a_prompt_that_was_longer_than_it_looked_moves_on(fleet):
    assert (await fleet.post(prompt="a " * 120, max_tokens=1)).status == 200
    assert (len(fleet.short.requests), len(fleet.long.requests)) == (1, 1)


async def test_an_overloaded_backend_is_passed_over_until_all_are(fleet):
    fleet.short.status = 429
    assert (await fleet.post(max_tokens=1)).status == 200
    fleet.long.status = 429
    assert (await fleet.post(max_tokens=1)).status == 429


async def test_an_event_passes_at_once_and_a_hang_up_reaches_the_backend(fleet):
    response = await fleet.post(stream=True)
    assert b"choices" in await response.content.readline()
    assert fleet.open
    response.close()


async def test_a_reader_that_stalls_holds_the_backend_back(fleet):
    response = await fleet.post(stream=True, max_tokens=5000, word="a" * 20_000)
    await asyncio.sleep(0.5)
    [request] = (await fleet.admin(op="list"))["requests"]
    assert request["paused"] and request["generated_tokens"] < 1000
    response.close()


async def test_a_cancel_and_a_death_end_the_stream_with_an_error_event(fleet):
    response = await fleet.post(stream=True)
    [request] = (await fleet.admin(op="list"))["requests"]
    assert (await fleet.admin(op="cancel", id=request["id"]))["ok"]
    assert (await last_events(response))[0]["code"] == "cancelled"
    await until(lambda: not fleet.open)

    response = await fleet.post(stream=True)
    next(iter(fleet.open)).abort()
    error, done = await last_events(response)
    assert (error["code"], done) == ("unavailable", "data: [DONE]")


async def test_a_backend_drains_and_comes_back(fleet):
    response = await fleet.post(stream=True, max_tokens=1000)
    await fleet.admin(op="backends", drain=[fleet.long.url])
    await fleet.wait_for_states("up", "draining")
    assert (await fleet.post(max_tokens=1000)).status == 200 and len(fleet.long.requests) == 1
    fleet.long.release.set()
    assert (await response.text()).endswith("[DONE]\n\n")
    await fleet.wait_for_states("up")
    assert not (await fleet.admin(op="backends", add=["file:///etc"]))["ok"]
    await fleet.admin(op="backends", add=[fleet.long.url])


async def test_a_thousand_streams_at_once(fleet):
    from tf_actor.actors.http.connections import Connections

    Connections()  # which raises this process's limit on open files
    responses = await asyncio.gather(
        *(fleet.post(stream=True, max_tokens=3, word=str(each)) for each in range(1000))
    )
    assert len(fleet.open) == 1000 and fleet.short.open and fleet.long.open
    fleet.short.release.set()
    fleet.long.release.set()
    for index, response in enumerate(responses):
        assert (await response.text()).count(f'"{index}"') == 3


async def test_a_router_that_is_told_to_stop_ends_with_its_last_stream():
    async with MockEngine(100) as engine:
        with contextlib.ExitStack() as stack:
            starting = running_router("--backend", engine.url, "--drain-s", 3600)
            router = await asyncio.to_thread(stack.enter_context, starting)
            async with aiohttp.ClientSession(f"http://127.0.0.1:{router.port}") as http:
                response = await http.post("/v1/completions", json={"prompt": "a", "stream": True})
                router.process.terminate()
                await until(lambda: "Stopping" in router.log)
                assert (await http.get("/health")).status == 503
                engine.release.set()
                assert (await response.read()).endswith(b"data: [DONE]\n\n")
            assert await asyncio.to_thread(router.process.wait, 30) == 0
