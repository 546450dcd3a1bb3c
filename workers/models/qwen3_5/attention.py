"""Attention whose heads have a gate, and rotate only their first columns."""

import torch
from torch import Tensor

from tf_actor.protocol.families.qwen3_5.shape import Qwen35Spec
from tf_actor.workers.kernels.hybrid import HybridKernels, Rotation
from tf_actor.workers.kernels.interface import Batch, PagedCache, in_parts
from tf_actor.workers.models.builder import Builder, Part
from tf_actor.workers.models.layers import Workspace


class AttentionSpace:
    """What these layers use in turn, besides the `Workspace`."""

    def __init__(self, builder: Builder, spec: Qwen35Spec, space: Workspace, coordinates: Tensor) -> None:
        device, queries = builder.kernels.device, len(space.query_columns)
        self.projected = builder.buffer(2 * (queries + len(space.key_columns)))
        self.gates = in_parts(self.projected[:, : 2 * queries], space.heads.queries)[..., spec.head_width :]
        self.rotation = Rotation(
            space.rotary, torch.tensor(spec.rotary_axes, dtype=torch.int32, device=device), coordinates
        )


class GatedAttention:
    def __init__(
        self, builder: Builder, space: Workspace, own: AttentionSpace, norm: str, prefix: str
    ) -> None:
        spec, ((name, queries, kept, _), *keys_and_values) = builder.load.spec, space.projections(prefix)
        fused = [Part(name, 2 * queries, range(2 * kept.start, 2 * kept.stop)), *keys_and_values]
        self._kernels, self._space, self._own, self._eps = builder.kernels, space, own, spec.norm_eps
        self._hybrid = HybridKernels.of(builder.kernels)
        self._gain = builder.gain(norm)
        self._project = builder.linear(fused, spec.hidden_size, biased=spec.attention_bias)
        self._out = builder.summed(
            [space.attention_sums.part(f"{prefix}.o_proj")], queries, biased=spec.attention_bias
        )
        self._head_gains = 1 + torch.stack(
            [builder.floats(f"{prefix}.{name}_norm.weight", spec.head_width) for name in "qk"]
        )
        self._cache_scales = space.cache_scales(builder, prefix)

    def __call__(self, cache: PagedCache, layer: int, batch: Batch) -> None:
        kernels, space, own, rows = self._kernels, self._space, self._own, batch.rows
        normed, projected, qkv = space.normed[:rows], own.projected[:rows], space.qkv[:rows]
        kernels.rms_norm(space.hidden.whole[:rows], self._gain, self._eps, normed)
        self._project(normed, projected)
        self._hybrid.rotate_heads(projected, space.heads, self._head_gains, self._eps, own.rotation, qkv)
        attended, cache = space.attended.mine[:rows], PagedCache(cache.pages, cache.table, self._cache_scales)
        kernels.attention(qkv, space.heads, None, cache, layer, batch, attended)
        self._hybrid.gate_heads(attended, own.gates[:, :rows])
        sums = space.attention_sums
        self._out(sums.inputs(rows), sums.mine(rows))
        kernels.add_parts(sums.gather(rows), space.hidden.whole[:rows])
