"""What the server takes besides its work: processor time at rest, the workers' idle time, and memory."""

import argparse
import contextlib
import time

from tests.support.checkpoints import REAL_MODEL
from tests.support.server import endless_reply, is_decoding, long_prompt, running_server, wait_for

SECONDS = 10


def rate(read):
    first, started = read(), time.perf_counter()
    time.sleep(SECONDS)
    return (read() - first) / (time.perf_counter() - started)


def report_load(server, name, streams, prompts):
    with contextlib.ExitStack() as calls:
        for _ in range(streams):
            calls.enter_context(server.send(**endless_reply()))
        wait_for(lambda: sum(map(is_decoding, server.requests())) == streams, "the streams")
        for _ in range(prompts):
            calls.enter_context(server.send(**long_prompt()))
        print(f"{name}: workers idle {1 - rate(lambda: server.stats()['busy_seconds']):.1%} of the time")
    server.wait_until_idle()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    with running_server(parser.parse_args().model) as server:
        report_load(server, "1 stream", 1, 0)
        report_load(server, "8 streams", 8, 0)
        report_load(server, "3 streams and a long prompt", 3, 1)
        processes = server.processes()
        print(f"At rest: {rate(lambda: sum(sum(each.cpu_times()[:2]) for each in processes)):.2%} of a core")
        resident = sum(each.memory_info().rss for each in processes) / 2**20
        print(f"Resident: {resident:.0f} MiB, with {32 * server.stats()['pages_cached']:,} tokens of KV")
