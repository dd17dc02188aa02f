"""The cursor that computes a chain's windows ahead, in parallel, and hands out their rows.

A window's output is a pure function of its number and its input. So a position is a window, an
offset into its output and the input's position before it, and resuming computes one window again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxfeed.errors import ClosedError, DataError
from jaxfeed.execution.run import Prefetcher
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.streams import tables
from jaxfeed.streams.chain import Chain, Computed
from jaxfeed.streams.cursor import Cursor, StreamNode, Tally, Traversal
from jaxfeed.streams.tables import Items

FREE_WINDOW = 256  # rows, where the size does not show in the output. Stored positions count in it.
_START: Any = (0, 0, None)
_FEWEST_FRUITLESS_ROWS = 1 << 16


class _Loaded(NamedTuple):
    number: int
    rows: int  # of input
    laps: int
    before: Any  # the input's position
    after: Any
    tally: Tally
    computed: Computed


class WindowCursor(Cursor):
    def __init__(self, chain: Chain, within: Traversal, position: Any) -> None:
        self._chain, self._within, self.position = chain, within, position
        number, offset, inner = position or _START
        self._next_number: int = number
        self._skip: int = offset
        base = chain.base
        self._size = chain.size or (1 if base.batch_axes else FREE_WINDOW)
        # Nothing may wait on a live input for rows that nobody has asked for yet.
        self._on_demand = chain.size is None and (base.is_live or within.sampling)
        self._wanted = self._size
        self._next_row = self._next_number * self._size

        self._input: Cursor | None = None
        self._input_tally = Tally()
        if isinstance(base, StreamNode):
            self._input = base.open(within.replace(tally=self._input_tally), inner)
        self._before = inner
        self._gathered: list[Items] = []
        self._input_ended = False

        cheap = self._input is not None and all(stage.is_cheap for stage in chain.stages)
        # A generator is read ahead only for worker processes, which would otherwise take turns.
        waits = base.may_block or (base.is_live and not within.run.is_parallel)
        self._prefetcher: Prefetcher[_Loaded] = Prefetcher(within.run, self, inline=cheap or waits)
        self._window: _Loaded | None = None
        self._offset = self._length = self._nbytes = self._fruitless = self._laps = 0
        self._fruitful_lap: int | None = None
        self._error: Exception | None = None
        self._owes_look_ahead = False

    def ready(self, wanted: int) -> int:
        if self._owes_look_ahead:
            self._look_ahead()
        while self._offset >= self._length:
            if self._error is not None:
                raise self._error
            self._wanted = min(max(wanted, self._fruitless * self._within.sampling), self._size)
            window = self._prefetcher.next()
            if window is None:
                self._within.tally.add(self._input_tally.drain())
                return 0
            self._enter(window)
        return self._length - self._offset

    def take(self, count: int) -> Items:
        window, start = self._window, self._offset
        assert window is not None
        self._offset += count
        if self._offset < self._length or window.computed.error is not None:
            self.position = (window.number, self._offset, window.before)
        else:
            self.position = (window.number + 1, 0, window.after)
        return window.computed.table.cut(start, self._offset)

    def laps(self) -> int:
        return self._laps

    def close(self) -> None:
        self._prefetcher.close()
        if self._input is not None:
            self._input.close()

    def _enter(self, window: _Loaded) -> None:
        table, counts, self._error = window.computed
        is_first = self._window is None
        self._window, self._length = window, len(table)
        self._offset, self._skip = self._skip, 0
        window.tally.counts.update(counts)
        if self._offset:  # the run that saved the position has counted this window
            window.tally.counts.clear()
        self._within.tally.add(window.tally)

        self._laps = window.laps
        if self._length or self._fruitful_lap is None:
            self._fruitless, self._fruitful_lap = 0, window.laps
        self._fruitless += 0 if self._length else window.rows
        hopeless = self._fruitless > _FEWEST_FRUITLESS_ROWS and window.laps > self._fruitful_lap + 1
        if hopeless and self._error is None:
            self._error = DataError(
                f"{self._fruitless} consecutive rows, more than a whole pass of repeat(), were "
                "filtered out or dropped, so no row would ever come. Check the filter."
            )
        if self._error is None:
            self._nbytes = max(table.nbytes(), self._nbytes // 2)
            self._owes_look_ahead = is_first and self._input is not None
            if not self._owes_look_ahead:
                self._look_ahead()

    def _look_ahead(self) -> None:
        """Each job ahead makes us wait for its input: get there in steps, after the first items."""
        self._owes_look_ahead = False
        self._prefetcher.look_ahead(2)

    def expected_bytes(self) -> int:
        return self._nbytes

    def next_job(self) -> Callable[[], _Loaded] | None:
        if self._input_ended:
            return None
        base, size = self._chain.base, self._wanted if self._on_demand else self._size
        table, error, after = None, None, None
        if self._input is None:
            size = min(size, base.length - self._next_row)
            tally = Tally(reach=(self._next_row + size) * base.has_mix)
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
        chain, within = self._chain, self._within
        return lambda: _Loaded(*head, chain.compute(within, number, rows, table, error))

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
        table = tables.joined(self._gathered, self._within.run.destination.empty)
        self._gathered = []
        return table, error
