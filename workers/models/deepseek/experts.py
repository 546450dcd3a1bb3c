"""The shared expert and the routed ones. Every rank holds some columns of every expert."""

import torch
from torch import Tensor

from tf_actor.workers.kernels.deepseek import Steering
from tf_actor.workers.kernels.interface import Batch, Routing
from tf_actor.workers.models.builder import Builder, SharedBuffer
from tf_actor.workers.models.deepseek.projections import Projection, expert_projection, projection, whole
from tf_actor.workers.models.deepseek.space import Space, divided


class ExpertSpace:
    """Buffers with a row for each pair of a row and an expert. The shared expert uses their first rows."""

    def __init__(self, builder: Builder) -> None:
        spec = builder.load.spec
        assert spec.experts
        self.spec, pairs = spec.experts, builder.load.max_rows * spec.experts.chosen
        self.scores = builder.buffer(spec.experts.count, dtype=torch.float32)
        self.inputs = builder.buffer(spec.hidden_size, pairs)
        self.activated = divided(builder, builder.buffer(spec.experts.width, pairs))
        self.ups = builder.buffer(len(self.activated.columns), pairs)


class Experts:
    """From `Space.normed` to this rank's columns of `Space.update`."""

    def __init__(self, builder: Builder, space: Space, own: ExpertSpace, prefix: str, layer: int) -> None:
        hidden, count = builder.load.spec.hidden_size, own.spec.count
        self._kernels, self._space, self._own = builder.kernels, space, own
        self._router = projection(builder, whole(f"{prefix}.gate", count), hidden, exact=True)
        self._steering = _steering(builder, space, own, f"{prefix}.gate", layer)
        matrices: list[tuple[str, SharedBuffer, int]] = [
            ("w1", own.activated, hidden),
            ("w3", own.activated, hidden),
            ("w2", space.update, own.spec.width),
        ]
        self._shared, self._routed = [], []
        for name, out, inputs in matrices:
            self._shared.append(projection(builder, out.part(f"{prefix}.shared_experts.{name}"), inputs))
            parts = [out.part(f"{prefix}.experts.{expert}.{name}") for expert in range(count)]
            self._routed.append(expert_projection(builder, parts, inputs))

    def __call__(self, tokens: Tensor, batch: Batch) -> None:
        own, rows = self._own, batch.rows
        normed, update, scores = self._space.normed[:rows], self._space.update.mine[:rows], own.scores[:rows]
        inputs = own.inputs[: rows * own.spec.chosen]
        outputs = inputs[:, : update.shape[1]]  # the inputs are spent by then
        self._swiglu(self._shared, normed, update, None)
        self._router(normed, scores)
        routing = self._kernels.deepseek.route(scores, self._steering, tokens, batch, normed, inputs)
        self._swiglu(self._routed, inputs, outputs, routing)
        self._kernels.combine(outputs, routing, update)

    def _swiglu(self, matrices: list[Projection], x: Tensor, out: Tensor, routing: Routing | None) -> None:
        """Gate and up are multiplied apart, since in EXL3 each rotates the input in its own way."""
        (gate, up, down), activated = matrices, self._own.activated
        gates, ups = activated.mine[: len(x)], self._own.ups[: len(x)]
        gate(x, gates, routing)
        up(x, ups, routing)
        self._kernels.deepseek.gate(gates, ups, self._space.shape.gate_limit, gates)
        down(activated.gather(len(x)), out, routing)


def _steering(builder: Builder, space: Space, own: ExpertSpace, gate: str, layer: int) -> Steering:
    if layer >= space.shape.hashed_layers:
        return Steering(space.shape.routed_scale, bias=builder.vector(f"{gate}.bias", own.spec.count))
    shape = builder.load.spec.vocab_size, own.spec.chosen
    table = builder.checkpoint.read_indexes(f"{gate}.tid2eid", shape, own.spec.count)
    return Steering(
        space.shape.routed_scale, by_token=table.to(builder.kernels.device, torch.int32, copy=True)
    )
