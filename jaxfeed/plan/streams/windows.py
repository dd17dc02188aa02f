"""The cursor that computes a chain's windows ahead, in parallel, and hands out their rows.

A window's output is a pure function of its number and its input. So a position is a window, an
offset into its output and the input's position before it, and resuming computes one window again.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import ClosedError, DataError
from jaxfeed.plan import measuring
from jaxfeed.plan.contracts.block_op import WindowRule
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.chain import Chain, Computed, Window, describe_row
from jaxfeed.plan.streams.cursor import (
    Cursor,
    EarlierPosition,
    Position,
    StreamNode,
    Tally,
    Traversal,
)
from jaxfeed.plan.streams.tables import Deferred, Items
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.run import Prefetcher

if TYPE_CHECKING:
    from jaxfeed.plan.streams.window_node import WindowNode

# The rows in a window when no stage asks for a size. Saved positions depend on it.
FALLBACK_WINDOW = 256
_LANE_WINDOW = 64  # the same, in a lane, of which one host may hold many
_SAMPLED_ROWS = 16
_MOST_ROWS_WITHOUT_OUTPUT = 1 << 16


class WindowPosition(NamedTuple):
    """A window, how many of its output items were taken, and the input's position before it.

    Attributes:
        first_row: The input's rows before the window, unless all windows so far were of one size.
        size: If the window is open, its input rows, unless they are what the plan would choose.
        taken: For `stats()`: the rows of named parts up to the open window's end, if some may end.
    """

    window: int
    offset: int
    input: Position  # `None` if the input has random access
    first_row: int | None = None
    size: int | None = None
    taken: dict[str, int] | None = None


def open_cursor(node: Node, traversal: Traversal, position: Position) -> Cursor:
    """Returns a cursor on any node. One with random access is read a window at a time."""
    if isinstance(position, EarlierPosition):
        assert traversal.history is not None
        return traversal.history.open(node, traversal, position)
    if node.random_access:
        return WindowCursor(Chain(node), traversal, position)
    return cast(StreamNode, node).open(traversal, position)


def parse_position(node: Node, stored: Any) -> Position:
    """Returns the position for `open_cursor` that saved state stores as nested lists."""
    if stored is None:
        return None
    if isinstance(stored, dict) and "earlier" in stored:
        return EarlierPosition(*stored["earlier"])
    if node.random_access:
        return WindowPosition(*stored)
    return cast(StreamNode, node).parse_position(stored)


def position_text(position: Position) -> str:
    """Returns a position as the JSON that `parse_position` reads."""
    return json.dumps(as_stored(position), separators=(",", ":"))


def as_stored(position: Position) -> Any:
    """Returns a position as plain JSON values, without the last fields if they have defaults."""
    if isinstance(position, dict):
        return {key: as_stored(inner) for key, inner in position.items()}
    if not isinstance(position, tuple | list):
        return position
    stored = list(map(as_stored, position))
    for default in reversed(getattr(position, "_field_defaults", {}).values()):
        if stored[-1] != as_stored(default):
            break
        stored.pop()
    return {"earlier": stored} if isinstance(position, EarlierPosition) else stored


def usual_size(chain: Chain, lane: Lane | None) -> int:
    """Returns the rows in a window, unless a rule, a schedule or the input's end says otherwise."""
    return chain.size or (1 if chain.base.batch_axes else _LANE_WINDOW if lane else FALLBACK_WINDOW)


class _ComputedWindow(NamedTuple):
    """A window that has been computed, with the input's position before and after it."""

    number: int
    rows: range
    laps: int
    before: Position
    after: Position
    tally: Tally
    computed: Computed


class WindowCursor(Cursor):
    """Submits each window as a job, and hands out the items of the oldest one."""

    def __init__(self, chain: Chain, traversal: Traversal, position: Any) -> None:
        if traversal.run.is_parallel or chain.base.is_live:  # references cannot cross processes
            traversal = traversal.replace(takes_references=False)
        self._chain, self._traversal, self.position = chain, traversal, position
        start: WindowPosition = position or WindowPosition(0, 0, None)
        self._next_number, self._resume_offset, inner = start[:3]
        self._resume_size, base, lane = start.size, chain.base, traversal.lane
        self._size = usual_size(chain, lane)
        self._schedule = next(filter(None, (each.window_schedule for each in chain.stages)), None)
        self._rule = chain.stages[0].rows_wanted if chain.stages else None
        if traversal.sampling and base.has_shards and not _needs_whole_windows(chain):
            self._size = min(self._size, _SAMPLED_ROWS)  # a spec is not worth fetching many shards
        self._base_rows = base.length
        if lane is not None and base.random_access:
            self._base_rows = lane.length(base.length, traversal.random_epoch)
        # Nothing may wait on a live input for rows that nobody has asked for yet.
        self._on_demand = chain.size is None and (base.is_live or traversal.sampling)
        self._wanted = self._size
        self._next_row = start.window * self._size if start.first_row is None else start.first_row
        self._is_even = start.first_row is None and not (self._rule or self._schedule)
        # A change of recipe needs the true size of a short last window.
        self._notes_short_window = lane is not None or base.has_named_mix

        self._input: Cursor | None = None
        self._input_tally = Tally()
        if not base.random_access:
            # A rule needs the rows' lengths, so rows that hide theirs are computed first.
            defers = traversal.defers and not (self._rule and chain.stages[0].needs_values)
            for_input = traversal.replace(
                tally=self._input_tally, defers=defers, takes_references=self._rule is None
            )
            self._input = open_cursor(base, for_input, inner)
        self._before = inner
        self._gathered: list[Items] = []
        self._input_ended = False

        cheap = self._input is not None and all(stage.is_cheap for stage in chain.stages)
        # A generator is read ahead only for worker processes, to keep more than one of them busy.
        waits = base.may_block or (base.is_live and not traversal.run.is_parallel)
        self._prefetcher = Prefetcher[_ComputedWindow](traversal.run, self, inline=cheap or waits)
        self._window: _ComputedWindow | None = None
        self._offset = self._length = self._nbytes = self._rows_without_output = self._laps = 0
        self._last_lap_with_output: int | None = None
        self._error: Exception | None = None
        self._look_ahead_pending = False
        self._taken: dict[str, int] = {}

    def expect(self, wanted: int) -> None:
        if (
            self._input is not None
            and self._chain.base.runs_users_code
            and self._chain.base.parents
        ):
            self._input.expect(wanted)  # waiting for that input here would hold up the other lanes
        elif not self._traversal.sampling:
            self._prefetcher.look_ahead(1)

    def ready(self, wanted: int) -> int:
        if self._look_ahead_pending:
            self._look_ahead()
        while self._offset >= self._length:
            if self._error is not None:
                raise self._error
            # While sampling, windows grow for as long as a filter lets nothing through.
            fruitless = self._rows_without_output if self._traversal.sampling else 0
            self._wanted = min(max(wanted, fruitless), self._size)
            if self._traversal.lane is not None and not self._traversal.sampling:
                self._prefetcher.use_idle_threads()
            window = self._prefetcher.next()
            if window is None:
                self._traversal.tally.add(self._input_tally.drain())
                return 0
            self._enter(window)
        return self._length - self._offset

    def take(self, count: int) -> Items:
        window, start = self._window, self._offset
        assert window is not None
        self._offset += count
        if self._offset < self._length or window.computed.error is not None:
            self.position = WindowPosition(window.number, self._offset, window.before)
            if not self._is_even:
                self.position = self.position._replace(
                    first_row=window.rows.start, size=len(window.rows)
                )
            if self._taken:
                self.position = self.position._replace(taken=self._taken)
        else:
            self.position = self._after(window)
        return window.computed.table.cut(start, self._offset)

    def _after(self, window: _ComputedWindow) -> WindowPosition:
        first_row = None if self._is_even else window.rows.stop
        return WindowPosition(window.number + 1, 0, window.after, first_row)

    def laps(self) -> int:
        return self._laps

    def close(self) -> None:
        self._prefetcher.close()
        if self._input is not None:
            self._input.close()

    def _enter(self, window: _ComputedWindow) -> None:
        """Makes `window` the one that `take` draws from, and passes on its counts."""
        table, counts, self._error = window.computed
        is_first = self._window is None
        self._window, self._length = window, len(table)
        self._offset, self._resume_offset = self._resume_offset, 0
        if self._notes_short_window and len(window.rows) < self._size and self._error is None:
            self._is_even = False
        if self._length > 1 and (base := self._chain.base).has_named_stream_that_ends:
            self._taken = self._traversal.rows_taken(base, window.after)
        window.tally.counts.update(counts)
        if self._offset:  # the run that saved the position has counted this window
            window.tally.counts.clear()
        self._traversal.tally.add(window.tally)

        self._laps = window.laps
        if self._length or self._last_lap_with_output is None:
            self._rows_without_output, self._last_lap_with_output = 0, window.laps
        self._rows_without_output += 0 if self._length else len(window.rows)
        is_stuck = (
            self._rows_without_output > _MOST_ROWS_WITHOUT_OUTPUT
            and window.laps > self._last_lap_with_output + 1 + self._traversal.most_empty_passes
        )
        if is_stuck and self._error is None:
            self._error = DataError(
                f"{self._rows_without_output} consecutive rows, more than a whole pass of "
                "repeat(), were filtered out or dropped, so no row would ever come. Check the "
                "filter."
            )
        if self._error is None:
            self._nbytes = max(nbytes := table.nbytes(), self._nbytes // 2)
            if self._traversal.lane is not None:  # the open windows of many lanes add up
                self._prefetcher.hold(nbytes)
            # Looking ahead waits for the input, which must not delay the very first item.
            self._look_ahead_pending = is_first and self._input is not None
            if not self._look_ahead_pending:
                self._look_ahead()

    def _look_ahead(self) -> None:
        """Submits only two jobs at a time, because submitting one means waiting for its input."""
        self._look_ahead_pending = False
        self._prefetcher.look_ahead(2)

    def expected_bytes(self) -> int:
        return self._nbytes

    def next_job(self) -> Callable[[], _ComputedWindow] | None:
        """For the prefetcher: takes the next window's input, and returns the job to compute it."""
        if self._input_ended:
            return None
        base, size = self._chain.base, self._wanted if self._on_demand else self._size
        table, error, after = None, None, None
        size = self._schedule(self._next_number) if self._schedule else size
        rule, size = (None, self._resume_size) if self._resume_size else (self._rule, size)
        if self._input is None:
            size = min(size, self._base_rows - self._next_row)
            reach = (self._next_row + size) * (lane.lanes if (lane := self._traversal.lane) else 1)
            tally = Tally(mix_rows=reach if base.has_mix else 0)
            laps = (reach - size) // max(base.cycle, 1) if base.length == ENDLESS else 0
        else:
            if isinstance(self._before, EarlierPosition):  # or each change would add a layer
                self._before = self._input.start()
            table, error = self._gather(self._input, size, rule)
            size, after, tally = len(table), self._input.position, self._input_tally
            laps = self._input.laps()
            if isinstance(table, Deferred) and not (self._traversal.defers or base.is_live):
                self._prefetcher.use_threads()  # reading the rows is work, even for cheap stages
        if size <= 0 and error is None:
            self._input_ended = True
            return None
        number, rows = self._next_number, range(self._next_row, self._next_row + size)
        self._resume_size = None
        head = (number, rows, laps, self._before, after, tally.drain())
        self._next_number, self._next_row, self._before = number + 1, rows.stop, after
        self._input_ended = error is not None
        chain, traversal = self._chain, self._traversal
        return lambda: _ComputedWindow(*head, chain.compute(traversal, number, rows, table, error))

    def _gather(
        self, source: Cursor, size: int, rule: WindowRule | None
    ) -> tuple[Items, Exception | None]:
        """Returns the next `size` rows of the input, or those before its end or its error.

        With a `rule`, it stops as soon as that asks for no more rows.
        """
        error = None
        try:
            if rule is None:
                gather(source, size, self._gathered)
            else:
                self._gather_by_rule(source, size, rule)
        except ClosedError:
            raise
        except Exception as raised:
            error = raised
        table = tables.joined(self._gathered, self._traversal.run.destination.empty)
        self._gathered = []
        return table, error

    def _gather_by_rule(self, source: Cursor, most: int, rule: WindowRule) -> None:
        stage, context = self._chain.stages[0], self._traversal.run.context
        count, totals = 0, np.zeros(len(stage.parent.schema.fields), np.int64)
        while more := min(rule(count, totals), most - count):
            measured = len(self._gathered)
            has_ended = gather(source, count + more, self._gathered) < count + more
            for items in self._gathered[measured:]:
                totals += _total_lengths(stage, items, context)
            if has_ended:
                return
            count += more


class OneWindow(WindowCursor):
    """Ends with the window that its position lies in."""

    def next_job(self) -> Callable[[], _ComputedWindow] | None:
        job = super().next_job()
        self._input_ended = True
        return job

    def end(self) -> Position:
        """Returns the position after the window, once `ready` has been called."""
        return self.position if self._window is None else self._after(self._window)


def gather(source: Cursor, size: int, gathered: list[Items]) -> int:
    """Adds to `gathered` until it holds `size` items or the source ends, and returns how many."""
    count = sum(map(len, gathered))  # Ctrl-C may have left some
    while count < size and (ready := source.ready(size - count)):
        gathered.append(source.take(min(ready, size - count)))
        count += len(gathered[-1])
    return count


def _total_lengths(stage: WindowNode, items: Items, context: Context) -> list[int]:
    rows, base = np.arange(len(items)), stage.parent
    describe = functools.partial(describe_row, base, Request.of(rows), items.places)
    request = Window(items, rows, rows, describe).request(context)
    lengths = measuring.lengths(stage.rows, request, range(len(base.schema.fields)))
    return [int(each.sum()) for each in lengths]


def _needs_whole_windows(chain: Chain) -> bool:
    return any(stage.needs_whole_windows for stage in chain.stages)
