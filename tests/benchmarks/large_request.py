"""30 MB requests beside three live streams: the streams' longest gap, and how long /health takes meanwhile.

Run it as `python -m tests.benchmarks.large_request`. It exits with 1 if either passes its bound.
"""

import argparse
import asyncio
import contextlib
import gzip
import io
import itertools
import json
import sys

import aiohttp

from tests.support.checkpoints import REAL_MODEL
from tests.support.server import running_server
from tf_actor.cli.client import Reply, clock, connect, run

STREAMS = 3
HEALTH_BOUND_MS = 100
PROBE_SECONDS = 0.02
QUIET_SECONDS = 3
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SENTENCE = "The quick brown fox jumps over the lazy dog. "


def large_requests(size):
    """Each one's name, path, body, headers and right status. All are made before anything is timed."""

    def chat(*contents, **fields):
        messages = [{"role": "user", "content": content} for content in contents]
        return json.dumps({"messages": messages, "max_tokens": 1, **fields}).encode()

    text = SENTENCE * (size // len(SENTENCE))
    return [
        ("one long message", CHAT, chat(text), {}, 400),
        ("the same, gzipped", CHAT, gzip.compress(chat(text), 1), {"Content-Encoding": "gzip"}, 400),
        ("60,000 messages", CHAT, chat(*[text[: size // 60_000]] * 60_000), {}, 400),
        ("token ids", COMPLETIONS, json.dumps({"prompt": [100] * (size // 5)}).encode(), {}, 400),
        ("an ignored field", CHAT, chat("Hello", attachment=text), {}, 200),
    ]


async def post(http, path, body, headers, expected):
    async with http.post(path, data=io.BytesIO(body), headers=headers) as response:
        answer = await response.text()
    return "" if response.status == expected else f"status {response.status}: {answer[:200]}"


async def slowest_health(http, work):
    slowest = 0.0
    while not work.done():
        started = clock()
        async with http.get("/health", raise_for_status=True) as response:
            await response.read()
        slowest = max(slowest, clock() - started)
        await asyncio.sleep(PROBE_SECONDS)
    return slowest


@contextlib.asynccontextmanager
async def live_streams(url):
    """Fresh ones for each request, so that none is at the end of its context."""
    replies = [Reply() for _ in range(STREAMS)]
    async with connect(url, None, None) as client, asyncio.TaskGroup() as group:
        request = {"prompt": [50], "max_tokens": client.context_length - 1}
        streams = [group.create_task(client.complete(request, reply)) for reply in replies]
        await next_tokens(replies)
        yield replies
        for stream in streams:
            stream.cancel()


async def next_tokens(replies):
    now = clock()
    async with asyncio.timeout(60):
        for reply in replies:
            await reply.token_after(now)


def longest_gap(replies, since):
    pairs = (pair for reply in replies for pair in itertools.pairwise(reply.token_times))
    return max(later - earlier for earlier, later in pairs if later > since)


async def measure(url, http, name, job, gap_bound_ms):
    """One row of the table. Its last cell says what went wrong."""
    async with live_streams(url) as replies:
        started, work = clock(), asyncio.create_task(job)
        health_ms = 1000 * await slowest_health(http, work)
        seconds = clock() - started
        await next_tokens(replies)
    gap_ms = 1000 * longest_gap(replies, started)
    faults = [
        work.result(),
        gap_ms > gap_bound_ms and f"a gap over {gap_bound_ms:g} ms",
        health_ms > HEALTH_BOUND_MS and f"/health over {HEALTH_BOUND_MS} ms",
    ]
    return name, seconds, gap_ms, health_ms, ", ".join(filter(None, faults))


async def measure_all(server, requests, gap_bound_ms):
    async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as http:
        rows = [await measure(server.url, http, "none", asyncio.sleep(QUIET_SECONDS, ""), gap_bound_ms)]
        for name, *request in requests:
            rows.append(await measure(server.url, http, name, post(http, *request), gap_bound_ms))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--megabytes", type=int, default=30)
    parser.add_argument("--max-gap-ms", type=float, default=100)
    args = parser.parse_args()
    requests = large_requests(args.megabytes * 10**6)
    with (
        contextlib.redirect_stdout(io.StringIO()),  # the server's log, a line for each request
        running_server(args.model, "--max-gap-ms", args.max_gap_ms) as server,
    ):
        rows = run(measure_all(server, requests, args.max_gap_ms))
        missed = server.stats()["missed_gaps"]
    print(f"{'request':20} {'seconds':>8} {'longest gap, ms':>16} {'slowest /health, ms':>20}")
    for row in rows:
        print("{:20} {:8.2f} {:16.0f} {:20.0f}  {}".format(*row))
    print("Missed gaps, as the server counts them:", missed)
    return 1 if any(faults for *_, faults in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
