"""The verdict of `tf-actor exact`, and its table."""

from msgspec import Struct

from tf_actor.cli.bench.output import print_lines, print_table
from tf_actor.cli.bench.timeline import Span
from tf_actor.cli.client import Reply


class CaseResult(Struct):
    name: str
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int
    """This is the count of the cached run."""
    differences: dict[str, str]
    """The first difference in each comparison that has one: "recording", "loaded", "cached" or "paused"."""


class Overlap(Struct):
    prefills: int
    cases_in_flight: int
    """Cases that were at the server at the same time as a long prompt."""
    cases_with_tokens: int
    """Cases that got a token before that long prompt got its own."""


class ExactReport(Struct, kw_only=True):
    ok: bool
    url: str
    model: str
    recorded_model: str | None
    identical: int
    different: int
    cache_hits: int
    load_tokens: int
    overlap: Overlap
    pauses: int | None
    """Streams paused so often in the last run. None means that this server had no such run."""
    skipped: list[str]
    cases: list[CaseResult]


def measure_overlap(replies: list[Reply], prefills: list[Span]) -> Overlap:
    def in_flight(reply: Reply) -> bool:
        return any(reply.sent_at < end and start < reply.token_times[-1] for start, end in prefills)

    def got_token(reply: Reply) -> bool:
        return any(start < moment < end for start, end in prefills for moment in reply.token_times)

    return Overlap(len(prefills), sum(map(in_flight, replies)), sum(map(got_token, replies)))


def print_report(report: ExactReport) -> None:
    rows = []
    for case in report.cases:
        outcomes = [f"{run}, {difference}" for run, difference in case.differences.items()] or ["identical"]
        counts = map(str, (case.prompt_tokens, case.generated_tokens, case.cached_tokens))
        rows.append([case.name, *counts, outcomes[0]])
        rows += [["", "", "", "", outcome] for outcome in outcomes[1:]]
    rows += [[name, "", "", "", "skipped: longer than the context"] for name in report.skipped]
    print_table(["case", "prompt", "reply", "cached", "result"], rows, figures=False)
    print_lines(_summary(report))


def _summary(report: ExactReport) -> list[str]:
    total, overlap = len(report.cases), report.overlap
    lines = [
        f"Load: {overlap.prefills} prompt(s) of {report.load_tokens:,} tokens. {overlap.cases_in_flight} "
        f"cases overlapped one, and {overlap.cases_with_tokens} got tokens meanwhile.",
        f"Cache: {report.cache_hits} of {total} cases hit it when repeated.",
    ]
    if report.pauses is not None:
        lines.append(f"Slots: streams paused {report.pauses} time(s) for other users.")
    if report.recorded_model not in (None, report.model):
        lines.append(f"The recording is of {report.recorded_model}, and this server has {report.model}.")
    if report.different:
        lines.append(f"FAILED: {report.different} of {total} cases differ.")
    if not overlap.cases_in_flight:
        lines.append("FAILED: no case overlapped a long prefill. Raise --load-tokens.")
    if report.ok:
        skipped = f" {len(report.skipped)} more were skipped." if report.skipped else ""
        lines.append(f"All {total} cases are identical, tokens and logprob bits.{skipped}")
    return lines
