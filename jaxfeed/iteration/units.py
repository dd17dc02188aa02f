"""Computes items in units of several items, sized by what they are seen to cost."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms.share import Share
from jaxfeed.errors import WorkerError
from jaxfeed.iteration.reader import END, Delivery, Finish
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.request import Request
from jaxfeed.plan.run import Prefetcher, Run
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.jobs import Job
from jaxfeed.runtime.pace import Pace

# Each stage costs about 30 µs in every job, so a plan with very many stages needs longer jobs.
_TARGET_SECONDS_PER_STAGE, _LONGEST_TARGET_SECONDS = 0.0002, 0.5
_MOST_BYTES = 16 << 20
_MOST_ITEMS = 256
_MOST_BYTES_PER_STAGE, _MOST_ITEMS_PER_STAGE = 1 << 15, 3


@dataclasses.dataclass
class _UnitResult:
    """The items from one step on, up to the unit's end or its first error."""

    deliveries: list[Delivery] = dataclasses.field(default_factory=list)
    error: Exception | None = None
    nbytes: int = 0
    seconds: float = 0.0


class WorkUnit(NamedTuple):
    """Items to compute as one unit.

    Attributes:
        read: Computes the items numbered by a part of `items`.
        progress: For a stream, the position after each item, and its counts for `stats()`.
        end: The `END` or the error that follows the items.
    """

    read: Callable[[Request], list[Column]]
    items: range
    progress: Sequence[tuple[Any, collections.Counter[str] | None]] = ()
    end: Delivery | Exception | None = None


class IndexedUnits:
    """Cuts a random-access node's items, from `start` on, into units for a `UnitReader`."""

    def __init__(self, node: Node, start: int) -> None:
        self._node, self._next = node, start

    def __call__(self, count: int) -> WorkUnit | None:
        items = range(self._next, min(self._next + count, self._node.length))
        self._next = items.stop
        return WorkUnit(self._node.compute, items) if items else None


class UnitReader:
    """Computes units ahead on the pool, and hands out their items in order.

    Args:
        next_unit: Returns the next unit, of at most the given number of items. `None` is the end
            or, while the run looks ahead, that there is none yet.
    """

    def __init__(
        self,
        next_unit: Callable[[int], WorkUnit | None],
        run: Run,
        finish: Finish,
        shares: tuple[Share, ...] | None,
        plan: Node,
    ) -> None:
        stages = len(stages_of(plan))
        run.pool.least_job_seconds = min(
            stages * _TARGET_SECONDS_PER_STAGE, _LONGEST_TARGET_SECONDS
        )
        self._most_items = max(_MOST_ITEMS, stages * _MOST_ITEMS_PER_STAGE)
        self._most_bytes = max(
            _MOST_BYTES, min(stages * _MOST_BYTES_PER_STAGE, run.pool.spare_bytes() // 8)
        )
        self._next_unit, self._run, self._finish, self._shares = next_unit, run, finish, shares
        self._pace = Pace()
        self._prefetcher: Prefetcher[_UnitResult] = Prefetcher(run, self, is_root=True)
        self._following: Job[_UnitResult | None] | None = None
        self._ready: collections.deque[Delivery] = collections.deque()
        self._error: Exception | None = None

    def read(self) -> Delivery:
        while not self._ready:
            if self._error is not None:
                raise self._error
            unit = self._collect()
            if unit is None:
                return END, None, None
            self._ready.extend(unit.deliveries)
            self._error = unit.error
        return self._ready.popleft()

    def stop(self) -> None:
        self._run.stop()

    def close(self, until: float) -> None:
        self._run.close(until)
        self._ready.clear()
        self._following = None
        self._next_unit = lambda count: None  # lets go of a stream's windows

    def _collect(self) -> _UnitResult | None:
        """With a planner, the consumer only waits for a unit, and asks for the one after it."""
        if (planner := self._run.planner) is None:
            if (unit := self._prefetcher.next()) and unit.error is None:
                self._look_ahead(len(unit.deliveries), unit.seconds, unit.nbytes)
            return unit
        if self._following is None:
            self._following = Job(self._prefetcher.next)
            planner.start(self._following)
        self._run.pool.is_awaited = True
        try:
            unit = self._following.result(self._run.context)
        finally:
            self._run.pool.is_awaited = False
        if unit and unit.error is None:
            cost = len(unit.deliveries), unit.seconds, unit.nbytes

            def following() -> _UnitResult | None:
                self._look_ahead(*cost)
                return self._prefetcher.next()

            self._following = Job(following)
            planner.start(self._following)
        return unit

    def _look_ahead(self, count: int, seconds: float, nbytes: int) -> None:
        """Resizes the units by what the last one cost, and submits as many as there is room for."""
        pool, pace = self._run.pool, self._pace
        pool.periods.items += count - 1
        pace.item_bytes = nbytes // count
        most = min(self._most_bytes / max(pace.item_bytes, 1), self._most_items)
        pace.note(count, seconds, pool.job_seconds, most)
        with self._run.looking_ahead():
            self._prefetcher.look_ahead()

    def expected_bytes(self) -> int:
        return self._pace.item_bytes * self._pace.size

    def next_job(self) -> Callable[[], _UnitResult] | None:
        began, work = time.perf_counter(), self._next_unit(self._pace.size)
        return work and functools.partial(self._timed, work, time.perf_counter() - began)

    def _timed(self, work: WorkUnit, planning: float) -> _UnitResult:
        began = time.perf_counter() - planning
        unit = self._compute(work, work.items.start, work.items.stop)
        unit.seconds = time.perf_counter() - began
        if unit.error is None and isinstance(work.end, Exception):
            unit.error = work.end
        elif unit.error is None and isinstance(work.end, tuple):
            unit.deliveries.append(work.end)
        return unit

    def _compute(self, work: WorkUnit, start: int, stop: int) -> _UnitResult:
        if stop <= start:
            return _UnitResult()
        allocated = 0

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            nonlocal allocated
            array = self._run.destination.empty(shape, dtype)
            allocated += array.nbytes
            return array

        request = Request.of(
            np.arange(start, stop), self._run.context, allocate=allocate, shares=self._shares
        )
        try:
            computed = work.read(request)
        except WorkerError as error:
            return _UnitResult(error=error)
        except Exception as error:
            return self._items_before_failure(work, start, stop, error, request.report.failed_step)
        unit = _UnitResult(nbytes=max(columns.nbytes(computed), allocated))
        counts = request.report.by_step()
        items: Any = zip(*map(columns.leaves, computed), strict=True)
        try:
            for step, leaves in enumerate(items, start):
                position, before = work.progress[step] if work.progress else (None, None)
                counted = counts.get(step)
                counted = before + counted if before and counted else before or counted
                unit.deliveries.append((self._finish(leaves), position, counted))
        except Exception as error:
            unit.error = error
        return unit

    def _items_before_failure(
        self, work: WorkUnit, start: int, stop: int, error: Exception, failed: int | None
    ) -> _UnitResult:
        """Returns the items before the failure, so that unit sizes never show in the output."""
        self._run.context.check_open()
        if failed is not None or stop - start == 1:
            unit = self._compute(work, start, failed or start)
            unit.error = unit.error or error
            return unit
        middle = (start + stop) // 2
        unit = self._compute(work, start, middle)
        if unit.error is None:
            rest = self._compute(work, middle, stop)
            if rest.error is None:  # the error did not recur, but must still be raised
                return _UnitResult(error=error)
            unit.deliveries += rest.deliveries
            unit.error = rest.error
        return unit
