"""The quick way to batches whose rows are only copied.

All the index maps under such a batch are worked out at once, for a long span of batches. A unit is
then one copy for each field, so its thread seldom needs the GIL.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.metering import spans
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.lookup import Lookup
from jaxfeed.rows.spec import Array

_SPAN_ROWS = 1 << 15
_SPANS_KEPT = 4


class Gatherer:
    """One run's spans, which its threads share.

    Args:
        size: The rows in a batch.
        count: How many of the first batches are whole.
        look_up: Returns where the rows of the requested batches are stored.
    """

    def __init__(self, size: int, count: int, look_up: Callable[[Request], list[Lookup]]) -> None:
        self._size, self._count, self._look_up = size, count, look_up
        self._length = max(_SPAN_ROWS // size, 1)  # of a span, in batches
        self._spans: dict[tuple[Any, ...], list[Lookup] | None] = {}
        self._is_first = True

    def batches(self, request: Request) -> list[Column] | None:
        """Returns the requested batches, if they are whole, consecutive and of one epoch."""
        numbers, size, length = request.index.tolist(), self._size, self._length
        first, stop = numbers[0], numbers[0] + len(numbers)
        is_first, self._is_first = self._is_first, False  # it may be the only one: `batches[k]`
        if is_first or stop > self._count or numbers != list(range(first, stop)):
            return None
        if len(set(request.order_epoch.tolist())) > 1:
            return None
        pieces = [
            (self._span(request, at // length), max(first - at, 0) * size, (stop - at) * size)
            for at in range(first - first % length, stop, length)
        ]
        found: list[Column] = []
        for number, lookup in enumerate(pieces[0][0]):
            parts = [lookups[number].rows[start:end] for lookups, start, end in pieces]
            given = lookup, parts[0] if len(parts) == 1 else np.concatenate(parts), request.allocate
            rows = spans.timed(lookup.source, None, _copied, *given)
            found.append(rows.reshape(len(numbers), size, *rows.shape[1:]))
        # One thread prepares the next span early, so that the others need not all do so at once.
        if (following := stop // length + 1) * length < self._count:
            key = self._key(request, following)
            if stop % length and key not in self._spans:
                self._spans[key] = None
                with contextlib.suppress(IndexError):  # it is raised when those batches are due
                    self._span(request, following)
        return found

    def _key(self, request: Request, number: int) -> tuple[Any, ...]:
        return number, request.order_epoch.item(0), request.rows_read_bound

    def _span(self, request: Request, number: int) -> list[Lookup]:
        if (found := self._spans.get(key := self._key(request, number))) is None:
            index = np.arange(number * self._length, min((number + 1) * self._length, self._count))
            found = self._look_up(request.select(np.zeros_like(index), index=index))
            self._spans = dict([*list(self._spans.items())[1 - _SPANS_KEPT :], (key, found)])
        return found


def _copied(lookup: Lookup, index: Array, allocate: Allocate) -> Array:
    rows = lookup.copy(index, allocate)
    spans.note(rows=len(rows) * lookup.counts_rows, nbytes=rows.nbytes)
    return rows
