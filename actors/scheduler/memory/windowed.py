"""State that lets go of a sequence's pages as its window moves on. Its pool is sized never to run out."""

from collections.abc import Callable, Iterable
from functools import partial

from tf_actor.actors.scheduler.memory.paged import PagedGroup
from tf_actor.actors.scheduler.memory.pool import GONE
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.families.state import Windowed
from tf_actor.protocol.pages import PAGE_TOKENS, first_page_seen, pages_for


class WindowedGroup(PagedGroup):
    is_bounded = True

    def __init__(self, size: int, declared: Windowed) -> None:
        super().__init__(size)
        self._window = declared.window
        # The windows at checkpoints so many tokens apart fill half of the pool's room for cached pages.
        self._checkpoints = 2 * declared.spacing * (pages_for(declared.window) + 1) * PAGE_TOKENS

    def first_needed(self, position: int) -> int:
        return first_page_seen(position, self._window)

    def hit_end(self, request: Request, most: int, has: Callable[[bytes], bool]) -> int:
        """The cache must hold the whole window before the end."""
        end, index = most, most - 1
        while index >= self.first_needed(end * PAGE_TOKENS):
            if not has(request.page_key(index)):
                end = index
            index -= 1
        return end

    def pass_to(self, request: Request, position: int) -> None:
        table, passed = self.tables[request], self.first_needed(position)
        for index in range(table.passed, passed):
            ends = table.branch, request.generation.prompt_length
            self.pool.release(table.pages[index], is_cold=not self._is_worth_keeping(index, ends))
            table.pages[index] = GONE
        table.passed = max(table.passed, passed)

    def worth_saving(
        self, request: Request, ends: Iterable[int], *, is_leaving: bool
    ) -> Callable[[int], bool]:
        return partial(self._is_worth_keeping, ends=ends)

    def _is_worth_keeping(self, index: int, ends: Iterable[int]) -> bool:
        """Later prompts mostly branch off near those ends. Any other goes back to a checkpoint."""
        checkpoint = (index * PAGE_TOKENS // self._checkpoints + 1) * self._checkpoints
        return index >= self.first_needed(checkpoint) or any(
            self.first_needed(end - PAGE_TOKENS) <= index <= end // PAGE_TOKENS for end in ends
        )

    def release(self, request: Request) -> None:
        """The pages go back at once, since the pool has none to spare."""
        table = self.tables.pop(request)
        table.cut(table.passed, self.pool)
