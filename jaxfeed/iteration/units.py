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
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.run import Prefetcher, Run

# A hand-off between Python threads costs more than a small batch does, so units are coarse.
_TARGET_SECONDS = 0.025
_REMOTE_TARGET_SECONDS = 0.15  # a call costs a few milliseconds of Python
# Each stage costs about 30 µs in every unit, so a plan with very many stages needs longer units.
_TARGET_SECONDS_PER_STAGE, _LONGEST_TARGET_SECONDS = 0.0002, 0.5
_LONGEST_TRIAL_SECONDS = 0.2
_MOST_BYTES = 16 << 20
_MOST_ITEMS = 256
_MOST_BYTES_PER_STAGE, _MOST_ITEMS_PER_STAGE = 1 << 15, 3
_UNITS_REMEMBERED = 4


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


class _OverheadSearch:
    """Finds out whether a unit takes long because of its items, or whatever its size.

    A table of many columns, say, pays for each column once in a unit. So the size is doubled for as
    long as that makes each item much cheaper.
    """

    def __init__(self) -> None:
        self._seconds: dict[int, list[float]] = {}  # of the first two units of each size
        self._least, self._is_done = 1, False

    def least_size(self, count: int, seconds: float) -> int:
        """Notes the time of a unit, and returns the fewest items that the next should have."""
        if (
            self._is_done
            or count < self._least
            or len(timed := self._seconds.setdefault(count, [])) > 1
        ):
            return self._least
        timed.append(seconds)
        if len(timed) == 2 and min(timed) > _TARGET_SECONDS / 2:
            is_trial = count == self._least > 1
            if is_trial and min(timed) > 1.5 * min(self._seconds[count // 2]):
                self._least, self._is_done = count // 2, True
            elif min(timed) < _LONGEST_TRIAL_SECONDS and count.bit_count() == 1:
                self._least = 2 * count
        return self._least


class UnitReader:
    """Computes units ahead on the pool, and hands out their items in order.

    Args:
        next_unit: Returns the next unit, of at most the given number of items. `None` is the end.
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
        self._least_target = min(stages * _TARGET_SECONDS_PER_STAGE, _LONGEST_TARGET_SECONDS)
        self._most_items = max(_MOST_ITEMS, stages * _MOST_ITEMS_PER_STAGE)
        self._most_bytes = max(
            _MOST_BYTES, min(stages * _MOST_BYTES_PER_STAGE, run.pool.spare_bytes() // 8)
        )
        self._next_unit, self._run, self._finish, self._shares = next_unit, run, finish, shares
        self._size = 1
        self._item_bytes = 0
        self._overhead = _OverheadSearch()
        self._seconds_per_item = collections.deque[float](maxlen=_UNITS_REMEMBERED)
        self._prefetcher: Prefetcher[_UnitResult] = Prefetcher(run, self)
        self._ready: collections.deque[Delivery] = collections.deque()
        self._error: Exception | None = None

    def read(self) -> Delivery:
        while not self._ready:
            if self._error is not None:
                raise self._error
            unit = self._prefetcher.next()
            if unit is None:
                return END, None, None
            self._ready.extend(unit.deliveries)
            self._error = unit.error
            if unit.error is None:
                self._tune(unit)
                self._prefetcher.look_ahead()
        return self._ready.popleft()

    def stop(self) -> None:
        self._run.stop()

    def close(self, until: float) -> None:
        self._run.close(until)
        self._ready.clear()
        self._next_unit = lambda count: None  # lets go of a stream's windows

    def _tune(self, unit: _UnitResult) -> None:
        """Resizes the units. Sizes are powers of two and seldom change, so that memory is reused.

        It goes by the fastest recent unit: a slow one may have loaded a row group for many others.
        """
        count, pool = len(unit.deliveries), self._run.pool
        pool.periods.items += count - 1
        self._item_bytes = unit.nbytes // count
        self._seconds_per_item.append(max(unit.seconds, 1e-9) / count)
        target = max(
            _REMOTE_TARGET_SECONDS if pool.is_remote else _TARGET_SECONDS, self._least_target
        )
        fit_time = max(
            target / min(self._seconds_per_item), self._overhead.least_size(count, unit.seconds)
        )
        fit_memory = min(self._most_bytes / max(self._item_bytes, 1), self._most_items)
        if fit_time < self._size / 4 or fit_time >= self._size * 2 or fit_memory < self._size:
            self._size = 1 << (int(max(min(fit_time, fit_memory), 1)).bit_length() - 1)

    def expected_bytes(self) -> int:
        return self._item_bytes * self._size

    def next_job(self) -> Callable[[], _UnitResult] | None:
        work = self._next_unit(self._size)
        return work and functools.partial(self._timed, work)

    def _timed(self, work: WorkUnit) -> _UnitResult:
        began = time.perf_counter()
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
