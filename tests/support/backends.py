"""A mock of another engine, such as vLLM, and the real router in front of any."""

import asyncio
import contextlib
import json

from aiohttp import web

from tests.support.server import Server, running


@contextlib.contextmanager
def running_router(*arguments, command="route"):
    with running(Server, (command, "--port", 0, *arguments), None, None) as router:
        router.wait_until_ready()
        yield router


class MockEngine:
    """Streams a word for each token, then waits until it is released. Its context counts words."""

    def __init__(self, context):
        self.context, self.status, self.release = context, 200, asyncio.Event()
        self.requests, self.open = [], set()

    async def __aenter__(self):
        application = web.Application(client_max_size=2**26)
        application.router.add_get("/v1/models", self._models)
        application.router.add_post("/v1/completions", self._complete)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _models(self, request):
        return web.json_response({"data": [{"id": "mock", "max_model_len": self.context}]})

    async def _complete(self, request):
        body = await request.json()
        self.requests.append((request.headers, body))
        if len(body["prompt"].split()) >= self.context:
            return web.json_response(
                {"error": {"message": "This model's maximum context length is"}}, status=400
            )
        if self.status != 200 or not body.get("stream"):
            return web.json_response({"choices": [{"text": "whole"}]}, status=self.status)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.open.add(transport := request.transport)
        try:
            for _ in range(body.get("max_tokens", 1)):
                await response.write(
                    b"data: %b\n\n" % json.dumps({"choices": [{"text": body.get("word", "a")}]}).encode()
                )
            await self.release.wait()
            await response.write_eof(b"data: [DONE]\n\n")
        finally:
            self.open.discard(transport)
        return response
