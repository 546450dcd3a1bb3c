"""The kinds of state that a model keeps for each sequence. A family lists its groups, and generic code loops.

A kind says here how large its pool is. Its class in `actors/scheduler/memory` says where a cache hit may end,
and how a sequence is rolled back.
"""

from collections.abc import Sequence

from msgspec import Struct

from tf_actor.protocol.pages import pages_for

_PAGES_PAST_A_WINDOW = 3  # These hold its ragged ends, and the rows of rounds in flight.
_RESTORED_WINDOWS = 2  # Each tier restores one at a time, beside the window that its request has.


class Paged(Struct, frozen=True, tag=True):
    """Layers that share a page table, and keep every page of a sequence."""

    layers: tuple[int, ...] = ()

    def pool_pages(self, pages: int, slots: int, chunk_rows: int) -> int:
        return pages


class Windowed(Struct, frozen=True, tag=True):
    """Layers that share a page table, and keep only the pages of a sequence's last `window` tokens."""

    layers: tuple[int, ...]
    window: int
    spacing: int = 8
    """The pool caches one page for every so many of the first group, to keep the ends of cached prefixes."""

    def pool_pages(self, pages: int, slots: int, chunk_rows: int) -> int:
        """Running requests can never use this many up, so admission need not count them."""
        held = slots * (pages_for(self.window) + _PAGES_PAST_A_WINDOW) + pages_for(chunk_rows)
        return min(pages, held + pages // self.spacing) + _RESTORED_WINDOWS * (pages_for(self.window) + 1)


StateGroup = Paged | Windowed


def pool_pages(groups: Sequence[StateGroup], pages: int, slots: int, chunk_rows: int) -> list[int]:
    """The size of each group's pool, when the first has `pages` and `chunk_rows` may be parked or running."""
    return [group.pool_pages(pages, slots, chunk_rows) for group in groups]
