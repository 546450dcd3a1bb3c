"""Reading the two public formats: Mooncake's lines of requests, and kv-cache-tester's agent conversations."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from tf_actor.actors.simulator.traffic import Conversation, Text, Turn
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.spec import MAX_CONTEXT

MAX_FILE_BYTES = 64 << 20
MAX_TOTAL_BYTES = 1 << 30
MAX_TURNS = 500_000
MAX_THINK_SECONDS = 60.0
"""People leave for hours. The format's own replayer cuts their pauses to this too."""

_SUFFIXES = (".json", ".jsonl")
_CHAT_BLOCK_TOKENS = 512
_COMMON_SHARE, _COMMON_USES = 0.05, 32
"""A block that more requests have than both of these is a system prompt, and marks no conversation."""

_Tokens = Annotated[int, Meta(ge=0, le=MAX_CONTEXT)]
_Length = Annotated[int, Meta(ge=1, le=MAX_CONTEXT)]
_Time = Annotated[float, Meta(ge=0, le=1e15)]


class _ChatRequest(Struct):
    timestamp: _Time
    """It is in milliseconds."""
    input_length: _Length
    output_length: _Tokens
    hash_ids: list[int]
    """The last block has an id even if it is not full."""


class _Step(Struct):
    """It is a request, or a sub-agent with `requests` of its own, whose `t` is when it ended."""

    t: _Time
    input: _Tokens | None = field(name="in", default=None)
    output: _Tokens | None = field(name="out", default=None)
    hash_ids: list[int] | None = None
    """Only full blocks have ids."""
    api_time: float | None = None
    think_time: float | None = None
    requests: "list[_Step] | None" = None


class _AgentFile(Struct):
    requests: list[_Step]
    block_size: _Length = 64
    hash_id_scope: Literal["local", "global", "per_context"] = "per_context"


class _Blocks:
    """Within one of these, equal ids mean equal text."""

    def __init__(self, text: Text, size: int) -> None:
        self._text, self._size = text, size
        self._starts: dict[int, int] = defaultdict(lambda: text.fresh(size).start)

    def passages(self, ids: Sequence[int], tokens: int) -> tuple[range, ...]:
        """Neighbouring blocks are joined. Tokens that no id covers are new text."""
        size, passages = self._size, []
        start = stop = 0
        for block in map(self._starts.__getitem__, ids[: -(-tokens // size)]):
            if block != stop:
                passages.append(range(start, stop))
                start = block
            stop = block + size
        covered = sum(map(len, passages)) + stop - start
        passages += [
            range(start, stop - max(0, covered - tokens)),
            self._text.fresh(max(0, tokens - covered)),
        ]
        return tuple(filter(None, passages))


def read_traces(names: Sequence[str]) -> list[Conversation]:
    """Each name is a file in either format, or a folder of them."""
    text = Text()
    global_scopes: dict[int, _Blocks] = {}
    chats: list[Conversation] = []
    agents: list[Conversation] = []
    total_bytes = total_turns = 0
    for path, label in _labelled([file for name in names for file in _files(Path(name))]):
        try:
            content = _content(path)
            is_agent = '"requests"' in content
            found = (
                [_agent(label, content, text, global_scopes)] if is_agent else _chats(label, content, text)
            )
        except OSError as error:
            raise OperatorError(f"Cannot read {path}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise OperatorError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from error
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise OperatorError(f"{path} is not a trace that can be replayed: {error}.") from error
        (agents if is_agent else chats).extend(found)
        total_bytes += len(content)
        total_turns += sum(len(each.turns) for each in found)
        if total_bytes > MAX_TOTAL_BYTES or total_turns > MAX_TURNS:
            raise OperatorError(
                f"With {path}, the traces pass the limit of {MAX_TOTAL_BYTES >> 20:,} MiB or "
                f"{MAX_TURNS:,} requests. Give a part of them."
            )
    return chats + _staggered(agents)


def _files(path: Path) -> list[Path]:
    try:
        entries = sorted(path.iterdir())
    except OSError:
        return [path]  # It is a file, or reading it will say what is wrong.
    files = [each for each in entries if each.suffix.lower() in _SUFFIXES and not each.name.startswith(".")]
    if not files:
        raise OperatorError(f"The folder {path} has no {' or '.join(_SUFFIXES)} file.")
    return files


def _labelled(paths: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Callers are named after their files, and no two may be alike."""
    stems = [path.stem.encode(errors="replace").decode().replace("#", "_") for path in paths]
    seen: Counter[str] = Counter()
    for path, stem in zip(paths, stems, strict=True):
        seen[stem] += 1
        yield path, stem if seen[stem] == 1 else f"{stem}#copy{seen[stem]}"


def _content(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data.decode("utf-8-sig")


# Chat: every request is sent at its recorded time, whatever became of those before it.


def _chats(label: str, content: str, text: Text) -> list[Conversation]:
    """The format names no conversations. Requests belong to one if their first uncommon block is the same."""
    requests = sorted(_chat_requests(content), key=lambda request: request.timestamp)
    if not requests:
        raise ValueError("it has no requests")
    uses = Counter(block for request in requests for block in request.hash_ids)
    most_uses = max(_COMMON_USES, _COMMON_SHARE * len(requests))
    blocks = _Blocks(text, _CHAT_BLOCK_TOKENS)
    grouped: dict[int, list[Turn]] = defaultdict(list)
    for request in requests:
        mark = next((block for block in request.hash_ids if uses[block] <= most_uses), request.hash_ids[-1])
        wait = (request.timestamp - requests[0].timestamp) / 1000
        passages = blocks.passages(request.hash_ids, request.input_length)
        grouped[mark].append(Turn(passages, max(1, request.output_length), wait))
    return [Conversation(f"{label}#{n}", "chat", turns) for n, turns in enumerate(grouped.values(), 1)]


def _chat_requests(content: str) -> Iterator[_ChatRequest]:
    decode = msgspec.json.Decoder(_ChatRequest, strict=False).decode
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        try:
            request = decode(line)
        except msgspec.DecodeError as error:
            raise ValueError(
                f"line {number}: {error}. A trace is one JSON object with `requests`, or has an object with "
                "`timestamp`, `input_length`, `output_length` and `hash_ids` on each line"
            ) from error
        blocks = request.input_length / _CHAT_BLOCK_TOKENS
        if not request.hash_ids or abs(len(request.hash_ids) - blocks) >= 1:
            raise ValueError(
                f"line {number} has {len(request.hash_ids):,} hash_ids for {request.input_length:,} tokens, "
                f"but each must stand for {_CHAT_BLOCK_TOKENS}"
            )
        yield request


# Agents: every request waits for the reply before it.


def _agent(label: str, content: str, text: Text, global_scopes: dict[int, _Blocks]) -> Conversation:
    file = msgspec.json.decode(content, type=_AgentFile, strict=False)
    shared = _Blocks(text, file.block_size)
    if file.hash_id_scope == "global":
        shared = global_scopes.setdefault(file.block_size, shared)
    turns: list[Turn] = []

    def add(steps: Sequence[_Step], after: tuple[int, ...]) -> tuple[int, ...]:
        """Return the turns that end these steps. Neighbouring sub-agents run at once, and their parent waits."""
        blocks = _Blocks(text, file.block_size) if file.hash_id_scope == "per_context" else shared
        previous: _Step | None = None
        for are_agents, group in itertools.groupby(steps, lambda step: step.requests is not None):
            run = list(group)
            if are_agents:
                after = tuple(sorted({last for step in run for last in add(step.requests or (), after)}))
                previous = max(run, key=lambda step: step.t)
                continue
            for step in run:
                if step.input is None or step.output is None or step.hash_ids is None:
                    raise ValueError(f"the request at t={step.t:g} needs `in`, `out` and `hash_ids`")
                passages = blocks.passages(step.hash_ids, max(1, step.input))
                turns.append(Turn(passages, max(1, step.output), _think_time(previous, step), after))
                after, previous = (len(turns) - 1,), step
        return after

    add(file.requests, ())
    if not turns:
        raise ValueError("it has no requests")
    return Conversation(label, "agents", turns)


def _think_time(previous: _Step | None, step: _Step) -> float:
    """`think_time` counts from the last reply whose end was recorded, so it can span requests and sub-agents."""
    if previous is None:
        return 0.0
    since = step.t - previous.t
    think = since - (previous.api_time or 0) if step.think_time is None else min(step.think_time, since)
    return max(0.0, min(MAX_THINK_SECONDS, think))


def _staggered(agents: Sequence[Conversation]) -> list[Conversation]:
    """Each file has a clock of its own. Starting all at once would make a burst that nobody recorded."""
    if len(agents) < 2:
        return list(agents)
    spread, rng = median(sum(turn.wait for turn in each.turns) for each in agents), random.Random(0)
    starts = [rng.uniform(0, spread) for _ in agents]
    return [
        replace(each, turns=[turn if turn.after else replace(turn, wait=start) for turn in each.turns])
        for each, start in zip(agents, starts, strict=True)
    ]
