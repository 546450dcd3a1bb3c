"""A 201,336-token prompt through the real server, on a tiny random checkpoint, beside three live streams."""

import subprocess
import time

from tests.support.server import COMMAND, running_server, short_folder
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

PROMPT_TOKENS = 201_336
REPORT_EVERY = 25_000
SHAPE = {
    "max_position_embeddings": 262_144,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def resident_mib(server):
    return sum(process.memory_info().rss for process in server.processes()) / 2**20


def watch_memory(server, bench):
    print(f"{'prefilled':>10} {'in the cache':>13} {'resident MiB':>13}")
    next_report = 0
    while bench.poll() is None:
        done = [each["prefilled_tokens"] for each in server.requests() if each["prompt_tokens"] > 100_000]
        if done and done[0] >= next_report:
            print(f"{done[0]:10,} {32 * server.stats()['pages_in_use']:13,} {resident_mib(server):13.0f}")
            next_report += REPORT_EVERY
        time.sleep(0.1)


if __name__ == "__main__":
    with short_folder() as folder, running_server(write_tiny_llama(folder, **SHAPE)) as server:
        print(f"Resident at rest: {resident_mib(server):.0f} MiB")
        stall = ["bench", "stall", "--url", server.url, "--prompt-tokens", str(PROMPT_TOKENS)]
        with subprocess.Popen([COMMAND, *stall, "--skip-alone", "--skip-cancel"]) as bench:
            watch_memory(server, bench)
        print("Missed gaps:", server.stats()["missed_gaps"])
