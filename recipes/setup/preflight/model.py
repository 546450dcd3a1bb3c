"""Whether the model can be had and served, and how large it is."""

from pathlib import Path

from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.shards import Shards, missing_shards
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.settings import ModelSettings, Settings
from tf_actor.recipes.setup.drafter import describe_drafter
from tf_actor.recipes.setup.fetching import chosen_context, describe_model
from tf_actor.recipes.setup.preflight.findings import Finding
from tf_actor.recipes.setup.shapes import fetch_shape
from tf_actor.recipes.setup.weights import StoredWeights, is_folder_name, size_on_hub


def check_model(settings: Settings, stored: StoredWeights) -> Finding:
    name = settings.model.model
    # A model that is all here is read from its folder, which spares the call to the hub.
    cached = stored.folder if stored.complete and not is_folder_name(name) else None
    source = replace(settings.model, model=cached, revision=None) if cached else settings.model
    try:
        model = describe_model(source)
        model.spec.split_heads(settings.workers.tp)
    except OperatorError as error:
        return Finding("problem", "model", _with_cure(str(error).replace(source.model, name)))
    if is_folder_name(name) and (fault := _shard_fault(model.folder)):
        return Finding("problem", "model", f"{name} {fault}. Copy or download it again.")
    return _describe_support(name, model.spec, model.context)


def check_dummy_model(settings: Settings) -> Finding:
    """Only its config matters."""
    try:
        spec = fetch_shape(settings.model)
        spec.split_heads(settings.workers.tp)
        return _describe_support(settings.model.model, spec, chosen_context(settings.model, spec))
    except OperatorError as error:
        return Finding("problem", "model", _with_cure(str(error)))


def check_drafter(name: str, settings: ModelSettings) -> Finding:
    try:
        drafter = describe_drafter(name, settings, fetch_shape(settings))
    except OperatorError as error:
        return Finding("problem", "model", str(error))
    if is_folder_name(name) and not settings.is_dummy and (fault := _shard_fault(drafter.folder)):
        return Finding("problem", "model", f"{name} {fault}. Copy or download it again.")
    return Finding("ok", "model", f"{name} can draft for it.")


def _describe_support(name: str, spec: ModelSpec, context: int) -> Finding:
    if unknown := spec.unknown_keys:
        text = f"{name}'s config.json has keys that tf-actor does not know, and does not apply: {', '.join(unknown)}."
        return Finding("warning", "model", text)
    return Finding("ok", "model", f"{name} is supported, with a context of {context:,} tokens.")


def _shard_fault(folder: Path) -> str | None:
    if missing := missing_shards(folder, but_tables=True):
        return f"lacks {', '.join(missing)}"
    damaged = ", ".join(Shards(folder).damaged)
    return f"has a damaged or incomplete {damaged}" if damaged else None


def weights_size(settings: ModelSettings, stored: StoredWeights) -> int:
    return stored.size if stored.complete or is_folder_name(settings.model) else size_on_hub(settings)


def _with_cure(message: str) -> str:
    if message.startswith("Cannot download"):
        return f"{message.rstrip('.')}. Check the network and the name, or give --model a folder."
    return f"{message} Choose another --model." if "is not supported" in message else message
