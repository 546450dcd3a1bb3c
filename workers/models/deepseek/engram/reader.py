"""Reading each slot's rows of the tables before the layers need them.

A prompt's rows are read when the coordinator says, on threads of their own, and it sends no slice before they
are in memory. A stream's next rows depend on the token just drawn, so they are read from that moment, on other
threads, while the layers before each table run. Whatever is missing is read on the spot: only time is at stake.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import Engram
from tf_actor.protocol.families.sharding import split
from tf_actor.protocol.messages.generation import SampledToken
from tf_actor.protocol.messages.to_worker import READ_AHEAD_CHUNKS, Load, Open, Prepare, Rows
from tf_actor.workers.models.base import HostInputs
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.deepseek.engram.hashing import Hasher
from tf_actor.workers.models.deepseek.engram.tables import RandomTable, Table, check_release

_THREADS = 16  # of each kind
_MOST_ROWS = 1024  # for one thread at a time


@dataclass
class _Span:
    """The rows of consecutive positions."""

    start: int
    end: int
    values: dict[int, Tensor] = field(default_factory=dict)
    """The keys are layers. bfloat16 holds the values exactly."""
    reads: dict[int, list[Future[None]]] = field(default_factory=dict)

    def all_reads(self) -> Iterator[Future[None]]:
        return (read for reads in self.reads.values() for read in reads)


def _open_tables(load: Load, engram: Engram) -> tuple[Hasher, dict[int, Table | RandomTable]]:
    """The tables are by layer."""
    folder, vocabulary = Path(load.folder), load.spec.vocab_size
    if load.load_format == "dummy":
        return Hasher(engram, None, vocabulary), {layer: RandomTable(layer) for layer in engram.layers}
    hasher = Hasher(engram, folder / "tokenizer.json", vocabulary)
    source = Path(load.tables_folder or folder)
    stored = engram.locate_tables(source)
    check_release(engram, folder, source)
    return hasher, {layer: Table(stored, layer) for layer in engram.layers}


class Reader(HostInputs):
    def __init__(self, builder: Builder, engram: Engram, looked_up: Tensor) -> None:
        """A layer finds this rank's rows of its table in `looked_up`."""
        load, peers = builder.load, builder.peers
        self._hasher, self._tables = _open_tables(load, engram)
        self._host, self._looked_up = builder.kernels.host, looked_up
        self.layers, self.nbytes = engram.layers, looked_up.nbytes
        self._lookups, self._width = split(engram.lookups, peers.size)[peers.rank], engram.width
        self._reach = READ_AHEAD_CHUNKS * load.max_rows
        self._for_prompts, self._for_streams = (ThreadPoolExecutor(_THREADS, "engram") for _ in range(2))
        self._tokens = np.zeros((load.slots + 1, load.context + 1), np.int32)
        self._spans: list[list[_Span]] = [[] for _ in self._tokens]
        self._unseen_draws: dict[int, tuple[int, Callable[[], Sequence[SampledToken]]]] = {}

    def open(self, request: Open) -> None:
        tokens = np.frombuffer(request.tokens, np.int32)
        self._tokens[request.slot, : len(tokens)] = tokens
        self._unseen_draws.pop(request.slot, None)
        self._forget(request.slot, before=self._tokens.shape[1])

    def read_ahead(self, order: Prepare) -> list[Future[None]]:
        self._forget(order.slot, before=order.end - self._reach)  # A cache hit may have passed them by.
        return list(self._read(order.slot, order.start, order.end, self._for_prompts).all_reads())

    def finish(self, rows: Rows, draws: Callable[[], Sequence[SampledToken]]) -> None:
        self._forget(rows.slot, before=rows.start + rows.count)
        if rows.sample:
            first = rows.start + rows.count - len(rows.draft)
            self._unseen_draws[rows.slot] = first, lambda: draws()[rows.scored :]

    def see_draws(self, slots: set[int]) -> None:
        """Learn these slots' latest tokens, and start on their rows."""
        for slot in slots & self._unseen_draws.keys():
            first, draws = self._unseen_draws.pop(slot)
            tokens = [each.token for each in draws()]
            self._tokens[slot, first : first + len(tokens)] = tokens
            self._read(slot, first + len(tokens) - 1, first + len(tokens), self._for_streams)

    def upload(self, layer: int, groups: Sequence[Rows]) -> None:
        self.see_draws({rows.slot for rows in groups})
        pieces = [piece for rows in groups for piece in self._cover(rows)]
        for span, _ in pieces:
            for read in span.reads[layer]:
                read.result()
        found = torch.cat([span.values[layer][part] for span, part in pieces])
        self._host.upload(self._looked_up[: len(found)], found)

    def _cover(self, rows: Rows) -> Iterator[tuple[_Span, slice]]:
        position, end = rows.start, rows.start + rows.count
        self._tokens[rows.slot, end - len(rows.draft) : end] = rows.draft
        while position < end:
            held = (span for span in self._spans[rows.slot] if span.start <= position < span.end)
            span = next(held, None) or self._read(rows.slot, position, end, self._for_streams)
            yield span, slice(position - span.start, end - span.start)
            position = span.end

    def _read(self, slot: int, start: int, end: int, threads: ThreadPoolExecutor) -> _Span:
        span, lookups = _Span(start, end), self._lookups
        for layer, table in sorted(self._tables.items()):
            hashed = self._hasher.rows(layer, self._tokens[slot], start, end)
            rows = hashed[:, lookups.start : lookups.stop].ravel()
            values = torch.empty(len(rows), self._width, dtype=torch.bfloat16)
            step = min(max(len(rows) // _THREADS, table.fewest_rows), _MOST_ROWS)
            span.values[layer] = values.view(end - start, len(lookups) * self._width)
            span.reads[layer] = [
                threads.submit(table.read, rows[at : at + step], values[at : at + step])
                for at in range(0, len(rows), step)
            ]
        self._spans[slot].append(span)
        return span

    def _forget(self, slot: int, before: int) -> None:
        for span in self._spans[slot]:
            for read in span.all_reads() if span.end <= before else ():
                read.cancel()
        self._spans[slot] = [span for span in self._spans[slot] if span.end > before]
