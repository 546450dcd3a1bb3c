"""Fitting a trace to a machine: shorter texts, a shorter time, and fewer conversations."""

import argparse
import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec import Struct

from tf_actor.actors.simulator.traffic import Conversation, Turn
from tf_actor.cli.bench.trace.mixed import mixed_load
from tf_actor.cli.bench.trace.options import MIXED
from tf_actor.cli.bench.trace.reading import read_traces
from tf_actor.protocol.errors import OperatorError

MAX_PROMPT_TOKENS, MAX_OUTPUT_TOKENS = 100_000_000, 2_000_000
"""One replay has at most so many in all."""
MAX_FACTOR = 1e6
_LONGEST_PROMPT_SHARE = 0.25
"""The longest prompt alone may take this share of the duration."""
_LEAST_WINDOW_SECONDS = 60.0
"""A trace that arrives in one burst is given this long to be served."""


@dataclass(frozen=True)
class Pace:
    """How fast a machine serves one request alone. It only has to be near enough to choose a scale."""

    per_token: float
    per_token_squared: float
    per_output_token: float

    @classmethod
    def through(cls, short: tuple[int, float], long: tuple[int, float], per_output_token: float) -> "Pace":
        """Each pair is a prompt's tokens and its seconds."""
        short_each, long_each = short[1] / short[0], long[1] / long[0]
        slope = (long_each - short_each) / max(1, long[0] - short[0])
        slope = min(max(0.0, slope), long_each / long[0])
        return cls(long_each - slope * long[0], slope, per_output_token)

    def prefill(self, tokens: float) -> float:
        return tokens * (self.per_token + tokens * self.per_token_squared)

    def seconds(self, turn: Turn, reused: int) -> float:
        decoding = turn.output_tokens * self.per_output_token
        return self.prefill(turn.prompt_tokens) - self.prefill(reused) + decoding


class Scaling(Struct):
    """What was done to the trace, and what is left of it."""

    trace: list[str]
    seed: int
    length_scale: float
    time_scale: float
    conversations: int
    conversations_in_trace: int
    turns: int
    prompt_tokens: int
    longest_prompt_tokens: int
    output_tokens: int
    reusable_share: float
    """A cache that forgot nothing and had no block size would supply this share of the prompt tokens."""


class _Seen:
    """The positions of the text that prompts have had so far."""

    def __init__(self) -> None:
        self._edges: list[int] = []
        """Starts and stops of what has been seen alternate, in ascending order."""

    def add(self, turn: Turn) -> int:
        """Return how many tokens at the start of its prompt had been seen."""
        edges, reused = self._edges, 0
        for passage in turn.passages:
            index = bisect_right(edges, passage.start)
            known = min(edges[index], passage.stop) - passage.start if index % 2 else 0
            reused += known
            if known < len(passage):
                break
        for passage in turn.passages:
            low, high = bisect_left(edges, passage.start), bisect_right(edges, passage.stop)
            edges[low:high] = [passage.start] * (1 - low % 2) + [passage.stop] * (1 - high % 2)
        return min(reused, turn.prompt_tokens - 1)  # The last token is always computed.


def load(args: argparse.Namespace) -> list[Conversation]:
    return mixed_load(args.seed) if args.trace == [MIXED] else read_traces(args.trace)


def needs_pace(args: argparse.Namespace) -> bool:
    """The built-in load is the same on every machine, so that its runs can be compared."""
    return args.trace != [MIXED] and not (args.length_scale and args.conversations)


def fit(
    trace: Sequence[Conversation], args: argparse.Namespace, context: int, pace: Pace | None
) -> tuple[list[Conversation], Scaling]:
    """Apply the scales that were given, and choose the others. Without a pace, only the context decides."""
    if max(args.length_scale or 1, args.time_scale or 1) > MAX_FACTOR:
        raise OperatorError(f"--length-scale and --time-scale are at most {MAX_FACTOR:,.0f}.")
    span = max(map(_span, trace))
    fitted_time = 1.0 if args.trace == [MIXED] else _rounded(args.duration / max(span, args.duration))
    time_scale = args.time_scale or fitted_time
    length_scale = args.length_scale or _length_scale(trace, context, pace, args.duration)

    shuffled = random.Random(args.seed).sample(trace, len(trace))
    scaled: Iterable[Conversation] = (
        _scaled(each, length_scale, time_scale) for each in shuffled[: args.conversations]
    )
    if pace and not args.conversations:
        window = _window(trace, span * time_scale, args.duration)
        scaled = _as_many_as_fit(scaled, pace, args.load * window)
    kept = sorted(scaled, key=lambda each: each.turns[0].wait)

    turns = [turn for each in kept for turn in each.turns]
    prompts, outputs = [turn.prompt_tokens for turn in turns], sum(turn.output_tokens for turn in turns)
    _check_size(max(turn.tokens for turn in turns), context, sum(prompts), outputs)
    return kept, Scaling(
        trace=[name.encode(errors="replace").decode() for name in args.trace],
        seed=args.seed,
        length_scale=length_scale,
        time_scale=time_scale,
        conversations=len(kept),
        conversations_in_trace=len(trace),
        turns=len(turns),
        prompt_tokens=sum(prompts),
        longest_prompt_tokens=max(prompts),
        output_tokens=outputs,
        reusable_share=sum(map(_Seen().add, turns)) / sum(prompts),
    )


def _check_size(longest: int, context: int, prompt_tokens: int, output_tokens: int) -> None:
    if longest > context:
        raise OperatorError(
            f"The longest turn has {longest:,} tokens, and the context has room for {context:,}. "
            "Lower --length-scale."
        )
    if prompt_tokens > MAX_PROMPT_TOKENS or output_tokens > MAX_OUTPUT_TOKENS:
        raise OperatorError(
            f"This replay has {prompt_tokens:,} prompt tokens and {output_tokens:,} of output, and the limits "
            f"are {MAX_PROMPT_TOKENS:,} and {MAX_OUTPUT_TOKENS:,}. Lower --conversations or --length-scale."
        )


def _span(conversation: Conversation) -> float:
    """Return when its last turn would be sent, if replies took no time."""
    times: list[float] = []
    for turn in conversation.turns:
        times.append(turn.wait + max((times[index] for index in turn.after), default=0.0))
    return max(times)


def _window(trace: Sequence[Conversation], span: float, duration: float) -> float:
    """Return the time over which the work arrives. Callers who wait for replies spread theirs out themselves."""
    if any(turn.after for each in trace for turn in each.turns):
        return max(span, duration)
    return max(span, min(duration, _LEAST_WINDOW_SECONDS))


def _rounded(scale: float) -> float:
    """Round down to two digits, so that the flags in the report repeat the run."""
    exponent = math.floor(math.log10(max(scale, 1 / MAX_FACTOR**2))) - 1
    return float(f"{max(1, math.floor(scale / 10**exponent + 1e-9))}e{exponent}")


def _length_scale(trace: Sequence[Conversation], context: int, pace: Pace | None, duration: float) -> float:
    turns = [turn for each in trace for turn in each.turns]
    longest = max(turns, key=lambda turn: turn.tokens)
    scale = _rounded(min(1.0, context / longest.tokens))

    def is_too_large() -> bool:
        if pace and pace.prefill(longest.prompt_tokens * scale) > _LONGEST_PROMPT_SHARE * duration:
            return True
        near = (turn for turn in turns if turn.tokens * scale + len(turn.passages) + 2 > context)
        return any(_shortened(turn, scale).tokens > context for turn in near)  # Rounding may add tokens.

    while longest.tokens * scale > 1 and is_too_large():
        scale = _rounded(scale * 0.95)
    return scale


def _scaled(conversation: Conversation, length_scale: float, time_scale: float) -> Conversation:
    turns = [
        replace(_shortened(turn, length_scale), wait=turn.wait * time_scale) for turn in conversation.turns
    ]
    return replace(conversation, turns=turns)


def _shortened(turn: Turn, scale: float) -> Turn:
    """The whole text is scaled, so prompts share what they shared. A reply that had a gap keeps one."""
    passages = [range(round(each.start * scale), round(each.stop * scale)) for each in turn.passages]
    last = passages[-1].start
    return replace(
        turn,
        passages=tuple(filter(None, passages)) or (range(last, last + 1),),
        output_tokens=max(min(2, turn.output_tokens), round(turn.output_tokens * scale)),
    )


def _as_many_as_fit(
    conversations: Iterable[Conversation], pace: Pace, seconds: float
) -> Iterator[Conversation]:
    """Stop at the first that does not fit, since going on to smaller ones would favour them. One always fits."""
    seen, prompt_tokens, output_tokens = _Seen(), 0, 0
    for index, conversation in enumerate(conversations):
        for turn in conversation.turns:
            seconds -= pace.seconds(turn, seen.add(turn))
            prompt_tokens += turn.prompt_tokens
            output_tokens += turn.output_tokens
        if index and (seconds < 0 or prompt_tokens > MAX_PROMPT_TOKENS or output_tokens > MAX_OUTPUT_TOKENS):
            return
        yield conversation
