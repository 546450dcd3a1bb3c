"""Whether a node has the devices, memory and disk for its share of the model."""

from collections.abc import Iterator

from tf_actor.protocol.families.footprint import Footprint
from tf_actor.protocol.system.gpu_memory import usable_bytes
from tf_actor.recipes.setup.preflight.facts import NodeFacts
from tf_actor.recipes.setup.preflight.findings import Finding, describe_size
from tf_actor.recipes.setup.preflight.tables import Tables
from tf_actor.recipes.setup.weights import is_folder_name

# A rough allowance for the interpreter, the activations and a small KV cache.
_SPARE_SHARE = 0.1
_SPARE_PER_RANK = 512 << 20
_CUDA_PER_RANK = 1 << 30  # a guess at its context, graphs and NCCL's buffers


def check_gpus(node: str, ranks: int, facts: NodeFacts) -> Iterator[Finding]:
    if not facts.gpus:
        cure = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu."
        yield Finding("problem", "devices", f"No GPU is visible on {node}, which needs {ranks}. {cure}")
    elif len(facts.gpus) < ranks:
        fault = f"{ranks} GPUs are needed on {node}, which shows {len(facts.gpus)}."
        yield Finding("problem", "devices", f"{fault} Check CUDA_VISIBLE_DEVICES, lower --tp or add --nodes.")
    else:
        yield Finding("ok", "devices", f"On {node}: {', '.join(gpu.name for gpu in facts.gpus[:ranks])}.")
    if not facts.torch_has_cuda:
        fault = f"PyTorch on {node} is built without CUDA."
        yield Finding("problem", "devices", f"{fault} Install a CUDA build, or use --device cpu.")


def check_gpu_memory(
    node: str, ranks: int, facts: NodeFacts, need: Footprint, utilization: float | None
) -> Iterator[Finding]:
    """This goes by the figures and the formula that the worker will use."""
    for index, gpu in enumerate(facts.gpus[:ranks]):
        free = facts.memory if gpu.unified else gpu.memory
        usable = max(0, usable_bytes(free, gpu.total_memory, utilization, unified=gpu.unified))
        figures = (
            f"The weights take {describe_size(need.weights)} on GPU {index} of {node}, and buffers "
            f"{describe_size(need.buffers)}. Of its {describe_size(free)} free, {describe_size(usable)} may be used."
        )
        yield _judge_gpu_memory(figures, need, usable)


def _judge_gpu_memory(figures: str, need: Footprint, usable: int) -> Finding:
    cure = "Free some memory, raise --gpu-memory-utilization, use more devices, or choose a smaller --model."
    if need.weights + need.buffers >= usable:
        return Finding("problem", "memory", f"{figures} That leaves nothing for the KV cache. {cure}")
    if need.total + _CUDA_PER_RANK > usable:
        fault = f"That may leave less than the {describe_size(need.context)} of KV that the longest context takes."
        return Finding("warning", "memory", f"{figures} {fault} {cure}")
    return Finding("ok", "memory", figures)


def check_host_memory(node: str, ranks: int, free: int, rank_weights: float) -> Finding:
    weights = ranks * rank_weights
    each = f" ({describe_size(rank_weights)} a rank)" if ranks > 1 else ""
    figures = (
        f"The weights take {describe_size(weights)}{each} on {node}, which has {describe_size(free)} free."
    )
    cure = "Free some memory, use more devices or nodes, or choose a smaller --model."
    if weights > free:
        return Finding("problem", "memory", f"{figures} {cure}")
    if weights * (1 + _SPARE_SHARE) + ranks * _SPARE_PER_RANK > free:
        return Finding("warning", "memory", f"{figures} That leaves little for the KV cache. {cure}")
    return Finding("ok", "memory", figures)


def check_disk(
    node: str, facts: NodeFacts, model: str, weights: int, tables: Tables | None = None
) -> Finding:
    stored, tables = facts.weights, tables or Tables()
    if is_folder_name(model) and not stored.size:
        return Finding("problem", "disk", f"{node} has no weights in {model}. Copy the folder to that path.")
    absent = [shard for shard in tables.shards if shard not in facts.tables.shards]
    if absent and tables.source and is_folder_name(tables.source):
        fault = f"{node} has no whole {', '.join(absent)} in {tables.source}."
        return Finding("problem", "disk", f"{fault} Copy the Engram tables to that path.")
    has_weights = stored.complete or is_folder_name(model)
    if facts.download_space is None or (has_weights and not absent):
        return Finding("ok", "disk", f"The weights are on {node} already.")
    of_weights = 0 if has_weights else max(0, weights - stored.size - stored.partial)
    held = facts.tables.partial + sum(facts.tables.shards.get(shard, 0) for shard in tables.shards)
    return _judge_disk(node, of_weights, max(0, tables.size - held) if absent else 0, *facts.download_space)


def _judge_disk(node: str, weights: int, tables: int, cache: str, free: int) -> Finding:
    share = f" ({describe_size(tables)} of it Engram tables)" if tables else ""
    figures = (
        f"{describe_size(weights + tables)}{share} must be downloaded to {cache} on {node}, "
        f"with {describe_size(free)} free."
    )
    if weights + tables > free:
        return Finding("problem", "disk", f"{figures} Make room, or set HF_HOME to a larger disk.")
    return Finding("ok", "disk", figures)
