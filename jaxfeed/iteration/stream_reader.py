"""Reads a stream's items through its cursor."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.errors import ClosedError, WorkerError
from jaxfeed.execution.run import Run
from jaxfeed.iteration.reader import END, Delivery, Finish, Reader
from jaxfeed.iteration.units import WorkUnit
from jaxfeed.plan.node import Node
from jaxfeed.rows import columns
from jaxfeed.streams import tables
from jaxfeed.streams.cursor import Cursor, Position, Tally, Traversal
from jaxfeed.streams.windows import open_cursor


class StreamPosition(NamedTuple):
    """The root of the tree of positions, and how far any mix has been read."""

    root: Position
    mix_rows: int


class _Items:
    """Takes a stream's items one at a time."""

    def __init__(self, node: Node, position: Any, run: Run, defers: bool) -> None:
        inner, mix_rows = position or (None, 0)
        self.tally = Tally(mix_rows=mix_rows)
        self._cursor: Cursor = open_cursor(node, Traversal(run, self.tally, defers=defers), inner)

    def next(self) -> Delivery:
        """Returns the next item as a table of one."""
        cursor, tally = self._cursor, self.tally
        item = cursor.take(1) if cursor.ready(1) else END
        counts = tally.drain().counts if tally.counts else None
        return item, StreamPosition(cursor.position, tally.mix_rows), counts

    def abandon(self) -> None:
        self._cursor.close()
        self.close()

    def close(self) -> None:
        self._cursor = Cursor()  # lets go of the windows, and of any generator


def skip(
    node: Node, position: Any, run: Run, count: int
) -> tuple[int, Any, collections.Counter[str]]:
    """Returns how many of `count` items there were, the position after them, and their counts."""
    items, counts = _Items(node, position, run, defers=True), collections.Counter[str]()
    for passed in range(count):
        item, after, counted = items.next()
        counts.update(counted or {})
        if item is END:
            return passed, position, counts
        position = after
    return count, position, counts


class StreamReader:
    """Hands out items that were computed with their windows.

    Args:
        planned: Opens a reader that defers, and so reads no row before the position. It takes over
            if the first windows fail, because they may hold a bad row that the user has skipped.
    """

    def __init__(
        self,
        node: Node,
        position: Any,
        run: Run,
        finish: Finish,
        planned: Callable[[], Reader] | None,
    ) -> None:
        self._run, self._finish, self._planned = run, finish, planned
        self._is_live = node.is_live
        self._items = _Items(node, position, run, defers=False)
        self._successor: Reader | None = None

    def read(self) -> Delivery:
        if self._successor is not None:
            return self._successor.read()
        planned, self._planned = self._planned, None
        try:
            item, position, counts = self._items.next()
        except Exception as error:
            if self._is_live and self._items.tally.counts:
                return END, error, self._items.tally.drain().counts  # never to be read again
            if planned is None or isinstance(error, ClosedError | WorkerError):
                raise
            self._items.abandon()
            self._successor = planned()
        if self._successor is not None:
            return self._successor.read()
        if item is not END:
            item = self._finish([columns.leaves(column)[0] for column in item.columns])
        return item, position, counts

    def stop(self) -> None:
        self._run.stop()

    def close(self, until: float) -> None:
        self._run.close(until)
        self._items.close()
        self._successor = self._planned = None


class DeferredUnits:
    """Plans a stream's items without reading them, for a `UnitReader` to read."""

    def __init__(self, node: Node, position: Any, run: Run) -> None:
        self._items = _Items(node, position, run, defers=True)
        self._ended = False

    def __call__(self, count: int) -> WorkUnit | None:
        if self._ended:
            return None
        found: list[Delivery] = []
        end: Delivery | Exception | None = None
        try:
            while len(found) < count and end is None:
                found.append(self._items.next())
                end = found.pop() if found[-1][0] is END else None
        except ClosedError:
            raise
        except Exception as error:
            end = error
        self._ended = end is not None
        table = tables.joined([item for item, _, _ in found], np.empty)
        return WorkUnit(table.read, range(len(found)), [notes[1:] for notes in found], end)
