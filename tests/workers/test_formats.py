"""Reading each quantiser's tensors, in every family, and what is refused."""

import base64
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.compiled.targets import GPUS
from tests.support.driver import Driver
from tests.workers.conftest import TRITON, cpu_kernels
from tests.workers.kernels.harness import assert_close, linear
from tests.workers.test_families import assert_logprobs_and_bits
from tests.workers.test_sums import on_ranks, prefill
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.config import unknown_keys
from tf_actor.protocol.families.formats import MXFP8, Fp8, Grouped, Int4, Int8, Mxfp4, Nvfp4
from tf_actor.protocol.families.quantization.registry import describe_formats, known_keys
from tf_actor.workers.checkpoint import Checkpoint, Naming
from tf_actor.workers.formats.registry import record_of
from tf_actor.workers.kernels.interface import Heads
from tf_actor.workers.noise import Noise
from tf_actor.workers.peers import Peers
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V4, write_deepseek
from tf_actor.workers.selftest.checkpoints.families import write_family
from tf_actor.workers.selftest.checkpoints.formats import (
    FORMATS,
    WHOLE_GROUPS,
    Sample,
    order_of_inputs,
    write_quantised,
)
from tf_actor.workers.selftest.checkpoints.quantisers import (
    MATRICES,
    as_exl3,
    as_fp8,
    as_grouped,
    as_int4,
    as_int8,
    as_mxfp8,
    as_nvfp4,
    by_pattern,
    with_cache_scales,
    with_experts_apart,
)
from tf_actor.workers.selftest.checkpoints.vision import write_tiny_idefics3
from tf_actor.workers.selftest.scripts import load_message

RECORDED = json.loads((Path(__file__).parent / "recorded" / "packages.json").read_text())
"""`tests.benchmarks.packages` had each format's own package pack and unpack these."""
LAYER = "model.layers.0.self_attn.k_proj"
PROMPT = [*range(20, 60)]


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


def read(folder, config, outputs, inputs):
    return Checkpoint(folder, describe_formats(config), Naming(), None, False).read_matrix(
        LAYER, outputs, inputs
    )


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.cases_without_gpu(len(RECORDED))
def test_a_matrix_has_the_values_that_its_package_unpacks(kernels, tmp_path, name):
    config, product = RECORDED[name]["config"], torch.tensor([RECORDED[name]["product"]]).double()
    (tmp_path / "model.safetensors").write_bytes(base64.b64decode(RECORDED[name]["tensors"]))
    x = torch.arange(192.0).sin()[None].to(kernels.device, kernels.activation_dtype)
    assert_close(kernels, linear(kernels, x, kernels.pack(read(tmp_path, config, 32, 192))), product)
    assert unknown_keys(config, known_keys(config)) == ()


@pytest.mark.parametrize(
    ("config", "format"),
    [
        (
            compressed(num_bits=4, group_size=64, actorder="group"),
            Grouped("compressed-tensors", 4, 64, False, True),
        ),
        (compressed(num_bits=8, strategy="channel"), Grouped("compressed-tensors", 8, None, False)),
        ({"quant_method": "gptq", "group_size": -1}, Grouped("gptq", 4, None, False)),
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, Grouped("gptq_v2", 4, 128, False)),
        ({"quant_method": "gptq"}, Grouped("gptq", 8, 32, False)),
    ],
    ids=[
        "reordered",
        "by channel",
        "one group",
        "a short last group",
        "bits and groups that only the shapes tell",
    ],
)
def test_other_packings_of_integers(kernels, tmp_path, config, format):
    stored, values = as_grouped(format)(f"{LAYER}.weight", torch.randn(40, 320) / 18)
    save_file(stored, tmp_path / "model.safetensors")
    x = torch.randn(3, 320).to(kernels.device, kernels.activation_dtype)
    assert_close(
        kernels,
        linear(kernels, x, kernels.pack(read(tmp_path, config, 40, 320))),
        x.cpu().double() @ values.double().T,
    )


def test_a_zero_point_of_nought_in_gptqs_first_version(tmp_path):
    """GPTQModel subtracts one from each by subtracting a word, so that a zero borrows from its neighbour."""
    zeros = [0, 5, 0, 0, 15, 1, 0, 7]
    word = sum(zero << 4 * at for at, zero in enumerate(zeros)) - 0x1111_1111
    tensors = {
        "qweight": torch.zeros(4, 8).int(),
        "qzeros": torch.tensor([[word]]).int(),
        "scales": torch.ones(1, 8),
    }
    save_file({f"{LAYER}.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert read(tmp_path, {"quant_method": "gptq"}, 8, 32).zeros.flatten().tolist() == zeros


def test_codes_of_four_bits_that_are_stored_in_bytes_are_packed(tmp_path):
    codes, scales = torch.randint(-8, 8, (8, 64), dtype=torch.int8), torch.rand(8, 2)
    save_file({f"{LAYER}.weight": codes, f"{LAYER}.weight_scale": scales}, tmp_path / "model.safetensors")
    kernels, matrix = cpu_kernels(2), read(tmp_path, compressed(num_bits=4, group_size=32), 8, 64)
    assert matrix.codes.nbytes == 8 * 32
    assert torch.equal(
        linear(kernels, torch.eye(64), kernels.pack(matrix)).T, codes * scales.repeat_interleave(32, 1)
    )


def test_a_matrix_that_exllamav3_pads_but_leaves_in_16_bits(tmp_path):
    padded = torch.randn(384, 128).half()
    save_file({f"{LAYER}.weight": padded}, tmp_path / "model.safetensors")
    assert torch.equal(read(tmp_path, {"quant_method": "exl3"}, 300, 96), padded[:300, :96])


def each_expert_apart(quantise):
    """Store gpt-oss's experts as linear layers with biases, as most quantisers do."""

    def apart(name, tensor):
        prefix, _, ending = name.rpartition(".experts.")
        if not prefix:
            return None
        stored, meant, is_bias = {}, tensor.float().clone(), ending.endswith("bias")
        halves = (
            {"down": slice(None)}
            if "down" in ending
            else {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        )
        for expert, whole in enumerate(meant if is_bias else meant.mT):
            for layer, rows in halves.items():
                own = f"{prefix}.experts.{expert}.{layer}_proj.{'bias' if is_bias else 'weight'}"
                parts, whole[rows] = quantise(own, whole[rows].clone()) or (
                    {own: whole[rows].clone()},
                    whole[rows].clone(),
                )
                stored |= parts
        return stored, meant

    return apart


def stacked_as_modelopt_does(name, tensor):
    """The experts stay one tensor, with their inputs first."""
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    stored, values = as_nvfp4(True)("", tensor.mT.flatten(0, 1))
    codes, scales, values = (
        each.unflatten(0, (len(tensor), -1)).mT.contiguous()
        for each in (stored[""], stored["_scale"], values)
    )
    return {name: codes, f"{name}_weight_scale": scales, f"{name}_weight_scale_2": stored["_scale_2"]}, values


def fused_in_fp8(name, tensor):
    """transformers keeps them so. A block of outputs holds the last gates and the first ups."""
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    parts, values = zip(*(as_fp8("scale", (64, 64))("_proj.weight", each) for each in tensor), strict=True)
    codes, scales = (
        torch.stack([each[f"_proj.{ending}"] for each in parts]) for ending in ("weight", "scale")
    )
    return {name: codes, f"{name}_scale_inv": scales}, torch.stack(values)


def experts_under_moe(name, tensor):
    """Some packs have the names that vLLM gives the experts."""
    if ".experts." not in name:
        return None
    stored, values = with_experts_apart(as_nvfp4(True))(name, tensor)
    return {own.replace(".experts.", ".moe.experts."): each for own, each in stored.items()}, values


AWQ = by_pattern({MATRICES: as_grouped(Grouped("awq", 4, 32, symmetric=False))})
OTHER_FAMILIES = {
    "gpt_oss in awq": Sample("gpt_oss", {"quant_method": "awq", "group_size": 32}, each_expert_apart(AWQ)),
    "gpt_oss in exl3": Sample("gpt_oss", {"quant_method": "exl3"}, each_expert_apart(as_exl3("3inst", 4))),
    "gpt_oss in nvfp4": Sample("gpt_oss", {"quant_algo": "NVFP4"}, stacked_as_modelopt_does),
    "qwen3_moe in exl3": Sample(
        "qwen3_moe",
        {"quant_method": "exl3"},
        by_pattern({"experts.2": as_exl3("mcg", 5), MATRICES: as_exl3("3inst", 3)}),
    ),
    "tied qwen3 with a head in exl3": Sample(
        "qwen3",
        {"quant_method": "exl3"},
        by_pattern({"lm_head|up_proj": as_exl3("3inst", 6)}),
        {"tie_word_embeddings": False},
    ),
    "smollm3 in nvfp4": Sample(
        "smollm3",
        compressed(num_bits=4, type="float", group_size=16),
        by_pattern({MATRICES: as_nvfp4(False)}),
        {"intermediate_size": 208},
    ),
    "gemma4 with fused experts in fp8": Sample(
        "gemma4 with experts", {"quant_method": "fp8", "weight_block_size": [64, 64]}, fused_in_fp8
    ),
    "gemma4 with its experts under moe": Sample(
        "gemma4 with experts", {"quant_algo": "NVFP4"}, experts_under_moe, WHOLE_GROUPS
    ),
    "nested gemma4 in nvfp4": Sample(
        "gemma4",
        compressed(num_bits=4, type="float", group_size=16),
        by_pattern({f"language_model.*{MATRICES}": as_nvfp4(False)}),
        WHOLE_GROUPS,
    ),
    "gemma4 with shared keys in fp8": Sample(
        "gemma4 with shared keys", None, with_cache_scales, settings={"kv_cache_dtype": "fp8"}
    ),
    "mistral, partly in fp8": Sample(
        "mistral",
        {"quant_method": "fp8"},
        by_pattern({"v_proj|gate_proj": as_fp8("weight_scale", (1, None))}),
    ),
}


@pytest.mark.parametrize("name", OTHER_FAMILIES)
@pytest.mark.cases_without_gpu(0)
def test_other_families_give_the_references_logprobs_and_the_same_bits(kernels, tmp_path, name):
    settings = OTHER_FAMILIES[name].settings
    folder = OTHER_FAMILIES[name].write(tmp_path / "source", tmp_path / "stored", num_hidden_layers=2)
    if name.startswith("tied"):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_logprobs_and_bits(kernels, folder, tmp_path / "source", settings)
    load = load_message(folder, context=32, slots=1, max_rows=32, **settings)
    assert on_ranks(load, 2)[0] == [prefill(load, Peers())] * 2


def matrices(quantise):
    return with_experts_apart(by_pattern({MATRICES: quantise}))


GPTQ = {"quant_method": "gptq", "group_size": 32, "desc_act": True}
EVERY_FORMAT = {
    "int8": (None, with_experts_apart(as_int8), {"quantization": "int8"}),
    "int4": (None, with_experts_apart(as_int4), {"quantization": "int4"}),
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        matrices(as_fp8("weight_scale_inv", (64, 64))),
        {},
    ),
    "mxfp8": ({"quant_algo": "MXFP8"}, matrices(as_mxfp8), {}),
    "nvfp4": (compressed(num_bits=4, type="float", group_size=16), matrices(as_nvfp4(False)), {}),
    "awq": ({"quant_method": "awq", "group_size": 32}, with_experts_apart(AWQ), {}),
    "gptq": (GPTQ, matrices(as_grouped(Grouped("gptq", 4, 32, reordered=True), order_of_inputs)), {}),
    "exl3": (
        {"quant_method": "exl3"},
        with_experts_apart(by_pattern({rf"{MATRICES}|_proj\.bias": as_exl3("3inst", 4)})),
        {},
    ),
    "fp8 cache": (None, with_cache_scales, {"kv_cache_dtype": "fp8"}),
}
SHAPES = {
    "qwen3_5": {"tie_word_embeddings": False},
    "qwen3_5_moe": {"linear_value_head_dim": 32, "head_dim": 32, "shared_expert_intermediate_size": 128},
    "gemma4 with experts": {"global_head_dim": 32, "tie_word_embeddings": False},
    "gemma4 with shared keys": {},
}


@pytest.mark.thorough
@pytest.mark.parametrize("format", EVERY_FORMAT)
@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.cases_without_gpu(0)
def test_families_with_layers_of_their_own_take_every_format_on_any_ranks(kernels, tmp_path, family, format):
    config, quantise, settings = EVERY_FORMAT[format]
    sample = Sample(family, config, quantise, WHOLE_GROUPS | SHAPES[family])
    folder = sample.write(tmp_path / "source", tmp_path / "stored", num_hidden_layers=2)
    assert_logprobs_and_bits(kernels, folder, tmp_path / "source", settings)
    load = load_message(folder, context=32, slots=1, max_rows=32, **settings)
    alone = prefill(load, Peers())
    assert alone and [on_ranks(load, count)[0] for count in (2, 4)] == [[alone] * 2, [alone] * 4]


@pytest.mark.parametrize(
    ("write", "config", "quantise"),
    [
        (
            write_tiny_idefics3,
            {"quant_method": "gptq", "group_size": 32},
            by_pattern({r"(attn\..*_proj|gate_proj|fc1)\.weight": as_grouped(Grouped("gptq", 4, 32))}),
        ),
        (
            lambda folder: write_deepseek(folder, SHORT_V4),
            {"quant_method": "fp8", "weight_block_size": [32, 32], "moe_quant_algo": "NVFP4"},
            by_pattern(
                {
                    r"\.experts\.": as_nvfp4(True),
                    r"(wq_a|wo_a|shared_experts\.w.)\.weight": as_fp8("scale", (32, 32)),
                }
            ),
        ),
    ],
    ids=["idefics3", "deepseek_v4"],
)
def test_the_remaining_families_give_the_logprobs_of_their_unpacked_weights(
    tmp_path, write, config, quantise
):
    write(source := tmp_path / "source")
    folder = write_quantised(source, tmp_path / "stored", config, quantise)
    ours, unpacked = (Driver(cpu_kernels(2), each).generate(PROMPT, 4) for each in (folder, source))
    assert [each.token for each in ours] == [each.token for each in unpacked]
    assert [each.logprob for each in ours] == pytest.approx([each.logprob for each in unpacked], abs=0.01)


def changed(ending, change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        save_file(
            tensors | {f"{LAYER}.{ending}": change(tensors[f"{LAYER}.{ending}"]).contiguous()},
            folder / "model.safetensors",
        )

    return damage


def adding(name):
    def damage(folder):
        save_file(
            load_file(folder / "model.safetensors") | {name: torch.ones(96)}, folder / "model.safetensors"
        )

    return damage


def declaring(stated):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))

    return damage


DAMAGES = {
    "k_proj.pre_quant_scale belongs to": ("fp8 by tensor", adding(f"{LAYER}.pre_quant_scale")),
    "k_proj.weight_g_idx belongs to": ("nvfp4 and fp8, mixed", adding(f"{LAYER}.weight_g_idx")),
    "k_proj.su belongs to": ("exl3", adding(f"{LAYER}.su")),
    "embed_tokens.qweight is a quantised embedding": ("awq", adding("model.embed_tokens.qweight")),
    "k_proj.g_idx does not give each group 32 inputs": (
        "gptq, reordered",
        changed("g_idx", lambda groups: groups % 2),
    ),
    "k_proj.qweight has 3 bits for each of 96 inputs": (
        "gptq, reordered",
        changed("qweight", lambda words: words[:9]),
    ),
    "k_proj has 2 groups for 96 inputs": ("awq", changed("scales", lambda scales: scales[:2])),
    "k_proj's matrix of zero points has shape": ("awq", changed("qzeros", lambda words: words[:, :2])),
    "q_proj.qweight is of a quantised format that config.json does not declare": ("awq", declaring(None)),
    "k_proj.k_scale is not one positive scale": ("fp8 cache", changed("k_scale", torch.zeros_like)),
    "groups are reordered": ("gptq, reordered", declaring({"quant_method": "gptq", "group_size": 32})),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, message):
    name, damage = DAMAGES[message]
    damage(folder := FORMATS[name].write(tmp_path / "source", tmp_path / "stored", num_hidden_layers=1))
    with pytest.raises(OperatorError, match=message):
        Driver(cpu_kernels(2), folder, **FORMATS[name].settings)


def test_a_checkpoints_cache_scales_change_nothing_unless_fp8_is_asked_for(tmp_path, caplog):
    folder = FORMATS["fp8 cache"].write(tmp_path / "source", tmp_path / "stored")
    plain = write_family(tmp_path / "plain", "gpt_oss")
    replies = [
        Driver(cpu_kernels(2), each, kv_cache_dtype=dtype).generate(PROMPT, 4)
        for dtype in ("auto", "fp8")
        for each in (folder, plain)
    ]
    assert replies[0] == replies[1] != replies[2] != replies[3]
    assert "does not use" not in caplog.text


def test_an_fp8_cache_takes_half_the_room(kernels):
    sizes = [kernels.page_bytes(32, Heads(32, 8, 128, is_fp8)) for is_fp8 in (False, True)]
    assert sizes[0] / sizes[1] == pytest.approx(2, abs=0.01)
    assert kernels.make_pages(3, 32, Heads(32, 8, 128, True))[0].nbytes == 32 * 8 * 2 * 32 * 128


@pytest.mark.parametrize("configurations", [TRITON], indirect=True)
def test_each_format_is_planned_at_the_size_that_a_gpu_holds(kernels):
    from tests.compiled.absent_gpu import AbsentGpu
    from tf_actor.workers.kernels.cuda.backend import CudaKernels

    absent, noise = CudaKernels(AbsentGpu(GPUS["H100"])), Noise(torch.device("meta"))
    integers = Grouped("awq", 4, 32, False), Grouped("gptq", 4, 128), Grouped("gptq", 8, None)
    for format in Int8(), Int4(), Fp8(), Fp8((128, 128)), MXFP8, Mxfp4(), Nvfp4(), *integers:
        weight = absent.pack(record_of(format).random(noise, "layer", 28_672, 4096, 1))
        held = sum(each.nbytes for each in vars(weight).values() if isinstance(each, torch.Tensor))
        assert format.nbytes(28_672, 4096) == pytest.approx(held, rel=0.002), format
