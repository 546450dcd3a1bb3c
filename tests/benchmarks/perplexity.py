"""Perplexity with stored and with int8 weights, on the help topics that ship with Python."""

import argparse
import math
from pydoc_data.topics import topics
from statistics import fmean

from tests.support.checkpoints import REAL_MODEL
from tests.support.server import running_server

TEXTS = [text[:3000] for _, text in sorted(topics.items()) if len(text) >= 3000][:12]


def logprobs(server):
    scoring = {"max_tokens": 0, "echo": True, "logprobs": 0}
    choices = [server.send(prompt=text, **scoring).reply()[1]["choices"][0] for text in TEXTS]
    return [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    model, results = parser.parse_args().model, {}
    for name, flags in ("as stored", ()), ("int8", ("--quantization", "int8")):
        with running_server(model, *flags) as server:
            results[name] = logprobs(server)
    for name, found in results.items():
        print(f"{name:10} perplexity {math.exp(-fmean(found)):.3f} over {len(found):,} tokens")
