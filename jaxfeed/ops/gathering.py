"""The fast path for unpadded batches of stored arrays, whose rows are only copied.

The source row numbers are worked out for a span of many batches at once, through every shuffle and
slice. A unit is then one copy for each field, so its thread seldom needs the GIL.
"""

import contextlib
from typing import Any

import numpy as np

from jaxfeed.ops.zip import Zip
from jaxfeed.plan.node import Node, Unary, source_of
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import INDEX_LIMIT
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import spans

_SPAN_ROWS = 1 << 15
_SPANS_KEPT = 4


class Gatherer:
    """Copies batches out of stored arrays. One run's threads share it, and the spans it keeps.

    Args:
        batches: The node of the batches, whose rows `are_stored_arrays`.
        size: The rows in a batch.
        count: The number of batches that it may serve, which are all full.
    """

    def __init__(self, batches: Unary, size: int, count: int) -> None:
        self._batches, self._size, self._count = batches, size, int(min(count, INDEX_LIMIT // size))
        self._sources = [source for source, _ in _sources_of(batches.parent, None)]
        self._batches_per_span = max(_SPAN_ROWS // size, 1)
        self._spans: dict[tuple[Any, ...], list[Array] | None] = {}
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
        for number, source in enumerate(self._sources):
            parts = [rows[number][start:end] for rows, start, end in pieces]
            index = parts[0] if len(parts) == 1 else np.concatenate(parts)
            copied: Any = spans.timed(source.label, list, _copy, source, index, request)
            batches += [rows.reshape(len(numbers), size, *rows.shape[1:]) for rows in copied]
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

    def _span(self, request: Request, number: int) -> list[Array]:
        if (rows := self._spans.get(key := self._key(request, number))) is None:
            start = number * self._batches_per_span
            index = np.arange(start, min(start + self._batches_per_span, self._count))
            asked = self._batches.upstream(request.select(np.zeros_like(index), index=index))
            rows = [own.index for _, own in _sources_of(self._batches.parent, asked)]
            self._spans = dict([*list(self._spans.items())[1 - _SPANS_KEPT :], (key, rows)])
        return rows


def are_stored_arrays(rows: Node) -> bool:
    """Whether each field is rows of one stored array, unchanged."""
    sources = (source.op for source, _ in _sources_of(rows, None))
    return all(hasattr(op, "arrays") and op.arrays() is not None for op in sources)


def stored_rows(rows: Node, request: Request) -> list[tuple[Array, Array]]:
    """For each field of rows that `are_stored_arrays`: its array, and the rows asked for."""
    found = _sources_of(rows, request)
    return [(get(request.context), own.index) for node, own in found for get in node.op.arrays()]


def _sources_of(rows: Node, request: Any) -> list[tuple[Node, Request]]:
    """Like `source_of`, but it also goes into each part of a `zip`."""
    node, request = source_of(rows, request)
    if not isinstance(node, Zip):
        return [(node, request)]
    request = None if request is None else node.for_parts(request)
    return [found for part in node.parts for found in _sources_of(part, request)]


def _copy(source: Node, index: Array, request: Request) -> list[Column]:
    copied: list[Column] = []
    for get, field in zip(source.op.arrays(), source.schema.fields, strict=True):
        stored = get(request.context)
        out = request.allocate((len(index), *stored.shape[1:]), field.spec.storage)
        copied.append(columns.gather(stored, index, out))
    return copied
