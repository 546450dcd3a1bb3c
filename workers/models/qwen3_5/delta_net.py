"""Gated DeltaNet, which takes the place of attention in most layers."""

import torch
from torch import Tensor

from tf_actor.protocol.families.delta import DeltaHeads
from tf_actor.protocol.families.state import LONGEST_DRAFT
from tf_actor.workers.kernels.hybrid import DeltaRule, HybridKernels
from tf_actor.workers.kernels.interface import Batch, PagedCache, in_parts
from tf_actor.workers.models.builder import Builder, Part
from tf_actor.workers.models.layers import Workspace
from tf_actor.workers.models.sums import Sums


class DeltaSpace:
    """What these layers use in turn, besides the `Workspace`, and this rank's heads."""

    def __init__(self, builder: Builder, whole: DeltaHeads) -> None:
        rank, shares = builder.peers.rank, whole.split(builder.peers.size)
        self.whole, self.heads = whole, whole.of_rank(rank, builder.peers.size)
        self.value_heads, key_heads = shares[rank]
        keys, values = _columns(key_heads, whole.key_width), _columns(self.value_heads, whole.value_width)
        starts = (0, keys), (whole.key_columns, keys), (2 * whole.key_columns, values)
        own = [range(start + columns.start, start + columns.stop) for start, columns in starts]
        self.channels = own if builder.peers.size > 1 else [range(whole.channels)]
        """These are this rank's queries, keys and values among all."""
        row, gates = builder.buffer(len(values) + self.heads.inputs), len(values)
        self.projected, self.strengths_and_times = row.tensor_split([gates + self.heads.channels], dim=1)
        self.gates, self.inputs = in_parts(row[:, :gates], self.heads.values), row[:, gates:]
        recalled = builder.buffer(whole.value_columns)
        self.recalled = builder.shared(recalled, [_columns(heads, whole.value_width) for heads, _ in shares])
        self.sums = Sums(builder, self.recalled)


class DeltaNet:
    def __init__(self, builder: Builder, space: Workspace, own: DeltaSpace, norm: str, prefix: str) -> None:
        spec, whole = builder.load.spec, own.whole
        self._kernels, self._space, self._own, self._eps = builder.kernels, space, own, spec.norm_eps
        self._hybrid = HybridKernels.of(builder.kernels)
        self._gain = builder.gain(norm)
        channels = (Part(f"{prefix}.in_proj_qkv", whole.channels, kept) for kept in own.channels)
        self._project = builder.linear(
            [own.recalled.part(f"{prefix}.in_proj_z"), *channels], spec.hidden_size
        )
        # Checkpoints leave these two unquantised, since an error in a decay compounds.
        by_head = [Part(f"{prefix}.in_proj_{letter}", whole.values, own.value_heads) for letter in "ba"]
        self._project_by_head = builder.linear(by_head, spec.hidden_size, exact=True)
        self._rule = _read_rule(builder, own, prefix)
        self._head_gain = builder.floats(f"{prefix}.norm.weight", whole.value_width)
        self._out = builder.summed([own.sums.part(f"{prefix}.out_proj")], whole.value_columns)

    def __call__(self, cache: PagedCache, layer: int, batch: Batch) -> None:
        kernels, own, rows = self._kernels, self._own, batch.rows
        hidden, normed, recalled = (
            self._space.hidden.whole[:rows],
            self._space.normed[:rows],
            own.recalled.mine[:rows],
        )
        kernels.rms_norm(hidden, self._gain, self._eps, normed)
        self._project(normed, own.projected[:rows])
        self._project_by_head(normed, own.strengths_and_times[:rows])
        self._hybrid.delta_rule(own.inputs[:rows], self._rule, cache, layer, batch, recalled)
        self._hybrid.gate_heads(recalled, own.gates[:, :rows], self._head_gain, self._eps)
        self._out(own.sums.inputs(rows), own.sums.mine(rows))
        kernels.add_parts(own.sums.gather(rows), hidden)


def _columns(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def _read_rule(builder: Builder, own: DeltaSpace, prefix: str) -> DeltaRule:
    whole, load, kernels = own.whole, builder.load, builder.kernels

    def by_head(values: Tensor) -> Tensor:
        return values[own.value_heads.start : own.value_heads.stop].to(
            kernels.device, torch.float32, copy=True
        )

    taps = builder.floats(f"{prefix}.conv1d.weight", whole.channels, 1, whole.taps)[:, 0]
    guesses = load.slots + 1, LONGEST_DRAFT, own.heads.inputs
    return DeltaRule(
        own.heads,
        torch.cat([taps[kept.start : kept.stop] for kept in own.channels]).T.contiguous(),
        by_head(builder.checkpoint.read(f"{prefix}.A_log", whole.values).double().exp()),
        by_head(builder.checkpoint.read(f"{prefix}.dt_bias", whole.values)),
        torch.zeros(guesses, dtype=kernels.activation_dtype, device=kernels.device),
    )
