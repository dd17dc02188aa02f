"""The argument of the one primitive that every node answers."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, TypeVar

import numpy as np

from jaxfeed.algorithms.share import Share
from jaxfeed.context import Context
from jaxfeed.metering import spans
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Allocate, Column, Scattered
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array

T = TypeVar("T")


SCATTERED = (1, 1)  # a request's `locality`, if the rows beside these will not be wanted soon
_KEPT = ("truncated_rows", "filled_rows")  # the counters of rows that are not left out


@dataclasses.dataclass
class Report:
    """What a read has to say besides its columns, by the step that each remark belongs to."""

    failed_step: int | None = None
    counted: list[tuple[str, Array, int]] = dataclasses.field(default_factory=list)

    def count(self, name: str, steps: Array, amount: int = 1) -> None:
        """Adds `amount` to a counter for each entry of `steps`."""
        if len(steps):
            self.counted.append((name, steps, amount))
            spans.note(dropped=len(steps) * amount * (name not in _KEPT))

    def absorb(self, other: Report) -> None:
        self.counted += other.counted
        self.failed_step = self.failed_step if other.failed_step is None else other.failed_step

    def by_step(self) -> dict[int, collections.Counter[str]]:
        counts: dict[int, collections.Counter[str]] = {}
        for name, steps, amount in self.counted:
            for step, times in collections.Counter(steps.tolist()).items():
                counts.setdefault(step, collections.Counter())[name] += times * amount
        return counts

    def total(self) -> collections.Counter[str]:
        counts: collections.Counter[str] = collections.Counter()
        for name, steps, amount in self.counted:
            counts[name] += len(steps) * amount
        return counts


@dataclasses.dataclass
class Request:
    """Rows to read. The four arrays are int64 with an entry per row, and are never written.

    Attributes:
        index: Positions in the node that is asked.
        order_epoch: The pass that seeds shuffles. A slice pins it, to keep its membership.
        random_epoch: The pass that seeds random functions. Nothing pins it.
        step: The item of the outermost plan that each row is for.
        columns: The numbers of the fields wanted, in the order wanted, or `None` for all.
        lengths: Answer with the size of each row's first axis, in place of its values.
        shares: For batches of a node that `can_share`, the rows wanted of each field.
        allocate: Provides the memory for the answer.
        reach: Bounds the indices of a whole pass, if an endless node has been cut short.
        locality: `(block, window)`: rows are asked for by aligned blocks, so many rows' worth at a
            time. `None` means that they are asked for in order.
        borrows: The caller only copies the rows, and at once, so they may be `Scattered`.
        given: The window that the indices refer to, when a stream runs a node over its rows.
    """

    index: Array
    order_epoch: Array
    random_epoch: Array
    step: Array
    context: Context
    report: Report
    columns: tuple[int, ...] | None = None
    lengths: bool = False
    shares: tuple[Share, ...] | None = None
    allocate: Allocate = np.empty
    reach: int | None = None
    locality: tuple[int, int] | None = None
    borrows: bool = False
    given: Any = None

    @classmethod
    def of(cls, index: Any, context: Context | None = None, **options: Any) -> Request:
        """Returns a request for the first epoch of the given rows."""
        index = np.asarray(index, np.int64)
        first = np.zeros(len(index), np.int64)
        return cls(index, first, first, index, context or Context(), Report(), **options)

    def __len__(self) -> int:
        return len(self.index)

    def replace(self, **changes: Any) -> Request:
        changed = object.__new__(Request)  # `dataclasses.replace` costs ten times as much
        changed.__dict__ = self.__dict__ | changes
        return changed

    def select(self, rows: Array | slice, **changes: Any) -> Request:
        """Returns the request for some of these rows."""
        for name in ("index", "order_epoch", "random_epoch", "step"):
            if name not in changes:
                changes[name] = getattr(self, name)[rows]
        return self.replace(**changes)

    def with_rows_of(self, other: Request, rows: Array) -> Request:
        """Returns these wishes and steps for as many `rows` of another request."""
        return self.replace(
            index=other.index[rows],
            order_epoch=other.order_epoch[rows],
            random_epoch=other.random_epoch[rows],
            reach=other.reach,
            given=other.given,
        )

    def as_input(self) -> Request:
        """Returns the request for these rows whole, for a node that computes others from them."""
        return self.replace(
            columns=None, lengths=False, borrows=False, allocate=self.context.scratch
        )

    def taken(self, column: Column) -> Column:
        """Returns what is asked for of a column that holds all of a source's rows."""
        if self.lengths:
            return columns.lengths(column, self.index)
        if self.borrows and isinstance(column, Ragged) and Scattered.can_hold(column):
            return Scattered(column, self.index)
        return columns.take(column, self.index, self.allocate)

    def wanted(self, available: int) -> tuple[int, ...]:
        return tuple(range(available)) if self.columns is None else self.columns

    def answer(self, computed: list[Column]) -> list[Column]:
        """Returns what was asked for, given every column."""
        picked = [computed[number] for number in self.wanted(len(computed))]
        return [columns.lengths(column) for column in picked] if self.lengths else picked
