"""A real gateway on loopback, with a coordinator that does only what a test tells it to."""

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from multiprocessing.context import SpawnProcess
from pathlib import Path

import aiohttp

from tests.support.preloading import fork_children_from
from tests.support.server import Job
from tf_actor.actors.actor import Mailbox, ask
from tf_actor.actors.gateway.gateway import Gateway, Listen, Serve, ServedModel
from tf_actor.actors.http.access import Guard
from tf_actor.protocol.messages.generation import Generation, SampledToken
from tf_actor.protocol.messages.to_coordinator import Submit
from tf_actor.protocol.messages.to_gateway import Accepted, Availability, Finished, Progress, Token
from tf_actor.protocol.settings import AccessSettings
from tf_actor.protocol.system.concurrency import first_of

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
EOS = 2
PATIENCE = 30


class ScriptedCoordinator:
    def __init__(self) -> None:
        self.gateway = Mailbox()
        self.listening = asyncio.Event()
        self.listening.set()
        self.heard = asyncio.Queue()

    async def send(self, message) -> None:
        await self.listening.wait()
        self.heard.put_nowait(message)

    async def next_message(self):
        return await asyncio.wait_for(self.heard.get(), PATIENCE)

    def discard(self, message) -> None:
        """For a message that is sent only if it beats the generation's own end."""
        while not self.heard.empty():
            assert self.heard.get_nowait() == message

    async def submission(self) -> Generation:
        message = await self.next_message()
        assert isinstance(message, Submit)
        return message.generation

    async def accept(self, cached: int = 0) -> Generation:
        generation = await self.submission()
        length = generation.prompt_length
        await self.tell(Accepted(generation.id), Progress(generation.id, length, length, cached))
        return generation

    async def emit(self, id: str, tokens, finish: str | None = None) -> None:
        for token in tokens:
            await self.tell(
                Token(id, token if isinstance(token, SampledToken) else SampledToken(token, -1.0))
            )
        if finish:
            await self.tell(Finished(id, finish))

    async def tell(self, *messages) -> None:
        for message in messages:
            await self.gateway.send(message)


class Harness:
    def __init__(self, gateway: Gateway, coordinator: ScriptedCoordinator, port: int) -> None:
        self.gateway = gateway
        self.coordinator = coordinator
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = aiohttp.ClientSession(self.url)

    async def load(self, served: ServedModel) -> None:
        await first_of(ask(self.gateway.mailbox, partial(Serve, served, None)), asyncio.shield(self.running))

    async def make_ready(self, served: ServedModel) -> None:
        await self.load(served)
        await self.gateway.receive(Availability(ready=True))

    def post(self, path: str, **fields) -> "asyncio.Task[aiohttp.ClientResponse]":
        return self.post_bytes(path, json.dumps(fields).encode())

    def post_bytes(self, path: str, body, **headers: str) -> "asyncio.Task[aiohttp.ClientResponse]":
        async def post():
            return await self.http.post(path, data=body, headers=headers)

        return asyncio.create_task(post())

    async def serve(self, posted, tokens=(EOS,), finish: str | None = "stop") -> aiohttp.ClientResponse:
        """Accept the request that was posted, and generate these tokens for it."""
        generation = await self.coordinator.accept()
        await self.coordinator.emit(generation.id, tokens, finish)
        return await posted

    async def connect(self, path: str, **fields) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Post over a bare connection, which reads only when told to."""
        body = json.dumps(fields).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body)
        return reader, writer


def fork_preparers(monkeypatch) -> None:
    """Until the patch is undone, preparers start from a process that has already imported transformers."""
    monkeypatch.setattr(SpawnProcess, "_Popen", vars(SpawnProcess)["_Popen"])
    fork_children_from({"preparer": Job.fork_servers.path_for("preparer")})


def local_gateway(coordinator: ScriptedCoordinator, runtime_dir, supervisor=None) -> Gateway:
    guard = Guard(AccessSettings(), keys={})
    return Gateway(coordinator.gateway, coordinator, supervisor, Path(runtime_dir), guard, lambda _: None)


@asynccontextmanager
async def listening_gateway() -> AsyncIterator[Harness]:
    with tempfile.TemporaryDirectory() as runtime_dir:  # pytest's own paths can be too long for a socket
        coordinator, supervisor = ScriptedCoordinator(), Mailbox()
        gateway = local_gateway(coordinator, runtime_dir, supervisor)
        running = asyncio.create_task(gateway.run())
        harness = Harness(gateway, coordinator, await ask(gateway.mailbox, partial(Listen, "127.0.0.1", 0)))
        harness.running, harness.supervisor = running, supervisor
        try:
            yield harness
        finally:
            await harness.http.close()
            await gateway.close()
            running.cancel()


async def next_event(response: aiohttp.ClientResponse) -> str:
    return (await asyncio.wait_for(response.content.readuntil(b"\n\n"), PATIENCE)).decode().rstrip("\n")


async def chunks(response: aiohttp.ClientResponse) -> list[dict]:
    """The rest of a stream, which must end with [DONE]."""
    lines = (await response.text()).split("\n\n")
    *events, done = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


async def error_of(response: aiohttp.ClientResponse, status: int) -> dict:
    assert response.status == status
    error = (await response.json())["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
