"""Reads rows of many steps, such as episodes, a few at a time, and counts their steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan import measuring
from jaxfeed.plan.contracts.step_source import StepReader
from jaxfeed.plan.node import Node, blame, source_of
from jaxfeed.plan.request import Report, Request
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column, LazyRagged
from jaxfeed.rows.indices import first
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.storage.progress import progress

_WHOLE_BYTES = 1 << 24  # of the rows that are held at a time, if they must be read whole
_MOST_ROWS = 1 << 16


def count_steps(rows: Node, numbers: tuple[int, ...], reader: StepReader | None) -> Array:
    """Returns the number of steps in each row, on which all the numbered fields must agree."""
    steps, pace = np.full(rows.length, -1), Pace()
    is_known = measuring.has_lengths(rows, numbers)

    def read(request: Request) -> list[Column]:
        request = request.replace(columns=numbers, report=Report())
        return list(measuring.lengths(rows, request, numbers) if is_known else rows.read(request))

    context = Context(cache_bytes=lambda: 4 * _WHOLE_BYTES)
    with contextlib.closing(context), progress("sliding: measuring", rows.length, "row") as advance:
        for request in rows.first_items(context, rows.length, _MOST_ROWS):
            if reader is not None:
                steps[request.index] = reader.counts(source_of(rows, request)[1].index)
            unknown = request.select(steps[request.index] < 0)
            advance(len(request) - len(unknown))
            for part, found in pace.read(read, unknown):
                lengths = np.array(found if is_known else list(map(columns.lengths, found)))
                if (row := first((lengths != lengths[0]).any(axis=0))) is not None:
                    odd = int((lengths[:, row] != lengths[0, row]).argmax())
                    one, other = (rows.schema.fields[numbers[n]].path for n in (0, odd))
                    error = DataError(
                        f"sliding: row{one} has {lengths[0, row]} steps, but row{other} has "
                        f"{lengths[odd, row]}. Give all the fields under within= the same length."
                    )
                    blame(rows, error, unknown, part.start + row, "sliding")
                    raise error
                steps[unknown.index[part]] = lengths[0]
                advance(lengths.shape[1])
    return steps


class Pace:
    """Learns how many rows can be read together within a budget."""

    def __init__(self) -> None:
        self._rows = 1

    def read(
        self, read: Callable[[Request], list[Column]], request: Request
    ) -> Iterator[tuple[slice, list[Column]]]:
        start = 0
        while start < len(request):
            part = slice(start, start := min(start + (most := self._rows), len(request)))
            found = read(request.select(part))
            nbytes = columns.nbytes([c for c in found if not isinstance(c, LazyRagged)])
            fitting = _WHOLE_BYTES * (part.stop - part.start) // max(nbytes, 1)
            self._rows = max(min(fitting, 4 * most, _MOST_ROWS), 1)
            yield part, found
