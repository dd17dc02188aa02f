"""Takes items from a cursor in long runs, and cuts them into windows that each know their place."""

import bisect
import collections
from collections.abc import Callable
from typing import NamedTuple

from jaxfeed.errors import ClosedError
from jaxfeed.plan.streams.cursor import Cursor, Position, Tally
from jaxfeed.plan.streams.tables import Items


class _Run(NamedTuple):
    """The items of one `take`, of which `start` have been handed on, and the counts before them."""

    items: Items
    trail: Callable[[int], Position]
    tally: Tally | None
    start: int = 0


class Cut(NamedTuple):
    """Consecutive items of a cursor.

    Attributes:
        trail: Gives the position after so many of them, which must be at the edge of a window.
        tallies: The counts for `stats()`, by the number of the window that they go with.
    """

    parts: list[Items]
    trail: Callable[[int], Position]
    tallies: dict[int, Tally]


class Intake:
    """Holds the items that have been taken from `source`, until they are cut.

    Attributes:
        tally: Where `source` puts its counts. Those that follow the last item stay in it.
        position: The position of `source` before the held items.
        has_ended: No more items will come. If `error` is set, that is why.
    """

    def __init__(self, source: Cursor, tally: Tally, position: Position) -> None:
        self.source, self.tally, self.position = source, tally, position
        self.runs: collections.deque[_Run] = collections.deque()
        self.count, self.has_ended, self._has_trail = 0, False, False
        self.error: Exception | None = None
        self._mix_rows = 0

    def fill(self, count: int, window: int, is_greedy: bool = False) -> None:
        """Takes items until it holds `count`, unless the source ends or fails.

        Args:
            window: The items are to be cut at multiples of this.
            is_greedy: Take more, if they are at hand and can be cut anywhere.
        """
        source = self.source
        while self.count < count and not self.has_ended:
            in_window = min(count - self.count, window - self.count % window)
            try:
                ready = source.ready(count - self.count if self._has_trail else in_window)
                if not ready:
                    self.has_ended = True
                    return
                self._has_trail = (trail := source.trail()) is not None
                most = in_window if trail is None else ready if is_greedy else count - self.count
                items = source.take(min(ready, most))
            except ClosedError:
                raise
            except Exception as error:
                self.has_ended, self.error = True, error
                return
            has_counts = self.tally.counts or self.tally.mix_rows > self._mix_rows
            tally, self._mix_rows = self.tally.drain() if has_counts else None, self.tally.mix_rows
            self.runs.append(_Run(items, trail or _only_at_end(source.position), tally))
            self.count += len(items)

    def cut(self, count: int, window: int) -> Cut:
        """Removes the first `count` items, which are windows of `window` items."""
        parts, tallies = list[Items](), dict[int, Tally]()
        edges, trails = [0], [(_only_at_end(self.position), 0)]
        while edges[-1] < count:
            items, trail, tally, start = self.runs.popleft()
            stop = min(start + count - edges[-1], len(items))
            if stop < len(items):
                self.runs.appendleft(_Run(items, trail, None, stop))
            if tally is not None:
                tallies.setdefault(edges[-1] // window, Tally()).add(tally)
            parts.append(items.cut(start, stop))
            trails.append((trail, start - edges[-1]))
            edges.append(edges[-1] + stop - start)

        def position_after(taken: int) -> Position:
            trail, shift = trails[bisect.bisect_left(edges, taken)]
            return trail(taken + shift)

        self.count, self.position = self.count - count, position_after(count)
        return Cut(parts, position_after, tallies)


def _only_at_end(position: Position) -> Callable[[int], Position]:
    return lambda taken: position
