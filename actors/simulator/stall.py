"""The scenario of `tf-actor bench stall`, on a described machine."""

from msgspec import Struct

from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.timing import Description
from tf_actor.actors.simulator.world import Client, World, make_generation
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.spec import MAX_CONTEXT
from tf_actor.protocol.messages.to_admin import DraftStats
from tf_actor.protocol.messages.to_coordinator import Cancel
from tf_actor.protocol.messages.to_gateway import Refused
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.protocol.settings import SchedulerSettings

_SHORT_TOKENS = 32
_LONG_AT, _SHORT_AT = 5.0, 7.0
_JITTER = 0.03
_REPLY_SECONDS = 0.0003
_CANCELS = 5
_MAX_ROUNDS, _MAX_LAYERS = 200_000, 200


class Outcome(Struct, frozen=True):
    policy: str
    longest_gap_ms: float
    tokens_per_s: float
    """This is one stream's rate before the long prompt."""
    learned_drafts: int
    rate_kept: float
    short_wait_ms: float
    long_s: float
    long_alone_s: float
    cancel_ms: float
    """This is the longest of a few cancels, spread over the pass."""


class _Scene:
    def __init__(self, described: Description, settings: SchedulerSettings, streams: int, seed: int) -> None:
        stream_tokens = int(20 * (described.prompt_seconds + _SHORT_AT) * described.decode_tokens_per_s)
        context = max(described.prompt_tokens, stream_tokens) + 2 * _SHORT_TOKENS
        pages = pages_for(settings.kv_cache_tokens or (streams + 2) * (context + PAGE_TOKENS))
        stream_tokens = min(stream_tokens, pages * PAGE_TOKENS - _SHORT_TOKENS)
        machine = Machine(described.layers, pages, min(context, pages * PAGE_TOKENS))
        machine, drafter = described.with_drafter(settings, machine)
        self.world = World(settings, machine, described.timing(_JITTER), seed=seed, drafter=drafter)
        self.world.reply_delay = lambda: _REPLY_SECONDS
        self.streams = [
            self.send(0.0, f"stream {index}", _SHORT_TOKENS, stream_tokens) for index in range(streams)
        ]
        self.long = self.send(_LONG_AT, "long", described.prompt_tokens)

    def send(self, time: float, name: str, prompt_tokens: int, max_tokens: int = 1) -> Client:
        generation = make_generation(name, [0] * prompt_tokens, max_tokens, caller=name, salt=name.encode())
        return self.world.submit(time, generation)

    def tokens_per_s(self, start: float, end: float) -> float:
        return sum(start < time <= end for stream in self.streams for time in stream.arrivals) / (end - start)


def simulate_stall(described: Description, settings: SchedulerSettings, streams: int, seed: int) -> Outcome:
    if streams > settings.streams:
        raise OperatorError(f"--parallel {settings.streams} is too few for {streams} streams.")
    if described.prompt_tokens > MAX_CONTEXT or described.layers > _MAX_LAYERS:
        raise OperatorError(f"At most {MAX_CONTEXT:,} tokens and {_MAX_LAYERS} layers can be simulated.")
    if (described.prompt_seconds + _SHORT_AT) * described.decode_tokens_per_s > _MAX_ROUNDS:
        raise OperatorError(
            f"The prompt lasts more than {_MAX_ROUNDS:,} decode rounds, too many to simulate."
        )
    alone = _Scene(described, settings, 0, seed)
    alone.world.run()

    scene = _Scene(described, settings, streams, seed)
    short, long = scene.send(_SHORT_AT, "short", _SHORT_TOKENS), scene.long
    scene.world.run(
        until=lambda: short.ending and all(_heard_after(each, long.ended_at) for each in scene.streams)
    )
    for name, client in scene.world.clients.items():
        if isinstance(client.ending, Refused):
            raise OperatorError(
                f"With these settings, the request {name!r} is refused. {client.ending.message}"
            )
    undisturbed = scene.tokens_per_s(_LONG_AT / 2, _LONG_AT)
    learned = scene.world.scheduler.stats().drafters.get("learned", DraftStats())
    long_s = long.ended_at - _LONG_AT
    moments = [_LONG_AT + long_s * (index + 0.5) / _CANCELS for index in range(_CANCELS)]
    return Outcome(
        policy=settings.chosen_policy,
        longest_gap_ms=1000 * max((gap for stream in scene.streams for gap in stream.gaps), default=0),
        tokens_per_s=undisturbed / streams,
        learned_drafts=learned.drafts,
        rate_kept=scene.tokens_per_s(_LONG_AT, long.ended_at) / undisturbed if undisturbed else 0.0,
        short_wait_ms=1000 * (short.ended_at - _SHORT_AT),
        long_s=long_s,
        long_alone_s=alone.long.ended_at - _LONG_AT,
        cancel_ms=1000 * max(_cancel_delay(_Scene(described, settings, streams, seed), at) for at in moments),
    )


def _heard_after(stream: Client, time: float) -> bool:
    return bool(stream.ending or (stream.arrivals and stream.arrivals[-1] > time))


def _cancel_delay(scene: _Scene, time: float) -> float:
    scene.world.at(time, Cancel("long"))
    scene.world.run(until=lambda: scene.long.ending)
    return max(0.0, scene.long.worked_until - time)
