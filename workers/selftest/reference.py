"""Our logprobs beside those of code that shares nothing with ours.

How far rounding may move a logprob depends on the model, the prompt and the position. So the bound is measured:
the reference runs a second time in bfloat16, and we may stray from its float32 by a multiple of what that does.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import Tensor

from tf_actor.protocol.messages.generation import SampledToken
from tf_actor.protocol.messages.to_worker import Load
from tf_actor.workers.exactness.intercepting import Arguments, intercepting
from tf_actor.workers.kernels.deepseek import Rounding
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.choices import Choices, Following

_MARGINS = {torch.bfloat16: 3.0, torch.float32: 1 / 4}
"""The type of our activations decides that multiple. Beside float32 only the cache rounds, with three more bits."""
UNROUNDED_BOUND = 1e-3
"""This bounds the error of a model whose cache is float32 too."""

CacheScales = Callable[[int, str], float]
"""It gives the scale of a layer's keys (`k`) or values (`v`)."""
Reply = Mapping[int, SampledToken]
"""The keys are the positions of the rows that drew the tokens."""


@dataclass(frozen=True)
class Logprob:
    position: int
    token: int
    ours: float
    reference: float

    @property
    def error(self) -> float:
        return abs(self.ours - self.reference)


@dataclass(frozen=True)
class Comparison:
    logprobs: list[Logprob]
    bound: float
    wrong_choice: str | None = None

    @property
    def largest_error(self) -> float:
        return max(each.error for each in self.logprobs)

    @property
    def problem(self) -> str | None:
        wrong_logprobs = (
            f"After position {each.position}, the logprob of token {each.token} is {each.ours:.5f} instead of "
            f"{each.reference:.5f}. Rounding explains {self.bound:.5f}."
            for each in self.logprobs
            if not each.error <= self.bound  # which NaN fails too
        )
        return self.wrong_choice or next(wrong_logprobs, None)


class Reference:
    """A checkpoint as transformers runs it, with our choices of experts if they are given."""

    def __init__(
        self,
        folder: Path,
        choices: Choices | None = None,
        cache_scales: CacheScales | None = None,
        **image_inputs: Tensor,
    ) -> None:
        """With `cache_scales` it rounds its keys and values to FP8."""
        self._folder, self._choices, self._image_inputs = folder, choices or {}, image_inputs
        self._cache_scales = cache_scales

    def compare(self, tokens: Sequence[int], reply: Reply, dtype: torch.dtype) -> Comparison:
        """`dtype` is that of our activations."""
        exact, choosing = self._run(tokens, reply, torch.float32)
        rough, rough_choosing = self._run(tokens, reply, torch.bfloat16)
        logprobs, margin = _pair_up(reply, exact), _MARGINS[dtype]
        noise = max(abs(rough[each.position][each.token].item() - each.reference) for each in logprobs)
        return Comparison(logprobs, margin * noise, _wrong_choice(choosing, rough_choosing, margin))

    def compare_within(self, tokens: Sequence[int], reply: Reply, bound: float) -> Comparison:
        """This serves a model that is too large to run twice, or whose choices the reference cannot follow."""
        return Comparison(_pair_up(reply, self._run(tokens, reply, torch.float32)[0]), bound)

    @torch.no_grad()
    def _run(
        self, tokens: Sequence[int], reply: Reply, dtype: torch.dtype
    ) -> tuple[dict[int, Tensor], Following]:
        """Return every token's logprob by position, and how the experts scored."""
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        loader = AutoModelForImageTextToText if self._image_inputs else AutoModelForCausalLM
        first = min(reply)
        model = loader.from_pretrained(self._folder, dtype=dtype)
        inputs = {"logits_to_keep": len(tokens) - first, **self._image_inputs}
        inputs["use_cache"] = self._cache_scales is not None
        with Following(self._choices) as following, _rounding_cache(self._cache_scales):
            logits = model(torch.tensor([tokens]), **inputs).logits[0]
        return dict(enumerate(logits.float().log_softmax(-1), first)), following


def precision_of(runner: Runner) -> torch.dtype:
    """The activations that a CPU rounds to bytes for int4 stray about as far as bfloat16 does."""
    return torch.bfloat16 if runner.load.quantization == "int4" else runner.kernels.activation_dtype


def cache_scales(load: Load) -> CacheScales | None:
    if load.kv_cache_dtype != "fp8":
        return None
    stored = load_file(Path(load.folder, "model.safetensors"))
    return lambda layer, side: float(
        stored.get(f"model.layers.{layer}.self_attn.{side}_proj.{side}_scale", 1)
    )


@contextmanager
def _rounding_cache(scales: CacheScales | None) -> Iterator[None]:
    from transformers import DynamicCache

    def rounded(values: Tensor, layer: int, side: str) -> Tensor:
        assert scales
        codes = (values.float() / scales(layer, side)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() * scales(layer, side)).to(values.dtype)

    def round_and_update(
        cache: Any, keys: Tensor, values: Tensor, layer: int, *others: Any, **named: Any
    ) -> Any:
        return update(cache, rounded(keys, layer, "k"), rounded(values, layer, "v"), layer, *others, **named)

    update = DynamicCache.update
    with mock.patch.object(DynamicCache, "update", round_and_update if scales else update):
        yield


def _pair_up(reply: Reply, reference: Mapping[int, Tensor]) -> list[Logprob]:
    """Every logprob that we reported. Our alternatives must not have missed the reference's likeliest token."""
    logprobs = []
    for position, sampled in sorted(reply.items()):
        row, reported = reference[position], ((sampled.token, sampled.logprob), *sampled.alternatives)
        logprobs += [Logprob(position, token, ours, row[token].item()) for token, ours in reported]
        if sampled.alternatives:
            best = int(row.argmax())
            ours = dict(reported).get(best, min(ours for _, ours in sampled.alternatives))
            logprobs.append(Logprob(position, best, ours, row[best].item()))
    return logprobs


def _wrong_choice(exact: Following, rough: Following, margin: float) -> str | None:
    """A tie is a gap between two scores that rounding could close."""
    for layer, shortfalls in exact.shortfalls.items():
        tie = margin * (rough.scores[layer] - exact.scores[layer]).abs().max().item()
        for (position,) in (shortfalls > tie).nonzero()[:1].tolist():
            return (
                f"In layer {layer}, position {position} took an expert that scores {shortfalls[position]:.5f} "
                f"below the reference's. Rounding explains {tie:.5f}."
            )
    return None


def read_recorded() -> dict[str, Any]:
    """The file says what made it."""
    recorded: dict[str, Any] = json.loads((files(__package__) / "deepseek_v41.json").read_text())
    return recorded


def compare_with_recorded(format: str, reply: Reply) -> Comparison:
    """The reply must come from `without_rounding`."""
    recorded = enumerate(read_recorded()["unrounded"][format])
    return Comparison(
        [Logprob(at, reply[at].token, reply[at].logprob, value) for at, value in recorded], UNROUNDED_BOUND
    )


@contextmanager
def without_rounding(kernels: Kernels) -> Iterator[None]:
    """A value on the edge of a 4-bit step may fall either way, and all that follows it would then differ."""

    def intercept(_: str, arguments: Arguments, proceed: Callable[[Arguments], Any]) -> Any:
        return proceed({name: _unrounded(value) for name, value in arguments.items()})

    with intercepting(kernels, intercept):
        yield


def _unrounded(value: Any) -> Any:
    if isinstance(value, Rounding):
        return Rounding.NONE
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: _unrounded(getattr(value, each.name)) for each in fields(value)})
    return type(value)(map(_unrounded, value)) if type(value) in (tuple, list) else value
