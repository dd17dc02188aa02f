"""The fast path for unpadded batches of stored arrays, whose rows are only copied.

The source row numbers are worked out for a span of many batches at once, through every shuffle and
slice. A unit is then one copy for each field, so its thread seldom needs the GIL.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.lookup import Lookup
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import spans

_SPAN_ROWS = 1 << 15
_SPANS_KEPT = 4


class Gatherer:
    """Copies batches out of stored arrays. One run's threads share it, and the spans it keeps.

    Args:
        size: The rows in a batch.
        count: The number of batches that it may serve, which are all full.
        look_up: Returns where the rows of the requested batches are stored.
    """

    def __init__(self, size: int, count: int, look_up: Callable[[Request], list[Lookup]]) -> None:
        self._size, self._count, self._look_up = size, count, look_up
        self._batches_per_span = max(_SPAN_ROWS // size, 1)
        self._spans: dict[tuple[Any, ...], list[Lookup] | None] = {}
        self._is_first = True

    def batches(self, request: Request) -> list[Column] | None:
        """Returns the batches if they are full, consecutive and of one epoch, or else `None`."""
        numbers, size, length = request.index.tolist(), self._size, self._batches_per_span
        first, stop = numbers[0], numbers[0] + len(numbers)
        # A span is not worth it for the first request, which may be the only one: `batches[k]`.
        is_first, self._is_first = self._is_first, False
        if is_first or stop > self._count or numbers != list(range(first, stop)):
            return None
        if len(set(request.order_epoch.tolist())) > 1:
            return None
        pieces = [
            (self._span(request, at // length), max(first - at, 0) * size, (stop - at) * size)
            for at in range(first - first % length, stop, length)
        ]
        batches: list[Column] = []
        for number, lookup in enumerate(pieces[0][0]):
            parts = [lookups[number].rows[start:end] for lookups, start, end in pieces]
            index = parts[0] if len(parts) == 1 else np.concatenate(parts)
            rows = spans.timed(lookup.source, None, _copied, lookup, index, request.allocate)
            batches.append(rows.reshape(len(numbers), size, *rows.shape[1:]))
        # One thread prepares the next span early, so that the others need not all do so at once.
        if (following := stop // length + 1) * length < self._count:
            key = self._key(request, following)
            if stop % length and key not in self._spans:
                self._spans[key] = None
                with contextlib.suppress(IndexError):  # it is raised when those batches are due
                    self._span(request, following)
        return batches

    def _key(self, request: Request, number: int) -> tuple[Any, ...]:
        return number, request.order_epoch.item(0), request.rows_read_bound

    def _span(self, request: Request, number: int) -> list[Lookup]:
        if (lookups := self._spans.get(key := self._key(request, number))) is None:
            start = number * self._batches_per_span
            index = np.arange(start, min(start + self._batches_per_span, self._count))
            lookups = self._look_up(request.select(np.zeros_like(index), index=index))
            self._spans = dict([*list(self._spans.items())[1 - _SPANS_KEPT :], (key, lookups)])
        return lookups


def _copied(lookup: Lookup, index: Array, allocate: Allocate) -> Array:
    rows = lookup.copy(index, allocate)
    spans.note(rows=len(rows) * lookup.counts_rows, nbytes=rows.nbytes)
    return rows
