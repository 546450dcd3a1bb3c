"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import compress


class StopStrings:
    """The match that ends first wins, then the longest, so how the text is split does not matter."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self._is_shown: list[bool] = []
        """It has an entry for each character that is held."""

    def mention(self, text: str) -> bool:
        return any(text in stop for stop in self._stops)

    def feed(self, addition: str, immune: int = 0, is_shown: bool = True) -> tuple[str, str | None]:
        """Return the text that is now safe to send, and the stop string that follows it, if one does.

        No match ends in the first `immune` characters. An addition that is not shown can only match.
        """
        if not self._stops:
            return addition if is_shown else "", None
        first_end = len(self._held) + immune + 1
        text = self._held = self._held + addition
        self._is_shown += [is_shown] * len(addition)
        if match := self._first_match(text, first_end):
            _, start, stop = match
            safe_text = self._release(start)
            self.flush()
            return safe_text, stop
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        return self._release(safe), None

    def flush(self) -> str:
        """Return the text that was held back for a match that never came."""
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return text

    def _first_match(self, text: str, first_end: int) -> tuple[int, int, str] | None:
        """Return the end, start and string of the first match that ends there or later."""
        matches = (
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop, max(0, first_end - len(stop)))) >= 0
        )
        return min(matches, default=None)

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
