"""One key floods a real server with four slots. How long do another key's short and long prompts take?"""

import argparse
import asyncio
import contextlib
import http.client
import json
import statistics

from tests.support.server import running_server, wait_for
from tf_actor.cli.client import Busy, connect, fresh_salt, run
from tf_actor.cli.exact.cases import token_ids

FLOODER, RESIDENT, NEWCOMER = "flooder-key", "resident-key", "newcomer-key"
CACHE_TOKENS, SHORT_TOKENS, SHORTS, SETTLING_SECONDS = 16_384, 32, 3, 1.0


def body(prompt_tokens, max_tokens, **fields):
    salt = fresh_salt()
    return {"prompt": token_ids(salt, prompt_tokens), "max_tokens": max_tokens, "cache_salt": salt} | fields


FLOODS = {
    "n: 16": lambda: [body(20, 4000, n=16)],
    "80 long replies": lambda: [body(20, 4000) for _ in range(80)],
    "varied user": lambda: [body(20, 4000, user=str(index)) for index in range(80)],
    "priority: -1": lambda: [body(20, 4000, priority=-1) for _ in range(80)],
    "long prompts": lambda: [body(1100, 200, user=str(index), priority=-1) for index in range(40)],
    "pages": lambda: [body(CACHE_TOKENS // 4 - 40, 100, user=str(index)) for index in range(16)],
    "the queue": lambda: [body(20, 4000, n=128) for _ in range(13)] + [body(20, 4000) for _ in range(200)],
}
STALL, STALLED_READERS = "3 streams, a long prompt", "stalled readers"


@contextlib.asynccontextmanager
async def sending(client, bodies):
    async def send(request):
        with contextlib.suppress(Busy):
            await client.complete(request)

    tasks = [asyncio.create_task(send(request)) for request in bodies]
    await asyncio.sleep(SETTLING_SECONDS)
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@contextlib.contextmanager
def stalled_readers(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        request = body(20, 4000, n=16, stream=True, logprobs=20, ignore_eos=True, model=server.model)
        headers = {"Content-Type": "application/json", "x-api-key": FLOODER}
        connection.request("POST", "/v1/completions", json.dumps(request), headers)
        wait_for(lambda: any(each["paused"] for each in server.requests()), "the reader to stall")
        yield


async def first_token(client, prompt_tokens):
    """A reply of several tokens needs a slot."""
    return (await client.complete_cold(body(prompt_tokens, 3))).first_token_s


async def measure(server, scenes, long_tokens):
    async with contextlib.AsyncExitStack() as stack:
        flooder, resident, newcomer = [
            await stack.enter_async_context(connect(server.url, None, key))
            for key in (FLOODER, RESIDENT, NEWCOMER)
        ]
        alone = statistics.median([await first_token(newcomer, long_tokens) for _ in range(3)])
        print(
            f"Alone: {await first_token(newcomer, SHORT_TOKENS):.2f} s, and {alone:.2f} s for the long prompt"
        )
        print(f"{'Beside':26} {'short, worst':>12} {'long':>6} {'pauses':>7} {'evictions':>10}")
        for scene in scenes:
            before = server.stats()
            async with contextlib.AsyncExitStack() as load:
                if scene == STALL:
                    await load.enter_async_context(sending(resident, [body(20, 4000) for _ in range(3)]))
                    await load.enter_async_context(sending(flooder, [body(6000, 100)]))
                elif scene == STALLED_READERS:
                    load.enter_context(stalled_readers(server))
                else:
                    await load.enter_async_context(sending(flooder, FLOODS[scene]()))
                short = max([await first_token(newcomer, SHORT_TOKENS) for _ in range(SHORTS)])
                long = "-" if scene == STALL else f"{await first_token(newcomer, long_tokens) / alone:.2f}x"
                after = server.stats()
            pauses, evictions = (after[name] - before[name] for name in ("pauses", "evictions"))
            print(f"{scene:26} {short:10.2f} s {long:>6} {pauses:7} {evictions:10}", flush=True)
            await asyncio.to_thread(server.wait_until_idle)


if __name__ == "__main__":
    every = [STALL, *FLOODS, STALLED_READERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--long-tokens", type=int, default=1500)
    parser.add_argument("--scene", action="append", choices=every, help="by default, every one")
    args = parser.parse_args()
    flags = "--parallel", 4, "--kv-cache-tokens", CACHE_TOKENS
    keys = {"TF_ACTOR_API_KEY": f"{FLOODER},{RESIDENT},{NEWCOMER}"}
    with running_server(args.model, *flags, environment=keys) as server:
        run(measure(server, args.scene or every, args.long_tokens))
