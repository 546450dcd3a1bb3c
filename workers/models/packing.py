"""Packing a layer's matrices into as few products as their formats allow.

What is joined depends on the stored matrices alone, so it is the same on every rank and at every `--tp`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import Format, Int4, Int8
from tf_actor.workers.formats.plain import AnyMatrix
from tf_actor.workers.formats.quantised import Matrix, Quantised, join_outputs, pad_rows
from tf_actor.workers.formats.rounding import rounded
from tf_actor.workers.formats.trellis import Trellis, pack_trellises
from tf_actor.workers.kernels.interface import STACKED_ROW_UNIT, AnyWeight, Gating, Kernels, Weight
from tf_actor.workers.models.products import ByExperts, ByParts, GatedApart, OneKernel, Product, by_columns


@dataclass(frozen=True)
class Packer:
    """Its methods take a bias for each matrix, or none at all."""

    kernels: Kernels
    rounding: Format
    """Plain matrices become this."""

    def side_by_side(self, matrices: Sequence[AnyMatrix], biases: Sequence[Tensor]) -> Product:
        if can_join(matrices):
            return OneKernel(self.kernels, self.joined(matrices, biases))
        products = [self.stacked([matrix], 1, biases[at : at + 1]) for at, matrix in enumerate(matrices)]
        return by_columns(products, [each.shape[0] for each in matrices])

    def joined(self, matrices: Sequence[Matrix], biases: Sequence[Tensor]) -> Weight:
        matrix = join_outputs(matrices) if len(matrices) > 1 else matrices[0]
        return self.kernels.pack(self._as_served(matrix), torch.cat([*biases]) if biases else None)

    def stacked(self, matrices: Sequence[AnyMatrix], parts: int, biases: Sequence[Tensor]) -> Product:
        """For each part in turn, there is a matrix for each expert."""
        if _of_one_kind(matrices):
            return OneKernel(self.kernels, self._stacked_weight(matrices, parts, biases))
        if parts == 1:
            return self._by_experts(matrices, biases)
        experts = len(matrices) // parts
        shares = (slice(first, first + experts) for first in range(0, len(matrices), experts))
        return ByParts([self.stacked(matrices[share], 1, biases[share]) for share in shares])

    def gated(
        self,
        matrices: Sequence[AnyMatrix],
        biases: Sequence[Tensor],
        gating: Gating,
        room: Callable[[], Tensor],
    ) -> Product:
        """Every expert's gate comes first, and then every expert's up matrix. `room` is `GatedApart`'s."""
        gates, ups = matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]
        pairs = [pair for pair in zip(gates, ups, strict=True) if can_join(pair)]
        if len(pairs) < len(gates) or not _of_one_kind(gates):
            return GatedApart(self.kernels, self.stacked(matrices, 2, biases), gating, room())
        gate, up = (self._stacked_matrix([pair[side] for pair in pairs]) for side in (0, 1))
        both = (_stack(biases[: len(gates)]), _stack(biases[len(gates) :])) if biases else None
        weight = replace(self.kernels.pack_gated(gate, up, both), gating=gating)
        return OneKernel(self.kernels, replace(weight, outputs=gates[0].shape[0], experts=len(gates)))

    def _by_experts(self, matrices: Sequence[AnyMatrix], biases: Sequence[Tensor]) -> Product:
        members: dict[Hashable, list[int]] = {}
        for expert, matrix in enumerate(matrices):
            members.setdefault(_kind_of(matrix), []).append(expert)
        places, products = torch.full((len(members), len(matrices)), -1, dtype=torch.int32), []
        for own_places, own in zip(places, members.values(), strict=True):
            own_places[own] = torch.arange(len(own), dtype=torch.int32)
            products.append(
                self.stacked([matrices[at] for at in own], 1, [biases[at] for at in own if biases])
            )
        return ByExperts(self.kernels, products, places.to(self.kernels.device))

    def _stacked_weight(
        self, matrices: Sequence[AnyMatrix], parts: int, biases: Sequence[Tensor]
    ) -> AnyWeight:
        if trellises := [matrix for matrix in matrices if isinstance(matrix, Trellis)]:
            return pack_trellises(trellises, self.kernels.device, biases)
        stacked = self._stacked_matrix([matrix for matrix in matrices if not isinstance(matrix, Trellis)])
        weight = self.kernels.pack(stacked, _stack(biases) if biases else None)
        return replace(weight, outputs=matrices[0].shape[0], experts=len(matrices) // parts, parts=parts)

    def _stacked_matrix(self, matrices: Sequence[Matrix]) -> Matrix:
        stacked, orders = join_outputs(matrices, _stack), _orders_of(matrices)
        if orders and isinstance(stacked, Quantised):
            return replace(stacked, order=torch.cat(orders))
        return self._as_served(stacked)

    def _as_served(self, matrix: Matrix) -> Matrix:
        """Codes of four bits lie two to a byte, so an odd number of inputs gets int8 instead."""
        if not isinstance(matrix, Tensor):
            return matrix
        is_unpaired = self.rounding == Int4() and matrix.shape[1] % 2
        return rounded(matrix, Int8() if is_unpaired else self.rounding, self.kernels.device)


def can_join(matrices: Sequence[AnyMatrix]) -> TypeGuard[Sequence[Matrix]]:
    """Whether they can be one matrix. EXL3 rotates the inputs in another way for each."""
    if isinstance(matrices[0], Trellis) or not _of_one_kind(matrices):
        return False
    orders = _orders_of(matrices)
    return all(order.is_meta or torch.equal(order, orders[0]) for order in orders)


def _kind_of(matrix: AnyMatrix) -> Hashable:
    return None if isinstance(matrix, Tensor) else matrix.kind


def _of_one_kind(matrices: Sequence[AnyMatrix]) -> bool:
    return len(set(map(_kind_of, matrices))) == 1


def _orders_of(matrices: Sequence[AnyMatrix]) -> list[Tensor]:
    return [each.order for each in matrices if isinstance(each, Quantised) and each.order is not None]


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([pad_rows(tensor, STACKED_ROW_UNIT) for tensor in tensors])
