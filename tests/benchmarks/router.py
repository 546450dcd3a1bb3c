"""The `local-split` recipe: what the router adds to a first token, and what a long prompt takes from streams."""

import asyncio
import contextlib
import time
from statistics import median

import aiohttp

from tests.support.backends import running_router
from tests.support.checkpoints import REAL_MODEL
from tests.support.server import endless_reply, is_decoding, long_prompt, running_server, wait_for

QUESTION = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "stream": True}
WATCH_SECONDS = 4


async def first_token_ms(urls, repeats=200):
    """The median at each, in turns."""
    times = {url: [] for url in urls}
    async with aiohttp.ClientSession() as http:
        for url in urls * repeats:
            started = time.perf_counter()
            async with http.post(f"{url}/chat/completions", json=QUESTION) as response:
                await response.content.readline()
                times[url].append(time.perf_counter() - started)
                await response.read()
    return [1000 * median(each) for each in times.values()]


def report_delay():
    with running_server(REAL_MODEL) as engine, running_router("--backend", engine.url) as router:
        direct, routed = asyncio.run(first_token_ms([engine.url, router.url]))
    print(
        f"First token: {direct:.1f} ms direct, {routed:.1f} ms through the router: {routed - direct:+.1f} ms."
    )


def rates(router):
    """Tokens per second of the streams on each backend."""

    def counts():
        streams = [each for each in router.requests() if is_decoding(each)]
        return {
            url: sum(each["generated_tokens"] for each in streams if each["backend"] == url) for url in urls
        }

    backends = sorted(router.admin({"op": "backends"})["backends"], key=lambda each: each["context"])
    urls = [backend["url"] for backend in backends]
    before, started = counts(), time.perf_counter()
    time.sleep(WATCH_SECONDS)
    return [(count - before[url]) / (time.perf_counter() - started) for url, count in counts().items()]


def one_trial(router):
    with contextlib.ExitStack() as calls:
        for _ in range(4):
            calls.enter_context(router.send(**endless_reply(max_tokens=1500, frequency_penalty=0.5)))
        wait_for(lambda: sum(map(is_decoding, router.requests())) == 4, "the streams")
        before = rates(router)
        calls.enter_context(router.send(**long_prompt(prompt=[50] * 6000)))
        during = rates(router)
    router.wait_until_idle()
    print(
        "Short pool {:.0f} tokens/s, long pool {:.0f}; beside the prompt, {:.0f} and {:.0f}.".format(
            *before, *during
        )
    )
    return during[0] / before[0]


if __name__ == "__main__":
    report_delay()
    with running_router("--recipe", "local-split", command="up") as split:
        print(f"The short pool keeps {median(one_trial(split) for _ in range(5)):.0%} of its rate.")
