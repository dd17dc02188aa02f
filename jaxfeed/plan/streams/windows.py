"""The cursor that computes a chain's windows ahead, in parallel, and hands out their rows.

A window's output is a pure function of its number and its input. So a position is a window, an
offset into its output and the input's position before it, and resuming computes one window again.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import DataError
from jaxfeed.plan.node import Node
from jaxfeed.plan.run import Prefetcher
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.chain import Chain, Span
from jaxfeed.plan.streams.checksums import Checksums
from jaxfeed.plan.streams.cursor import (
    Cursor,
    EarlierPosition,
    Position,
    StreamNode,
    Tally,
    Traversal,
)
from jaxfeed.plan.streams.intake import Cut, Intake
from jaxfeed.plan.streams.marks import Marks
from jaxfeed.plan.streams.positions import WindowPosition, window_has_changed
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.window_rules import size_by_rule
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.runtime.pace import Pace

# The rows in a window when no stage asks for a size. Saved positions depend on it.
FALLBACK_WINDOW = 256
_LANE_WINDOW = 64  # the same, in a lane, of which one host may hold many
_SAMPLED_ROWS = 16
_MOST_SPAN_ROWS = 1 << 17
_SPAN_BYTES, _ALL_SPANS_BYTES = 1 << 21, 1 << 24  # a few cursors may each have more than the first
_MOST_FILL_SECONDS = 0.1  # a span's first item waits for all of its input
_MOST_ROWS_WITHOUT_OUTPUT = 1 << 16


def open_cursor(node: Node, traversal: Traversal, position: Position) -> Cursor:
    """Returns a cursor on any node. One with random access is read a window at a time."""
    if isinstance(position, EarlierPosition):
        assert traversal.history is not None
        return traversal.history.open(node, traversal, position)
    if node.random_access:
        return WindowCursor(Chain(node), traversal, position)
    return cast(StreamNode, node).open(traversal, position)


def usual_size(chain: Chain, lane: Lane | None) -> int:
    """Returns the rows in a window, unless a rule, a schedule or the input's end says otherwise."""
    return chain.size or (
        1 if chain.base.traits.batch_axes else _LANE_WINDOW if lane else FALLBACK_WINDOW
    )


class _Done(NamedTuple):
    """What one job has made. `tallies` has the counts of each window that has any.

    `good` is how many input rows come before the error, and `ids` is for `Marks`.
    """

    span: Span
    trail: Callable[[int], Position]
    laps: int
    items: Items
    edges: list[int]
    tallies: dict[int, Tally]
    error: Exception | None
    seconds: float
    good: int
    ids: Checksums | None


def _compute(
    chain: Chain, traversal: Traversal, span: Span, cut: Cut, laps: int, error: Exception | None
) -> _Done:
    began = time.perf_counter()
    if span.items is not None and cut.parts:
        span = span._replace(items=tables.joined(cut.parts, traversal.run.destination.empty))
    window, report, good, error = chain.compute(traversal, span, error)
    count = -(len(span.rows) // -span.size) or 1
    if error is not None:
        count = min(good // span.size + 1, count)
    items = Table([]) if window is None or not len(window.origins) else window.items
    edges = [0, len(items)]
    if count > 1:  # a shuffle leaves origins unsorted, but only within each window
        origins = window.origins if window else np.empty(0, np.int64)
        edges[1:1] = origins.searchsorted(np.arange(1, count) * span.size).tolist()
    tallies = {number: tally for number, tally in cut.tallies.items() if number < count}
    for name, steps, amount in report.counted:
        for number, times in enumerate(np.bincount(steps // span.size).tolist()):
            if times:
                tallies.setdefault(number, Tally()).counts[name] += times * amount
    ids = None
    if chain.reshapes and not (traversal.sampling or traversal.trace):
        ids = Checksums(
            ((span.items or Table([])) if chain.rows_per_item(span.number) else items).ids
        )
    span, seconds = span._replace(items=None), time.perf_counter() - began
    return _Done(span, cut.trail, laps, items, edges, tallies, error, seconds, good, ids)


class WindowCursor(Cursor):
    """Submits windows as jobs, each with as many as suit it, and hands out the oldest's items."""

    def __init__(self, chain: Chain, traversal: Traversal, position: Any) -> None:
        base, lane, run = chain.base, traversal.lane, traversal.run
        if base.traits.is_live:
            traversal = traversal.replace(takes_references=False)
        self._chain, self._traversal, self.position = chain, traversal, position
        start: WindowPosition = position or WindowPosition(0, 0, None)
        self._next_number, self._resume_offset, inner = start[:3]
        self._resume_size, self._size = start.size, usual_size(chain, lane)
        self._resume_seen = start.seen
        if (
            traversal.sampling
            and base.traits.has_shards
            and not any(s.own_traits.batch_axes for s in chain.stages)
        ):
            self._size = min(self._size, _SAMPLED_ROWS)  # a spec is not worth fetching many shards
        self._base_rows = base.length
        if lane is not None and base.random_access:
            self._base_rows = lane.length(base.length, traversal.random_epoch)
        # Nothing may wait on a live input for rows that nobody has asked for yet.
        self._on_demand = chain.size is None and (base.traits.is_live or traversal.sampling)
        self._wanted = self._size
        self._next_row = start.window * self._size if start.first_row is None else start.first_row
        self._is_even = start.first_row is None and not (chain.rule or chain.schedule)
        # Each window of a mix has a tally of its own, so nothing is gained by merging them.
        is_plain = not (
            base.traits.has_mix or base.traits.is_live or traversal.sampling or traversal.is_exact
        )
        self._merges = is_plain and traversal.merges and chain.merges_windows
        self._pace = run.context.resource((Pace, base, chain.stages), Pace)
        self._intake: Intake | None = None
        if not base.random_access:
            # A rule needs the rows' lengths, so rows that hide theirs are computed first.
            defers = traversal.defers and not (chain.rule and chain.stages[0].needs_values)
            for_input = traversal.replace(
                tally=Tally(), defers=defers, takes_references=chain.rule is None
            )
            self._intake = Intake(open_cursor(base, for_input, inner), for_input.tally, inner)
        self._has_begun = self._input_ended = self._look_ahead_pending = False
        only_plans = traversal.defers and not (
            chain.eager_stages or (chain.needs_values and not chain.rule)
        )
        is_cheap = only_plans or all(stage.windowing.makes_views for stage in chain.stages)
        # A generator is read ahead only for worker processes, to keep more than one of them busy.
        waits = base.traits.may_block or (base.traits.is_live and not run.is_parallel)
        self._prefetcher = Prefetcher[_Done](run, self, (is_cheap and bool(self._intake)) or waits)
        self._done: _Done | None = None
        self._marks: Marks | None = None
        self._window = self._offset = self._stop = self._rows_without_output = self._laps = 0
        self._fill_seconds = 0.0  # what it last took to gather one window's input
        self._last_lap_with_output: int | None = None
        self._error: Exception | None = None
        self._taken: dict[str, int] | None = None

    def expect(self, wanted: int) -> None:
        base = self._chain.base
        if self._intake and (
            self._prefetcher.is_inline or (base.traits.runs_users_code and base.parents)
        ):
            self._intake.source.expect(wanted)  # waiting for it here would hold up the other lanes
        elif not self._traversal.sampling:
            self._prefetcher.look_ahead(1)

    def ready(self, wanted: int) -> int:
        if self._look_ahead_pending:
            self._look_ahead()
        while self._offset >= self._stop:
            if self._done is not None and self._window < len(self._done.edges) - 1:
                self._enter_windows(self._done)
                continue
            if self._error is not None:
                raise self._error
            # While sampling, windows grow for as long as a filter lets nothing through.
            fruitless = self._rows_without_output if self._traversal.sampling else 0
            self._wanted = min(max(wanted, fruitless), self._size)
            if not (self._traversal.sampling or self._chain.base.traits.is_live):
                self._prefetcher.use_idle_threads()
            if (done := self._prefetcher.next()) is None:
                if self._resume_offset:
                    raise window_has_changed()
                if self._intake is not None:
                    self._traversal.tally.add(self._intake.tally.drain())
                return 0
            self._enter(done)
        return self._stop - self._offset

    def trail(self) -> Callable[[int], Position]:
        assert self._marks is not None
        return functools.partial(self._marks.position, self._offset)

    def take(self, count: int) -> Items:
        assert self._done is not None and self._marks is not None
        self.position = self._marks.position(self._offset, count)
        self._offset += count
        return self._done.items.cut(self._offset - count, self._offset)

    def laps(self) -> int:
        return self._laps

    def close(self) -> None:
        self._prefetcher.close()
        if self._intake is not None:
            self._intake.source.close()

    def _enter(self, done: _Done) -> None:
        """Makes `done` the span that `take` draws from."""
        base, rows, count = self._chain.base, len(done.span.rows), len(done.items)
        is_first, self._done, self._error = self._done is None, done, done.error
        self._offset, self._resume_offset = self._resume_offset, 0
        self._window = self._stop = 0
        if self._offset and (tally := done.tallies.get(0)):  # the saving run counted this window
            tally.counts.clear()
        # A change of recipe needs the true size of a short last window.
        if (
            (self._traversal.lane or base.traits.has_named_mix)
            and rows < self._size
            and not done.error
        ):
            self._is_even = False
        if count > 1 and base.traits.has_named_stream_that_ends:
            self._taken = self._traversal.rows_taken(base, done.trail(rows)) or None
        facts = self._is_even, done.error is not None, self._taken
        per_item = self._chain.rows_per_item(done.span.number)
        self._marks = Marks(done.span, done.edges, done.trail, *facts, done.ids, per_item)
        if self._offset and not self._holds_what_it_did(done, self._marks):
            self._done, self._error = None, window_has_changed()
            return
        self._check_progress(done)
        if self._error is None:
            self._note_cost(done)
            # Looking ahead waits for the input, which must not delay the very first item.
            self._look_ahead_pending = is_first and self._intake is not None
            if not self._look_ahead_pending:
                self._look_ahead()

    def _holds_what_it_did(self, done: _Done, marks: Marks) -> bool:
        """Whether a restored window begins with the items that the saving run took from it."""
        if self._offset > done.edges[1]:
            return done.error is not None  # which is the better thing to raise
        was = self._resume_seen
        return not (was and marks.ids) or was["seen"][0] == marks.seen(0, self._offset)[0]

    def _enter_windows(self, done: _Done) -> None:
        """Passes on the next window's counts. Those after it that have none are ready with it."""
        if tally := done.tallies.pop(self._window, None):
            self._traversal.tally.add(tally)
        self._window = min(done.tallies, default=len(done.edges) - 1)
        self._stop = done.edges[self._window]

    def _check_progress(self, done: _Done) -> None:
        self._laps = done.laps
        if len(done.items) or self._last_lap_with_output is None:
            self._rows_without_output, self._last_lap_with_output = 0, done.laps
        self._rows_without_output += 0 if len(done.items) else len(done.span.rows)
        is_stuck = (
            self._rows_without_output > _MOST_ROWS_WITHOUT_OUTPUT
            and done.laps > self._last_lap_with_output + 1 + self._traversal.most_empty_passes
        )
        if is_stuck and self._error is None:
            self._error = DataError(
                f"{self._rows_without_output} consecutive rows, more than a whole pass of "
                "repeat(), were filtered out or dropped, so no row would ever come. Check the "
                "filter."
            )

    def _note_cost(self, done: _Done) -> None:
        pace, pool, count = self._pace, self._traversal.run.pool, len(done.edges) - 1
        self._prefetcher.hold(nbytes := done.items.nbytes())
        pace.item_bytes = max(nbytes // count, pace.item_bytes // 2)
        if self._merges:
            pool.periods.items += (count - 1) * (not self._prefetcher.is_inline)
            # Each cursor holds about two spans, and all together get half of the budget.
            cursors = max(pool.prefetchers, 1)
            room = min(
                pool.memory // 4 // cursors, max(_ALL_SPANS_BYTES // (cursors + 1), _SPAN_BYTES)
            )
            room *= 1 + self._prefetcher.is_inline  # it has no span ahead
            most = min(room / max(pace.item_bytes, 1), _MOST_SPAN_ROWS / self._size)
            most = min(most, _MOST_FILL_SECONDS / max(self._fill_seconds, 1e-9))
            most = min(most, pace.done / cursors)  # a short run wastes little
            pace.note(count, done.seconds, pool.job_seconds, most)

    def _look_ahead(self) -> None:
        """Submits only two jobs at a time, because submitting one means waiting for its input."""
        self._look_ahead_pending = False
        self._prefetcher.look_ahead(2)

    def expected_bytes(self) -> int:
        return self._pace.item_bytes * self._pace.size

    def next_job(self) -> Callable[[], _Done] | None:
        """For the prefetcher: takes the next span's input, and returns the job to compute it."""
        if self._input_ended:
            return None
        size = self._wanted if self._on_demand else self._size
        size = self._chain.schedule(self._next_number) if self._chain.schedule else size
        rule, size = (None, self._resume_size) if self._resume_size else (self._chain.rule, size)
        wanted = size * (self._pace.size if self._merges and self._has_begun else 1)
        if (intake := self._intake) is None:
            count = _whole_windows(min(wanted, self._base_rows - self._next_row), size)
            cut, laps, error = *self._positions(count), None
        else:
            if isinstance(intake.position, EarlierPosition) and not intake.count:
                intake.position = intake.source.start()  # or each change would add a layer
            if rule is not None:
                stage, context = self._chain.stages[0], self._traversal.run.context
                wanted = size = size_by_rule(stage, rule, intake, size, context)
            began = time.perf_counter()
            intake.fill(wanted, size)
            self._fill_seconds = (time.perf_counter() - began) * size / wanted
            cut = intake.cut(count := _whole_windows(min(wanted, intake.count), size), size)
            laps, error = intake.source.laps(), intake.error if count < size else None
            if count < size and (count or error):
                cut.tallies.setdefault(0, Tally()).add(intake.tally.drain())
        if count <= 0 and error is None:
            self._input_ended = True
            return None
        rows = range(self._next_row, self._next_row + count)
        span = Span(self._next_number, rows, size, None if intake is None else Table([]))
        self._next_number, self._next_row = self._next_number + max(count // size, 1), rows.stop
        self._resume_size, self._has_begun, self._input_ended = None, True, error is not None
        if not (self._traversal.defers or self._chain.base.traits.is_live):  # reading rows is work
            self._prefetcher.is_inline &= all(isinstance(part, Table) for part in cut.parts)
        return functools.partial(_compute, self._chain, self._traversal, span, cut, laps, error)

    def _positions(self, count: int) -> tuple[Cut, int]:
        """Returns the next rows of a Dataset, which are only numbers, and its laps before them."""
        base, lane = self._chain.base, self._traversal.lane
        reach = (self._next_row + count) * (lane.lanes if lane else 1)
        laps = (reach - count) // max(base.cycle, 1) if base.length == ENDLESS else 0
        return Cut(
            [], lambda rows: None, {0: Tally(mix_rows=reach)} if base.traits.has_mix else {}
        ), laps


class OneWindow(WindowCursor):
    """Ends with the window that its position lies in."""

    def next_job(self) -> Callable[[], _Done] | None:
        job = super().next_job()
        self._input_ended = True
        return job

    def end(self) -> Position:
        """Returns the position after the window, once `ready` has been called."""
        return self.position if self._marks is None else self._marks.after(0)

    def rows_before_error(self) -> int | None:
        """If a row has failed, and just the output before it has been taken, returns how many."""
        done = self._done
        is_reached = done and done.error and self._offset == len(done.items)
        return done.good if done and is_reached and self._chain.is_row_wise else None


def gather(source: Cursor, size: int, gathered: list[Items]) -> int:
    """Adds to `gathered` until it holds `size` items or the source ends, and returns how many."""
    count = sum(map(len, gathered))  # Ctrl-C may have left some
    while count < size and (ready := source.ready(size - count)):
        gathered.append(source.take(min(ready, size - count)))
        count += len(gathered[-1])
    return count


def _whole_windows(rows: int, size: int) -> int:
    """Returns the rows of as many full windows as there are, or else those of the short one."""
    return rows - rows % size if rows > size else rows
