"""Many clients on every generation route, some hanging up and some not reading, for a long time.

Run it as `python -m tests.benchmarks.soak`. It exits with 1 unless every answer was sound, every page ends
free or cached, and memory stays flat. The default model is tiny, so that the most requests get through.
"""

import argparse
import asyncio
import contextlib
import io
import json
import random
import socket
import statistics
import sys
from collections import Counter

import aiohttp
import uvloop

from tests.support.server import running_server, short_folder
from tf_actor.actors.http.limits import STALLED_READER_SECONDS
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

CHAT, COMPLETIONS, MESSAGES, RESPONSES = ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)
STREAM_ENDINGS = ("[DONE]", "message_stop", "response.completed", "response.incomplete")
KEYS = [f"soak-key-{number}" for number in range(4)]
BEHAVIOURS = {"read": 79, "hang up": 20, "stall": 1}
SCHEMA_SHARE = 0.15
CACHE_TOKENS = 32_768  # soon all touched, so that filling it is not taken for a leak
MEMORY_SAMPLES = 60
MAX_GROWTH_MIB = 16
WORDS = ["river", "stone", "naïve", "東京", "🙂", "<|im_end|>", "\n", "forty-two"]


def random_request(rng, route):
    shared = f"Document {rng.randrange(8)}. " * rng.choice([0, 10, 40])
    text = shared + " ".join(rng.choices(WORDS, k=rng.choice([1, 5, 20, 100])))
    tokens, messages = rng.choice([16, 32, 128]), [{"role": "user", "content": text}]
    body = {
        CHAT: {"messages": messages, "max_tokens": tokens, "n": rng.choice([1, 1, 1, 2])},
        COMPLETIONS: {"prompt": text, "max_tokens": tokens, "stop": ["ab", "\n\n"]},
        MESSAGES: {"messages": messages, "max_tokens": tokens},
        RESPONSES: {"input": text, "max_output_tokens": tokens},
    }[route]
    if route in (CHAT, RESPONSES) and rng.random() < SCHEMA_SHARE:
        body |= random_format(rng, route)
    return body | {"stream": rng.random() < 0.7}


def random_format(rng, route):
    """Nearly every schema is new, so that a cache of grammars without a limit would show."""
    properties = {"n": {"const": rng.randrange(10**6)}, "ok": {"type": "boolean"}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["n", "ok"],
        "additionalProperties": False,
    }
    named = {"name": "answer", "schema": schema}
    if route == CHAT:
        return {"response_format": {"type": "json_schema", "json_schema": named}}
    return {"text": {"format": {"type": "json_schema", **named}}}


def fault_in(body, text):
    """What is wrong with a reply that came with status 200, if anything."""
    if body["stream"]:
        events = [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data: {")]
        if any(event.get("error") or event.get("type") in ("error", "response.failed") for event in events):
            return f"an error event: {text[-200:]!r}"
        last = text.rstrip().rpartition("\n\n")[2]
        return "" if any(ending in last for ending in STREAM_ENDINGS) else "a stream without its ending"
    reply = json.loads(text)
    for choice in reply["choices"] if "response_format" in body else ():
        if choice["finish_reason"] == "stop" and set(json.loads(choice["message"]["content"])) != {"n", "ok"}:
            return "a reply outside its schema"
    return ""


def narrow_socket(address_info):
    """With a small buffer, a stall soon reaches the server."""
    narrow = socket.socket(*address_info[:3])
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return narrow


class Crowd:
    def __init__(self, model, http, narrow_http):
        self.counts, self.faults = Counter(), Counter()
        self._model, self._http, self._narrow_http = model, http, narrow_http

    async def client(self, rng):
        headers = {"x-api-key": rng.choice(KEYS)}
        while True:
            route = rng.choice(ROUTES)
            body = random_request(rng, route) | {"model": self._model}
            [behaviour] = rng.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
            try:
                if behaviour == "stall":
                    await self._stall(rng, headers)
                elif behaviour == "hang up":
                    await self._hang_up(rng, route, body, headers)
                else:
                    await self._read(route, body, headers)
            except (aiohttp.ClientError, ValueError, KeyError) as error:
                self.faults[f"{behaviour}: {type(error).__name__}: {error}"] += 1
                await asyncio.sleep(1)

    async def _read(self, route, body, headers):
        async with self._http.post(route, json=body, headers=headers) as response:
            if await self._is_accepted(route, response):
                if fault := fault_in(body, await response.text()):
                    self.faults[f"{route}: {fault}"] += 1
                self.counts[f"read {route}"] += 1
                self.counts["read with a schema"] += "response_format" in body or "text" in body

    async def _hang_up(self, rng, route, body, headers):
        """After a random time, or a stream's first words: in a long queue, time alone seldom reaches those."""
        is_timed = rng.random() < 0.5 or not body["stream"]
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(10 ** rng.uniform(-3, 1) if is_timed else None),
                self._http.post(route, json=body, headers=headers) as response,
            ):
                if await self._is_accepted(route, response):
                    with contextlib.suppress(asyncio.IncompleteReadError):
                        await response.content.readexactly(rng.randrange(500, 5000))
        self.counts["hung up"] += 1

    async def _stall(self, rng, headers):
        """Some wake before the server gives up on them, and must then get all of their reply."""
        body = {"prompt": [50], "max_tokens": 1000, "ignore_eos": True, "logprobs": 20, "stream": True}
        seconds = rng.uniform(1, 1.5 * STALLED_READER_SECONDS)
        async with self._narrow_http.post(COMPLETIONS, json=body, headers=headers) as response:
            if not await self._is_accepted(COMPLETIONS, response):
                return
            self.counts["stalled"] += 1
            await asyncio.sleep(seconds)
            try:
                fault = fault_in(body, await response.text())
            except aiohttp.ClientError:
                self.counts["stalled and cut off"] += 1
                fault = "cut off too soon" if seconds < STALLED_READER_SECONDS - 2 else ""
        if fault:
            self.faults[f"a stalled reader: {fault}"] += 1

    async def _is_accepted(self, route, response):
        if response.status == 200:
            return True
        self.counts[f"status {response.status}"] += 1
        if response.status != 429:
            self.faults[f"{route}: status {response.status}: {(await response.text())[:200]}"] += 1
        await asyncio.sleep(1)
        return False


async def watch_memory(processes, seconds, crowd):
    """Each sample is every process's resident MiB. One that has died counts as 0."""
    samples = []
    for number in range(1, MEMORY_SAMPLES + 1):
        await asyncio.sleep(seconds / MEMORY_SAMPLES)
        samples.append([each.memory_info().rss / 2**20 if each.is_running() else 0 for each in processes])
        if number % 6 == 0:
            sizes, answered = " ".join(f"{size:6.0f}" for size in samples[-1]), crowd.counts.total()
            print(
                f"{number * seconds / MEMORY_SAMPLES:5.0f} s {answered:8,} events, MiB: {sizes}",
                file=sys.stderr,
            )
    return samples


async def soak(server, processes, args):
    def session(read_bufsize, **connector):
        return aiohttp.ClientSession(
            f"http://127.0.0.1:{server.port}",
            connector=aiohttp.TCPConnector(limit=0, **connector),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=read_bufsize,
        )

    async with (
        session(65_536) as http,
        session(4096, socket_factory=narrow_socket) as narrow_http,
        asyncio.TaskGroup() as group,
    ):
        crowd = Crowd(server.model, http, narrow_http)
        rngs = [random.Random(f"{args.seed}-{number}") for number in range(args.clients)]
        clients = [group.create_task(crowd.client(rng)) for rng in rngs]
        samples = await watch_memory(processes, args.seconds, crowd)
        for client in clients:
            client.cancel()
    return crowd, samples


def memory_growth(samples):
    """From the second quarter of the run, when it has warmed up, to the last."""
    totals, quarter = [sum(sample) for sample in samples], len(samples) // 4
    return statistics.median(totals[-quarter:]) - statistics.median(totals[quarter : 2 * quarter])


def final_faults(server, processes, crowd, growth):
    server.wait_until_idle()
    stats, log = server.stats(), server.log
    print(f"At rest: {stats}", file=sys.stderr)
    checks = [
        (stats["pages_in_use"], f"{stats['pages_in_use']} pages are neither free nor cached"),
        (growth > MAX_GROWTH_MIB, f"memory grew by more than {MAX_GROWTH_MIB} MiB"),
        (not all(each.is_running() for each in processes), "one of the server's processes died"),
        (" status=5" in log, "the server logged a 5xx"),
        ("Traceback" in log, f"the server logged a traceback:{log.partition('Traceback')[2][:2000]}"),
        *((not crowd.counts[f"read {route}"], f"no reply was read from {route}") for route in ROUTES),
    ]
    seen = [f"{count} times: {fault}" for fault, count in crowd.faults.most_common(20)]
    return seen + [fault for failed, fault in checks if failed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="default: a tiny random one")
    args = parser.parse_args()
    flags = "--kv-cache-tokens", CACHE_TOKENS, "--parallel", 64, *(f"--api-key={key}" for key in KEYS)
    with (
        short_folder() as folder,
        contextlib.redirect_stdout(io.StringIO()),  # the server's log, a line for each request
        running_server(args.model or write_tiny_llama(folder), *flags) as server,
    ):
        processes = server.processes()
        crowd, samples = uvloop.run(soak(server, processes, args))
        faults = final_faults(server, processes, crowd, memory_growth(samples))
    for name, count in sorted(crowd.counts.items()):
        print(f"{count:8,} {name}")
    print(f"Memory grew by {memory_growth(samples):.1f} MiB from the second quarter to the last.")
    print("\n".join(f"FAILED: {fault}" for fault in faults) or "Passed.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
