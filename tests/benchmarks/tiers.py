"""What the disk cache gains and costs, with the real SmolLM2-135M: `python -m tests.benchmarks.tiers [PART ...]`."""

import json
import random
import secrets
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from tests.server.test_cache_tiers import SLOW_CACHE, restart_workers, stop, wait_until_saved
from tests.support.server import planted, running_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THROTTLED_MB_PER_S = 20


@contextmanager
def serving(folder, *flags, environment=None):
    cache = ("--cache-dir", folder / "cache") if folder else ()
    with running_server(MODEL, *cache, *flags, environment=environment, all_cores=True) as server:
        yield server


def ask(server, topic, tokens=4000):
    """Return the seconds to a reply, its logprobs and its cached tokens."""
    start, prompt = time.perf_counter(), random.Random(topic).choices(range(100, 40_000), k=tokens)
    reply = server.send(prompt=prompt, max_tokens=1, seed=1, logprobs=5).reply()[1]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return time.perf_counter() - start, reply["choices"][0]["logprobs"], cached


def restart(folder):
    with serving(folder) as server:
        cold, expected, _ = ask(server, "restart")
        stop(server)
    with serving(folder) as server:
        warm, logprobs, cached = ask(server, "restart")
    assert logprobs == expected
    yield f"cold {cold:.2f} s, after a restart {warm:.3f} s ({cold / warm:.0f}x), {cached} tokens cached"


def writing(folder):
    with serving(None) as plain, serving(folder) as saving:
        times = [[ask(server, turn, 1000)[0] for server in (plain, saving)] for turn in range(11)]
    ratios = sorted(later / earlier for earlier, later in times[1:])
    yield f"prefill with the disk over without: {statistics.median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def _stall(server):
    flags = "--url", server.url, "--prompt-tokens", 2000, "--skip-cancel", "--json"
    figures = json.loads(server.command("bench", "stall", *flags).stdout)["servers"][0]["figures"]
    return f"longest gap {figures['longest_gap_ms']:.0f} ms, p99 {figures['p99_gap_ms']:.0f} ms"


def stall(folder):
    with serving(folder, environment=planted(SLOW_CACHE) | {"DISK": str(folder / "mode")}) as server:
        yield f"while writing: {_stall(server)}"
        for topic in range(3):
            ask(server, topic)
        for speed in THROTTLED_MB_PER_S, "":
            wait_until_saved(server)
            restart_workers(server)
            (folder / "mode").write_text(str(speed))
            restores = []
            thread = threading.Thread(target=_restore_meanwhile, args=(server, restores))
            thread.start()
            gaps = _stall(server)
            thread.join()
            yield f"while restoring at {speed or 'any'} MB/s: {gaps}; seconds and cached tokens {restores}"


def _restore_meanwhile(server, restores):
    server.wait_for_request(lambda request: request["generated_tokens"] > 100)
    for topic in range(3):
        seconds, _, cached = ask(server, topic)
        restores.append((round(seconds, 1), cached))


def startup(folder):
    """The entries are empty files, since start-up reads only their names and times."""

    def seconds():
        start = time.perf_counter()
        with serving(folder, "--cache-dir-gib", 100) as server:
            ask(server, 0, 40)
            wait_until_saved(server)
            return round(time.perf_counter() - start, 1), server.stats()["tiers"]["disk"]["entries"]

    yield f"seconds to a first reply, and entries: {[seconds() for _ in range(3)]}"
    owner = next((folder / "cache").glob("kv1-*/0/*"))
    for _ in range(100_000):
        (owner / f"00{secrets.token_hex(16)}").touch()
    yield f"seconds to a first reply, and entries: {[seconds() for _ in range(3)]}"


if __name__ == "__main__":
    for name in sys.argv[1:] or ("restart", "writing", "stall", "startup"):
        with tempfile.TemporaryDirectory() as scratch:
            print(
                *(f"{name}: {line}" for line in list(globals()[name](Path(scratch)))),
                sep="\n",
                file=sys.stderr,
            )
