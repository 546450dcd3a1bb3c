"""What reads and writes the residual streams besides a block: hyper-connections, and Engram."""

import torch
from torch import Tensor

from tf_actor.protocol.deepseek import MIX_COLUMNS, STREAMS
from tf_actor.workers.kernels.deepseek import MixShape
from tf_actor.workers.kernels.interface import Batch
from tf_actor.workers.kernels.quantised import pad_rows
from tf_actor.workers.models.builder import Builder, SharedBuffer
from tf_actor.workers.models.deepseek.projections import projection
from tf_actor.workers.models.deepseek.space import Space

BLOCK_PARTS, HEAD_PARTS = (STREAMS, STREAMS, STREAMS**2), (STREAMS,)
"""The parts of a mix that a checkpoint has weights for. Each has its own scale."""


class Mixer:
    """Works out a mix from the streams."""

    def __init__(
        self, builder: Builder, space: Space, prefix: str, parts: tuple[int, ...] = BLOCK_PARTS
    ) -> None:
        kernels, read, columns = builder.kernels, builder.checkpoint.read, sum(parts)
        self._kernels, self._space = kernels, space
        matrix = pad_rows(read(f"{prefix}_fn", columns, space.streams.shape[1]).float(), MIX_COLUMNS)
        # It is float32, and a GPU multiplies 16-bit values. As two terms it keeps 16 of its bits, not 8.
        first_term = matrix.to(kernels.activation_dtype).float()
        self._projection = kernels.pack(torch.cat([first_term, matrix - first_term]))
        scales = read(f"{prefix}_scale", len(parts)).repeat_interleave(
            torch.tensor(parts), output_size=columns
        )
        scales, biases = (
            pad_rows(each, MIX_COLUMNS).to(kernels.device, torch.float32, copy=True)
            for each in (scales, read(f"{prefix}_base", columns))
        )
        shape = space.shape
        self._shape = MixShape(
            scales, biases, shape.sinkhorn_rounds, shape.mix_eps, builder.load.spec.norm_eps
        )

    def __call__(self, mix: Tensor) -> None:
        streams, products = self._space.streams[: len(mix)], self._space.mix_products[: len(mix)]
        self._kernels.linear(streams, self._projection, products)
        self._kernels.deepseek.weigh_streams(streams, products, self._shape, mix)


class Recall:
    """Adds what Engram's tables hold for a token to the streams. The runner puts that in `found`."""

    def __init__(
        self, builder: Builder, space: Space, prefix: str, found: SharedBuffer, out: SharedBuffer
    ) -> None:
        spec, kernels = builder.load.spec, builder.kernels
        self._kernels, self._space, self._found, self._out, self._eps = (
            kernels,
            space,
            found,
            out,
            spec.norm_eps,
        )
        self._projection = projection(builder, out.part(f"{prefix}.wkv"), found.whole.shape[1])
        query, key = (
            builder.checkpoint.read(f"{prefix}.{name}_weight", STREAMS, spec.hidden_size) for name in "qk"
        )
        self._weights = (query.float() * key.float()).to(kernels.device)

    def __call__(self, batch: Batch) -> None:
        rows = batch.rows
        self._projection(self._found.gather(rows), self._out.mine[:rows])
        self._kernels.deepseek.recall(
            self._out.gather(rows), self._weights, self._eps, self._space.streams[:rows]
        )
