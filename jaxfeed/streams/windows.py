"""The cursor that computes a chain's windows ahead, in parallel, and hands out their rows.

A window's output is a pure function of its number and its input. So a position is a window, an
offset into its output and the input's position before it, and resuming computes one window again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from jaxfeed.errors import ClosedError, DataError
from jaxfeed.execution.run import Prefetcher
from jaxfeed.plan.node import Node
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.streams import tables
from jaxfeed.streams.chain import Chain, Computed
from jaxfeed.streams.cursor import Cursor, Position, StreamNode, Tally, Traversal
from jaxfeed.streams.tables import Items

# The rows in a window when no stage asks for a size. Saved positions depend on it.
FALLBACK_WINDOW = 256
_MOST_ROWS_WITHOUT_OUTPUT = 1 << 16


class WindowPosition(NamedTuple):
    """A window, how many of its output items were taken, and the input's position before it."""

    window: int
    offset: int
    input: Position  # `None` if the input has random access


def open_cursor(node: Node, traversal: Traversal, position: Position) -> Cursor:
    """Returns a cursor on any node. One with random access is read a window at a time."""
    if node.random_access:
        return WindowCursor(Chain(node), traversal, position)
    return cast(StreamNode, node).open(traversal, position)


def parse_position(node: Node, stored: Any) -> Position:
    """Returns the position for `open_cursor` that saved state stores as nested lists."""
    if stored is None:
        return None
    if node.random_access:
        return WindowPosition(*stored)
    return cast(StreamNode, node).parse_position(stored)


class _ComputedWindow(NamedTuple):
    """A window that has been computed, with the input's position before and after it."""

    number: int
    input_rows: int
    laps: int
    before: Position
    after: Position
    tally: Tally
    computed: Computed


class WindowCursor(Cursor):
    """Submits each window as a job, and hands out the items of the oldest one."""

    def __init__(self, chain: Chain, traversal: Traversal, position: Any) -> None:
        self._chain, self._traversal, self.position = chain, traversal, position
        number, offset, inner = position or WindowPosition(0, 0, None)
        self._next_number: int = number
        self._resume_offset: int = offset
        base = chain.base
        self._size = chain.size or (1 if base.batch_axes else FALLBACK_WINDOW)
        # Nothing may wait on a live input for rows that nobody has asked for yet.
        self._on_demand = chain.size is None and (base.is_live or traversal.sampling)
        self._wanted = self._size
        self._next_row = self._next_number * self._size

        self._input: Cursor | None = None
        self._input_tally = Tally()
        if not base.random_access:
            self._input = open_cursor(base, traversal.replace(tally=self._input_tally), inner)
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

    def ready(self, wanted: int) -> int:
        if self._look_ahead_pending:
            self._look_ahead()
        while self._offset >= self._length:
            if self._error is not None:
                raise self._error
            # While sampling, windows grow for as long as a filter lets nothing through.
            fruitless = self._rows_without_output if self._traversal.sampling else 0
            self._wanted = min(max(wanted, fruitless), self._size)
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
        else:
            self.position = WindowPosition(window.number + 1, 0, window.after)
        return window.computed.table.cut(start, self._offset)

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
        window.tally.counts.update(counts)
        if self._offset:  # the run that saved the position has counted this window
            window.tally.counts.clear()
        self._traversal.tally.add(window.tally)

        self._laps = window.laps
        if self._length or self._last_lap_with_output is None:
            self._rows_without_output, self._last_lap_with_output = 0, window.laps
        self._rows_without_output += 0 if self._length else window.input_rows
        is_stuck = (
            self._rows_without_output > _MOST_ROWS_WITHOUT_OUTPUT
            and window.laps > self._last_lap_with_output + 1
        )
        if is_stuck and self._error is None:
            self._error = DataError(
                f"{self._rows_without_output} consecutive rows, more than a whole pass of "
                "repeat(), were filtered out or dropped, so no row would ever come. Check the "
                "filter."
            )
        if self._error is None:
            self._nbytes = max(table.nbytes(), self._nbytes // 2)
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
        if self._input is None:
            size = min(size, base.length - self._next_row)
            tally = Tally(mix_rows=self._next_row + size if base.has_mix else 0)
            laps = self._next_row // max(base.cycle, 1) if base.length == ENDLESS else 0
        else:
            table, error = self._gather(self._input, size)
            size, after, tally = len(table), self._input.position, self._input_tally
            laps = self._input.laps()
        if size <= 0 and error is None:
            self._input_ended = True
            return None
        number, rows = self._next_number, range(self._next_row, self._next_row + size)
        head = (number, size, laps, self._before, after, tally.drain())
        self._next_number, self._next_row, self._before = number + 1, rows.stop, after
        self._input_ended = error is not None
        chain, traversal = self._chain, self._traversal
        return lambda: _ComputedWindow(*head, chain.compute(traversal, number, rows, table, error))

    def _gather(self, source: Cursor, size: int) -> tuple[Items, Exception | None]:
        """Returns the next `size` rows of the input, or those before its end or its error."""
        error = None
        try:
            left = size - sum(map(len, self._gathered))  # Ctrl-C may have left some
            while left > 0 and (ready := source.ready(left)):
                self._gathered.append(source.take(min(ready, left)))
                left -= len(self._gathered[-1])
        except ClosedError:
            raise
        except Exception as raised:
            error = raised
        table = tables.joined(self._gathered, self._traversal.run.destination.empty)
        self._gathered = []
        return table, error
