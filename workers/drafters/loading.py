"""Making the drafter that a `Load` plans."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.drafters import DrafterPlan
from tf_actor.protocol.messages.to_worker import Load
from tf_actor.workers.checkpoint import Naming
from tf_actor.workers.drafters.base import Drafter
from tf_actor.workers.drafters.blocks import BlockDrafter
from tf_actor.workers.drafters.stepping import SteppingDrafter
from tf_actor.workers.kernels.interface import Batch
from tf_actor.workers.models.base import Model
from tf_actor.workers.models.builder import Builder, open_weights
from tf_actor.workers.models.heads import BlockHead, Head, SteppingHead, Trail
from tf_actor.workers.models.registry import MODELS, head_for
from tf_actor.workers.peers import Peers
from tf_actor.workers.sampler import Sampler

Taps = dict[int, Callable[[Batch], None]]
"""Each names the kernels that follow a layer of the target."""


def load_drafter(of_target: Builder, target: Model, sampler: Sampler) -> tuple[Drafter | None, Taps, str]:
    """Unless every rank can load it, none uses it. The last item then says why."""
    if (plan := of_target.load.drafter) is None:
        return None, {}, ""
    problem = ""
    try:
        drafter, taps = _load(_builder_for(plan, of_target), plan, target, sampler)
    except OperatorError as error:
        problem = str(error)
    host, mine = of_target.kernels.host, torch.tensor([int(bool(problem))], device=of_target.kernels.device)
    failed = host.download(of_target.peers.of_every_rank(mine))
    host.mark().wait()
    if failed.any():
        return None, {}, problem or "Another worker could not load it."
    return drafter, taps, ""


def _builder_for(plan: DrafterPlan, of_target: Builder) -> Builder:
    kernels, load = of_target.kernels, _load_for(plan, of_target.load)
    if plan.is_own:
        if not of_target.checkpoint.has_tensors_under(plan.spec.root):
            raise OperatorError("The checkpoint does not have its weights.")
        return Builder(kernels, of_target.checkpoint, load, of_target.peers)
    naming = MODELS[plan.spec.family].naming if plan.spec.family in MODELS else Naming()
    return Builder(kernels, open_weights(load, kernels, naming, None), load, Peers())


def _load_for(plan: DrafterPlan, load: Load) -> Load:
    return replace(
        load,
        folder=load.draft_folder or load.folder,
        spec=plan.spec,
        context=plan.seating.positions,
        slots=plan.seating.seats,
        max_rows=plan.seating.rows,
        quantization=plan.quantization,
        kv_cache_dtype="auto",
        stored_vocabulary=plan.stored_vocabulary,
    )


def _load(builder: Builder, plan: DrafterPlan, target: Model, sampler: Sampler) -> tuple[Drafter, Taps]:
    kernels, load, drafting = builder.kernels, builder.load, plan.seating.drafting
    if not drafting.taps:
        return SteppingDrafter(kernels, load, sampler, MODELS[plan.spec.family](builder)), {}
    trail = Trail(kernels, drafting, len(sampler.state.tokens) - 1)
    head = head_for(plan.spec)(builder, target, trail)
    taps: Taps = {layer: partial(_tap, head, trail, drafting.taps, layer) for layer in drafting.taps}
    if isinstance(head, BlockHead) and drafting.block:
        return BlockDrafter(kernels, load, sampler, head, drafting.block), taps
    assert isinstance(head, SteppingHead)
    return SteppingDrafter(kernels, load, sampler, head), taps


def _tap(head: Head, trail: Trail, layers: tuple[int, ...], layer: int, batch: Batch) -> None:
    values: Tensor = head.tapped(batch.rows)
    for tap, tapped in enumerate(layers):
        if tapped == layer:
            trail.keep(tap, values, batch)
