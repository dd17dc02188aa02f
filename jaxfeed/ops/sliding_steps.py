"""`sliding(within=)`: overlapping runs of the steps within each row."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
from typing import Any, cast

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError, NoRowsError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.gathering import are_stored_arrays, stored_rows
from jaxfeed.ops.long_rows import Pace, count_steps
from jaxfeed.ops.sliding import Sliding, SlidingRows, distinct_rows, padded_run
from jaxfeed.plan.contracts.column_source import SCATTERED
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.step_source import StepReader, StepSource
from jaxfeed.plan.node import Node, checked, source_of
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Allocate, Column, LazyRagged
from jaxfeed.rows.indices import ENDLESS, first, locate
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime import spans


@dataclasses.dataclass(frozen=True, eq=False)
class SlidingSteps(Sliding):
    """Runs along the first axis of some fields of each row.

    Attributes:
        numbers: Those fields.
        steps: The length of each row in them.
        reader: Reads steps without the rest of their rows, if the source can.
    """

    numbers: tuple[int, ...]
    steps: Array
    reader: StepReader | None

    @property
    def stepped(self) -> tuple[int, ...]:
        return self.numbers

    def run_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return self.size, *shape[1:]

    @lazy
    def _first_runs(self) -> Array:
        return ragged.offsets_of(self.runs_in(self.steps))

    @lazy
    def length(self) -> int:
        return int(self._first_runs[-1])

    def left_out(self) -> collections.Counter[str]:
        return super().left_out() + self._left_out

    @lazy
    def _left_out(self) -> collections.Counter[str]:
        short, unused = self.runs_in(self.steps) == 0, self.unused_in(self.steps)
        return collections.Counter(dropped_rows=int(short.sum()), unused_steps=int(unused.sum()))

    def fingerprint(self, rows_read: int) -> Fingerprint:
        paths = [self.parent.schema.fields[number].path for number in self.numbers]
        steps = hashlib.blake2b(self.steps.astype("<i8").tobytes()).hexdigest()
        return Fingerprint(structure=[paths, self.pad], lengths=[self.size, self.stride, steps])

    def valid(self, index: Array) -> Array:
        rows, runs = locate(self._first_runs, index)
        return cast(Array, np.minimum(self.steps[rows] - runs * self.stride, self.size))

    def upstream(self, request: Request) -> Request:
        return request.replace(
            index=locate(self._first_runs, request.index)[0],
            order_epoch=np.zeros_like(request.order_epoch),
            rows_read_bound=None,
            locality=request.locality and SCATTERED,
        )

    def runs(self, request: Request, numbers: tuple[int, ...]) -> list[Column]:
        asked = self.upstream(request).replace(columns=numbers, python_rows=False)
        starts = locate(self._first_runs, request.index)[1] * self.stride
        valid = self.valid(request.index)
        if self.reader is not None:
            source, direct = source_of(self.parent, asked)
            if (self.reader.counts(direct.index) >= 0).all():
                try:
                    read = self.reader.read
                    found = spans.timed(source.label, list, read, direct, starts, starts + valid)
                except RowError as wrapper:
                    request.report.failed_step = int(request.step[wrapper.row])
                    raise wrapper.error from None
                return [
                    self._filled(number, column, valid, request.allocate)
                    for number, column in zip(numbers, found, strict=True)
                ]
        if are_stored_arrays(self.parent):
            stored = stored_rows(self.parent, asked)
            return [
                self._looked_up(n, *stored[n], starts, valid, request.allocate) for n in numbers
            ]
        return self._from_whole_rows(request, asked, starts, valid)

    def _looked_up(
        self,
        number: int,
        stored: Array,
        rows: Array,
        starts: Array,
        valid: Array,
        allocate: Allocate,
    ) -> Column:
        """Copies runs straight from the one array that holds a field of all rows."""
        if number not in self.numbers:
            dtype = self.parent.schema.fields[number].spec.storage
            return columns.gather(stored, rows, allocate((len(rows), *stored.shape[1:]), dtype))
        if stored.flags.c_contiguous:
            return self._cut(number, stored, rows, starts, valid, allocate)
        places = np.minimum(starts[:, None] + np.arange(self.size), stored.shape[1] - 1)
        runs = stored[rows[:, None], places]
        return self._cut(number, runs, np.arange(len(runs)), 0 * starts, valid, allocate)

    def _filled(self, number: int, steps: Column, valid: Array, allocate: Allocate) -> Column:
        """Makes runs of a column that holds just their steps."""
        if number not in self.numbers:
            return steps
        if isinstance(steps, ragged.Ragged) and (valid == self.size).all():
            return steps.values.reshape(len(valid), self.size, *steps.values.shape[1:])
        return self._cut(number, steps, np.arange(len(valid)), 0 * valid, valid, allocate)

    def _from_whole_rows(
        self, request: Request, asked: Request, starts: Array, valid: Array
    ) -> list[Column]:
        """Reads each row once, a few at a time, so that long rows do not fill the memory."""
        chosen, which = distinct_rows(asked)
        numbers, parts, places = cast(tuple[int, ...], asked.columns), [], []
        rows = asked.select(chosen).as_input().replace(columns=numbers, borrows=True)
        pace = request.context.resource((self, numbers), Pace)
        for part, found in pace.read(self.parent.read, rows):
            where = np.flatnonzero((part.start <= which) & (which < part.stop))
            allocate = request.allocate if len(where) == len(request) else np.empty
            own, answer = which[where] - part.start, []
            for number, column in zip(numbers, found, strict=True):
                if number not in self.numbers:
                    answer.append(_taken(column, own, allocate))
                    continue
                lengths, known = columns.lengths(column, own), self.steps[asked.index[where]]
                if (row := first(lengths != known)) is not None:
                    error = DataError(
                        f"sliding: row{self.parent.schema.fields[number].path} has {lengths[row]} "
                        f"steps, but had {known[row]} when the plan was built. Move whatever "
                        "changes the lengths to after sliding."
                    )
                    raise self._fail(error, request, int(where[row]))
                answer.append(self._cut(number, column, own, starts[where], valid[where], allocate))
            parts.append(answer)
            places.append(where)
        if len(parts) == 1:
            return parts[0]
        return [columns.scatter(c, places, request.allocate) for c in zip(*parts, strict=True)]

    def _cut(
        self,
        number: int,
        column: Column,
        rows: Array,
        starts: Array,
        valid: Array,
        allocate: Allocate,
    ) -> Column:
        """Returns, padded, `valid` steps from `starts` of each of these rows of a column."""
        spec = self.parent.schema.fields[number].spec
        if isinstance(column, list):
            runs = zip(rows.tolist(), starts.tolist(), (starts + valid).tolist(), strict=True)
            return [padded_run(column[row][a:b], self.size, spec) for row, a, b in runs]
        if isinstance(column, np.ndarray):
            values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
            starts = starts + rows * column.shape[1]
        else:
            values, origins = columns.runs(column)
            starts = starts + origins[rows]
        out = allocate((len(rows) * self.size, *values.shape[1:]), spec.storage)
        places = np.arange(len(rows)) * self.size
        if (valid == self.size).all():
            columns.copy_runs(values, starts, out, places, valid)
        else:
            columns.pad_runs(values, starts, out, places, valid, spec.zero)
        return out.reshape(len(rows), self.size, *values.shape[1:])


def sliding(parent: Node, size: int, stride: int, within: Any, pad: bool) -> Node:
    """Builds the node. With `within`, that learns the length of every row."""
    if within is None:
        return checked(SlidingRows(parent, size, stride, pad))
    if parent.length == ENDLESS:
        raise SpecError(
            f"sliding(within={within!r}) needs the length of every row, but this Dataset is "
            "endless. Slide first, and then repeat."
        )
    try:
        numbers = _fields_under(parent.schema, within)
    except NoRowsError:
        return SlidingRows(parent, size, stride, pad)  # which has no rows either
    unmeasured = SlidingSteps(parent, size, stride, pad, numbers, np.empty(0, np.int64), None)
    checked(unmeasured)
    op = source_of(parent, None)[0].op
    reader = op.steps(numbers) if isinstance(op, StepSource) else None
    return dataclasses.replace(
        unmeasured, steps=count_steps(parent, numbers, reader), reader=reader
    )


def _fields_under(schema: Schema, name: Any) -> tuple[int, ...]:
    """Returns the numbers of the fields under a key, a position or a path."""
    numbers = tuple(schema.under(name, "sliding: within"))
    for field in (schema.fields[number] for number in numbers):
        if not field.spec.shape:
            raise SpecError(
                f"sliding: row{field.path} is {field.spec}, which has no first axis to slide "
                f"along. Move it out of {name!r}, or omit within= for runs of rows."
            )
    return numbers


def _taken(column: Column, rows: Array, allocate: Allocate) -> Column:
    if isinstance(column, LazyRagged):
        column = ragged.unchecked(column.gather_values(np.empty), column.offsets)
    return columns.take(column, rows, allocate)
