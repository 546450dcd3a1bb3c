"""Whether a device computes the right values: the CPU against a reference, and any other against the CPU.

A reference gives a whole model's logprobs, which 16-bit arithmetic can only match loosely. Judging the device
kernel by kernel instead allows a tight bound, and names the kernel that breaks it.
"""

from pathlib import Path

from tf_actor.protocol.families.deepseek.shape import DeepSeekSpec
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest import images, reference, scripts
from tf_actor.workers.selftest.cases import Case, Size, reference_checkpoint
from tf_actor.workers.selftest.choices import noting_choices
from tf_actor.workers.selftest.lockstep import Agreement, run_in_lockstep
from tf_actor.workers.selftest.messages import Outcome
from tf_actor.workers.selftest.rig import Rig
from tf_actor.workers.selftest.scripts import FULL, WATCHED, Script


def check_values(rig: Rig, case: Case) -> Outcome:
    is_cpu = rig.kernels is rig.cpu
    agreement = Agreement() if is_cpu else run_in_lockstep(rig.start(case), rig.cpu, rig.scale)
    if agreement.problem:
        return Outcome(case.name, "failed", agreement.problem)
    load = scripts.load_for(case.checkpoint(rig.folder, Size()), FULL, **case.settings)
    comparison = _against_reference(scripts.start_runner(rig.cpu, load), case)
    figures = {
        "logprob_error": comparison.largest_error,
        "logprob_bound": comparison.bound,
        "kernel_errors": agreement.errors,
    }
    if problem := comparison.problem:
        return Outcome(
            case.name, "failed", f"The CPU's kernels depart from the reference. {problem}", figures
        )
    return Outcome(case.name, "passed", figures=figures)


def _against_reference(runner: Runner, case: Case) -> reference.Comparison:
    spec, folder = runner.load.spec, Path(runner.load.folder)
    if case.recorded:
        with reference.without_rounding(runner.kernels):
            return reference.compare_with_recorded(case.recorded, _reply(runner))
    tokens = scripts.prompt_of(spec, WATCHED, FULL.prompt)
    if isinstance(spec, DeepSeekSpec):
        return reference.Reference(folder).compare_within(tokens, _reply(runner), reference.UNROUNDED_BOUND)
    with noting_choices(runner, WATCHED) as choices:
        reply = _reply(runner)
    pictures = images.reference_inputs(folder, spec.vision, FULL.prompt)
    model = reference.Reference(
        reference_checkpoint(folder), choices, reference.cache_scales(runner.load), **pictures
    )
    return model.compare(tokens, reply, reference.precision_of(runner))


def _reply(runner: Runner) -> reference.Reply:
    outputs = Script("values", runner, FULL).decode(FULL.rounds, [MAX_SCORED_ROWS]).way().run()
    return {position: sampled for (slot, position), sampled in outputs.items() if slot == WATCHED}
