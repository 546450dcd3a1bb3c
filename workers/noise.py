"""Random values that depend on a name and a place alone.

They are a hash of both, in whole numbers. torch's generators would differ between kinds of device.
"""

import math
from hashlib import blake2b

import torch
from torch import Tensor

_WORD_BYTES = 8
_WORDS_AT_ONCE = 1 << 20  # so that a huge matrix needs little memory beside its own
_MULTIPLIERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85
_BYTE_SPREAD = math.sqrt((256**2 - 1) / 12)


def seed_of(name: str) -> int:
    """The seed is small enough that adding a place cannot overflow."""
    return int.from_bytes(blake2b(name.encode(), digest_size=7).digest())


def scramble(words: Tensor) -> Tensor:
    """Hash int64 values in place."""
    for multiplier in _MULTIPLIERS:
        words.mul_(multiplier).bitwise_xor_(words.bitwise_right_shift(32).bitwise_and_(0xFFFF_FFFF))
    return words


def centred(octets: Tensor, spread: float) -> Tensor:
    """Bytes as float32 values with a mean of zero and this standard deviation."""
    return octets.float().sub_(127.5).mul_(spread / _BYTE_SPREAD)


class Noise:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The meta device holds no values, and each operation on it is slow.
        self._has_values = device.type != "meta"

    def octets(self, name: str, *shape: int, keep: int = 0xFF, raised: int = 0) -> Tensor:
        """Bytes whose bits in `keep` are random, and whose bits in `raised` are set."""
        out = torch.empty(shape, dtype=torch.uint8, device=self._device)
        for first, part in self._parts(out):
            part.copy_(self._bytes(name, first, len(part)))
            if keep != 0xFF:
                part.bitwise_and_(keep).bitwise_or_(raised)
        return out

    def uniform(
        self, name: str, *shape: int, spread: float, mean: float = 0, dtype: torch.dtype = torch.bfloat16
    ) -> Tensor:
        out = torch.empty(shape, dtype=dtype, device=self._device)
        for first, part in self._parts(out):
            values = centred(self._bytes(name, first, len(part)), spread)
            part.copy_(values.add_(mean) if mean else values)
        return out

    def _parts(self, out: Tensor) -> list[tuple[int, Tensor]]:
        """Each part comes with the number of its first word."""
        parts = out.view(-1).split(_WORDS_AT_ONCE * _WORD_BYTES) if self._has_values else ()  # type: ignore[no-untyped-call]
        return [(index * _WORDS_AT_ONCE, part) for index, part in enumerate(parts)]

    def _bytes(self, name: str, first_word: int, count: int) -> Tensor:
        words = torch.arange(first_word, first_word - (-count // _WORD_BYTES), device=self._device)
        return scramble(words.add_(seed_of(name))).view(torch.uint8)[:count]
