"""The position after any item of a computed span, with the checksum that a restore compares."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from jaxfeed.plan.streams.chain import Span
from jaxfeed.plan.streams.checksums import Checksums, Seen
from jaxfeed.plan.streams.cursor import Position
from jaxfeed.plan.streams.positions import WindowPosition


class Marks(NamedTuple):
    """Tells the position after any item of a computed span. It holds none of the rows.

    Attributes:
        edges: How many items lie before each window, and then how many there are.
        trail: Gives the input's position after so many of the span's rows.
        is_even: All windows so far had one size.
        has_error: The last window ends in an error, so the position never passes it.
        ids: If the chain `reshapes`, those of its items or, given `per_item`, of their input rows.
    """

    span: Span
    edges: list[int]
    trail: Callable[[int], Position]
    is_even: bool
    has_error: bool
    taken: dict[str, int] | None
    ids: Checksums | None
    per_item: int | None

    def seen(self, window: int, count: int) -> list[int]:
        """Returns the two numbers of `WindowPosition.seen` after so many items of a window."""
        assert self.ids is not None
        (_, rows, size, _), (first, stop) = self.span, self.edges[window : window + 2]
        size = min(size, len(rows) - (start := window * size))
        if self.per_item:
            return [self.ids.of(start, min(count * self.per_item, size)), 0]
        return [self.ids.of(first, count), count * size // (stop - first)]

    def position(self, before: int, count: int) -> WindowPosition:
        """Returns the position after `before + count` items."""
        (first, rows, size, _), edges = self.span, self.edges
        window = bisect.bisect_left(edges, offset := before + count) - 1
        if offset == edges[window + 1] and not (self.has_error and window == len(edges) - 2):
            return self.after(window)
        within, inner = offset - edges[window], self.trail(window * size)
        rest = self.taken, None if self.ids is None else Seen(self.seen, window, within)
        if self.is_even:
            return WindowPosition(first + window, within, inner, None, None, *rest)
        own = rows[window * size : (window + 1) * size]
        return WindowPosition(first + window, within, inner, own.start, len(own), *rest)

    def after(self, window: int) -> WindowPosition:
        first, rows, size, _ = self.span
        used = min((window + 1) * size, len(rows))
        first_row = None if self.is_even else rows.start + used
        return WindowPosition(first + window + 1, 0, self.trail(used), first_row)
