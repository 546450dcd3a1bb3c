"""A small OpenAI-compatible server with one pretend device, for testing the measuring commands."""

import argparse
import asyncio
import json
import math
import operator
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile

from aiohttp import web

from tf_actor.cli.bench import command as bench
from tf_actor.cli.exact import command as exact


def tf_actor(*argv: object) -> int:
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers()
    bench.register(commands)
    exact.register(commands)
    args = parser.parse_args(map(str, argv))
    return args.run(args)


@dataclass
class MockServer:
    context: int = 8192
    round_s: float = 0.0
    prefill_s_per_token: float = 0.0
    slice_tokens: int = 10**9
    """Streams get a round after each slice of a prompt. The default runs prompts whole."""
    tokens_per_chunk: int = 1
    stops_on_hang_up: bool = True
    honours_salt: bool = True
    holds_headers: bool = False
    """Sends them only with the first token."""
    sends_logprobs: bool = True
    drifts_under_load: bool = False
    """Moves logprobs by one bit while a prompt of over 3,000 tokens is in flight."""
    drifts_when_cached: bool = False
    weights: int = 0
    api_key: str | None = None
    failure: str | None = None
    """An error to send in mid-stream."""
    shares_prefixes: bool = False
    """Reuses the longest start that a prompt has in common with an earlier one, not only whole prompts."""
    mentions_cache: bool = True
    busy_for: str | None = None
    """This user's requests get status 429."""
    requests: list[dict] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._device = asyncio.Lock()
        self._seen: set[str] = set()
        self._long_prompts = 0

    @contextmanager
    def serving(self) -> Iterator[str]:
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/completions", self._complete)])
        runner = web.AppRunner(app, handler_cancellation=self.stops_on_hang_up, shutdown_timeout=0.01)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _models(self, request: web.Request) -> web.Response:
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": {"message": "Wrong \x1b[31mkey"}}, status=401)
        return web.json_response({"data": [{"id": "[/mock]", "max_model_len": self.context}]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        self.requests.append(body)
        prompt = body["prompt"]
        length = 1 + _tokens_in(prompt) if isinstance(prompt, str) else len(prompt)
        if length + body["max_tokens"] > self.context:
            return web.json_response({"error": {"message": "Too long"}}, status=400)
        if self.busy_for and body.get("user") == self.busy_for:
            return web.json_response({"error": {"message": "Full"}}, status=429)
        key = json.dumps([prompt, self.honours_salt and body["cache_salt"]])
        cached = (length - 1) // 32 * 32 if key in self._seen else 0
        self._seen.add(key)
        if self.shares_prefixes:
            earlier = (each for each in self.requests[:-1] if each["cache_salt"] == body["cache_salt"])
            common = max((shared_length(prompt, each["prompt"]) for each in earlier), default=0)
            cached = _tokens_in(prompt[:common])

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if not self.holds_headers:
            await response.prepare(request)
            await response.write(b": heartbeat\n\n")
        await self._prefill(length - cached)
        await response.prepare(request)
        usage = {
            "prompt_tokens": length,
            "completion_tokens": body["max_tokens"],
            "prompt_tokens_details": {"cached_tokens": cached} if self.mentions_cache else None,
        }
        try:
            await self._decode(response, body, cached)
            await _send(response, {"choices": [{"text": "", "finish_reason": "length"}]})
            await _send(response, {"choices": [], "usage": usage})
            await response.write(b"data: [DONE]\n\n")
        except ConnectionError:
            pass
        return response

    async def _prefill(self, tokens: int) -> None:
        self._long_prompts += tokens > 3000
        try:
            for start in range(0, tokens, self.slice_tokens):
                async with self._device:
                    await asyncio.sleep(min(self.slice_tokens, tokens - start) * self.prefill_s_per_token)
        finally:
            self._long_prompts -= tokens > 3000

    async def _decode(self, response: web.StreamResponse, body: dict, cached: int) -> None:
        state = zlib.crc32(json.dumps([body["prompt"], body.get("seed")]).encode(), self.weights)
        for position in range(0, body["max_tokens"], self.tokens_per_chunk):
            if position:
                await asyncio.sleep(self.round_s * self.tokens_per_chunk)
                async with self._device:
                    pass
            if self.failure:
                await _send(response, {"error": {"message": self.failure}})
            state = zlib.crc32(b"next", state)
            token, logprob = f"token_id:{state % 1000}", -(state % 997 + 1) / 100
            if (self.drifts_under_load and self._long_prompts) or (self.drifts_when_cached and cached):
                logprob = math.nextafter(logprob, 0)
            choice = {"text": "word" if position % 4 else "", "finish_reason": None, "logprobs": None}
            if "logprobs" in body and self.sends_logprobs:
                tops = [{token: logprob}]
                choice["logprobs"] = {"tokens": [token], "token_logprobs": [logprob], "top_logprobs": tops}
            await _send(response, {"choices": [choice]})


def shared_length(first, second) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _tokens_in(text: str) -> int:
    """A token has up to four letters, so that words and tokens differ in number. A prompt also gets a BOS."""
    return len(re.findall(r"\w{1,4}|\.", text))


async def _send(response: web.StreamResponse, event: dict) -> None:
    line = f"data: {json.dumps(event)}\r\n\r\n".encode()
    await response.write(line[:20])  # an event need not arrive in one piece
    await response.write(line[20:])
