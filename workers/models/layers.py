"""Parts that model families share."""

from tf_actor.protocol.sharding import split_heads
from tf_actor.workers.kernels.interface import Batch, Heads, PagedCache
from tf_actor.workers.models.builder import Builder, Part


class Workspace:
    """The buffers that all layers use in turn, and this rank's heads."""

    def __init__(self, builder: Builder) -> None:
        spec, rank = builder.load.spec, builder.peers.rank
        shares = [
            [range(heads.start * spec.head_width, heads.stop * spec.head_width) for heads in pair]
            for pair in split_heads(spec, builder.peers.size)
        ]
        self.query_columns, self.key_columns = shares[rank]
        queries, keys = len(self.query_columns), len(self.key_columns)
        self.heads = Heads(queries // spec.head_width, keys // spec.head_width, spec.head_width)
        self.rotary = builder.rotary()
        self.normed = builder.buffer(spec.hidden_size)
        self.qkv = builder.buffer(queries + 2 * keys)
        self.hidden = builder.shared(builder.buffer(spec.hidden_size))
        self.activated = builder.shared(builder.buffer(spec.intermediate_size))
        attended = builder.buffer(spec.query_heads * spec.head_width)
        self.attended = builder.shared(attended, [columns for columns, _ in shares])


class Attention:
    """Norm, grouped-query attention with rotary positions, and the residual sum."""

    def __init__(self, builder: Builder, space: Workspace, norm: str, prefix: str) -> None:
        spec = builder.load.spec
        queries, keys = spec.query_heads * spec.head_width, spec.key_heads * spec.head_width
        fused = [
            Part(f"{prefix}.q_proj", queries, space.query_columns),
            Part(f"{prefix}.k_proj", keys, space.key_columns),
            Part(f"{prefix}.v_proj", keys, space.key_columns),
        ]
        self._kernels, self._space, self._eps = builder.kernels, space, spec.norm_eps
        self._gain = builder.gain(norm)
        self._qkv = builder.linear(fused, spec.hidden_size, biased=spec.attention_bias)
        self._out = builder.linear(
            [space.hidden.part(f"{prefix}.o_proj")], queries, biased=spec.attention_bias
        )

    def __call__(self, cache: PagedCache, layer: int, batch: Batch) -> None:
        kernels, space, rows = self._kernels, self._space, batch.rows
        normed, qkv = space.normed[:rows], space.qkv[:rows]
        kernels.rms_norm(space.hidden.whole[:rows], self._gain, self._eps, normed)
        kernels.linear(normed, self._qkv, qkv)
        kernels.attention(qkv, space.heads, space.rotary, cache, layer, batch, space.attended.mine[:rows])
        kernels.linear(space.attended.gather(rows), self._out, space.hidden.mine[:rows], add=True)
        space.hidden.gather(rows)


class GatedMlp:
    """Norm, SwiGLU, and the residual sum."""

    def __init__(self, builder: Builder, space: Workspace, norm: str, prefix: str) -> None:
        spec = builder.load.spec
        gate, up = (space.activated.part(f"{prefix}.{name}") for name in ("gate_proj", "up_proj"))
        self._kernels, self._space, self._eps = builder.kernels, space, spec.norm_eps
        self._gain = builder.gain(norm)
        self._gate_up = builder.gated(gate, up, spec.hidden_size)
        self._down = builder.linear([space.hidden.part(f"{prefix}.down_proj")], spec.intermediate_size)

    def __call__(self, batch: Batch) -> None:
        kernels, space, rows = self._kernels, self._space, batch.rows
        normed = space.normed[:rows]
        kernels.rms_norm(space.hidden.whole[:rows], self._gain, self._eps, normed)
        kernels.linear(normed, self._gate_up, space.activated.mine[:rows])
        kernels.linear(space.activated.gather(rows), self._down, space.hidden.mine[:rows], add=True)
        space.hidden.gather(rows)
