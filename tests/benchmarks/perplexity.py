"""Perplexity under each of our roundings and under llama.cpp's, on the help topics that ship with Python.

llama.cpp's weights are rounded here and served unpacked. That leaves out its rounding of activations, which favours it.
"""

import argparse
import math
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save_file

from tests.support.checkpoints import REAL_MODEL
from tests.support.server import running_server
from tf_actor.recipes.setup.fetching import fetch_checkpoint

TEXTS = [text[:3000] for _, text in sorted(topics.items()) if len(text) >= 3000][:12]
OURS = (), ("--kv-cache-dtype", "fp8"), ("--quantization", "int8"), ("--quantization", "int4")
# These are the bits of the layers and of the embedding, which `llama-quantize` keeps finer unless it is `--pure`.
THEIRS = {"Q8_0": (8, 8), "Q4_0": (4, 4), "Q4_0 with the embedding in Q8_0": (4, 8)}


def rounded_as_ggml_does(matrix, bits):
    groups = matrix.float().view(-1, 32)
    peaks = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    steps = peaks / -8 if bits == 4 else peaks.abs() / 127
    codes = ((groups / steps).nan_to_num() + 0.5).floor().clamp(max=2 ** (bits - 1) - 1)
    return (codes * steps.half().float()).view(matrix.shape)


def write_rounded(source, folder, layer_bits, embedding_bits):
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"), dirs_exist_ok=True
    )
    tensors = load_file(source / "model.safetensors")
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 2]:
        tensors[name] = rounded_as_ggml_does(
            tensors[name], layer_bits if ".layers." in name else embedding_bits
        )
    save_file(tensors, Path(folder, "model.safetensors"))
    return folder


def report(name, model, *flags):
    scoring = {"max_tokens": 0, "echo": True, "logprobs": 0}
    with running_server(model, *flags) as server:
        choices = [server.send(prompt=text, **scoring).reply()[1]["choices"][0] for text in TEXTS]
    found = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]]
    print(f"{name:32} perplexity {math.exp(-fmean(found)):.3f} over {len(found):,} tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    source = fetch_checkpoint(parser.parse_args().model, None, lambda *_: None)
    for flags in OURS:
        report(" ".join(flags) or "as stored", source, *flags)
    for name, bits in THEIRS.items():
        with TemporaryDirectory() as folder:
            report(name, write_rounded(source, folder, *bits))
