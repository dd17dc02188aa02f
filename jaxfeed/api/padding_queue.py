"""`PaddingQueue`, which takes rows of many shapes from some threads and gives others batches."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.options import Fill, Padding, PadOverlong, PadTo, Remainder
from jaxfeed.api import batching
from jaxfeed.api.batches import Batches
from jaxfeed.errors import ExhaustedError, SpecError
from jaxfeed.rows import collate, columns, leaves, user_columns
from jaxfeed.rows.spec import Schema, SpecTree
from jaxfeed.sources import queue
from jaxfeed.sources.queue_buffer import Buffer

T = TypeVar("T")


class PaddingQueue:
    """A bounded, thread-safe queue of rows, which pads them when they are read as a batch.

    Writers are served in the order in which they arrive, and so are readers. One call may write or
    read more rows than the capacity. A read that raises, for any reason, has removed nothing. Every
    `timeout` is in seconds, and `None` waits without limit.

    Args:
        capacity: How many rows the queue holds before writers wait. `None` or a negative number
            means no limit.
        spec: A `Spec`, or dicts and tuples of them, that describes a row. Each needs a known rank.
    """

    def __init__(self, capacity: int | None, spec: SpecTree) -> None:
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
        self._specs_and_names = [(field.spec, "row" + field.path) for field in self._schema.fields]
        self._builder = BatchBuilder(self._schema, Padding(), lambda _: None)
        self._buffer = Buffer(sys.maxsize if capacity < 0 else capacity)

    def __len__(self) -> int:
        """Returns the number of rows stored, including those that a waiting reader will take."""
        return len(self._buffer)

    def __bool__(self) -> bool:
        return True

    @property
    def closed(self) -> bool:
        """Whether `close` has been called. Rows may still be left to read."""
        return self._buffer.closed

    def enqueue(self, row: Any, timeout: float | None = None) -> None:
        """Stores a copy of `row`, waiting for room.

        Raises:
            SpecError: If the row does not fit the spec.
            ClosedError: If the queue is closed.
            TimeoutError: If there was no room within `timeout` seconds.
        """
        pairs = zip(collate.flatten_row(self._schema, row), self._specs_and_names, strict=True)
        copied = [leaves.conform(value, spec, name).copy() for value, (spec, name) in pairs]
        self._buffer.write((copied,), arguments.timeout(timeout))

    def enqueue_many(self, rows: Any, timeout: float | None = None) -> None:
        """Stores copies of several rows, with no other writer's rows between them.

        All rows are checked before any is stored. If the call times out or is interrupted, the
        exception's `enqueued` attribute says how many of the first rows were stored.

        Args:
            rows: A tree with the structure of the spec, whose leaves have one entry for each row.
        """
        values = collate.flatten_row(self._schema, rows)
        checked = user_columns.checked_columns(self._schema, values, "rows")
        for (_, name), column in zip(self._specs_and_names, checked, strict=True):
            if len(column) != len(checked[0]):
                raise SpecError(
                    f"enqueue_many has {len(column)} entries for {name}, but {len(checked[0])} for "
                    f"{self._specs_and_names[0][1]}. Give every column one entry per row."
                )
        copies = ([row.copy() for row in columns.arrays(column)] for column in checked)
        timeout = arguments.timeout(timeout)
        if len(checked[0]):
            self._buffer.write(list(zip(*copies, strict=True)), timeout)

    def dequeue(self, timeout: float | None = None) -> Any:
        """Removes and returns the oldest row, unpadded.

        Raises:
            ExhaustedError: If the queue is closed and empty. If `close` was given an error, that
                error is raised instead.
            TimeoutError: If no row came within `timeout` seconds.
        """
        build = self._schema.structure.build
        return self._read(1, lambda rows: build(columns.leaves(list(rows[0]))), timeout, False)

    def dequeue_many(self, n: int, timeout: float | None = None) -> Any:
        """Removes exactly `n` rows, and returns them as a batch.

        Each free axis is padded with zeros to the longest row in the batch.

        Raises:
            ExhaustedError: If the queue is closed with fewer than `n` rows. They stay in it.
            TimeoutError: If `n` rows did not come within `timeout` seconds.
        """
        return self._read(n, self._pad, timeout, False)

    def dequeue_up_to(self, n: int, timeout: float | None = None) -> Any:
        """Like `dequeue_many`, but returns a smaller batch if a closed queue has too few rows."""
        return self._read(n, self._pad, timeout, True)

    def close(self, cancel_pending: bool = False, error: BaseException | None = None) -> None:
        """Refuses new writes, and returns at once. Stored rows can still be read.

        Args:
            cancel_pending: Whether blocked writers fail with `ClosedError`. By default they finish.
            error: An exception that readers get instead of `ExhaustedError`. The first one wins.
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
        pad_to: PadTo = None,
        fill: Fill = 0,
        lengths: bool = False,
        remainder: Remainder = "keep",
        *,
        overlong: PadOverlong = "error",
        pad_multiple: int = 1,
        widths: Iterable[int] | None = None,
    ) -> Batches:
        """Returns `Batches` of `size` rows, which drain the queue until it is closed.

        The options are those of `Dataset.padded_batch`.
        """
        padding = Padding.of(pad_to, fill, lengths, overlong, pad_multiple, widths)
        builder = BatchBuilder(self._schema, padding, lambda _: None)
        rows = queue.Rows(self._buffer, builder, self._schema)
        batches = batching.grouped(rows, size, remainder, padding)
        return Batches(queue.ThenError(batches, self._buffer))

    def _read(
        self, n: int, finish: Callable[[list[Any]], T], timeout: float | None, fewer: bool
    ) -> T:
        timeout = arguments.timeout(timeout)
        if arguments.integer("The number of rows", n, 0) == 0:
            return finish([])
        try:
            return self._buffer.read(int(n), finish, timeout, fewer)
        except ExhaustedError:
            if self._buffer.error is None:
                raise
        raise self._buffer.error

    def _pad(self, rows: list[Any]) -> Any:
        build = self._schema.structure.build
        if not rows:
            return build([columns.empty(field.spec) for field in self._schema.fields])
        sizes = np.array([len(rows)])
        built = self._builder.build(queue.as_columns(rows), BatchLayout(sizes, sizes), np.empty)
        return build([column[0] for column in built.columns])
