"""The kinds of state that a model keeps for each sequence. A family lists its groups, and generic code loops.

A kind says here how large its pool is. Its class in `actors/scheduler/memory` says where a cache hit may end,
and how a sequence is rolled back.
"""

from collections.abc import Sequence

from msgspec import Struct

from tf_actor.protocol.pages import pages_for

LONGEST_DRAFT = 15
"""A stream guesses at most so many rows in a round. With recurrent state, the workers keep their inputs."""

_PAGES_PAST_A_WINDOW = 3  # These hold its ragged ends, and the rows of rounds in flight.
_RESTORED_WINDOWS = 2  # Each tier restores one at a time, beside the window that its request has.
_PASSING_STATES = 4  # A chunk under way, and a restore from each tier, hold one more than their slot's.
_SNAPSHOT_SHARE = (
    12  # Where memory is ample, the states take one byte for every so many of the first group's.
)
_MOST_STATES = 1024  # Rank 0 keeps them sorted.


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


class Recurrent(Struct, frozen=True, tag=True):
    """Layers that fold a whole sequence into a state of fixed size. One page holds one state, of all the layers.

    The page table has an entry for every 32 positions, like any other, but neighbours may name the same page.
    A run of rows starts from the state in the entry of the position before it, or from zeros. It writes the state
    to a row's own entry after its last certain row, and wherever its next row's entry names another page. A page
    that is left behind in that way is a *snapshot*, and a cache hit can end only at one.

    Guessed rows write nothing. The slot's next task runs those that were accepted first, as certain rows.
    """

    layers: tuple[int, ...]
    weight: int
    """So many of the first group's pages take as much memory as one of these."""

    def pool_pages(self, pages: int, slots: int, chunk_rows: int) -> int:
        """Each slot is sure of one page, so admission need not count them. Those not in use hold snapshots too."""
        return max(
            slots + _PASSING_STATES, min(_MOST_STATES, pages // (_SNAPSHOT_SHARE * max(1, self.weight)))
        )


StateGroup = Paged | Windowed | Recurrent


def keeps_snapshots(groups: Sequence[StateGroup]) -> bool:
    return any(isinstance(group, Recurrent) for group in groups)


def pool_pages(groups: Sequence[StateGroup], pages: int, slots: int, chunk_rows: int) -> list[int]:
    """The size of each group's pool, when the first has `pages` and `chunk_rows` may be parked or running."""
    return [group.pool_pages(pages, slots, chunk_rows) for group in groups]
