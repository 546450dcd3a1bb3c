"""State that lets go of a sequence's pages as its window moves on. Its pool is sized never to run out."""

from tf_actor.actors.scheduler.memory.paged import PagedGroup
from tf_actor.actors.scheduler.memory.pool import GONE
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.pages import PAGE_TOKENS, first_page_seen


class WindowedGroup(PagedGroup):
    def __init__(self, size: int, window: int) -> None:
        super().__init__(size)
        self._window = window

    def first_needed(self, position: int) -> int:
        return first_page_seen(position, self._window)

    def hit_end(self, request: Request, most: int) -> int:
        """The cache must hold the whole window before the end."""
        end, index = most, most - 1
        while index >= self.first_needed(end * PAGE_TOKENS):
            if not self.pool.has(request.page_key(index)):
                end = index
            index -= 1
        return end

    def pass_to(self, request: Request, position: int) -> None:
        table, passed = self.tables[request], self.first_needed(position)
        for index in range(table.passed, passed):
            self.pool.release(table.pages[index], is_cold=not self._may_end_a_hit(request, index))
            table.pages[index] = GONE
        table.passed = max(table.passed, passed)

    def _may_end_a_hit(self, request: Request, index: int) -> bool:
        """Later prompts mostly branch off where this one did, or near its end. The rest would only push those out."""
        ends = self.tables[request].branch, request.generation.prompt_length
        return any(self.first_needed(end - PAGE_TOKENS) <= index <= end // PAGE_TOKENS for end in ends)

    def release(self, request: Request) -> None:
        """The pages go back at once, since the pool has none to spare."""
        table = self.tables.pop(request)
        table.cut(table.passed, self.pool)
