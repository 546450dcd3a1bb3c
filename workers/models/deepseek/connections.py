"""What reads and writes the residuals besides a block: hyper-connections, and Engram."""

from dataclasses import replace

import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import MIX_COLUMNS, RESIDUALS
from tf_actor.workers.formats.quantised import pad_rows
from tf_actor.workers.kernels.deepseek import Weighing
from tf_actor.workers.kernels.interface import STACKED_ROW_UNIT, Batch, in_parts
from tf_actor.workers.models.builder import Builder, SharedBuffer
from tf_actor.workers.models.deepseek.space import Space

BLOCK_PARTS, HEAD_PARTS = (RESIDUALS, RESIDUALS, RESIDUALS**2), (RESIDUALS,)
"""The parts of a mix that a checkpoint has weights for. Each has its own scale."""


class Mixer:
    """Projects the residuals, for the kernel that works out `mix` from that."""

    def __init__(
        self, builder: Builder, space: Space, prefix: str, mix: Tensor, parts: tuple[int, ...] = BLOCK_PARTS
    ) -> None:
        kernels, read, columns = builder.kernels, builder.checkpoint.read, sum(parts)
        self._kernels, self._space = kernels, space
        matrix = pad_rows(read(f"{prefix}_fn", columns, space.residuals.shape[1]).float(), MIX_COLUMNS)
        # It is float32, and a GPU multiplies 16-bit values. As two terms it keeps 16 of its bits, not 8.
        first_term = matrix.to(kernels.activation_dtype).float()
        terms = torch.cat([first_term, matrix - first_term])
        # Each residual is a part, which gives so narrow a product more programs.
        by_residual = torch.cat([pad_rows(each, STACKED_ROW_UNIT) for each in terms.chunk(RESIDUALS, 1)])
        self._projection = replace(kernels.pack(by_residual), outputs=len(terms), parts=RESIDUALS)
        scales = read(f"{prefix}_scale", len(parts)).repeat_interleave(
            torch.tensor(parts), output_size=columns
        )
        scales, biases = (
            pad_rows(each, MIX_COLUMNS).to(kernels.device, torch.float32, copy=True)
            for each in (scales, read(f"{prefix}_base", columns))
        )
        self._weighing = Weighing(
            space.mix_products, scales, biases, space.spec.sinkhorn_rounds, space.spec.mix_eps, mix
        )

    def __call__(self, rows: int) -> Weighing:
        residuals, products = self._space.residuals[:rows], self._space.mix_products[:rows]
        self._kernels.linear(in_parts(residuals, RESIDUALS), self._projection, in_parts(products, RESIDUALS))
        return self._weighing


class Recall:
    """Adds what Engram's tables hold for a token to the residuals. `Reader` puts that in `found`."""

    def __init__(
        self, builder: Builder, space: Space, prefix: str, found: SharedBuffer, out: SharedBuffer
    ) -> None:
        spec, kernels = builder.load.spec, builder.kernels
        self._kernels, self._space, self._eps = kernels, space, spec.norm_eps
        self._found, self._out = found, out
        self._projection = builder.linear([out.part(f"{prefix}.wkv")], found.whole.shape[1])
        query, key = (
            builder.checkpoint.read(f"{prefix}.{name}_weight", RESIDUALS, spec.hidden_size) for name in "qk"
        )
        self._weights = (query.float() * key.float()).to(kernels.device)

    def __call__(self, batch: Batch) -> None:
        rows = batch.rows
        self._projection(self._found.gather(rows), self._out.mine[:rows])
        self._space.own_kernels.recall(
            self._out.gather(rows), self._weights, self._eps, self._space.residuals[:rows]
        )
