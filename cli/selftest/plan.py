"""Which stages run on a machine, and how long each may take."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tf_actor.cli.selftest.checks import Checks
from tf_actor.cli.selftest.machine import Machine
from tf_actor.cli.selftest.serving import Speed, Stall, Workload
from tf_actor.cli.selftest.stage import Skipped, Stage
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.gpu_memory import usable_bytes
from tf_actor.workers.selftest.cases import CASES
from tf_actor.workers.selftest.drafts import DRAFTER_CASES
from tf_actor.workers.selftest.messages import Setup
from tf_actor.workers.selftest.timings import timed_cases
from tf_actor.workers.speed.sizes import REAL
from tf_actor.workers.speed.survey import HEADING

_CPU_SECONDS, _GPU_SECONDS, _INTERPRETED_SECONDS = 300, 600, 1800
_SPEED_BYTES, _STALL_BYTES = 20 * 10**9, 42 * 10**9  # 16 GB of weights, and the KV cache of what is asked
# A DGX Spark takes 55 ms just to read those weights, and has an eighth of an H100's arithmetic.
_UNIFIED_GAP_MS, _UNIFIED_PROMPT_TOKENS = 150, 32_000
_ON_ONE_RANK = {
    "values": "every family and format against a reference",
    "batches": "the same bits in any chunk or decode round, beside any neighbour",
    "slices": "the same bits when a chunk stops inside layers, and when rounds ride with it",
    "graphs": "the same bits when rounds are replayed",
}


def plan_stages(machine: Machine, tp: int | None, folder: Path) -> list[Stage]:
    limit = _GPU_SECONDS if machine.gpus else _INTERPRETED_SECONDS if machine.is_interpreted else _CPU_SECONDS
    setup = Setup("", machine.device, str(folder))
    stages: list[Stage] = [
        Checks(name, summary, limit, replace(setup, stage=name), list(CASES), machine.processes)
        for name, summary in _ON_ONE_RANK.items()
    ]
    summary = "every kind of drafter against a reference, and the same bits with it"
    drafts = replace(setup, stage="drafts")
    stages.append(Checks("drafts", summary, limit, drafts, list(DRAFTER_CASES), machine.processes))
    stages.append(_ranks(machine, replace(setup, stage="ranks", ranks=tp or 2), limit))
    if machine.gpus:
        summary = f"each product and attention beside cuBLAS and PyTorch\n    {HEADING}"
        timing = Checks(
            "kernels", summary, limit, replace(setup, stage="kernels"), timed_cases(REAL), crews=1
        )
        stages += [timing, *_serving(machine, Workload(ranks=tp or 1), limit)]
    return stages


def only_named(stages: Sequence[Stage], names: Sequence[str]) -> list[Stage]:
    known = [stage.name for stage in stages]
    if unknown := [name for name in names if name not in known]:
        raise OperatorError(f"--stage {unknown[0]} is not one of this device's stages: {', '.join(known)}.")
    return [stage for stage in stages if stage.name in names]


def _ranks(machine: Machine, setup: Setup, limit: float) -> Stage:
    """Groups of NCCL that share GPUs could wait on each other, so only one runs at a time."""
    if setup.ranks == 1:
        return Skipped("ranks", "the same bits on several ranks", limit, "--tp 1 leaves nothing to compare.")
    shares_gpu, uses_nccl = 0 < len(machine.gpus) < setup.ranks, len(machine.gpus) >= setup.ranks
    summary = f"the same bits on {setup.ranks} ranks as on one" + ", on one GPU and without NCCL" * shares_gpu
    crews = 1 if uses_nccl else max(1, machine.processes // setup.ranks)
    return Checks("ranks", summary, limit, replace(setup, shares_gpu=shares_gpu), list(CASES), crews)


def _serving(machine: Machine, workload: Workload, limit: float) -> list[Stage]:
    gpus = machine.gpus[: workload.ranks]
    if gpus[0].unified:
        workload = dataclasses.replace(
            workload, gap_ms=_UNIFIED_GAP_MS, long_prompt_tokens=_UNIFIED_PROMPT_TOKENS
        )
    usable = workload.ranks * min(
        usable_bytes(
            machine.memory if gpu.unified else gpu.memory, gpu.total_memory, None, unified=gpu.unified
        )
        for gpu in gpus
    )
    shape, prompt = f"the shape of {workload.model}", f"{workload.long_prompt_tokens:,} tokens"
    needs: dict[Stage, int] = {
        Speed("speed", f"prefill and decode at {shape}", limit, workload): _SPEED_BYTES,
        Stall("stall", f"live streams under a prompt of {prompt}", limit, workload): _STALL_BYTES,
    }
    return [
        stage if usable >= needed else _too_large(stage, needed, usable) for stage, needed in needs.items()
    ]


def _too_large(stage: Stage, needed: int, usable: int) -> Stage:
    reason = f"It needs {needed / 1e9:.0f} GB of GPU memory, and {max(0, usable) / 1e9:.0f} GB may be used."
    return Skipped(stage.name, stage.summary, stage.limit_seconds, reason)
