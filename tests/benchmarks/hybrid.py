"""A Qwen3.5 of 0.3B beside a Llama of SmolLM2-360M's shape, both with random weights, on the CPU.

Prefill is limited by arithmetic and one stream by bandwidth. The servers take turns on one machine, so the ratio of
their useful work in a second is the ratio of their shares of its limit. Then `bench stall` runs on the hybrid.
"""

import json
from contextlib import contextmanager

from tests.support.server import running_server, short_folder
from tf_actor.protocol.families.registry import describe

SHARED = {"vocab_size": 49_152, "tie_word_embeddings": True, "max_position_embeddings": 8192}
HYBRID = SHARED | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}
PLAIN = SHARED | {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
}


def layers_weights(spec):
    recurrent, queries = len(getattr(spec, "recurrent_layers", ())), spec.query_heads * spec.head_width
    attention = (3 if recurrent else 2) * queries + 2 * spec.key_heads * spec.head_width
    delta_net = recurrent and spec.delta.inputs + 2 * spec.delta.value_columns
    columns = (
        (spec.layers - recurrent) * attention
        + recurrent * delta_net
        + spec.layers * 3 * spec.intermediate_size
    )
    return columns * spec.hidden_size


def work(config, phase, size):
    """A token's multiplications in prefill, or the weights that a decode step reads. The recurrence earns nothing."""
    spec = describe(config)
    if phase == "decode":
        return layers_weights(spec) + spec.vocab_size * spec.hidden_size
    return layers_weights(spec) + len(spec.state_groups[0].layers) * spec.query_heads * spec.head_width * size


@contextmanager
def serving(config):
    with short_folder() as folder:
        (folder / "config.json").write_text(json.dumps(config))
        with running_server(folder, "--load-format", "dummy", "--no-speculate") as server:
            yield server


if __name__ == "__main__":
    with serving(HYBRID) as hybrid, serving(PLAIN) as plain:
        flags = "--url", hybrid.url, "--peer", plain.url, "--prefill-tokens", 512, 2048, "--decode-tokens", 48
        cases = json.loads(hybrid.command("bench", "speed", *flags, "--json").stdout)["cases"]
        stall = hybrid.command("bench", "stall", "--url", hybrid.url, "--prompt-tokens", 3000).stdout
        missed = hybrid.stats()["missed_gaps"]
    lines = [
        f"The hybrid has {work(HYBRID, 'decode', 1) / 1e9:.2f}B weights.",
        stall,
        f"Gaps that missed the bound: {missed}",
    ]
    for case in cases:
        phase, size = case["phase"], case["size"]
        ours, theirs = (case[side]["tokens_per_s"] for side in ("server", "peer"))
        share = case["ratio"] * work(HYBRID, phase, size) / work(PLAIN, phase, size)
        lines.append(
            f"{phase} {size}: {ours:.1f} against {theirs:.1f} tokens/s, {share:.0%} of Llama's share"
        )
    print(*lines, sep="\n")
