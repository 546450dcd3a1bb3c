"""A stream outlives its backends."""

import asyncio
from datetime import datetime, timedelta

import pytest

from tests.actors.router.rig import Engine, RelayEngine, routed, until
from tf_actor.actors.router import attempts, backends, exchange, routes
from tf_actor.actors.router.attempts import MAX_ATTEMPTS


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    for module in backends, exchange:
        monkeypatch.setattr(module, "CHECK_SECONDS", 0.01)


async def stream(router, tokens):
    response = await router.post(
        "/v1/completions", json={"prompt": "a", "stream": True, "max_tokens": tokens}
    )
    return await response.text()


def events(count):
    return "".join(f"data: {token}\n\n" for token in range(count))


async def test_attempts_count_afresh_after_progress_and_keep_the_requests_date(monkeypatch):
    class Clock:
        time = datetime(2030, 1, 1, 23, 59, 58)

        @classmethod
        def now(cls):
            cls.time += timedelta(seconds=1)
            return cls.time

    monkeypatch.setattr(routes, "datetime", Clock)
    engines = RelayEngine(stint=2), RelayEngine(stint=2)
    async with routed(*engines) as router:
        assert await stream(router, 20) == events(20)
    assert [len(engine.requests) for engine in engines] == [5, 5]
    assert {each["date"] for engine in engines for each in engine.requests} == {"2030-01-01T23:59:59"}


async def test_a_stream_waits_for_the_first_backend_when_the_second_goes_too():
    first, second = engines = RelayEngine(stint=3), RelayEngine(stint=3)
    first.stays_down = second.stays_down = True
    async with routed(*engines) as router:
        reply = asyncio.create_task(stream(router, 9))
        await until(lambda: not router.backends.up())
        first.is_up = True
        assert await reply == events(9)


async def test_a_stream_that_outgrows_the_short_pool_returns_to_the_long_one():
    long, short = RelayEngine(stint=5), RelayEngine(stint=100, context=10)
    async with routed(long, short) as router:
        assert await stream(router, 20) == events(20)
    assert len(short.requests) == 1


async def test_the_wait_has_an_end(monkeypatch):
    monkeypatch.setattr(attempts, "RESUME_SECONDS", 0.05)
    engine = RelayEngine(stint=3)
    engine.stays_down = True
    async with routed(engine) as router:
        text = await stream(router, 9)
    assert text.startswith(events(3) + 'data: {"error"') and "no other can go on" in text


async def test_a_request_that_kills_its_backends_is_given_up():
    engines = RelayEngine(stint=0), RelayEngine(stint=0)
    async with routed(*engines) as router:
        assert "no other can go on" in await stream(router, 9)
    assert sum(len(engine.requests) for engine in engines) == MAX_ATTEMPTS


async def test_an_unstreamed_request_returns_to_a_backend_that_has_come_back():
    class Restarting(Engine):
        async def generate(self, request):
            turns.append(self)
            response = await super().generate(request)
            if len(turns) == 2:
                turns[0].is_up = True
                await until(lambda: len(router.backends.up()) == 2)
            if len(turns) < 3:
                self.is_up = False
                await until(lambda: len(router.backends.up()) == 1)
                request.transport.abort()
            return response

    turns = []
    async with routed(Restarting(), Restarting()) as router:
        assert (await router.post("/v1/completions", json={"prompt": "a"})).status == 200
    assert turns[0] is turns[2] is not turns[1]
