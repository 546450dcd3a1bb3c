"""The traffic of `bench stall`: live streams, long prompts that disturb them, and a hang-up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tf_actor.cli.bench.output import duration
from tf_actor.cli.bench.prompts import STEADY, Prompts
from tf_actor.cli.bench.timeline import Span, Stream, back_at_pace, gap_allowance, total_rate
from tf_actor.cli.client import Client, Reply, Request, clock, together
from tf_actor.protocol.errors import OperatorError

SHORT_PROMPT_TOKENS = 32
STREAM_TOKENS_IF_CONTEXT_UNKNOWN = 4000
RECOVERY_PATIENCE_S = 5.0
"""How long to wait for the streams beyond the time that the whole pass would have taken."""


@dataclass(frozen=True)
class Settings:
    streams: int
    stream_tokens: int | None
    prompt_tokens: int
    long_prompts: int
    short_delay_s: float
    settle_s: float


@dataclass(frozen=True)
class Trace:
    """One pass under live streams. A prompt's span runs from sending it to its first token."""

    streams: list[Stream]
    undisturbed: Span
    long_prompts: list[Span]
    prompt_tokens: int
    short_prompt: Span | None
    """It is None if the pass was over before the short prompt was due."""

    @property
    def long_pass(self) -> Span:
        return _covering(self.long_prompts)


@dataclass(frozen=True)
class Recovery:
    delay_s: float
    resolution_s: float


@dataclass(frozen=True)
class NotMeasured:
    reason: str


@dataclass(frozen=True)
class _LiveStreams:
    replies: list[Reply]
    undisturbed: Span

    @property
    def times(self) -> list[Stream]:
        return [reply.token_times for reply in self.replies]


@dataclass(frozen=True)
class Scenario:
    client: Client
    prompts: Prompts
    settings: Settings

    async def pass_alone(self) -> float:
        replies = await together(map(self.client.complete_cold, self._long_requests()))
        return _covering([_wait_of(reply) for reply in replies]).length

    async def pass_under_streams(self) -> Trace:
        requests = self._long_requests()  # written first: a pause in this process would read as a gap
        async with self._live_streams() as live, asyncio.TaskGroup() as group:
            long_pass = group.create_task(together(map(self.client.complete_cold, requests)))
            await asyncio.wait([long_pass], timeout=self.settings.short_delay_s)
            short_prompt = None
            if not long_pass.done():
                request = self.prompts.request(SHORT_PROMPT_TOKENS, 1, "short")
                short_prompt = _wait_of(await self.client.complete_cold(request))
            replies = await long_pass
            # Closes the gaps that span the end of the pass, and shows the streams after it.
            await _tokens_after(live.replies, clock() + self.settings.settle_s / 2)
        waits = [_wait_of(reply) for reply in replies]
        return Trace(live.times, live.undisturbed, waits, replies[0].prompt_tokens, short_prompt)

    async def hang_up(self, earlier: Trace) -> Recovery | NotMeasured:
        """Repeat the `earlier` pass, hang up halfway through it and watch the streams recover."""
        requests = self._long_requests()
        halfway_s = min(span.length for span in earlier.long_prompts) / 2
        async with self._live_streams() as live, asyncio.TaskGroup() as group:
            sent_at = clock()
            long_prompts = [group.create_task(self.client.complete_cold(request)) for request in requests]
            await asyncio.sleep(halfway_s)
            disturbed = Span(sent_at, clock())
            were_running = [task.cancel() for task in long_prompts]
            if not all(were_running):
                return NotMeasured("the long prompt was answered before the hang-up")
            patience_s = earlier.long_pass.length + self.settings.settle_s + RECOVERY_PATIENCE_S
            return await self._watch_recovery(live, disturbed, patience_s)

    async def _watch_recovery(
        self, live: _LiveStreams, disturbed: Span, patience_s: float
    ) -> Recovery | NotMeasured:
        allowance = gap_allowance(live.times, live.undisturbed, disturbed)
        if allowance is None:
            return NotMeasured("the long prompt hardly slowed the streams, so they cannot show its end")
        hung_up_at = recovered_at = disturbed.end
        while clock() < hung_up_at + patience_s:
            await _tokens_after(live.replies, recovered_at + self.settings.settle_s)
            recovered_at = max(back_at_pace(stream, hung_up_at, allowance) for stream in live.times)
            if min(stream[-1] for stream in live.times) > recovered_at + self.settings.settle_s:
                usual_gap = len(live.replies) / total_rate(live.times, live.undisturbed)
                return Recovery(recovered_at - hung_up_at, usual_gap)
        return NotMeasured(f"the streams were still slow {duration(clock() - hung_up_at)} after the hang-up")

    def _long_requests(self) -> list[Request]:
        return [
            self.prompts.request(self.settings.prompt_tokens, 1, f"long-{index}")
            for index in range(self.settings.long_prompts)
        ]

    @asynccontextmanager
    async def _live_streams(self) -> AsyncIterator[_LiveStreams]:
        """Start the streams and watch them undisturbed for a while. Leaving hangs them up."""
        replies = [Reply() for _ in range(self.settings.streams)]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._stream(index, reply)) for index, reply in enumerate(replies)]
            await _tokens_after(replies, clock())
            all_live_at = clock()
            await _tokens_after(replies, all_live_at + self.settings.settle_s)
            yield _LiveStreams(replies, Span(all_live_at, clock()))
            for task in tasks:
                task.cancel()

    async def _stream(self, index: int, reply: Reply) -> None:
        request = self.prompts.request(SHORT_PROMPT_TOKENS, self._stream_tokens(), f"stream-{index}")
        await self.client.complete_cold(request | STEADY, reply)
        raise OperatorError(
            f"A live stream of {self.client.url} ended after {reply.completion_tokens:,} tokens, before "
            "the pass did, so its gaps would prove nothing. Raise --stream-tokens or the server's "
            "context, or lower --prompt-tokens. The server must honour ignore_eos and run all the "
            "streams at once."
        )

    def _stream_tokens(self) -> int:
        if self.settings.stream_tokens:
            return self.settings.stream_tokens
        if self.client.context_length is None:
            return STREAM_TOKENS_IF_CONTEXT_UNKNOWN
        return self.client.context_length - 2 * SHORT_PROMPT_TOKENS  # the prompt's size is an estimate


async def _tokens_after(replies: list[Reply], moment: float) -> None:
    await asyncio.sleep(max(0.0, moment - clock()))  # cheaper than waking for every token until then
    for reply in replies:
        await reply.token_after(moment)


def _wait_of(reply: Reply) -> Span:
    return Span(reply.sent_at, reply.token_times[0])


def _covering(spans: list[Span]) -> Span:
    return Span(min(span.start for span in spans), max(span.end for span in spans))
