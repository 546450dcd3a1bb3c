"""Whether each kind of learned drafter guesses as its reference does, and changes no bit of a reply.

A wrong drafter would only be useless, so nothing but its logits can show that it is right.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from tf_actor.protocol.families.drafters import plan_drafter, read_drafter_spec
from tf_actor.protocol.messages.generation import SampledToken, Sampling
from tf_actor.protocol.messages.to_worker import NO_GUESS, Load, Open, PageRun, Reading, Round, Rows, Slice
from tf_actor.protocol.pages import pack_tokens, pages_for
from tf_actor.protocol.settings import ModelSettings, SchedulerSettings, Settings
from tf_actor.workers.exactness.intercepting import wrapping
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest import reference
from tf_actor.workers.selftest.checkpoints import deepseek, drafters
from tf_actor.workers.selftest.messages import Outcome
from tf_actor.workers.selftest.rig import Rig
from tf_actor.workers.selftest.scripts import SHORT, load_message, start_runner

PROMPT = random.Random(0).choices(range(297), k=50)
FORCED = 10, 20, 30, 40, 50
"""For its logits, a drafter is made to guess all but the first of these, which follows the prompt."""
RECORDED_COLUMNS = slice(0, 64, 2)

_UNROUNDED_BOUND, _DEVICE_BOUND = 0.002, 0.15
_FLOAT16_BOUND = 0.05
"""Unless a model lays out its own pages, a CPU keeps its keys and values in float16. That moves logits up to 0.02."""
_CONTEXT, _SLOTS, _ROWS = 128, 2, 64
_HOT = Sampling(temperature=8, seed=1, top_logprobs=2)
"""The noise decides, so that even random drafters are often right."""


@dataclass(frozen=True)
class DrafterCase:
    write_model: Callable[[Path], Path]
    write_drafter: Callable[[Path], Path] | None = None
    """Without this, the drafter is the model's own."""

    def write(self, folder: Path) -> tuple[Path, Path | None]:
        drafter = self.write_drafter(folder / "drafter") if self.write_drafter else None
        return self.write_model(folder / "model"), drafter


_LLAMA = partial(drafters.write_steady, family="llama3")
DRAFTER_CASES = {
    "deepseek_v41's dspark": DrafterCase(partial(deepseek.write_deepseek, config=deepseek.V41_WITH_DSPARK)),
    "deepseek_v4's dspark": DrafterCase(partial(deepseek.write_deepseek, config=deepseek.V4_WITH_DSPARK)),
    "deepseek_v4's mtp": DrafterCase(partial(deepseek.write_deepseek, config=deepseek.V4_WITH_MTP)),
    "qwen3_5's mtp": DrafterCase(partial(drafters.write_with_mtp, family="qwen3_5", num_hidden_layers=2)),
    "qwen3_5_moe's mtp": DrafterCase(
        partial(drafters.write_with_mtp, family="qwen3_5_moe", num_hidden_layers=2)
    ),
    "dflash": DrafterCase(_LLAMA, partial(drafters.write_block_drafter, config=drafters.DFLASH)),
    "dspark": DrafterCase(_LLAMA, partial(drafters.write_block_drafter, config=drafters.DSPARK)),
    "a recurrent draft model": DrafterCase(
        _LLAMA, partial(drafters.write_steady, family="qwen3_5", num_hidden_layers=2, vocab_size=320)
    ),
}


def load_with_drafter(model: Path, drafter: Path | None, context: int = _CONTEXT, rows: int = _ROWS) -> Load:
    limits = SchedulerSettings(parallel=_SLOTS, max_num_batched_tokens=rows)
    load = load_message(model, context, _SLOTS, rows, draft_rows=limits.draft_rows)
    settings = Settings(ModelSettings(max_model_len=context), scheduler=limits)
    plan = plan_drafter(load.spec, read_drafter_spec(drafter) if drafter else None, settings)
    return replace(load, drafter=plan, draft_folder=str(drafter) if drafter else None)


def unrounded(load: Load) -> Load:
    assert load.drafter
    return replace(load, drafter=replace(load.drafter, quantization=None))


class Stream:
    """Takes a request through a runner as the scheduler would, in the slot and the seat of one number."""

    def __init__(self, runner: Runner, slot: int, prompt: list[int], sampling: Sampling) -> None:
        load, entries = runner.load, pages_for(runner.load.context)
        assert load.drafter
        self._slot, self._prompt_length, self._seating = slot, len(prompt), load.drafter.seating
        self._origin = self._read = max(
            bool(self._seating.drafting.taps), len(prompt) + 1 - self._seating.rows
        )
        pages = [*range(slot * entries, (slot + 1) * entries)]
        tables = [PageRun(slot, group, 0, pages) for group in range(len(load.spec.state_groups))]
        runner.open(Open(slot, pack_tokens(prompt), len(prompt), sampling))
        [first] = runner.run(Slice(0, 0, load.spec.layers, [Rows(slot, 0, len(prompt), True)], tables)).tokens
        self.reply: list[SampledToken] = [*first]

    def plan(self, guesses: int) -> tuple[Rows, Reading]:
        end = self._prompt_length + len(self.reply)
        reading = Reading(self._slot, self._slot, self._origin, self._read, end - self._read, guesses)
        self._read = end
        return Rows.of_round(self._slot, end - 1, (NO_GUESS,) * guesses), reading

    def take(self, guesses: int, tokens: tuple[SampledToken, ...]) -> None:
        self.reply += tokens
        self._read += max(0, min(len(tokens), guesses) - 1) * self._seating.keeps_guesses


def run_round(runner: Runner, guesses: dict[Stream, int]) -> None:
    groups, readings = zip(*(stream.plan(count) for stream, count in guesses.items()), strict=True)
    result = runner.run(Round(0, [*groups], readings=[*readings]))
    for (stream, guessed), tokens in zip(guesses.items(), result.tokens, strict=True):
        stream.take(guessed, tokens)


def forced_logits(runner: Runner) -> Tensor:
    """Return the logits of each guess after `PROMPT`, before the bias and the penalty that force it."""
    biases = {token: 1000.0 - 100 * place for place, token in enumerate(FORCED)}
    stream = Stream(runner, 0, PROMPT, Sampling(temperature=0, logit_bias=biases, presence_penalty=2000))
    kept: list[Tensor] = []

    def keep(sample: Callable[..., None], logits: Tensor, *others: Any) -> None:
        runner.kernels.call(lambda: kept.append(logits.clone()))
        sample(logits, *others)

    replays, runner.replays = runner.replays, False
    with wrapping(runner.kernels, "sample", keep):
        run_round(runner, {stream: len(FORCED) - 1})
    runner.replays = replays
    assert tuple(each.token for each in stream.reply[: len(FORCED)]) == FORCED
    return torch.cat(kept[:-1]).cpu()[:, RECORDED_COLUMNS]


def drafted_and_plain(runner: Runner, prompt: list[int], length: int) -> tuple[list[Any], list[Any], int]:
    """Return two streams' replies with drafts and without, and how many rounds the drafts saved."""
    replies, rounds = [], []
    for most in 4, 0:
        streams = [Stream(runner, slot, prompt[slot:], replace(_HOT, seed=slot)) for slot in range(_SLOTS)]
        for stream in streams:
            run_round(runner, {stream: 0})
        for done in count():
            if not (going := [each for each in streams if len(each.reply) < length]):
                rounds.append(done)
                break
            run_round(runner, {each: min(most, (done + 2 * at + 3) % 5) for at, each in enumerate(going)})
        replies.append([each.reply[:length] for each in streams])
    return replies[0], replies[1], rounds[1] - rounds[0]


def check_drafts(rig: Rig, name: str) -> Outcome:
    load = load_with_drafter(*DRAFTER_CASES[name].write(rig.folder / f"drafts of {name}"))
    with reference.without_rounding(rig.cpu):
        on_cpu = forced_logits(start_runner(rig.cpu, unrounded(load)))
    error = float((on_cpu - torch.tensor(read_recorded()["logits"][name])).abs().max())
    figures = {"logit_error": error}
    if not error < (_UNROUNDED_BOUND if load.spec.has_own_pages else _FLOAT16_BOUND):
        return Outcome(
            name, "failed", f"The CPU's logits are up to {error:.3g} from the reference's.", figures
        )
    runner, is_short = start_runner(rig.kernels, replace(load, device=rig.device)), rig.scale is SHORT
    # A close choice of experts may fall the other way at 16 bits, so the median guess counts.
    figures["device_error"] = error = float(
        ((forced_logits(runner) - on_cpu).std(1) / on_cpu.std(1)).median()
    )
    if not error < _DEVICE_BOUND:
        return Outcome(
            name, "failed", f"As it is served, its logits are {error:.0%} from the reference's.", figures
        )
    drafted, plain, saved = drafted_and_plain(
        runner, PROMPT[: 3 if is_short else None], 4 if is_short else 40
    )
    if drafted != plain:
        return Outcome(name, "failed", "A reply with drafts differs from the one without.", figures)
    return Outcome(name, "passed", figures=figures | {"rounds_saved": saved})


def read_recorded() -> dict[str, Any]:
    """The file says what made it."""
    recorded: dict[str, Any] = json.loads((files(__package__) / "drafters.json").read_text())
    return recorded
