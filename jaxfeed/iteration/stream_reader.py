"""Reads a stream's items through its cursor."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxfeed.algorithms.share import Share
from jaxfeed.errors import ClosedError, WorkerError
from jaxfeed.iteration.reader import END, Delivery, Finish, Reader
from jaxfeed.iteration.units import WorkUnit
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes.handover import Recipes
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Cursor, Position, Tally, Traversal, Undecided
from jaxfeed.plan.streams.intake import Intake
from jaxfeed.plan.streams.tables import Deferred
from jaxfeed.plan.streams.windows import open_cursor
from jaxfeed.rows import columns

Shares: TypeAlias = tuple[Share, ...] | None  # the rows wanted of each field, if not all
_MOST_AT_ONCE = 32  # items in one take, since each take has a fixed cost


class StreamPosition(NamedTuple):
    """The root of the tree of positions, and how far any mix has been read.

    Attributes:
        whole_shards: That of `Traversal`. The state's version stores it.
    """

    root: Position
    mix_rows: int
    whole_shards: bool = False


class _Closed(Cursor):
    """What a thread finds if another has closed the iterator under it."""

    def ready(self, wanted: int) -> int:
        raise ClosedError("The iterator was closed.")


class _ItemCursor:
    """Takes a stream's items one at a time."""

    def __init__(
        self, node: Node, position: Any, run: Run, defers: bool, shares: Shares = None
    ) -> None:
        start: StreamPosition = position or StreamPosition(None, 0)
        self.tally, self._whole_shards = Tally(mix_rows=start.mix_rows), start.whole_shards
        traversal = Traversal(run, self.tally, defers=defers, shares=shares, history=Recipes())
        traversal = traversal.replace(whole_shards=self._whole_shards)
        self.cursor: Cursor = open_cursor(node, traversal, start.root)

    def next(self) -> Delivery:
        """Returns the next item, as a `Table` or a `Deferred` that holds only that item."""
        cursor, tally = self.cursor, self.tally
        item = cursor.take(1) if cursor.ready(1) else END
        counts = tally.drain().counts if tally.counts else None
        return item, StreamPosition(cursor.position, tally.mix_rows, self._whole_shards), counts

    def at_hand(self, most: int) -> list[Delivery]:
        """Returns the leaves of the next few items, which are not deferred, or else the end."""
        cursor, tally = self.cursor, self.tally
        count = min(cursor.ready(1), most)
        if count < 2 or (trail := cursor.trail()) is None:
            item, position, counts = self.next()
            leaves = item if item is END else [columns.leaves(each)[0] for each in item.columns]
            return [(leaves, position, counts)]
        items = zip(*map(columns.leaves, tables.values(cursor.take(count))), strict=True)
        rest, counts = (tally.mix_rows, self._whole_shards), tally.drain().counts
        return [
            (leaves, StreamPosition(trail(taken), *rest), counts if taken == 1 else None)
            for taken, leaves in enumerate(items, 1)
        ]

    def abandon(self) -> None:
        """Closes this cursor, and cancels its jobs, while the run goes on."""
        self.cursor.close()
        self.close()

    def close(self) -> None:
        self.cursor = _Closed()  # lets go of the windows, and of any generator


def skip(
    node: Node, position: Any, run: Run, count: int, shares: Shares = None
) -> tuple[int, Any, collections.Counter[str]]:
    """Skips up to `count` items. Returns how many, the position after them, and their counts."""
    items, counts = _ItemCursor(node, position, run, True, shares), collections.Counter[str]()
    for passed in range(count):
        item, after, counted = items.next()
        counts.update(counted or {})
        if item is END:
            return passed, position, counts
        position = after
    return count, position, counts


class StreamReader:
    """Reads a stream without deferring: each window is computed whole, and its items handed out.

    Args:
        open_deferred: Opens a reader that defers, and so reads no row before the position. It takes
            over if the first read fails, since that window may hold a bad row that was skipped.
    """

    def __init__(
        self,
        node: Node,
        position: Any,
        run: Run,
        finish: Finish,
        open_deferred: Callable[[], Reader] | None,
    ) -> None:
        self._run, self._finish, self._open_deferred = run, finish, open_deferred
        self._is_live = node.traits.is_live
        self._items = _ItemCursor(node, position, run, defers=False)
        self._successor: Reader | None = None
        self._ready: collections.deque[Delivery] = collections.deque()

    def read(self) -> Delivery:
        if not (self._ready or self._successor):
            self._take()
        if self._successor is not None:
            return self._successor.read()
        item, position, counts = self._ready.popleft()
        return item if item is END else self._finish(item), position, counts

    def _take(self) -> None:
        open_deferred, self._open_deferred = self._open_deferred, None
        try:
            self._ready += self._items.at_hand(1 if self._is_live else _MOST_AT_ONCE)
        except Exception as error:
            if self._is_live and self._items.tally.counts:  # they are never to be read again
                self._ready.append((END, error, self._items.tally.drain().counts))
                return
            if open_deferred is None or isinstance(error, ClosedError | WorkerError):
                raise
            self._items.abandon()
            self._successor = open_deferred()

    def stop(self) -> None:
        self._run.stop()

    def close(self, until: float) -> None:
        self._run.close(until)
        self._items.close()
        self._ready.clear()
        self._successor = self._open_deferred = None


class DeferredUnits:
    """Takes a stream's items as references, and groups them in units for a `UnitReader`."""

    def __init__(self, node: Node, position: Any, run: Run, shares: Shares) -> None:
        self._open = functools.partial(_ItemCursor, node, position, run, True, shares)
        self._intake: Intake | None = None
        start: StreamPosition = position or StreamPosition(None, 0)
        self._mix_rows, self._whole_shards = start.mix_rows, start.whole_shards
        self._ended, self._run, self._has_batches = False, run, bool(node.traits.batch_axes)

    def __call__(self, count: int) -> WorkUnit | None:
        if self._ended:
            return None
        if (intake := self._intake) is None:  # so that the planner's thread opens the cursors
            items = self._open()
            intake = self._intake = Intake(items.cursor, items.tally, None)
        with contextlib.suppress(Undecided):
            if self._run.exchange is not None:
                intake.fill(1, 1)
            with self._run.looking_ahead():
                intake.fill(count, 1)
        if not (intake.count or intake.has_ended):
            return None
        parts, trail, tallies = intake.cut(count := intake.count, 1)
        progress = []
        for number in range(count):
            if tally := tallies.get(number):
                self._mix_rows = tally.mix_rows
            position = StreamPosition(trail(number + 1), self._mix_rows, self._whole_shards)
            progress.append((position, tally.counts if tally else None))
        self._ended = intake.has_ended
        end = intake.error or ((END, None, intake.tally.counts) if self._ended else None)
        made = tables.joined(parts, np.empty)
        read = made.read_apart if self._has_batches and isinstance(made, Deferred) else made.read
        return WorkUnit(read, range(count), progress, end)
