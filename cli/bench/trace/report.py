"""The figures of a replay, and their tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from msgspec import Struct

from tf_actor.actors.simulator.traffic import Served
from tf_actor.cli.bench.output import duration, print_lines, print_table
from tf_actor.cli.bench.timeline import percentile
from tf_actor.cli.bench.trace.mixed import DOCUMENTS
from tf_actor.cli.bench.trace.scaling import Scaling

_CALLERS_SHOWN = 12


class Spread(Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Figures(Struct):
    """Refused turns count in no other figure. A figure is None if nothing gave it a value."""

    turns: int
    refused: int
    prompt_tokens: int
    output_tokens: int
    cached_share: float | None
    first_token_s: Spread | None
    gap_s: Spread | None
    turn_s: Spread | None
    turn_cached_share: Spread | None


class Run(Struct):
    label: str
    headline: dict[str, float]
    all: Figures
    kinds: dict[str, Figures]
    callers: dict[str, Figures]


_HEADLINES = {
    "total_s": "Total time",
    "worst_turn_s": "Worst turn",
    "longest_gap_s": "Longest gap",
    "documents_first_token_s": "Documents' first token, mean",
}


def summarise(label: str, served: Sequence[Served]) -> Run:
    overall = _figures(served)
    kinds = _figures_by(served, lambda turn: turn.conversation.kind)
    headline = {"total_s": max(turn.ended_at for turn in served) - min(turn.sent_at for turn in served)}
    if overall.turn_s:
        headline["worst_turn_s"] = overall.turn_s.max
    if overall.gap_s:
        headline["longest_gap_s"] = overall.gap_s.max
    if DOCUMENTS in kinds and (waits := kinds[DOCUMENTS].first_token_s):
        headline["documents_first_token_s"] = waits.mean
    return Run(label, headline, overall, kinds, _figures_by(served, lambda turn: turn.conversation.caller))


def ratios(server: Run, peer: Run) -> dict[str, float]:
    """Each is the peer's time over the server's. A run that refused turns did less work, and gives none."""
    if server.all.refused or peer.all.refused:
        return {}
    return {
        name: peer.headline[name] / value
        for name, value in server.headline.items()
        if value and name in peer.headline
    }


def _figures_by(served: Sequence[Served], name_of: Callable[[Served], str]) -> dict[str, Figures]:
    groups = defaultdict(list)
    for turn in served:
        groups[name_of(turn)].append(turn)
    return {name: _figures(groups[name]) for name in sorted(groups)}


def _figures(served: Sequence[Served]) -> Figures:
    answered = [turn for turn in served if turn.arrivals]
    prompt_tokens = sum(turn.prompt_tokens for turn in answered)
    # Some servers mention their cache only when it was hit.
    knows_cache = any(turn.cached_tokens is not None for turn in answered)
    hits = [(turn.cached_tokens or 0, turn.prompt_tokens) for turn in answered if knows_cache]
    return Figures(
        turns=len(answered),
        refused=len(served) - len(answered),
        prompt_tokens=prompt_tokens,
        output_tokens=sum(turn.output_tokens for turn in answered),
        cached_share=sum(cached for cached, _ in hits) / prompt_tokens if hits else None,
        first_token_s=_spread([turn.arrivals[0] - turn.sent_at for turn in answered]),
        gap_s=_spread([later - earlier for turn in answered for earlier, later in pairwise(turn.arrivals)]),
        turn_s=_spread([turn.ended_at - turn.sent_at for turn in answered]),
        turn_cached_share=_spread([cached / tokens for cached, tokens in hits]),
    )


def _spread(values: list[float]) -> Spread | None:
    if not values:
        return None
    values.sort()
    return Spread(fmean(values), *(percentile(values, percent) for percent in (50, 90, 99, 100)))


def describe(scaling: Scaling) -> list[str]:
    return [
        f"Traffic: {scaling.conversations:,} of {scaling.conversations_in_trace:,} conversations, "
        f"{scaling.turns:,} turns, {scaling.output_tokens:,} output tokens and {scaling.prompt_tokens:,} prompt "
        f"tokens ({scaling.reusable_share:.0%} reusable, at most {scaling.longest_prompt_tokens:,} in one).",
        f"Scaling: --conversations {scaling.conversations} --length-scale {scaling.length_scale:g} "
        f"--time-scale {scaling.time_scale:g} --seed {scaling.seed}",
    ]


def print_report(scaling: Scaling, runs: Sequence[Run]) -> None:
    """A second run is the peer's."""
    for run in runs:
        print_table([run.label, "Mean", "p50", "p90", "p99", "Max"], _percentile_rows(run.all))
        print_table(_CALLER_HEADER, _caller_rows(run))
    rows = {
        name: [title, *(duration(run.headline[name]) if name in run.headline else "-" for run in runs)]
        for name, title in _HEADLINES.items()
        if any(name in run.headline for run in runs)
    }
    header = ["", *(run.label for run in runs)]
    if len(runs) == 2 and (leads := ratios(*runs)):
        header.append("peer / server")
        for name, row in rows.items():
            row.append(f"{leads[name]:.2f}x" if name in leads else "-")
    print_table(header, rows.values())
    print_lines(describe(scaling))
    if len(runs[0].callers) > _CALLERS_SHOWN:
        print_lines([f"The {_CALLERS_SHOWN} callers who waited longest are shown. --json has them all."])
    print_lines(
        f"{run.label} refused {run.all.refused:,} turn(s), which its figures leave out."
        for run in runs
        if run.all.refused
    )


def _share(value: float) -> str:
    return f"{value:.0%}"


def _cells(spread: Spread | None, *names: str, show: Callable[[float], str] = duration) -> list[str]:
    return [show(getattr(spread, name)) if spread else "-" for name in names]


def _percentile_rows(figures: Figures) -> list[list[str]]:
    names = Spread.__struct_fields__
    return [
        ["First token", *_cells(figures.first_token_s, *names)],
        ["Gap", *_cells(figures.gap_s, *names)],
        ["Whole turn", *_cells(figures.turn_s, *names)],
        ["Prompt cached", *_cells(figures.turn_cached_share, *names, show=_share)],
    ]


_CALLER_HEADER = ["Caller", "Turns", "First token p50", "max", "Gap p99", "max", "Turn p50", "max", "Cached"]


def _caller_rows(run: Run) -> Iterator[list[str]]:
    def longest_wait(name: str) -> float:
        waits = run.callers[name].first_token_s
        return waits.max if waits else float("inf")

    shown = sorted(sorted(run.callers, key=longest_wait)[-_CALLERS_SHOWN:])
    kinds = [(f"all {kind}", figures) for kind, figures in run.kinds.items() if len(run.kinds) > 1]
    for name, figures in [("all", run.all), *kinds, *((name, run.callers[name]) for name in shown)]:
        yield [
            name,
            f"{figures.turns:,}",
            *_cells(figures.first_token_s, "p50", "max"),
            *_cells(figures.gap_s, "p99", "max"),
            *_cells(figures.turn_s, "p50", "max"),
            "-" if figures.cached_share is None else _share(figures.cached_share),
        ]
