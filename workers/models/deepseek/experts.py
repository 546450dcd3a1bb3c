"""The shared expert and the routed ones. Every rank holds some of every expert."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import Exl3
from tf_actor.workers.kernels.deepseek import Steering
from tf_actor.workers.kernels.interface import Batch, Clamp, Routing
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.deepseek.space import Space
from tf_actor.workers.models.layers import ExpertWorkspace, read_swiglu


class _SwiGlu:
    def __init__(self, builder: Builder, space: Space, own: ExpertWorkspace, experts: Sequence[str]) -> None:
        self._own, clamp = own, Clamp(alpha=1, limit=space.spec.gate_limit, offset=0)
        self._gate_up, self._down = read_swiglu(builder, own.sums, experts, ("w1", "w3", "w2"), gating=clamp)

    def __call__(self, x: Tensor, out: Tensor, routing: Routing | None) -> None:
        own, count = self._own, out.shape[1]
        self._gate_up(x, own.activated.mine[:count], routing)
        self._down(own.sums.inputs(count), out, routing.of_pairs if routing else None)


class Experts:
    """This goes from `Space.normed` to the parts of the block's output."""

    def __init__(self, builder: Builder, space: Space, own: ExpertWorkspace, prefix: str, layer: int) -> None:
        hidden, count = builder.load.spec.hidden_size, own.spec.count
        self._kernels, self._space, self._own = builder.kernels, space, own
        self._router = builder.linear([whole(f"{prefix}.gate", count)], hidden, exact=True)
        routed = [f"{prefix}.experts.{expert}" for expert in range(count)]
        shared = [f"{prefix}.shared_experts"]
        # In EXL3 each matrix has its own bits, so the shared expert can run as one more routed one.
        formats = (builder.checkpoint.format_of(f"{expert}.w1") for expert in (routed[0], shared[0]))
        is_joined = all(isinstance(format, Exl3) for format in formats)
        self._routed = _SwiGlu(builder, space, own, routed + shared if is_joined else routed)
        self._shared = None if is_joined else _SwiGlu(builder, space, own, shared)
        self._steering = replace(
            _steering(builder, space, own, f"{prefix}.gate", layer), has_shared=is_joined
        )

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        own, rows = self._own, batch.rows
        normed, update, scores = self._space.normed[:rows], own.sums.mine(rows), own.scores[:rows]
        if self._shared:
            self._shared(normed, update, None)
        self._router(normed, scores)
        routing = self._space.own_kernels.route(scores, self._steering, tokens, batch)
        outputs = own.outputs[:, : routing.places.numel()]
        self._routed(normed, outputs, routing)
        self._kernels.combine(outputs, routing, update, add=self._shared is not None)
        return own.sums.gather(rows)


def _steering(builder: Builder, space: Space, own: ExpertWorkspace, gate: str, layer: int) -> Steering:
    count, chosen, scale = own.spec.count, own.spec.chosen, space.spec.routed_scale
    if layer >= space.spec.hashed_layers:
        return Steering(chosen, scale, bias=builder.floats(f"{gate}.bias", count))
    table = builder.checkpoint.read_indexes(f"{gate}.tid2eid", (space.spec.vocab_size, chosen), count)
    return Steering(chosen, scale, by_token=table.to(builder.kernels.device, torch.int32, copy=True))
