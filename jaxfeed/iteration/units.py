"""Reads a random-access plan in units of several items, sized by what they are seen to cost."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.execution.run import Lane, Run
from jaxfeed.iteration.reader import END, Delivery, Finish
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns
from jaxfeed.rows.spec import Array

# A hand-off between Python threads costs more than a small batch does, so units are coarse.
_TARGET_SECONDS = 0.008
_MOST_BYTES = 16 << 20
_MOST_ITEMS = 256


@dataclasses.dataclass
class _Unit:
    """The items from one step on, up to the unit's end or its first error."""

    deliveries: list[Delivery] = dataclasses.field(default_factory=list)
    error: Exception | None = None
    nbytes: int = 0
    seconds: float = 0.0


class UnitReader:
    """Yields a node's items from `start` on."""

    def __init__(self, node: Node, start: int, run: Run, finish: Finish) -> None:
        self._node, self._run, self._finish = node, run, finish
        self._next_step = start
        self._size = 1
        self._item_bytes = 0
        self._lane: Lane[_Unit] = Lane(run, self)
        self._ready: collections.deque[Delivery] = collections.deque()
        self._error: Exception | None = None

    def read(self) -> Delivery:
        while not self._ready:
            if self._error is not None:
                raise self._error
            unit = self._lane.next()
            if unit is None:
                return END, None, None
            self._ready.extend(unit.deliveries)
            self._error = unit.error
            if unit.error is None:
                self._tune(unit)
                self._lane.look_ahead()
        return self._ready.popleft()

    def stop(self) -> None:
        self._run.stop()

    def close(self, until: float) -> None:
        self._run.close(until)
        self._ready.clear()

    def _tune(self, unit: _Unit) -> None:
        """Sizes are powers of two and change reluctantly, so that memory blocks recur."""
        count = len(unit.deliveries)
        self._item_bytes = unit.nbytes // count
        timely = _TARGET_SECONDS * count / max(unit.seconds, 1e-9)
        most = min(_MOST_BYTES / max(self._item_bytes, 1), _MOST_ITEMS)
        if timely < self._size / 4 or timely >= self._size * 2 or most < self._size:
            self._size = 1 << (int(max(min(timely, most), 1)).bit_length() - 1)

    def expected_bytes(self) -> int:
        return self._item_bytes * self._size

    def next_job(self) -> Callable[[], _Unit] | None:
        start = self._next_step
        if start >= self._node.length:
            return None
        self._next_step = min(start + self._size, self._node.length)
        return functools.partial(self._timed, start, self._next_step)

    def _timed(self, start: int, stop: int) -> _Unit:
        began = time.perf_counter()
        unit = self._compute(start, stop)
        unit.seconds = time.perf_counter() - began
        return unit

    def _compute(self, start: int, stop: int) -> _Unit:
        allocated = 0

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            nonlocal allocated
            array = self._run.destination.empty(shape, dtype)
            allocated += array.nbytes
            return array

        request = Request.of(np.arange(start, stop), self._run.context, allocate=allocate)
        try:
            found = self._node.read(request)
        except Exception as error:
            return self._salvage(start, stop, error, request.report.failed_step)
        unit = _Unit(nbytes=max(columns.nbytes(found), allocated))
        counts = request.report.by_step()
        items: Any = zip(*map(columns.leaves, found), strict=True)
        try:
            for step, leaves in enumerate(items, start):
                unit.deliveries.append((self._finish(leaves), None, counts.get(step)))
        except Exception as error:
            unit.error = error
        return unit

    def _salvage(self, start: int, stop: int, error: Exception, failed: int | None) -> _Unit:
        """Returns the items before the failure, so that unit sizes never show in the output."""
        self._run.context.check_open()
        if failed is not None or stop - start == 1:
            unit = self._compute(start, failed) if failed and failed > start else _Unit()
            unit.error = unit.error or error
            return unit
        middle = (start + stop) // 2
        unit = self._compute(start, middle)
        if unit.error is None:
            rest = self._compute(middle, stop)
            if rest.error is None:  # it did not recur, and is still not to be swallowed
                return _Unit(error=error)
            unit.deliveries += rest.deliveries
            unit.error = rest.error
        return unit
