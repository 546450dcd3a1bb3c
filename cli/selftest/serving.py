"""Stages that start a real server on random weights, and measure it with `tf-actor bench`."""

import asyncio
import re
import signal
from abc import abstractmethod
from dataclasses import dataclass

import msgspec

from tf_actor.cli.bench.speed import SpeedReport, title_of
from tf_actor.cli.bench.stall_report import StallFigures, StallResult
from tf_actor.cli.selftest.child import Child, Ended, running_module
from tf_actor.cli.selftest.stage import Stage
from tf_actor.workers.selftest.messages import Outcome

_COMMAND = "tf_actor.cli"
_BANNER = re.compile(r"Serving .+ at (http://\S+)")


@dataclass(frozen=True)
class Workload:
    """The defaults are for a GPU."""

    model: str = "meta-llama/Llama-3.1-8B"
    device: str = "cuda"
    ranks: int = 1
    gap_ms: int = 50
    prefill_tokens: tuple[int, ...] = (2048, 8192)
    streams: tuple[int, ...] = (1, 16)
    decode_tokens: int = 128
    long_prompt_tokens: int = 128_000
    stream_tokens: int = 32_000
    """This is enough to outlast the long prompt."""
    settle_seconds: float = 2.0


@dataclass(frozen=True)
class _Serving(Stage):
    workload: Workload

    async def run(self) -> list[Outcome]:
        load = self.workload
        up = "up", "--model", load.model, "--load-format", "dummy", "--port", 0, "--device", load.device
        limits = "--tp", load.ranks, "--max-gap-ms", load.gap_ms, *self._room()
        async with running_module("The server", (_COMMAND, *up, *limits), stop_with=signal.SIGINT) as server:
            try:
                return self._judge(await asyncio.wait_for(self._measure(server), self.limit_seconds))
            except Ended as ending:
                problem = str(ending)
            except TimeoutError:
                problem = self.out_of_time
            log = "" if server.last_words in problem else f"\nThe server's log:\n{server.last_words}"
            return [Outcome(load.model, "failed", problem + log)]

    async def _measure(self, server: Child) -> bytes:
        while not (banner := _BANNER.match(await server.read_line())):
            pass
        arguments = _COMMAND, "bench", *self._benchmark(), "--url", banner[1], "--json"
        async with running_module("The benchmark", arguments) as benchmark:
            return await benchmark.read_to_end()

    @abstractmethod
    def _room(self) -> tuple[object, ...]: ...

    @abstractmethod
    def _benchmark(self) -> tuple[object, ...]: ...

    @abstractmethod
    def _judge(self, report: bytes) -> list[Outcome]: ...


class Speed(_Serving):
    """Speed is reported and not judged."""

    def _room(self) -> tuple[object, ...]:
        """The context is short, so that a smaller GPU can hold it."""
        load = self.workload
        return "--parallel", max(load.streams), "--max-model-len", 2 * max(load.prefill_tokens)

    def _benchmark(self) -> tuple[object, ...]:
        load = self.workload
        sizes = "--prefill-tokens", *load.prefill_tokens, "--streams", *load.streams
        return "speed", *sizes, "--decode-tokens", load.decode_tokens

    def _judge(self, report: bytes) -> list[Outcome]:
        return [
            Outcome(
                title := title_of(case.phase, case.size),
                "passed",
                f"{title}: {case.server.tokens_per_s:,.1f} tokens/s",
                msgspec.to_builtins(case.server),
            )
            for case in msgspec.json.decode(report, type=SpeedReport).cases
        ]


class Stall(_Serving):
    def _room(self) -> tuple[object, ...]:
        return ()

    def _benchmark(self) -> tuple[object, ...]:
        load = self.workload
        sizes = "--prompt-tokens", load.long_prompt_tokens, "--stream-tokens", load.stream_tokens
        return "stall", *sizes, "--settle", load.settle_seconds, "--skip-cancel"

    def _judge(self, report: bytes) -> list[Outcome]:
        [result] = msgspec.json.decode(report, type=dict[str, list[StallResult]])["servers"]
        return [judge_stall(result.figures, self.workload.gap_ms)]


def judge_stall(figures: StallFigures, gap_ms: int) -> Outcome:
    detail = (
        f"The longest gap was {figures.longest_gap_ms:,.1f} ms, and the bound is {gap_ms:,} ms. "
        f"The prompt took {figures.long_s:,.1f} s, and {figures.long_alone_s:,.1f} s alone."
    )
    case, is_kept = f"{figures.prompt_tokens:,} tokens", figures.longest_gap_ms <= gap_ms
    return Outcome(case, "passed" if is_kept else "failed", detail, msgspec.to_builtins(figures))
