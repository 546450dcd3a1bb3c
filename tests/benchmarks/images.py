"""A picture beside a live stream: the stream's gaps, and how soon a hang-up stops the encoding.

SmolVLM gets a 17-tile picture, and `--compare` also checks its reply against transformers'. With `--screenshot`, a
small Qwen3.5 of random weights gets 1280 by 720 pixels instead. Other arguments are passed on to the server.
"""

import json
import secrets
import statistics
import sys
import tempfile
import threading
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.pictures import (
    question,
    real_vision_checkpoint,
    red_circle,
    reference_inputs,
    reference_question,
)
from tests.support.server import running_server, wait_for

IS_SCREENSHOT = "--screenshot" in sys.argv
PARTS = red_circle(1024).resize((1280, 720) if IS_SCREENSHOT else (1024, 1024)), "Describe the picture."
SMALL_QWEN = {
    "model_type": "qwen3_5",
    "image_token_id": 32_000,
    "text_config": {
        "vocab_size": 32_768,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
    }
    | {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "vision_config": {
        "depth": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_heads": 12,
        "out_hidden_size": 512,
    },
}
REPLY_TOKENS = 24
CANCELS = 10


class Stream(threading.Thread):
    def __init__(self, server):
        super().__init__()
        self._server, self.arrivals, self.stopping = server, [], False

    def run(self):
        request = {"prompt": "Once", "max_tokens": 8000, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        with self._server.openai().completions.create(
            model=self._server.model, stream=True, **request
        ) as chunks:
            for _ in chunks:
                self.arrivals.append(time.monotonic())
                if self.stopping:
                    return


def send_picture(server, salt, max_tokens):
    """As a stream, whose heartbeats outlast any time-out."""
    body = {"messages": question(*PARTS), "max_tokens": max_tokens, "temperature": 0, "cache_salt": salt}
    return server.send("/v1/chat/completions", stream=True, **body)


def timed_reply(server, salt, max_tokens=1):
    started = time.monotonic()
    with send_picture(server, salt, max_tokens) as call:
        *chunks, _ = call.events()
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    return time.monotonic() - started, text


def cancel_total(server, suffix):
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    return next(
        sample.value
        for family in families
        for sample in family.samples
        if "cancel_delay" in sample.name and sample.name.endswith(suffix)
    )


def cancel_delay(server, after):
    count, seconds = cancel_total(server, "_count"), cancel_total(server, "_sum")
    with send_picture(server, secrets.token_hex(), 1):
        server.wait_for_request(lambda request: request["state"] == "prefill")
        time.sleep(after)
    wait_for(lambda: cancel_total(server, "_count") > count, "the cancel")
    return cancel_total(server, "_sum") - seconds


def report(name, seconds):
    print(f"{name}: median {1000 * statistics.median(seconds):.0f} ms, longest {1000 * max(seconds):.0f} ms")


def measure(server):
    print(f"First token alone: {timed_reply(server, 'alone')[0]:.1f} s")
    print(f"First token from the cache: {timed_reply(server, 'alone')[0]:.2f} s")
    stream = Stream(server)
    stream.start()
    wait_for(lambda: stream.arrivals, "the stream")
    try:
        print(f"First token beside a stream: {timed_reply(server, 'beside')[0]:.1f} s")
        report("Gaps", [later - earlier for earlier, later in pairwise(stream.arrivals)])
        report("Cancels", [cancel_delay(server, 0.2 + 0.037 * index) for index in range(CANCELS)])
    finally:
        stream.stopping = True
        stream.join()
    print("Missed gaps:", server.stats()["missed_gaps"])


def reference_reply(folder):
    import torch
    from transformers import AutoTokenizer, Idefics3ForConditionalGeneration

    model = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    inputs = reference_inputs(folder, *reference_question(*PARTS))
    tokens = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
    reply = tokens[0, inputs["input_ids"].shape[1] :]
    return AutoTokenizer.from_pretrained(folder).decode(reply, skip_special_tokens=True)


def measure_random_qwen(flags):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SMALL_QWEN))
        with running_server(folder, "--load-format", "dummy", *flags) as server:
            measure(server)


def measure_smolvlm(flags):
    folder = real_vision_checkpoint()
    with running_server(folder, *flags) as server:
        measure(server)
        print("Reply:", repr(timed_reply(server, "alone", REPLY_TOKENS)[1]))
    if "--compare" in sys.argv:
        print("transformers:", repr(reference_reply(folder)))


if __name__ == "__main__":
    others = [flag for flag in sys.argv[1:] if flag not in ("--compare", "--screenshot")]
    (measure_random_qwen if IS_SCREENSHOT else measure_smolvlm)(others)
