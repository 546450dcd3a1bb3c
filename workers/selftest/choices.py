"""Making a reference take the experts that we took.

Where two experts score almost the same, rounding decides between them, and the row's result then changes by
far more than any rounding. No bound on logprobs tells that from a fault. So the reference follows our choices,
and each choice is judged by itself, against the reference's own scores.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tf_actor.protocol.messages.to_worker import Task
from tf_actor.workers.exactness.intercepting import Arguments, intercepting, wrapping
from tf_actor.workers.kernels.interface import Routing
from tf_actor.workers.runner import Runner

Choices = dict[int, dict[int, list[int]]]
"""A slot's experts, by layer and position."""


@contextmanager
def noting_choices(runner: Runner, slot: int) -> Iterator[Choices]:
    """Nothing is replayed meanwhile."""
    choices: Choices = defaultdict(dict)
    rows: list[tuple[int, int]] = []
    layer = 0

    def launch(plain: Callable[..., Any], task: Task, *others: object) -> Any:
        rows[:] = [(each.slot, each.start + offset) for each in task.groups for offset in range(each.count)]
        return plain(task, *others)

    def run_layer(plain: Callable[..., None], index: int, *others: object) -> None:
        nonlocal layer
        layer = index
        plain(index, *others)

    def note(by_position: dict[int, list[int]], routing: Routing) -> None:
        chosen = zip(rows, _experts_of(routing), strict=False)  # padding comes last
        by_position |= {position: experts for (owner, position), experts in chosen if owner == slot}

    def intercept(_: str, arguments: Arguments, proceed: Callable[[Arguments], Any]) -> Any:
        if isinstance(result := proceed(arguments), Routing):
            by_position = choices[layer]
            runner.kernels.call(lambda: note(by_position, result))
        return result

    replays, runner.replays = runner.replays, False
    try:
        with (
            wrapping(runner, "launch", launch),
            wrapping(runner.model, "run_layer", run_layer),
            intercepting(runner.kernels, intercept),
        ):
            yield choices
    finally:
        runner.replays = replays


def _experts_of(routing: Routing) -> list[list[int]]:
    blocks = routing.blocks.tolist()
    owners = {pair: expert for first, count, expert in blocks for pair in range(first, first + count)}
    return [[owners[pair] for pair in pairs if pair in owners] for pairs in routing.places.tolist()]


class Following(TorchFunctionMode):
    """Within it, each `torch.topk` gives our choices in the next layer that has experts."""

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self._layers = iter(sorted(choices.items()))
        self.scores: dict[int, Tensor] = {}
        """Each layer's are [positions, experts]."""
        self.shortfalls: dict[int, Tensor] = {}
        """For each layer, this is how far our experts at each position score below the reference's own, at worst."""

    def __torch_function__(
        self,
        function: Any,
        _types: Any,
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        own = function(*arguments, **keywords or {})
        if function is not torch.topk or not (following := next(self._layers, None)):
            return own
        (layer, by_position), scores = following, arguments[0]
        chosen = torch.tensor([by_position[position] for position in range(len(scores))])
        ours = scores.gather(1, chosen)
        self.scores[layer] = scores.float()
        self.shortfalls[layer] = (own.values - ours.sort(descending=True).values).amax(1)
        return torch.return_types.topk((ours, chosen))
