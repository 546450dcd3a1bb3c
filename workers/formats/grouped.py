"""A checkpoint's grouped integers. A weight is `(code - zero point) * scale`, however they are packed.

| Packing | Codes | Scales | Zero points |
|---|---|---|---|
| compressed-tensors | `weight_packed` [outputs, words] | `weight_scale` [outputs, groups] | [words, groups] |
| GPTQ | `qweight` [words, outputs] | `scales` [groups, outputs] | `qzeros` [groups, words] |
| AWQ | `qweight` [inputs, words] | as GPTQ | as GPTQ |

A word is an int32 whose lowest bits come first, but in AWQ it holds its even outputs before its odd ones.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import Grouped, is_group_size
from tf_actor.workers.checkpoint_files import FLOATS, TensorFiles, checked
from tf_actor.workers.formats.plain import PlainFormat, random_scales
from tf_actor.workers.formats.quantised import Encoding, Quantised, one_group, pair_nibbles, split_nibbles
from tf_actor.workers.noise import Noise

_ENCODINGS = {4: Encoding.UINT4, 8: Encoding.UINT8}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of its word in which each of eight outputs lies."""
_WORDS = (torch.int32,)


class _Stored(NamedTuple):
    """All but `groups` have a row for each output."""

    bits: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: str
    """The name of the tensor that may give each input's group."""


@dataclass(frozen=True)
class GroupedFormat(PlainFormat):
    """A matrix's bits and groups are told by its shapes, since a checkpoint may mix them."""

    declared: Grouped

    def holds(self, files: TensorFiles, layer: str) -> bool:
        if self.declared.packing != "compressed-tensors":
            return f"{layer}.qweight" in files
        is_packed = files.dtype_of(f"{layer}.weight_packed") == "I32"
        return is_packed or (files.dtype_of(f"{layer}.weight") == "I8" and f"{layer}.weight_scale" in files)

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> Quantised:
        read = {"compressed-tensors": _read_compressed, "awq": _read_awq}.get(
            self.declared.packing, self._read_gptq
        )
        bits, codes, scales, zeros, groups = read(files, layer, outputs, inputs)
        group = self._group(layer, scales.shape[1], inputs)
        checked(f"{layer}'s matrix of scales", scales, (outputs, -(-inputs // group)), FLOATS)
        if zeros is not None:
            checked(f"{layer}'s matrix of zero points", zeros, scales.shape, (torch.uint8,))
            zeros = None if (zeros == 1 << bits - 1).all() else zeros
        matrix = Quantised(codes[:, : inputs * bits // 8], scales, group, _ENCODINGS[bits], zeros)
        return _in_order_of_groups(matrix, files, groups) if groups in files else matrix

    def _group(self, layer: str, count: int, inputs: int) -> int:
        """The last group may be short, so their count alone does not always tell."""
        if count == 1:
            return one_group(inputs)
        for group in self.declared.group, inputs // max(1, count):
            if group and -(-inputs // group) == count and is_group_size(group):
                return group
        raise OperatorError(
            f"{layer} has {count} groups for {inputs} inputs, which config.json does not declare."
        )

    def _read_gptq(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> _Stored:
        words = files.read(name := f"{layer}.qweight")
        bits = _bits_of(name, len(words), inputs)
        codes = _octets(checked(name, words, (len(words), outputs), _WORDS).T)
        zeros = _read_matrix(files, f"{layer}.qzeros", _WORDS)
        if self.declared.packing == "gptq":
            # The first version stores them one too low. A zero point of 0 has borrowed from its neighbour.
            zeros = zeros + 0xFFFF_FFFF // ((1 << bits) - 1)
        scales = _read_matrix(files, f"{layer}.scales", FLOATS)
        return _Stored(bits, codes, scales.T, _codes_in(zeros, bits)[:, :outputs].T, f"{layer}.g_idx")

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Quantised:
        bits, group = self.declared.bits, min(self.declared.group or one_group(inputs), one_group(inputs))
        shape, middle = (outputs, -(-inputs // group)), 1 << bits - 1
        # Their signs vary, or else the mean of the codes would add up along a row.
        signs = noise.octets(f"{layer}.signs", *shape, keep=2).to(torch.bfloat16) - 1
        scales = signs * random_scales(noise, layer, shape, spread * 3**0.5 / middle, torch.bfloat16)
        matrix = Quantised(noise.octets(layer, outputs, inputs * bits // 8), scales, group, _ENCODINGS[bits])
        if not self.declared.symmetric:
            matrix = replace(matrix, zeros=noise.octets(f"{layer}.zeros", *shape, keep=1) + (middle - 1))
        if self.declared.reordered:
            keys = noise.octets("order", 1, 8 * inputs).view(torch.int64)
            matrix = replace(matrix, order=keys.argsort().int())
        return matrix


def _read_compressed(files: TensorFiles, layer: str, outputs: int, inputs: int) -> _Stored:
    """Without `weight_packed`, codes and zero points are signed bytes, even if they have four bits."""
    if (name := f"{layer}.weight_packed") in files:
        words = _read_matrix(files, name, _WORDS)
        bits = _bits_of(name, words.shape[1], inputs)
        codes = _octets(checked(name, words, (outputs, words.shape[1]), _WORDS))
    else:
        signed = files.read_checked(f"{layer}.weight", (outputs, inputs), (torch.int8,))
        bits = 4 if inputs % 2 == 0 and signed.min() >= -8 and signed.max() < 8 else 8
        codes = signed.view(torch.uint8) + (1 << bits - 1)
        codes = pair_nibbles(codes) if bits == 4 else codes
    scales, zeros = _for_each_output(files.read(f"{layer}.weight_scale"), outputs), None
    if (name := f"{layer}.weight_zero_point") in files and files.dtype_of(name) == "I32":
        zeros = _codes_in(_read_matrix(files, name, _WORDS).T, bits)[:, :outputs].T
    elif name in files:
        zeros = (_for_each_output(files.read(name), outputs).int() + (1 << bits - 1)).byte()
    return _Stored(bits, codes, scales, zeros, f"{layer}.weight_g_idx")


def _read_awq(files: TensorFiles, layer: str, outputs: int, inputs: int) -> _Stored:
    words = files.read_checked(f"{layer}.qweight", (inputs, outputs // 8), _WORDS)
    by_nibble = _transpose_nibbles([*torch.unflatten(words, 0, (-1, 8)).unbind(1)])
    codes = _octets(torch.stack([by_nibble[place].T for place in _AWQ_PLACES], dim=1).flatten(0, 1))
    zeros = _codes_in(_read_matrix(files, f"{layer}.qzeros", _WORDS), 4).T
    zeros = torch.unflatten(zeros, 0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1)
    return _Stored(4, codes, _read_matrix(files, f"{layer}.scales", FLOATS).T, zeros, f"{layer}.g_idx")


def _transpose_nibbles(words: list[Tensor]) -> list[Tensor]:
    """Make nibble i of word j nibble j of word i. Swapping parts of words is far quicker than moving codes."""
    for span, mask in (4, 0x0000_FFFF), (2, 0x00FF_00FF), (1, 0x0F0F_0F0F):
        for at in (at for at in range(8) if not at & span):
            change = (words[at] >> 4 * span ^ words[at + span]) & mask
            words[at], words[at + span] = words[at] ^ change << 4 * span, words[at + span] ^ change
    return words


def _in_order_of_groups(matrix: Quantised, files: TensorFiles, name: str) -> Quantised:
    """Bring each group's codes together. The activations are then put in the same order."""
    inputs = matrix.shape[1]
    groups = files.read_checked(name, (inputs,), (torch.int32, torch.int64))
    in_order, (ranked, order) = torch.arange(inputs) // matrix.group, groups.sort(stable=True)
    if (groups == in_order).all() or (groups == -1).all():  # compressed-tensors' mark for no order
        return matrix
    if (ranked != in_order).any():
        raise OperatorError(f"{name} does not give each group {matrix.group} inputs.")
    is_paired = matrix.encoding == Encoding.UINT4
    codes = (split_nibbles(matrix.codes) if is_paired else matrix.codes).gather(1, order.expand(matrix.shape))
    return replace(matrix, codes=pair_nibbles(codes) if is_paired else codes, order=order.int()[None])


def _bits_of(name: str, words: int, inputs: int) -> int:
    for bits in _ENCODINGS:
        if words == -(-inputs * bits // 32):
            return bits
    raise OperatorError(
        f"{name} has {32 * words / inputs:g} bits for each of {inputs} inputs. 4 and 8 are supported."
    )


def _read_matrix(files: TensorFiles, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    tensor = files.read(name)
    return checked(name, tensor, (1, 1, *tensor.shape)[-2:], dtypes)


def _for_each_output(values: Tensor, outputs: int) -> Tensor:
    if values.numel() == 1:
        return values.reshape(1, 1).expand(outputs, 1)
    return values.reshape(len(values), -1)


def _octets(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)


def _codes_in(words: Tensor, bits: int) -> Tensor:
    return split_nibbles(_octets(words)) if bits == 4 else _octets(words)
