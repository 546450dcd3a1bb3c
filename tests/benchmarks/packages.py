"""Pack the real SmolLM2 with each format's own package, and compare our logprobs with that package's unpacking.

It needs `llmcompressor`, `nvidia-modelopt`, `auto-round`, `autoawq` and `gptqmodel`, installed beside the project.
On two cores, set GPTQMODEL_CPU_WORKERS=2. `--record` instead keeps one small matrix in each format, for the tests.
"""

import argparse
import base64
import json
import os
import shutil
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import gettempdir

import torch
from safetensors.torch import load_file, save, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import real_checkpoint
from tests.support.driver import Driver
from tests.support.references import as_positions
from tf_actor.workers.kernels.cpu.backend import CpuKernels
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_model
from tf_actor.workers.selftest.reference import Reference, cache_scales

TEXT = topics["class"]


def load(source):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16),
        AutoTokenizer.from_pretrained(source),
    )
    return model, tokenizer, torch.tensor(tokenizer(TEXT).input_ids[:512]).view(4, 128)


def pack_compressed_tensors(scheme, source, folder):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, tokenizer, samples = load(source)
    settings = {"scheme": scheme} if isinstance(scheme, str) else {"config_groups": scheme}
    data = Dataset.from_dict(
        {"input_ids": samples.tolist(), "attention_mask": torch.ones_like(samples).tolist()}
    )
    calibration = {"dataset": data, "num_calibration_samples": 1} if scheme == "NVFP4" else {}
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=QuantizationModifier(ignore=["lm_head"], **settings),
        **calibration,
    )
    model.save_pretrained(folder, save_compressed=True)


def unpack_compressed_tensors(config, layer, stored):
    """Its own `decompress` would round NVFP4 to bfloat16."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.utils.match import match_name

    groups = QuantizationConfig.model_validate(config).config_groups.values()
    scheme = next(
        each for each in groups if any(name == "Linear" or match_name(layer, name) for name in each.targets)
    )
    if "weight_global_scale" in stored:
        rows, columns = stored["weight_packed"].shape
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * columns, torch.float32)
        return dequantize(
            codes,
            stored["weight_scale"].float(),
            args=scheme.weights,
            global_scale=stored["weight_global_scale"],
        )
    if stored["weight_scale"].is_floating_point():
        stored = stored | {"weight_scale": stored["weight_scale"].float()}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(stored, scheme)["weight"]


def pack_modelopt(name, source, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model, _, samples = load(source)
    settings = getattr(mtq, name)
    if name == "FP8_DEFAULT_CFG":
        settings = mtq.update_quant_cfg_with_kv_cache_quant(settings, mtq.FP8_KV_CFG["quant_cfg"])
    mtq.quantize(model, settings, lambda calibrated: calibrated(samples[:1]))
    export_hf_checkpoint(model, export_dir=folder)


def unpack_modelopt(config, layer, stored):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    codes, scales = stored["weight"], stored["weight_scale"]
    if "weight_scale_2" in stored:
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return packed.dequantize(scale=scales, double_scale=stored["weight_scale_2"], block_sizes={-1: 16})
    kind = MXFP8QTensor if scales.dtype == torch.uint8 else FP8QTensor
    return kind(codes.shape, torch.float32, codes).dequantize(
        scale=scales.view(-1, 1) if scales.dim() == 1 else scales
    )


def pack_auto_round(format, settings, source, folder):
    from auto_round import AutoRound

    model, tokenizer, _ = load(source)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize_and_save(str(draft := folder.with_name("draft")), format=format)
    next(draft.rglob("config.json")).parent.rename(folder)
    shutil.rmtree(draft, ignore_errors=True)


def unpack_auto_round(config, layer, stored):
    from auto_round.inference.backend import GPTQ_FORMAT_NO_ZP
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    own = config | (config.get("extra_config") or {}).get(layer, {})
    words, outputs = stored["qweight"].shape
    module = qlinear_torch if own.get("packing_format") in GPTQ_FORMAT_NO_ZP else qlinear_torch_zp
    inputs, padded = words * 32 // own["bits"], len(stored["scales"]) * own["group_size"]
    linear = module.QuantLinear(own["bits"], own["group_size"], padded, outputs, False)
    # It packs a short last group, but unpacks only whole ones.
    linear.qweight[:words], linear.qzeros, linear.scales = (
        stored["qweight"],
        stored["qzeros"],
        stored["scales"].float(),
    )
    return linear(torch.eye(inputs, padded)).T


def unpack_awq(config, layer, stored):
    from awq.utils.packing_utils import dequantize_gemm

    return dequantize_gemm(
        stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, config["group_size"]
    ).T


def pack_gptqmodel(settings, source, folder):
    from gptqmodel import GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    model.quantize(
        [{"input_ids": each[None], "attention_mask": torch.ones_like(each[None])} for each in load(source)[2]]
    )
    model.save(str(folder))


def unpack_gptqmodel(config, layer, stored):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    sides = {"in_features": len(stored["g_idx"]), "out_features": stored["scales"].shape[1]}
    linear = TorchLinear(
        **{key: config[key] for key in ("bits", "group_size", "sym", "desc_act")},
        **sides,
        register_buffers=True,
    )
    for name, tensor in stored.items():
        setattr(linear, name, tensor.float() if name == "scales" else tensor.clone())
    convert_gptq_v1_to_v2_format_module(linear, config["bits"], torch.int32)
    linear.post_init()
    return linear.dequantize_weight().T


def _integers(targets, **weights):
    return {"targets": [targets], "weights": {"type": "int", "strategy": "group"} | weights}


_MIXED = {
    "values": _integers("re:.*(v|down)_proj", num_bits=8, group_size=32, symmetric=False),
    "others": _integers("re:.*(q|k|o|gate|up)_proj", num_bits=4, group_size=64, symmetric=False),
}
_SOME_IN_8_BITS = {
    "layer_config": {
        "model.layers.1.self_attn.k_proj": {"bits": 8},
        "model.layers.0.mlp.up_proj": {"bits": 16},
    }
}
PACKERS = {
    **{
        f"compressed-tensors, {name}": (partial(pack_compressed_tensors, scheme), unpack_compressed_tensors)
        for name, scheme in {
            "W4A16": {"all": _integers("Linear", num_bits=4, group_size=64)},
            "4 and 8 bits with zero points": _MIXED,
            **{name: name for name in ("W8A8", "NVFP4", "MXFP4A16", "MXFP8A16")},
        }.items()
    },
    **{
        f"ModelOpt, {name}": (partial(pack_modelopt, f"{name}_DEFAULT_CFG"), unpack_modelopt)
        for name in ("NVFP4", "FP8", "MXFP8")
    },
    "AutoRound, mixed bits": (partial(pack_auto_round, "auto_round", _SOME_IN_8_BITS), unpack_auto_round),
    "AutoRound, zero points": (
        partial(pack_auto_round, "auto_round:gptqmodel", {"sym": False, "group_size": 32}),
        unpack_auto_round,
    ),
    "AutoRound, as GPTQ of 8 bits": (
        partial(pack_auto_round, "auto_gptq", {"bits": 8, "group_size": 64}),
        unpack_auto_round,
    ),
    "AutoRound, as AWQ": (partial(pack_auto_round, "auto_awq", {"sym": False, "group_size": 64}), unpack_awq),
    "GPTQModel, reordered": (
        partial(pack_gptqmodel, {"group_size": 64, "sym": False, "desc_act": True}),
        unpack_gptqmodel,
    ),
}


def packed_layers(name, source, folder):
    """Return the quantisation's config, and each quantised layer's tensors. A folder is packed only once."""
    if not (folder / "model.safetensors").exists():
        PACKERS[name][0](source, folder)
    layers = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        layer, ending = key.rsplit(".", 1)
        layers.setdefault(layer, {})[ending] = tensor
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return config, {
        layer: stored for layer, stored in layers.items() if layer.endswith("_proj") and len(stored) > 1
    }


def compare(name, root):
    source, folder, unpacked = Path(real_checkpoint()), root / name, root / "unpacked"
    config, layers = packed_layers(name, source, folder)
    weights = {f"{layer}.weight": PACKERS[name][1](config, layer, stored) for layer, stored in layers.items()}
    unpacked.mkdir(exist_ok=True)
    shutil.copyfile(source / "config.json", unpacked / "config.json")
    others = {
        key: value
        for key, value in load_file(folder / "model.safetensors").items()
        if key.endswith(".weight")
    }
    save_file(
        {key: value.float().contiguous() for key, value in (others | weights).items()},
        unpacked / "model.safetensors",
    )
    prompt = AutoTokenizer.from_pretrained(source)(TEXT).input_ids[:100]
    for cache in ("auto", "fp8") if any("k_scale" in stored for stored in layers.values()) else ("auto",):
        driver = Driver(CpuKernels(2), folder, kv_cache_dtype=cache)
        reference = Reference(unpacked, cache_scales=cache_scales(driver.load))
        # In a deep model, one value that rounds the other way in FP8 leads to many.
        dtype = torch.bfloat16 if cache == "fp8" else torch.float32
        found = reference.compare(*as_positions(prompt, driver.generate(prompt, 30)), dtype)
        verdict = found.problem or f"within {found.largest_error:.4f}, of {found.bound:.4f} allowed"
        print(
            f"* {name}, cache {cache}: {len(layers)} matrices, logprobs {verdict}",
            *driver.load.spec.unknown_keys,
            flush=True,
        )


def record(name, root):
    """The matrix is a random model's, and the values are the package's product with a fixed vector."""
    shape = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 1, "intermediate_size": 128}
    source = write_tiny_model(root / "tiny", "llama", num_hidden_layers=2, **shape)
    config, layers = packed_layers(name, source, root / f"tiny, {name}")
    stored = layers[layer := "model.layers.0.self_attn.k_proj"]
    product = PACKERS[name][1](config, layer, stored).double() @ torch.arange(192.0).double().sin()
    tensors = base64.b64encode(
        save({f"{layer}.{ending}": tensor for ending, tensor in stored.items()})
    ).decode()
    return {
        "config": {key: value for key, value in config.items() if key != "meta"},
        "tensors": tensors,
        "product": [round(value, 7) for value in product.tolist()],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the formats' names")
    parser.add_argument(
        "--folder", type=lambda name: Path(name).resolve(), default=Path(gettempdir(), "packed")
    )
    parser.add_argument("--record", type=lambda name: Path(name).resolve(), help="a JSON file to update")
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    os.chdir(args.folder)  # GPTQModel writes its logs where it runs
    for name in (each for each in PACKERS if args.only in each):
        if args.record:
            known = json.loads(args.record.read_text()) if args.record.exists() else {}
            lines = (
                f"{json.dumps(key)}: {json.dumps(each)}"
                for key, each in (known | {name: record(name, args.folder)}).items()
            )
            args.record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        else:
            compare(name, args.folder)
