"""A simulated worker's recurrent state, read and written as `Recurrent` says.

A page has a cell for each layer, which stands for the prefix that the layer has folded. A slot that ever reads
the wrong one draws wrong tokens from then on.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tf_actor.actors.simulator.violations import require
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.protocol.steps import Stretch


class States:
    def __init__(self, layers: int) -> None:
        self.pages = defaultdict[int, list[int]](lambda: [-1] * layers)
        self._first_guesses: dict[int, int] = {}
        """Each slot's last task guessed the rows from this position on."""
        self._spoiled: set[int] = set()

    def open(self, slot: int) -> None:
        self._first_guesses.pop(slot, None)
        self._spoiled.discard(slot)

    def advance(
        self, whole: Rows, stretch: Stretch, table: Mapping[int, int], cells: Sequence[int]
    ) -> list[int]:
        """`cells` has the KV slots up to the last row. Return none, or wrong ones if the slot is spoiled."""
        rows, layers = whole.in_bands(stretch.bands), stretch.attention_layers
        if rows.count and layers:
            start, end = self._first_guesses.pop(rows.slot, rows.start), rows.start + rows.count
            entries = range(max(0, start - 1) // PAGE_TOKENS, pages_for(end))
            require(all(table.get(index, -1) >= 0 for index in entries), "a row's pages are mapped")
            self._fold(rows.slot, range(start, end - len(whole.draft)), layers, table, cells)
            if whole.draft:
                self._first_guesses[rows.slot] = rows.start + 1
        return [-1] * len(cells) if rows.slot in self._spoiled else []

    def _fold(
        self, slot: int, run: range, layers: range, table: Mapping[int, int], cells: Sequence[int]
    ) -> None:
        def after(position: int) -> list[int]:
            return [cells[position] >> 8] * len(layers)

        def page_at(position: int) -> int:
            return table[position // PAGE_TOKENS]

        part = slice(layers.start, layers.stop)
        if run.start and self.pages[page_at(run.start - 1)][part] != after(run.start - 1):
            self._spoiled.add(slot)
        for position in run:
            if position == run[-1] or page_at(position) != page_at(position + 1):
                self.pages[page_at(position)][part] = after(position)
