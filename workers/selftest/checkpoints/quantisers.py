"""Storing a tensor in each format, with code that shares nothing with our readers."""

import re
import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tf_actor.protocol.families.formats import INT8_GROUP, Grouped
from tf_actor.workers.formats.rounding import to_int4
from tf_actor.workers.selftest.checkpoints.trellis import plain_matrix, random_trellis

Quantised = tuple[dict[str, Tensor], Tensor]
"""What is stored for a tensor, and the values that this stands for."""
Quantiser = Callable[[str, Tensor], Quantised | None]


FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
MATRICES = r"_proj(_qkv|_z)?\.weight"
"""This is found in the names of the matrices that quantisers round."""
_ROUNDED = re.compile(rf"{MATRICES}|lm_head\.weight")


def as_mxfp4(name: str, tensor: Tensor) -> Quantised | None:
    """Random codes, read back by transformers' own loader."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def as_fp8(scale_name: str, block: tuple[int | None, int | None]) -> Quantiser:
    """`block` is the outputs and inputs that share a scale, with None for all."""

    def quantise(name: str, tensor: Tensor) -> Quantised | None:
        if not re.search(MATRICES, name):
            return None
        rows, columns = (part or whole for part, whole in zip(block, tensor.shape, strict=True))
        scales = torch.rand(-(-len(tensor) // rows), -(-tensor.shape[1] // columns)) / 100 + 0.005
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[
            : len(tensor), : tensor.shape[1]
        ]
        codes = (tensor.float() / spread).to(torch.float8_e4m3fn)
        stored = scales.squeeze() if block == (None, None) else scales
        return {name: codes, name.replace("weight", scale_name): stored}, codes.float() * spread

    return quantise


def as_int8(name: str, tensor: Tensor) -> Quantised | None:
    """It is stored as it is, and `--quantization int8` should make these values of it."""
    if not _ROUNDED.search(name):
        return None
    groups = torch.split(tensor.float(), INT8_GROUP, dim=1)
    steps = [group.abs().amax(dim=1, keepdim=True) / 127 for group in groups]
    rounded = [(group / step).round() * step for group, step in zip(groups, steps, strict=True)]
    return {name: tensor}, torch.cat(rounded, dim=1)


def as_int4(name: str, tensor: Tensor) -> Quantised | None:
    """Likewise. The choice of scales is ours, so only the unpacking is independent."""
    if not _ROUNDED.search(name):
        return None
    rounded = to_int4(tensor)
    codes = torch.stack([rounded.codes % 16, rounded.codes // 16], dim=2).flatten(1) - 8.0
    values = codes * _by_input(rounded.scales, 32, codes)
    if name == "lm_head.weight" and (finer := as_int8(name, tensor[: len(tensor) // 8])):
        values[: len(tensor) // 8] = finer[1]
    return {name: tensor}, values


def by_pattern(quantisers: dict[str, Quantiser | None]) -> Quantiser:
    """The first pattern that is found in a tensor's name chooses its quantiser."""

    def quantise(name: str, tensor: Tensor) -> Quantised | None:
        chosen = next((each for pattern, each in quantisers.items() if re.search(pattern, name)), None)
        return chosen(name, tensor) if chosen else None

    return quantise


def as_nvfp4(is_modelopts: bool) -> Quantiser:
    def quantise(name: str, tensor: Tensor) -> Quantised:
        codes = torch.randint(16, tensor.shape)
        scales = (torch.rand(len(tensor), tensor.shape[1] // 16) * 400).to(torch.float8_e4m3fn)
        factor = tensor.float().std() / 700 * (0.5 + torch.rand(()))
        paired = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
        own = (
            {"": paired, "_scale_2": factor}
            if is_modelopts
            else {"_packed": paired, "_global_scale": 1 / factor[None]}
        )
        stored = {name + ending: part for ending, part in (own | {"_scale": scales}).items()}
        return stored, FP4_VALUES[codes] * _by_input(scales, 16, codes) * factor

    return quantise


def as_mxfp8(name: str, tensor: Tensor) -> Quantised:
    exponents = torch.randint(118, 122, (len(tensor), tensor.shape[1] // 32), dtype=torch.uint8)
    scales = _by_input(2 ** (exponents - 127.0), 32, tensor)
    codes = (tensor / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale": exponents}, codes.float() * scales


def as_grouped(format: Grouped, order_of: Callable[[str], str] = lambda _: "") -> Quantiser:
    """Reordered matrices have the same order if `order_of` gives the same for their names."""

    def quantise(name: str, tensor: Tensor) -> Quantised:
        (outputs, inputs), levels = tensor.shape, 1 << format.bits
        groups = torch.arange(inputs) // (format.group or inputs)
        shape = outputs, int(groups[-1]) + 1
        if format.reordered:
            groups = groups[_random_state(order_of(name)).permutation(inputs)]
        zeros = torch.full(shape, levels // 2) + (0 if format.symmetric else torch.randint(-2, 3, shape))
        scales = ((torch.rand(shape) + 0.5) * tensor.float().std() * 5 / levels).half()
        codes = (tensor / scales[:, groups] + zeros[:, groups]).round().clamp(0, levels - 1).long()
        stored = _in_packing(format, codes, scales, zeros, groups.int())
        values = (codes - zeros[:, groups]) * scales[:, groups].float()
        return {
            name.removesuffix("weight") + ending: part.contiguous() for ending, part in stored.items()
        }, values

    return quantise


def _in_packing(
    format: Grouped, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor
) -> dict[str, Tensor]:
    def words(values: Tensor) -> Tensor:
        each = 32 // format.bits
        places = [0, 4, 1, 5, 2, 6, 3, 7] if format.packing == "awq" else [*range(each)]
        padded = functional.pad(values, (0, -values.shape[1] % each)).reshape(len(values), -1, each)
        return (padded << torch.tensor(places) * format.bits).sum(2).int()

    if format.packing == "compressed-tensors":
        stored = {
            "weight_packed": words(codes),
            "weight_scale": scales,
            "weight_shape": torch.tensor(codes.shape),
        }
        stored |= {} if format.symmetric else {"weight_zero_point": words(zeros.T).T}
        return stored | ({"weight_g_idx": groups} if format.reordered else {})
    stored = {"qzeros": words(zeros.T - int(format.packing == "gptq")), "scales": scales.T}
    return stored | (
        {"qweight": words(codes.T)}
        if format.packing == "awq"
        else {"qweight": words(codes).T, "g_idx": groups}
    )


def as_exl3(codebook: str, bits: int) -> Quantiser:
    """It pads each side of a matrix, and its bias, to whole blocks."""

    def quantise(name: str, tensor: Tensor) -> Quantised:
        if name.endswith(".bias"):
            return {name: functional.pad(tensor, (0, -len(tensor) % 128))}, tensor
        outputs, inputs = (side + -side % 128 for side in tensor.shape)
        stored = random_trellis(_random_state(name), outputs, inputs, bits, codebook=codebook)
        values = plain_matrix(stored)[: len(tensor), : tensor.shape[1]]
        return {name.removesuffix("weight") + ending: part for ending, part in stored.items()}, values

    return quantise


def with_experts_apart(quantise: Quantiser) -> Quantiser:
    """Quantisers save experts that were fused as three linear layers each."""

    def apart(name: str, tensor: Tensor) -> Quantised | None:
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return quantise(name, tensor)
        experts, _, fused = name.rpartition(".")
        layers, stored, meant = fused.split("_")[:-1], dict[str, Tensor](), []
        for expert, whole in enumerate(tensor):
            for layer, matrix in zip(layers, whole.chunk(len(layers)), strict=True):
                own = f"{experts}.{expert}.{layer}_proj.weight"
                parts, values = quantise(own, matrix) or ({own: matrix.clone()}, matrix)
                stored |= parts
                meant.append(values.float())
        return stored, torch.cat(meant).view(tensor.shape)

    return apart


def with_cache_scales(name: str, tensor: Tensor) -> Quantised | None:
    """Each layer's keys and values get a scale of their own, as ModelOpt names them."""
    if not (found := re.fullmatch(r"(.*\.([kv])_proj)\.weight", name)):
        return None
    return {name: tensor, f"{found[1]}.{found[2]}_scale": torch.rand(()) / 20 + 0.02}, tensor


def _by_input(scales: Tensor, group: int, matrix: Tensor) -> Tensor:
    return scales.float().repeat_interleave(group, dim=1)[:, : matrix.shape[1]]


def _random_state(name: str) -> np.random.RandomState:
    return np.random.RandomState(zlib.crc32(name.encode()))
