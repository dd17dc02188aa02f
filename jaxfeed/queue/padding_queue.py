"""The queue that takes rows of many shapes from some threads and gives batches to others."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.options import Padding
from jaxfeed.api import batching
from jaxfeed.api.batches import Batches
from jaxfeed.errors import ExhaustedError, SpecError
from jaxfeed.queue import source
from jaxfeed.queue.buffer import Buffer
from jaxfeed.rows import collate, columns, leaves, user_columns
from jaxfeed.rows.spec import Array, Schema

T = TypeVar("T")


class PaddingQueue:
    """A bounded, thread-safe queue of rows, which are padded when they are taken as a batch.

    Writers are served in the order in which they arrive, and so are readers. A call may be larger
    than the capacity. A read that raises, for whatever reason, has removed nothing.

    Args:
        capacity: The rows held before writers wait. `None` or a negative number means no limit.
        spec: A tree of `Spec`s, each of known rank, that describes a row.
    """

    def __init__(self, capacity: int | None, spec: Any) -> None:
        capacity = -1 if capacity is None else arguments.integer("capacity", capacity)
        if capacity == 0:
            raise SpecError("capacity is 0, so no row would fit. Give 1 or more, or None.")
        self._schema = Schema.of(spec)
        for field in self._schema.fields:
            if field.spec.shape is None:
                raise SpecError(
                    f"spec{field.path} has no rank, so it cannot be padded. Give a shape, with "
                    "None for each free axis."
                )
        self._named = [(field.spec, "row" + field.path) for field in self._schema.fields]
        self._builder = BatchBuilder(self._schema, Padding(), lambda _: None)
        self._buffer = Buffer(sys.maxsize if capacity < 0 else capacity)

    def __len__(self) -> int:
        """The rows stored, including those that a waiting reader will take."""
        return len(self._buffer)

    def __bool__(self) -> bool:
        return True

    @property
    def closed(self) -> bool:
        return self._buffer.closed

    def enqueue(self, row: Any, timeout: float | None = None) -> None:
        """Stores a copy of `row`, waiting for room.

        Raises:
            SpecError: If the row does not fit the spec.
            ClosedError: If the queue is closed.
            TimeoutError: If there was no room within `timeout` seconds.
        """
        pairs = zip(collate.flatten_row(self._schema, row), self._named, strict=True)
        copied = [leaves.conform(value, spec, name).copy() for value, (spec, name) in pairs]
        self._buffer.write((copied,), arguments.timeout(timeout))

    def enqueue_many(self, rows: Any, timeout: float | None = None) -> None:
        """Stores copies of the rows in a tree of columns, next to one another.

        All are checked first. If the call is cut short, the exception's `enqueued` says how many
        of the first rows were stored.
        """
        values = collate.flatten_row(self._schema, rows)
        found = user_columns.checked_columns(self._schema, values, "rows")
        for (_, name), column in zip(self._named, found, strict=True):
            if len(column) != len(found[0]):
                raise SpecError(
                    f"enqueue_many has {len(column)} entries for {name}, but {len(found[0])} for "
                    f"{self._named[0][1]}. Give every column one entry per row."
                )
        copies = ([row.copy() for row in columns.arrays(column)] for column in found)
        timeout = arguments.timeout(timeout)
        if len(found[0]):
            self._buffer.write(list(zip(*copies, strict=True)), timeout)

    def dequeue(self, timeout: float | None = None) -> Any:
        """Returns the oldest row, unpadded.

        Raises:
            ExhaustedError: If the queue is closed and empty, unless it was closed with an error.
            TimeoutError: If no row came within `timeout` seconds.
        """
        build = self._schema.structure.build
        return self._read(1, lambda rows: build(columns.leaves(list(rows[0]))), timeout, False)

    def dequeue_many(self, n: int, timeout: float | None = None) -> Any:
        """Returns exactly `n` rows, with each free axis padded with zeros to its longest."""
        return self._read(n, self._padded, timeout, False)

    def dequeue_up_to(self, n: int, timeout: float | None = None) -> Any:
        """Like `dequeue_many`, but once the queue has closed it returns what is left."""
        return self._read(n, self._padded, timeout, True)

    def close(self, cancel_pending: bool = False, error: BaseException | None = None) -> None:
        """Refuses new writes and returns at once. Stored rows can still be read.

        Args:
            cancel_pending: Fail the writers that are waiting, which otherwise finish.
            error: Raised to readers in place of `ExhaustedError`. The first one given stays.
        """
        if not isinstance(cancel_pending, bool) or not isinstance(error, BaseException | None):
            raise TypeError(
                f"close was given {cancel_pending!r} and {error!r}. Call "
                "close(cancel_pending=True or False, error=an exception)."
            )
        self._buffer.close(cancel_pending, error)

    def batches(
        self,
        size: int,
        pad_to: Any = None,
        fill: Any = 0,
        lengths: bool = False,
        remainder: str = "keep",
        *,
        overlong: str = "error",
        pad_multiple: int = 1,
        widths: Iterable[int] | None = None,
    ) -> Batches:
        """Returns live `Batches` that drain the queue, with the options of `padded_batch`."""
        padding = Padding.of(pad_to, fill, lengths, overlong, pad_multiple, widths)
        rows = source.Rows(
            self._buffer, BatchBuilder(self._schema, padding, lambda _: None), self._schema
        )
        return Batches(
            source.ThenError(batching.grouped(rows, size, remainder, padding), self._buffer)
        )

    def _read(self, n: int, finish: Callable[[list[Any]], T], timeout: Any, fewer: bool) -> T:
        timeout = arguments.timeout(timeout)
        if arguments.integer("The number of rows", n, 0) == 0:
            return finish([])
        try:
            return self._buffer.read(int(n), finish, timeout, fewer)
        except ExhaustedError:
            if self._buffer.error is None:
                raise
        raise self._buffer.error

    def _padded(self, rows: list[Any]) -> Any:
        batch: list[Array | Any] = [columns.empty(field.spec) for field in self._schema.fields]
        if rows:
            sizes = np.array([len(rows)])
            formed = self._builder.build(
                source.as_columns(rows), BatchLayout(sizes, sizes), np.empty
            )
            batch = [column[0] for column in formed.columns]
        return self._schema.structure.build(batch)
