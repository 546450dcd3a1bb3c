"""Parts that model families share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.workers.kernels.interface import Batch, Gating, Heads, PagedCache, Routing, Sight
from tf_actor.workers.models.builder import Builder, Part, whole
from tf_actor.workers.models.products import Product
from tf_actor.workers.models.rotary import rotary_table
from tf_actor.workers.models.sums import Sums


class HeadSpace:
    """This rank's share of the heads that `spec` describes, with their buffers."""

    def __init__(self, builder: Builder, spec: ModelSpec) -> None:
        self._spec = spec
        shares = [
            [range(heads.start * spec.head_width, heads.stop * spec.head_width) for heads in pair]
            for pair in spec.split_heads(builder.peers.size)
        ]
        self.query_columns, self.key_columns = shares[builder.peers.rank]
        queries, keys = len(self.query_columns), len(self.key_columns)
        is_fp8 = builder.load.kv_cache_dtype == "fp8"
        self.heads = Heads(queries // spec.head_width, keys // spec.head_width, spec.head_width, is_fp8)
        self.rotary = rotary_table(spec, builder.load.context, builder.kernels.device)
        self.qkv = builder.buffer(queries + 2 * keys)
        attended = builder.buffer(spec.query_heads * spec.head_width)
        self.attended = builder.shared(attended, [columns for columns, _ in shares])
        self.attention_sums = Sums(builder, self.attended)

    def projections(self, prefix: str) -> list[Part]:
        """Return the parts that make queries, keys and values."""
        spec = self._spec
        queries, keys = spec.query_heads * spec.head_width, spec.key_heads * spec.head_width
        return [
            Part(f"{prefix}.q_proj", queries, self.query_columns),
            Part(f"{prefix}.k_proj", keys, self.key_columns),
            Part(f"{prefix}.v_proj", keys, self.key_columns),
        ]

    def cache_scales(self, builder: Builder, prefix: str) -> Tensor | None:
        """Return `PagedCache.scales` for the attention of this name."""
        if not self.heads.is_fp8:
            return None
        first = self.key_columns.start // self.heads.width
        scales = builder.checkpoint.read_cache_scales(prefix, self._spec.key_heads)
        return scales[first : first + self.heads.keys].to(builder.kernels.device, copy=True)


class Workspace(HeadSpace):
    """The buffers that all layers use in turn."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder, spec := builder.load.spec)
        self.normed = builder.buffer(spec.hidden_size)
        self.hidden = builder.shared(builder.buffer(spec.hidden_size))
        self.activated = builder.shared(builder.buffer(spec.intermediate_size))
        self.mlp_sums = Sums(builder, self.activated)
        self.experts = ExpertWorkspace(builder) if spec.experts else None


class ExpertWorkspace:
    """Buffers with a row for each pair of a row and an expert. Every rank holds some of every expert."""

    def __init__(self, builder: Builder, shared_experts: int = 0) -> None:
        spec = builder.load.spec
        assert spec.experts
        self.spec, pairs = spec.experts, builder.load.max_rows * (spec.experts.chosen + shared_experts)
        self.scores = builder.buffer(spec.experts.count, dtype=torch.float32)
        self.activated = builder.shared(builder.buffer(spec.experts.width, pairs))
        self.sums = Sums(builder, self.activated)
        self.outputs = self.sums.room_for_pairs(builder)
        self._kernels = builder.kernels

    def run(self, gate_up: Product, down: Product, x: Tensor, routing: Routing) -> Tensor:
        """Take the rows through their experts, and return the parts of each row's weighted sum."""
        pairs, outputs = routing.places.numel(), self.outputs[:, : routing.places.numel()]
        gate_up(x, self.activated.mine[:pairs], routing)
        down(self.sums.inputs(pairs), outputs, routing.of_pairs)
        self._kernels.combine(outputs, routing, self.sums.mine(len(x)))
        return self.sums.gather(len(x))


class Attention:
    """Norm, grouped-query attention with rotary positions, and the residual sum."""

    def __init__(
        self, builder: Builder, space: Workspace, norm: str, prefix: str, window: int, rotary: Tensor | None
    ) -> None:
        spec, queries = builder.load.spec, space.attended.whole.shape[1]
        self._kernels, self._space, self._eps = builder.kernels, space, spec.norm_eps
        self._gain, self._rotary = builder.gain(norm), rotary
        self._qkv = builder.linear(space.projections(prefix), spec.hidden_size, biased=spec.attention_bias)
        biased = spec.attention_bias and not spec.unbiased_output
        self._out = builder.summed([space.attention_sums.part(f"{prefix}.o_proj")], queries, biased=biased)
        self._head_gains = _head_gains(builder, space.heads, prefix) if spec.head_norms else None
        self._sight = Sight(window, _sinks(builder, space, prefix) if spec.sinks else None)
        self._cache_scales = space.cache_scales(builder, prefix)

    def __call__(self, cache: PagedCache, layer: int, batch: Batch) -> None:
        self._attend(self._project(self._normed(batch.rows)), cache, layer, batch, self._sight)

    def _normed(self, rows: int) -> Tensor:
        normed = self._space.normed[:rows]
        self._kernels.rms_norm(self._space.hidden.whole[:rows], self._gain, self._eps, normed)
        return normed

    def _project(self, normed: Tensor) -> Tensor:
        qkv = self._space.qkv[: len(normed)]
        self._qkv(normed, qkv)
        if self._head_gains is not None:
            self._kernels.norm_heads(qkv, self._head_gains, self._eps)
        return qkv

    def _attend(self, qkv: Tensor, cache: PagedCache, layer: int, batch: Batch, sight: Sight) -> None:
        kernels, space, rows = self._kernels, self._space, batch.rows
        attended, cache = space.attended.mine[:rows], PagedCache(cache.pages, cache.table, self._cache_scales)
        kernels.attention(qkv, space.heads, self._rotary, cache, layer, batch, attended, sight)
        sums = space.attention_sums
        self._out(sums.inputs(rows), sums.mine(rows))
        kernels.add_parts(sums.gather(rows), space.hidden.whole[:rows])


def _head_gains(builder: Builder, heads: Heads, prefix: str) -> Tensor:
    query, key = (builder.floats(f"{prefix}.{name}_norm.weight", heads.width) for name in "qk")
    return torch.stack([query] * heads.queries + [key] * heads.keys)


def _sinks(builder: Builder, space: Workspace, prefix: str) -> Tensor:
    first = space.query_columns.start // space.heads.width
    sinks = builder.floats(f"{prefix}.sinks", builder.load.spec.query_heads)
    return sinks[first : first + space.heads.queries].clone()


def read_swiglu(
    builder: Builder,
    sums: Sums,
    names: Sequence[str],
    layers: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    *,
    biased: bool = False,
    gating: Gating = "silu",
) -> tuple[Product, Product]:
    """Return the gated and the down product of an MLP, or of several experts. `sums` takes the results.

    Experts go by the names that they have apart, such as `experts.0`, even if the checkpoint has them fused.
    """
    activated, hidden = sums.source, builder.load.spec.hidden_size
    parts = [activated.part(f"{name}.{layer}") for layer in layers[:2] for name in names]
    matrices, biases = [builder.matrix(part, hidden) for part in parts], builder.biases(parts, biased)
    gate_up = builder.gated(matrices, activated, biases, gating)
    downs = [sums.part(f"{name}.{layers[2]}") for name in names]
    return gate_up, builder.summed(downs, activated.whole.shape[1], biased=biased)


class GatedMlp:
    """Norm, SwiGLU, and the residual sum."""

    def __init__(self, builder: Builder, space: Workspace, norm: str, prefix: str) -> None:
        spec = builder.load.spec
        self._kernels, self._space, self._eps = builder.kernels, space, spec.norm_eps
        self._gain = builder.gain(norm)
        self._gate_up, self._down = read_swiglu(builder, space.mlp_sums, [prefix])

    def __call__(self, batch: Batch) -> None:
        kernels, space, rows = self._kernels, self._space, batch.rows
        normed = space.normed[:rows]
        kernels.rms_norm(space.hidden.whole[:rows], self._gain, self._eps, normed)
        self._gate_up(normed, space.activated.mine[:rows])
        self._down(space.mlp_sums.inputs(rows), space.mlp_sums.mine(rows))
        kernels.add_parts(space.mlp_sums.gather(rows), space.hidden.whole[:rows])


class ExpertMlp:
    """Norm, a SwiGLU in each of a row's experts, and their weighted sum added to the residual."""

    def __init__(
        self, builder: Builder, space: Workspace, norm: str, router: str, gate_up: Product, down: Product
    ) -> None:
        spec = builder.load.spec
        assert space.experts
        self._kernels, self._eps = builder.kernels, spec.norm_eps
        self._space, self._experts = space, space.experts
        self._gain, self._gate_up, self._down = builder.gain(norm), gate_up, down
        count, biased = space.experts.spec.count, space.experts.spec.biased
        self._router = builder.linear([whole(router, count)], spec.hidden_size, biased=biased, exact=True)

    def __call__(self, batch: Batch) -> None:
        kernels, space, experts, rows = self._kernels, self._space, self._experts, batch.rows
        normed, scores = space.normed[:rows], experts.scores[:rows]
        kernels.rms_norm(space.hidden.whole[:rows], self._gain, self._eps, normed)
        self._router(normed, scores)
        routing = kernels.route(scores, experts.spec.chosen, batch, among_all=experts.spec.among_all)
        kernels.add_parts(experts.run(self._gate_up, self._down, normed, routing), space.hidden.whole[:rows])
