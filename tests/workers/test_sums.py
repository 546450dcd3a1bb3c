"""The products that end a block give the same bits at every --tp, with two collectives a layer where parts allow."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Open, PageRun, Rows, Slice
from tf_actor.protocol.pages import pack_tokens
from tf_actor.workers.kernels.cpu.backend import CpuKernels
from tf_actor.workers.peers import Peers
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V4
from tf_actor.workers.selftest.checkpoints.formats import FORMATS
from tf_actor.workers.selftest.scripts import load_message

LAYERS = 2
_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_WIDE = {
    "vocab_size": 512,
    "hidden_size": 512,
    "moe_intermediate_size": 512,
    "o_groups": 4,
    "o_lora_rank": 128,
}
CONFIGS = {
    "biased": _SHAPE | {"model_type": "llama", "attention_bias": True},
    "fp8 by rows": _SHAPE | {"model_type": "llama", "quantization_config": {"quant_method": "fbgemm_fp8"}},
    "experts in fp8": _SHAPE
    | _EXPERTS
    | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": 256,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]},
    },
    "biased experts in mxfp4": _SHAPE
    | {"model_type": "gpt_oss", "num_local_experts": 4, "quantization_config": {"quant_method": "mxfp4"}},
    "nvfp4": _SHAPE | {"model_type": "llama", "quantization_config": {"quant_algo": "NVFP4"}},
    "awq": _SHAPE | {"model_type": "qwen2", "quantization_config": {"quant_method": "awq", "group_size": 64}},
    "biased experts in exl3": _SHAPE
    | {"model_type": "gpt_oss", "num_local_experts": 4, "intermediate_size": 512, "head_dim": 64}
    | {"quantization_config": {"quant_method": "exl3", "bits": 2}},
    "exl3": SHORT_V4
    | _WIDE
    | {"num_attention_heads": 4, "quantization_config": {"quant_method": "exl3", "bits": 2, "head_bits": 2}},
}


@dataclass(frozen=True)
class ThreadPeers(Peers):
    barrier: threading.Barrier | None = None
    offered: dict = field(default_factory=dict)
    collectives: list = field(default_factory=list)

    def gather_slabs(self, slabs):
        stretches = slabs.view(self.size, -1)
        self.offered[self.rank] = stretches[self.rank].clone()
        self.collectives.append(slabs.shape)
        self.barrier.wait()
        for rank, stretch in self.offered.items():
            stretches[rank] = stretch
        self.barrier.wait()


def prefill(load, peers):
    runner = Runner(CpuKernels(1), load, peers=peers)
    runner.allocate(1)
    runner.open(Open(0, pack_tokens(range(20)), 20, Sampling(seed=1, top_logprobs=20)))
    pages = [PageRun(0, group, 0, [0]) for group in range(len(load.spec.state_groups))]
    return runner.run(Slice(0, 0, load.spec.layers, [Rows(0, 0, 20, True)], pages)).tokens


def on_ranks(load, count):
    """What each drew, and the collectives of a layer. The embedding and the head have one each."""
    barrier, offered = threading.Barrier(count, timeout=60), {}
    group = [ThreadPeers(rank, count, barrier, offered) for rank in range(count)]
    with ThreadPoolExecutor(count) as pool:
        drawn = list(pool.map(prefill, [load] * count, group))
    return drawn, (len(group[0].collectives) - 2) / LAYERS


@pytest.mark.parametrize("parts", [2, 4])
@pytest.mark.parametrize("name", [*CONFIGS, "int8", "int4"])
def test_bits_and_collectives(tmp_path, monkeypatch, name, parts):
    monkeypatch.setattr("tf_actor.protocol.families.spec._WIDE_MODEL", 0 if parts == 4 else 10**6)
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS.get(name, CONFIGS["biased"])))
    quantization = None if name in CONFIGS else name
    load = load_message(
        tmp_path, context=32, slots=1, max_rows=32, load_format="dummy", quantization=quantization
    )
    alone = prefill(load, Peers())
    for count in 2, 3, 4:
        assert on_ranks(load, count) == ([alone] * count, 4 if parts % count else 2)


@pytest.mark.parametrize("name", FORMATS)
def test_each_stored_format_gives_the_same_bits_on_any_ranks(tmp_path, name):
    folder = FORMATS[name].write(tmp_path / "source", tmp_path / "stored", num_hidden_layers=LAYERS)
    load = load_message(folder, context=32, slots=1, max_rows=32, **FORMATS[name].settings)
    alone = prefill(load, Peers())
    for count in 2, 3:
        assert on_ranks(load, count)[0] == [alone] * count
