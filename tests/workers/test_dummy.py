"""Random weights, against the stored checkpoints of the same config."""

import json
import math

import pytest
import torch

from tests.support.driver import Driver
from tests.workers.conftest import cpu_kernels
from tf_actor.protocol.families.registry import describe
from tf_actor.recipes.setup.shapes import PUBLISHED
from tf_actor.workers.dummy import RandomWeights
from tf_actor.workers.formats.quantised import Quantised
from tf_actor.workers.formats.trellis import Trellis
from tf_actor.workers.models.builder import Builder, open_weights
from tf_actor.workers.models.registry import MODELS
from tf_actor.workers.noise import Noise
from tf_actor.workers.peers import Peers
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.checkpoints import deepseek
from tf_actor.workers.selftest.checkpoints.families import FAMILIES, write_family
from tf_actor.workers.selftest.checkpoints.formats import write_quantised
from tf_actor.workers.selftest.checkpoints.quantisers import as_fp8, as_mxfp4
from tf_actor.workers.selftest.scripts import load_message

CPU = torch.device("cpu")
PROMPT = [50 + at * at % 200 for at in range(70)]
FP8 = {"quant_method": "fp8", "weight_block_size": [64, 64]}


def quantised(family, config, quantise):
    return lambda folder: write_quantised(
        write_family(folder / "source", family), folder / "stored", config, quantise
    )


WRITERS = {name: lambda folder, name=name: write_family(folder, name) for name in FAMILIES} | {
    "fp8": quantised("qwen3_moe", FP8, as_fp8("weight_scale_inv", (64, 64))),
    "mxfp4": quantised("gpt_oss", {"quant_method": "mxfp4"}, as_mxfp4),
    "deepseek_v4": lambda folder: deepseek.write_deepseek(folder, deepseek.SHORT_V4),
    "fp8 and fp4": lambda folder: deepseek.write_deepseek(folder, deepseek.SHORT_V41, "native"),
    "exl3": lambda folder: deepseek.write_deepseek(folder, deepseek.SHORT_V41, "exl3"),
}


class Noting:
    """Notes the format of each matrix that a model asks for."""

    def __init__(self, weights):
        self._weights, self.formats = weights, {}

    def __getattr__(self, method):
        def read(name, *arguments):
            found = getattr(self._weights, method)(name, *arguments)
            if method == "format_of":
                return found
            first = found[0] if isinstance(found, list) else found
            self.formats[name] = (
                (first.encoding, first.group) if isinstance(first, Quantised) else type(first)
            )
            return found

        return read


def formats_read(load, weights):
    noting = Noting(weights)
    MODELS[load.spec.family](Builder(cpu_kernels(2), noting, load, Peers()))
    return noting.formats


def generate(folder, **options):
    room = {"context": 128, "max_rows": 128, "load_format": "dummy"}
    return Driver(cpu_kernels(2), folder, **room, **options).generate(PROMPT, 6)


def assert_finite_and_varied(drawn):
    assert all(math.isfinite(each.logprob) and each.logprob < -0.01 for each in drawn)
    assert len({each.logprob for each in drawn}) == len(drawn)


@pytest.mark.parametrize("name", WRITERS)
def test_every_family_gets_its_stored_formats_and_runs_without_its_shards(tmp_path, name):
    folder = WRITERS[name](tmp_path)
    load = load_message(folder, context=128, max_rows=128)
    stored = open_weights(load, cpu_kernels(2), MODELS[load.spec.family].naming, None)
    assert formats_read(load, RandomWeights(load.spec, CPU)) == formats_read(load, stored)
    for shard in folder.glob("model*"):
        shard.unlink()
    drawn = generate(folder)
    assert_finite_and_varied(drawn)
    assert generate(folder) == drawn


def test_int8_rounds_the_same_random_weights(tiny_model):
    plain, rounded = generate(tiny_model), generate(tiny_model, quantization="int8")
    assert 0 < abs(plain[0].logprob - rounded[0].logprob) < 0.1


def test_a_hundred_layers_stay_finite(tmp_path):
    assert_finite_and_varied(generate(write_family(tmp_path, "llama3", num_hidden_layers=100)))


@pytest.mark.thorough
@pytest.mark.parametrize("format", ["native", "exl3"])
def test_forty_layers_of_deepseek_stay_finite(tmp_path, format):
    folder = deepseek.write_deepseek(tmp_path, deepseek.V41, format)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 40, "compress_ratios": [0, 2, 2] + [1] * 37}
    (folder / "config.json").write_text(json.dumps(config))
    assert_finite_and_varied(generate(folder))


def test_loading_and_compiling_report_each_step(tiny_model, monkeypatch):
    kernels, loading, compiling = cpu_kernels(2), [], []
    monkeypatch.setattr(kernels, "warm_up_chunks", lambda most: [4, 8])
    runner = Runner(
        kernels, load_message(tiny_model, load_format="dummy"), lambda *step: loading.append(step)
    )
    runner.pages_that_fit(lambda *step: compiling.append(step))
    # The steps of compiling are one recorded round, the two chunks and one eager round.
    assert loading == compiling == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_values_depend_on_the_name_and_the_place_alone():
    noise, size = Noise(CPU), 9 << 20  # more than is made at once
    whole = noise.uniform("a", size, spread=0.5, dtype=torch.float32)
    assert torch.equal(whole[:1001], noise.uniform("a", 1001, spread=0.5, dtype=torch.float32))
    assert (float(whole.mean()), float(whole.std())) == pytest.approx((0, 0.5), abs=0.002)
    for other in (whole[8 << 20 :], noise.uniform("b", 1 << 20, spread=0.5, dtype=torch.float32)):
        assert abs(torch.corrcoef(torch.stack([whole[: 1 << 20], other]))[0, 1]) < 0.01


def test_the_mean_bits_of_exl3_matrices_are_the_configs():
    [config] = [config for config in PUBLISHED.values() if config["model_type"] == "deepseek_v41"]
    weights = RandomWeights(describe(config), torch.device("meta"))
    matrices = [weights.read_matrix(f"layers.3.ffn.experts.{at}.w1", 2048, 4096) for at in range(384)]
    bits = sum(matrix.tiles.nbytes for matrix in matrices) * 8 / (384 * 2048 * 4096)
    assert bits == pytest.approx(2.9, abs=0.05)
    assert isinstance(matrices[0], Trellis) and matrices[0].tiles.is_meta
