"""Routed experts beside a shared one, which has a gate of its own."""

import torch

from tf_actor.workers.kernels.hybrid import HybridKernels
from tf_actor.workers.kernels.interface import Batch
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.layers import ExpertWorkspace, Workspace, read_swiglu


class ExpertSpace:
    def __init__(self, builder: Builder, space: Workspace, routed: ExpertWorkspace) -> None:
        self.routed = routed
        self.scores = builder.buffer(routed.spec.count + 1, dtype=torch.float32)
        """The last is the shared expert's gate."""
        is_alike = builder.load.spec.intermediate_size == routed.spec.width
        self.shared_sums = routed.sums if is_alike else space.mlp_sums
        """Experts of one width have the same parts, so one collective serves them all."""


class ExpertsWithShared:
    def __init__(self, builder: Builder, space: Workspace, own: ExpertSpace, norm: str, prefix: str) -> None:
        spec, count = builder.load.spec, own.routed.spec.count
        self._kernels, self._space, self._own, self._eps = builder.kernels, space, own, spec.norm_eps
        self._hybrid = HybridKernels.of(builder.kernels)
        self._gain = builder.gain(norm)
        scoring = [whole(f"{prefix}.gate", count), whole(f"{prefix}.shared_expert_gate", 1)]
        self._score = builder.linear(scoring, spec.hidden_size, exact=True)
        self._shared = read_swiglu(builder, own.shared_sums, [f"{prefix}.shared_expert"])
        self._routed = read_swiglu(
            builder, own.routed.sums, [f"{prefix}.experts.{at}" for at in range(count)]
        )

    def __call__(self, batch: Batch) -> None:
        kernels, own, rows = self._kernels, self._own, batch.rows
        hidden, normed = self._space.hidden.whole[:rows], self._space.normed[:rows]
        kernels.rms_norm(hidden, self._gain, self._eps, normed)
        self._score(normed, own.scores[:rows])
        self._run_shared(rows)
        if own.shared_sums is not own.routed.sums:
            kernels.add_parts(own.shared_sums.gather(rows), hidden)
        self._run_routed(batch)
        kernels.add_parts(own.routed.sums.gather(rows), hidden)

    def _run_shared(self, rows: int) -> None:
        """The down product is linear, so the gate may come before it."""
        (gate_up, down), sums = self._shared, self._own.shared_sums
        activated = sums.source.mine[:rows]
        gate_up(self._space.normed[:rows], activated)
        self._hybrid.gate_heads(activated, self._own.scores[None, :rows, -1:])
        down(sums.inputs(rows), sums.mine(rows))

    def _run_routed(self, batch: Batch) -> None:
        (gate_up, down), own, routed, rows = self._routed, self._own, self._own.routed, batch.rows
        pairs, sums = rows * routed.spec.chosen, routed.sums
        routing = self._kernels.route(own.scores[:rows, :-1], routed.spec.chosen, batch)
        gate_up(self._space.normed[:rows], routed.activated.mine[:pairs], routing)
        down(sums.inputs(pairs), routed.outputs[:, :pairs], routing.of_pairs)
        self._kernels.combine(
            routed.outputs[:, :pairs], routing, sums.mine(rows), add=own.shared_sums is sums
        )
