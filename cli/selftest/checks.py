"""A stage whose cases are shared out among crews. A crew is a process, or one for each rank."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from tf_actor.cli.selftest.child import Child, Ended, running_module
from tf_actor.cli.selftest.stage import Stage
from tf_actor.protocol.system.concurrency import all_of
from tf_actor.protocol.system.network import link_environment
from tf_actor.workers.selftest.messages import CANNOT_MEET, Outcome, Setup

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Checks(Stage):
    setup: Setup
    cases: Sequence[str]
    crews: int

    async def run(self) -> list[Outcome]:
        progress = _Progress(self, time.monotonic() + self.limit_seconds)
        await all_of(*(progress.keep_a_crew_busy() for _ in range(self.crews)))
        unstarted = f"{self.out_of_time} This case was not started."
        return [progress.outcomes.get(case, Outcome(case, "failed", unstarted)) for case in self.cases]


class _Progress:
    def __init__(self, stage: Checks, deadline: float) -> None:
        self._stage, self._deadline = stage, deadline
        self._waiting = deque(stage.cases)
        self.outcomes: dict[str, Outcome] = {}

    async def keep_a_crew_busy(self) -> None:
        """One that ends is replaced."""
        while self._has_work():
            async with _running_crew(self._stage.setup) as crew:
                while self._has_work() and await self._run_case(crew, self._waiting.popleft()):
                    pass

    def _has_work(self) -> bool:
        return bool(self._waiting) and time.monotonic() < self._deadline

    async def _run_case(self, crew: list[Child], case: str) -> bool:
        """Returns whether the crew can go on."""
        start, is_fit = time.monotonic(), False
        try:
            outcome, is_fit = await asyncio.wait_for(_ask(crew, case), self._deadline - start), True
        except Ended as ending:
            outcome = Outcome(case, "failed", str(ending))
            if ending.code == CANNOT_MEET:  # every other case would wait as long, to say the same
                self.outcomes |= {other: replace(outcome, case=other) for other in self._waiting}
                self._waiting.clear()
        except TimeoutError:
            stacks = await asyncio.gather(*(child.stack() for child in crew))
            outcome = Outcome(case, "failed", "\n".join([self._stage.out_of_time, *stacks]))
        self.outcomes[case] = replace(outcome, seconds=time.monotonic() - start)
        return is_fit


async def _ask(crew: list[Child], case: str) -> Outcome:
    """The ranks agree on the outcome. The first that ends is the likeliest to have ended the others."""
    for child in crew:
        child.write_line(case)
    answers = [asyncio.ensure_future(child.read_line()) for child in crew]
    await all_of(*answers)
    return msgspec.json.decode(answers[0].result(), type=Outcome)


@asynccontextmanager
async def _running_crew(setup: Setup) -> AsyncIterator[list[Child]]:
    async with AsyncExitStack() as stack:
        setups, environment = [setup], {}
        if setup.ranks > 1:
            folder = stack.enter_context(TemporaryDirectory(prefix="tf-actor-store-"))
            setups = [replace(setup, rank=rank, store=f"{folder}/store") for rank in range(setup.ranks)]
            environment = link_environment(_LOOPBACK)
        yield [await _start(stack, each, environment) for each in setups]


async def _start(stack: AsyncExitStack, setup: Setup, environment: dict[str, str]) -> Child:
    name = f"Rank {setup.rank}" if setup.ranks > 1 else "The process"
    arguments = "tf_actor.workers.selftest", msgspec.json.encode(setup).decode()
    return await stack.enter_async_context(running_module(name, arguments, environment))
