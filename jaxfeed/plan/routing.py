"""Answers a request whose rows, or whose fields, come from several places."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report, Request
from jaxfeed.rows import columns, streaming
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.dense import DenseColumns
from jaxfeed.rows.indices import up_to
from jaxfeed.rows.spec import Array

Read: TypeAlias = Callable[[Request], list[Column]]
T = TypeVar("T")
_MOST_RUNS, _LARGE_BYTES = 256, 1 << 16


def read_rows(
    routes: Sequence[tuple[Read, Request, Array | None]], request: Request
) -> list[Column]:
    """Each route is a function, what to request of it, and which of `request`'s rows it answers."""
    if len(routes) == 1:
        read, part, _ = routes[0]
        return read(part)
    places = [rows for _, _, rows in routes if rows is not None]
    if len(routes) <= _MOST_RUNS and all(rows[-1] - rows[0] == len(rows) - 1 for rows in places):
        output, ordered = SharedOutput(request), sorted(routes, key=lambda route: route[2][0])  # type: ignore[index]
        edges = itertools.pairwise([0, *itertools.accumulate(len(part) for _, part, _ in ordered)])
        return output.joined(
            [
                read(part.replace(allocate=output.allocator(slice(*run))))
                for (read, part, _), run in zip(ordered, edges, strict=True)
            ]
        )
    scratch = request.context.scratch
    answers = [read(part.replace(allocate=scratch)) for read, part, _ in routes]
    if streaming.has_kernels() and columns.nbytes(answers[0]) >= _LARGE_BYTES:
        which, rows = np.empty((2, len(request)), np.int64)
        for number, where in enumerate(places):
            which[where], rows[where] = number, up_to(len(where))
        if found := DenseColumns.gather(
            list(map(DenseColumns, answers)), which, rows, request.allocate
        ):
            return found
    return [columns.scatter(c, places, request.allocate) for c in zip(*answers, strict=True)]


def read_fields(
    owners: Sequence[tuple[int, int]],
    reads: Sequence[Read],
    request: Request,
) -> list[Column]:
    """For each field, `owners` says which function reads it, and what its number is there."""
    wanted = [owners[column] for column in request.wanted(len(owners))]
    by_owner: dict[tuple[int, int], Column] = {}
    for number, read in enumerate(reads):
        if its_columns := tuple(column for part, column in wanted if part == number):
            answer = read(request.replace(columns=its_columns))
            by_owner.update(zip([(number, column) for column in its_columns], answer, strict=True))
    return [by_owner[owner] for owner in wanted]


class SharedOutput:
    """Lets the runs of a request's rows be written side by side, so that joining them is free.

    The n-th array that any run allocates is cut from one array with room for all the rows.
    """

    def __init__(self, request: Request) -> None:
        self._count, self._allocate, self._lock = len(request), request.allocate, threading.Lock()
        self._arrays: list[Array] = []

    def allocator(self, rows: slice) -> Allocate:
        """Returns the `allocate` of one run. An array that fits no shared one is its own."""
        turns = itertools.count()

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            if shape[:1] != (rows.stop - rows.start,):
                return self._allocate(shape, dtype)
            with self._lock:
                if (turn := next(turns)) == len(self._arrays):
                    self._arrays.append(self._allocate((self._count, *shape[1:]), dtype))
            part = self._arrays[turn][rows]
            return (
                part if (part.shape, part.dtype) == (shape, dtype) else self._allocate(shape, dtype)
            )

        return allocate if rows.stop - rows.start < self._count else self._allocate

    def joined(self, answers: Sequence[list[Column]]) -> list[Column]:
        """Returns the rows of all the runs, given each one's answer in order."""
        by_address = {array.ctypes.data: array for array in self._arrays}
        return [self._column(parts, by_address) for parts in zip(*answers, strict=True)]

    def _column(self, parts: Sequence[Any], by_address: dict[int, Array]) -> Column:
        if all(type(part) is np.ndarray and part.flags.c_contiguous for part in parts):
            addresses = [part.ctypes.data for part in parts]
            ends = itertools.accumulate((part.nbytes for part in parts), initial=addresses[0])
            whole, form = by_address.get(addresses[0]), (parts[0].dtype, parts[0].shape[1:])
            if (
                whole is not None
                and list(ends) == [*addresses, addresses[0] + whole.nbytes]
                and all((part.dtype, part.shape[1:]) == form for part in parts)
                and whole.dtype == form[0]
            ):
                return whole.reshape(sum(map(len, parts)), *form[1])
        return columns.concatenate(parts, self._allocate)


def in_slices(
    rows: Node, request: Request, work: Callable[[slice, Request], T], output: SharedOutput
) -> list[T]:
    """Calls `work` on consecutive slices of a request to `rows`, on as many threads as are idle.

    Counts and errors reach `request.report` as if the slices had been computed in order.
    """
    if request.context.spread is None or len(request) == 1:
        return [work(slice(0, len(request)), request)]
    reports: dict[int, Report] = {}

    def one_slice(part: slice) -> T:
        if part.stop - part.start == len(request):
            return work(part, request)
        reports[part.start] = report = Report()
        return work(part, request.select(part, report=report, allocate=output.allocator(part)))

    results, error = request.context.spread(
        rows, len(request), one_slice, rows.traits.runs_users_code
    )
    for start in sorted(reports)[: len(results) + 1]:
        request.report.absorb(reports[start])
    try:
        if error is not None:
            raise error
    finally:
        del error  # its traceback refers to this frame
    return results


def read_in_slices(rows: Node, read: Read, request: Request) -> list[Column]:
    """Returns `read(request)`, which gives rows of `rows`, computed by `in_slices`."""
    output = SharedOutput(request)
    answers = in_slices(rows, request, lambda _, part: read(part), output)
    return answers[0] if len(answers) == 1 else output.joined(answers)
