"""Choosing a server's learned drafter: the one that `--draft-model` names, or else the checkpoint's own head."""

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.dflash import DFlashSpec, describe_block_drafter, is_block_drafter
from tf_actor.protocol.families.drafting import Drafting, Seating, seating_for
from tf_actor.protocol.families.footprint import Footprint, Share
from tf_actor.protocol.families.registry import FAMILIES, AnySpec, blaming, read_config, read_model_spec
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.families.state import keeps_snapshots
from tf_actor.protocol.settings import Quantization, Settings

_NAMED_QUANTIZATION: Quantization = "int8"

if TYPE_CHECKING:
    _AnyDrafterSpec = ModelSpec
else:
    _AnyDrafterSpec = AnySpec | DFlashSpec


class DrafterPlan(Struct, frozen=True):
    spec: _AnyDrafterSpec
    """These are the drafter's own layers."""
    seating: Seating
    is_own: bool
    """Whether it is in the target's checkpoint. It is then divided among the ranks, and otherwise each has it whole."""
    stored_vocabulary: int
    quantization: Quantization | None


def read_drafter_spec(folder: Path) -> ModelSpec:
    with blaming(path := folder / "config.json"):
        config = read_config(path)
        if "eagle" in str(config.get("architectures")).lower():
            raise ValueError("EAGLE drafters are not supported")
        if is_block_drafter(config):
            return describe_block_drafter(config)
    return replace(read_model_spec(folder), vision=None, drafting=Drafting())


def check_fit(name: str, drafter: ModelSpec, target: ModelSpec) -> None:
    if problem := _misfit(drafter, target):
        raise OperatorError(f"--draft-model {name} cannot draft for this model: {problem}.")


def _misfit(drafter: ModelSpec, target: ModelSpec) -> str:
    if drafter.reads_inputs:
        return "it reads tables from the disk"
    if not isinstance(drafter, DFlashSpec):
        is_resized = drafter.vocab_size != target.vocab_size
        has_quantised_head = drafter.formats.of("lm_head") in drafter.formats.quantised
        return "its output head is quantised, and has another size" * (is_resized and has_quantised_head)
    assert drafter.drafting and drafter.drafting.block
    sizes = {
        "hidden_size": (drafter.hidden_size, target.hidden_size),
        "vocab_size": (drafter.vocab_size, target.vocab_size),
        "num_target_layers": (drafter.target_layers or target.layers, target.layers),
    }
    for key, (its, ours) in sizes.items():
        if its != ours:
            return f"its {key} is {its}, and the model's is {ours}"
    if (last := max(drafter.drafting.taps)) >= target.layers:
        return f"it reads layer {last}, and the model has {target.layers}"
    if target.residual_width != target.hidden_size:
        return "it reads one residual, and the model has several"
    return "its mask_token_id is outside the vocabulary" * (
        drafter.drafting.block.mask_token >= target.vocab_size
    )


def plan_drafter(target: ModelSpec, named: ModelSpec | None, settings: Settings) -> DrafterPlan | None:
    """A draft model gets the target's size of vocabulary, since models with one tokenizer pad theirs differently."""
    spec = replace(named, vocab_size=target.vocab_size) if named else target.head_spec()
    if not (spec and spec.drafting and settings.model.uses_drafter):
        return None
    context = settings.model.max_model_len or target.context
    seating = seating_for(spec.drafting, settings.scheduler, context, keeps_snapshots(spec.state_groups))
    if not seating:
        return None
    quantization = _NAMED_QUANTIZATION if named else settings.model.quantization
    return DrafterPlan(spec, seating, named is None, (named or target).vocab_size, quantization)


def drafter_footprint(plan: DrafterPlan, settings: Settings, rank: int) -> Footprint:
    seating, model = plan.seating, settings.model
    own = replace(
        settings,
        model=replace(
            model,
            max_model_len=seating.positions,
            quantization=plan.quantization,
            kv_cache_dtype="auto",
        ),
        workers=replace(settings.workers, tp=settings.workers.tp if plan.is_own else 1),
        scheduler=replace(settings.scheduler, parallel=seating.seats, max_num_batched_tokens=seating.rows),
    )
    share = FAMILIES[plan.spec.family].share if plan.spec.family in FAMILIES else Share
    return share(plan.spec, own, rank * plan.is_own).as_drafter(seating, settings.scheduler.slots)
