"""The cursor that finishes what an earlier recipe left open, and then goes on with the new one."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import ClosedError, DataError, StateError, WorkerError
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.recipes import added_shards, carrying, taken
from jaxfeed.plan.recipes.outline import Dropped, Outline, value_of, with_settings
from jaxfeed.plan.recipes.places import Place, at_row, counterparts
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams import checksums
from jaxfeed.plan.streams.cursor import (
    Cursor,
    EarlierPosition,
    Position,
    StreamNode,
    Tally,
    Traversal,
)
from jaxfeed.plan.streams.positions import (
    WindowPosition,
    as_stored,
    parse_position,
    window_has_changed,
)
from jaxfeed.plan.streams.tables import Deferred, Items, Table
from jaxfeed.plan.streams.window_node import WindowNode
from jaxfeed.plan.streams.windows import OneWindow, gather, open_cursor
from jaxfeed.rows.columns import Column

_IN_OPEN_WINDOW = (
    "jaxfeed: this row's window was open when the plan changed, so the earlier plan computes it. "
    "Mend the function, or make the change at an earlier checkpoint."
)


class Recipes:
    """Implements `History`."""

    def open(self, node: Node, traversal: Traversal, position: EarlierPosition) -> Cursor:
        if node.traits.is_remote_stream:  # its workers finish it
            return cast(StreamNode, node).open(traversal, as_stored(position))
        if not isinstance(node, Dropped):
            return _Handover(node, traversal, position)
        if not node.random_access:
            return cast(StreamNode, node).open(traversal, position)
        rows = (
            position.stored
            and Place.of(node, parse_position(node, position.stored), traversal.lane).rows_read
        )
        return open_cursor(node, traversal, at_row((rows or 0) + position.skip))

    def rows_taken(self, node: Node, position: Position, lane: Lane | None) -> dict[str, int]:
        return taken.rows_taken(node, position, lane)


class _Handover(Cursor):
    """Skips the earlier node's used items, hands out the rest of its open window, and switches."""

    def __init__(self, new: Node, traversal: Traversal, position: EarlierPosition) -> None:
        self._new, self._traversal, self.position = new, traversal, position
        self._cursor: Cursor | None = None
        self._window: OneWindow | None = None
        self._replay = replaying(traversal)
        self._is_early = traversal.defers  # it computes the open window before that is needed

    def start(self) -> Position:
        self._current()
        return self.position

    def _current(self) -> Cursor:
        if self._cursor is None:
            while isinstance(self.position, EarlierPosition) and self._window is None:
                self._resolve(self.position)
            self._cursor = self._window or open_cursor(self._new, self._traversal, self.position)
        return self._cursor

    def _resolve(self, position: EarlierPosition) -> None:
        lane = self._traversal.lane
        old, at = carrying.recalled(self._new, position, lane)
        if position.skip:
            with self._naming_excluded(old):
                at = skipped(self._replay, old, at, position.skip, position.checksum)
        elif (
            isinstance(at, WindowPosition)
            and not old.random_access
            and (position.repacked or Place.of(old, at, lane).used is None)
        ):
            return self._open_window(cast(WindowNode, old), at, position)
        self.position = carrying.carried(old, self._new, at, lane)

    def _open_window(self, old: WindowNode, at: WindowPosition, position: EarlierPosition) -> None:
        """If the length of its last pack has changed, the rows that are left are packed anew."""
        stages, repacked, outline = (
            list(old.chain.stages),
            list(position.repacked),
            position.outline,
        )
        for last in [n for n, each in enumerate(stages) if each.setting and each.setting.finish][
            -1:
        ]:
            was, now = stages[last], cast(Any, counterparts(old.chain, self._new)[last])
            if (length := value_of(was)) != value_of(now):
                repacked.append([length, at.offset])
                at = at._replace(offset=0, seen=None)
            repacked, options = now.setting.finish(repacked)
            stages[last] = dataclasses.replace(now, parent=was.parent).with_options(**options)
            outline = _with_length(old, outline, was, value_of(now))
        self._old, self._outline, self._repacked = old, outline, repacked
        self._is_uncounted, self._start = at.offset == 0, at
        chain = dataclasses.replace(old.chain, stages=tuple(stages))
        self._is_early &= chain.is_row_wise
        defers = self._replay.defers and not self._is_early
        self._window = OneWindow(chain, self._replay.replace(defers=defers), at)

    def expect(self, wanted: int) -> None:
        self._current().expect(wanted)

    def ready(self, wanted: int) -> int:
        """The new plan may be the cure for a bad row, so it takes over at a row that fails twice.

        A read that fails only once must not change the batches. To find such a row, the window is
        computed early. If that fails elsewhere, as at a row that was skipped, it is deferred again.
        """
        failed_at = None
        while True:
            cursor, window = self._current(), self._window
            try:
                if (ready := cursor.ready(wanted)) or window is None:
                    return ready
                self._switch(window.end())
            except (ClosedError, WorkerError, MemoryError, StateError):
                raise
            except Exception:
                good = None if window is None else window.rows_before_error()
                if good is None and window and self._is_early:
                    self._drop_cursor()
                    self._is_early = False
                    continue
                if good is None or failed_at not in (None, good):
                    with self._naming_excluded(self._old if window else self._new):
                        raise
                if failed_at is None:
                    self._drop_cursor()
                    failed_at = good
                    continue
                self._switch(self._after_rows(good))
            failed_at = None

    @contextlib.contextmanager
    def _naming_excluded(self, old: Node) -> Iterator[None]:
        """Explains an error in a shard that the new plan excludes, but that `old` must read."""
        try:
            yield
        except DataError as error:
            paths = _excluded(self._new) - _excluded(old)
            if path := next((each for each in paths if repr(each) in str(error)), None):
                raise StateError(
                    f"{path!r} is excluded, but a window that was open at the checkpoint holds "
                    "rows of it, and they can no longer be read. Put the file back as it was "
                    "until a later checkpoint, or restore one from before the shard was opened."
                ) from error
            raise

    def _after_rows(self, count: int) -> WindowPosition:
        """Returns the earlier plan's position after some input rows of the open window."""
        at, place = self._start, Place.of(self._old, self._start, self._traversal.lane)
        base = place.chain.base
        inner = None if base.random_access else carrying.earlier(base, at.input, count)
        return WindowPosition(at.window + 1, 0, inner, place.first_row + count)

    def take(self, count: int) -> Items:
        cursor = self._current()
        items = cursor.take(count)
        if self._window is None:
            self.position = cursor.position
            return items
        self._pass_on_counts()
        if cursor.position.offset:
            self.position = EarlierPosition(
                self._outline, as_stored(cursor.position), 0, self._repacked
            )
        else:
            self._switch(cursor.position)
        if isinstance(items, Table):
            return items
        context = self._replay.run.context

        def read(request: Request) -> list[Column]:
            try:
                return items.read(request.replace(context=context))
            except Exception as error:
                error.add_note(_IN_OPEN_WINDOW)
                raise

        return Deferred.of(read, len(items), items, places=items.places)

    def _pass_on_counts(self) -> None:
        """Of a window's counts, only those of rows that the new length does not hold are new."""
        tally, replayed = self._traversal.tally, self._replay.tally.drain()
        tally.mix_rows = max(tally.mix_rows, replayed.mix_rows)
        for name in ("truncated_rows", "dropped_rows") if self._is_uncounted else ():
            tally.counts[name] += replayed.counts[name]

    def _switch(self, closed: Position) -> None:
        self._drop_cursor()
        self.position = carrying.carried(self._old, self._new, closed, self._traversal.lane)

    def _drop_cursor(self) -> None:
        self.close()
        self._cursor = self._window = None

    def laps(self) -> int:
        return self._cursor.laps() if self._cursor else 0

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()


def _excluded(node: Node) -> set[str]:
    sources = added_shards.sources(node)
    return {str(source.op.name_of(shard)) for source in sources for shard in source.excluded}


def replaying(traversal: Traversal) -> Traversal:
    """Worker processes know only the new plan, and the earlier run has counted these rows."""
    run = copy.copy(traversal.run)
    run.context = run.context.for_one_call(lambda: True)
    run.context.call_in_process = None
    return traversal.replace(run=run, tally=Tally())


def skipped(
    traversal: Traversal, node: Node, position: Position, count: int, checksum: int | None = None
) -> Position:
    """Returns the position after `count` more items, of which only the order is computed."""
    if not count:
        return position
    cursor = open_cursor(node, traversal.replace(defers=True, is_exact=True, trace=None), position)
    try:
        gather(cursor, count, items := list[Items]())
    finally:
        cursor.close()
    found = checksums.checksum(np.concatenate([np.arange(0), *(each.ids for each in items)]))
    if checksum not in (None, found) and not any(s.name == Dropped.name for s in stages_of(node)):
        raise window_has_changed()
    return cursor.position


def _with_length(old: Node, stored: Any, pack: Node, length: Any) -> Outline:
    """Returns the outline of `old`, with another length for one of its packs."""
    outline = Outline(*stored)
    pairs = zip(with_settings(old), outline.settings, strict=True)
    return outline._replace(settings=[length if node is pack else was for node, was in pairs])
