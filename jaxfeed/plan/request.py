"""The argument of `Node.read`, and the report that a read fills in."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Self

import numpy as np

from jaxfeed.algorithms.share import Share
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import spans
from jaxfeed.runtime.context import Context

_NOT_DROPPED = ("truncated_rows", "filled_rows")  # these count rows that are changed but kept
_PER_ROW = ("index", "order_epoch", "random_epoch", "step")


@dataclasses.dataclass
class Report:
    """The step at which a read failed, and the rows that it counted for `stats()`, by step."""

    failed_step: int | None = None
    counted: list[tuple[str, Array, int]] = dataclasses.field(default_factory=list)

    def count(self, name: str, steps: Array, amount: int = 1) -> None:
        """Adds `amount` to a counter for each entry of `steps`."""
        if len(steps):
            self.counted.append((name, steps, amount))
            spans.note(dropped=len(steps) * amount * (name not in _NOT_DROPPED))

    def absorb(self, other: Report, steps: Array | None = None) -> None:
        """Adds another report. If `steps` is given, the other's steps are indices into it."""
        for name, at, amount in other.counted:
            self.counted.append((name, at if steps is None else steps[at], amount))
        if (failed := other.failed_step) is not None:
            self.failed_step = failed if steps is None else int(steps[failed])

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
class Request(ReadRequest):
    """The items to read from a node. The four arrays are int64, with an entry for each item.

    Attributes:
        order_epoch: The epoch that seeds shuffles. A slice resets it, to keep the same rows.
        random_epoch: The epoch that seeds random functions. Nothing resets it.
        step: The output item that each row is for, which gets that row's errors and counts. Inside
            a window, it is the row of the window's input instead.
        report: Collects those errors and counts. Requests derived from this one share it.
        shares: For batches of a node that `can_share`, the rows that are wanted of each field.
        rows_read_bound: If a later node, such as `take`, cuts an endless one short, how many items
            it reads in an epoch. An endless `repeat` numbers its epochs by it.
        seeds: For a `RowOp`: the number of its random stage, and an id for each row.
        window: In a stream, the `Window` that holds the rows. `index` counts from its start.
    """

    order_epoch: Array
    random_epoch: Array
    step: Array
    report: Report
    shares: tuple[Share, ...] | None = None
    rows_read_bound: int | None = None
    window: Any = None
    seeds: tuple[int, Array] | None = None

    @classmethod
    def of(cls, index: Any, context: Context | None = None, **options: Any) -> Request:
        """Returns a request for the given items in their first epoch."""
        index = np.asarray(index, np.int64)
        zeros = np.zeros(len(index), np.int64)
        return cls(index, context or Context(), zeros, zeros, index, Report(), **options)

    def select(self, rows: Array | slice, **changes: Any) -> Self:
        for name in _PER_ROW:
            if name not in changes:
                changes[name] = getattr(self, name)[rows]
        return self.replace(**changes)

    def count(self, name: str, rows: Array) -> None:
        self.report.count(name, self.step[rows])

    def with_rows_of(self, other: Request, rows: Array) -> Request:
        """Copies this request, taking its indices and epochs from some `rows` of another."""
        return self.replace(
            index=other.index[rows],
            order_epoch=other.order_epoch[rows],
            random_epoch=other.random_epoch[rows],
            rows_read_bound=other.rows_read_bound,
            window=other.window,
        )

    def as_input(self) -> Request:
        """Returns the request for every field of these rows, in scratch memory."""
        scratch = self.context.scratch
        return self.replace(
            columns=None,
            lengths=False,
            borrows=False,
            python_rows=False,
            allocate=scratch,
            seeds=None,
        )
