"""A layer's matrices as something to call. Those of one format are one kernel, and a mixture is several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from tf_actor.workers.kernels.interface import AnyWeight, Gating, Kernels, Routing


class Product(Protocol):
    def __call__(self, x: Tensor, out: Tensor, routing: Routing | None = None) -> None:
        """The arguments are those of `Kernels.linear`."""


@dataclass(frozen=True)
class OneKernel:
    kernels: Kernels
    weight: AnyWeight

    def __call__(self, x: Tensor, out: Tensor, routing: Routing | None = None) -> None:
        self.kernels.linear(x, self.weight, out, routing=routing)


def by_columns(products: Sequence[Product], widths: list[int]) -> Product:
    def side_by_side(x: Tensor, out: Tensor, routing: Routing | None = None) -> None:
        for product, columns in zip(products, out.split_with_sizes(widths, dim=1), strict=True):
            product(x, columns, routing)

    return products[0] if len(products) == 1 else side_by_side


@dataclass(frozen=True)
class ByParts:
    products: Sequence[Product]

    def __call__(self, x: Tensor, out: Tensor, routing: Routing | None = None) -> None:
        for product, part, part_out in zip(self.products, x, out, strict=True):
            product(part, part_out, routing)


@dataclass(frozen=True)
class ByExperts:
    """Each product has some of the experts, and finds the others' blocks of pairs empty."""

    kernels: Kernels
    products: Sequence[Product]
    places: Tensor
    """int32 [products, experts]: an expert's place among a product's own, or -1."""

    def __call__(self, x: Tensor, out: Tensor, routing: Routing | None = None) -> None:
        assert routing
        own_blocks = [torch.empty_like(routing.blocks) for _ in self.products]

        def share_out_blocks() -> None:
            first, count, expert = routing.blocks.unbind(1)
            for own, places in zip(own_blocks, self.places[:, expert], strict=True):
                torch.stack([first, count * (places >= 0), places.clamp(min=0)], dim=1, out=own)

        self.kernels.call(share_out_blocks)
        for product, own in zip(self.products, own_blocks, strict=True):
            product(x, out, replace(routing, blocks=own))


@dataclass(frozen=True)
class GatedApart:
    """The gate and the up matrix are two parts of one product."""

    kernels: Kernels
    product: Product
    gating: Gating
    room: Tensor
    """[2, rows, outputs]."""

    def __call__(self, x: Tensor, out: Tensor, routing: Routing | None = None) -> None:
        gates, ups = both = self.room[:, : len(out)]
        self.product(x.expand(2, *x.shape), both, routing)
        self.kernels.gate(gates, ups, self.gating, out)
