"""`sliding`: overlapping runs of consecutive rows, and what any kind of run needs."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, cast

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.gathering import are_stored_arrays
from jaxfeed.plan.contracts.column_source import SCATTERED
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.node import Unary, blame
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Array, Field, Schema, Spec
from jaxfeed.storage import limits


@dataclasses.dataclass(frozen=True, eq=False)
class Sliding(Unary):
    """Runs of `size` steps, which start every `stride`. With `pad`, they may reach past the end."""

    name = "sliding"

    size: int
    stride: int
    pad: bool

    def __post_init__(self) -> None:
        if max(self.size, self.stride) > limits.PADDED_ENTRIES:
            raise SpecError(
                f"sliding: length={self.size} or stride={self.stride} is over the limit of "
                f"{limits.PADDED_ENTRIES}. Lower it."
            )

    @property
    def stepped(self) -> tuple[int, ...]:
        """The numbers of the parent's fields that hold steps."""
        raise NotImplementedError

    def run_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        raise NotImplementedError

    def runs(self, request: Request, numbers: tuple[int, ...]) -> list[Column]:
        """Returns the requested runs in the parent's numbered fields."""
        raise NotImplementedError

    def valid(self, index: Array) -> Array:
        """Returns how many steps of each run are no padding."""
        raise NotImplementedError

    def runs_in(self, steps: Any) -> Any:
        last_start = steps - (1 if self.pad else self.size)
        return (last_start // self.stride + 1) * (last_start >= 0)

    def unused_in(self, steps: Any) -> Any:
        """Counts the steps that lie between runs, or after the last."""
        runs = self.runs_in(steps)
        skipped = (runs - 1) * max(self.stride - self.size, 0)
        after = steps - (runs - 1) * self.stride - self.size
        return (skipped + after * (after > 0)) * (runs > 0)

    @lazy
    def schema(self) -> Schema:
        fields = list(self.parent.schema.fields)
        for number in self.stepped:
            if (field := fields[number]).spec.dtype is object:
                raise SpecError(field.complaint)
            shape = None if field.spec.shape is None else self.run_shape(field.spec.shape)
            fields[number] = Field(field.path, Spec(shape, field.spec.dtype), field.is_inferred)
        schema = Schema(self.parent.schema.structure, tuple(fields))
        added = {"step_valid": Spec((self.size,), bool)}
        return schema.extended(added, "sliding(pad=True)") if self.pad else schema

    @lazy
    def _inputs(self) -> list[int | None]:
        return self.schema.columns_of(self.parent.schema)

    def knows_lengths(self, column: int) -> bool:
        number = self._inputs[column]
        return number is None or number in self.stepped or self.parent.knows_lengths(number)

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [ENDLESS]

    def produce(self, request: Request) -> list[Column]:
        inputs = [self._inputs[column] for column in request.wanted(len(self._inputs))]
        numbers = tuple(dict.fromkeys(number for number in inputs if number is not None))
        found: dict[int | None, Column]
        if request.lengths:
            found = {number: np.full(len(request), self.size) for number in inputs}
            if carried := tuple(number for number in numbers if number not in self.stepped):
                asked = self.upstream(request).replace(columns=carried)
                found.update(zip(carried, self.parent.read(asked), strict=True))
        else:
            found = dict(zip(numbers, self.runs(request, numbers) if numbers else (), strict=True))
            if None in inputs:
                out = request.allocate((len(request), self.size), np.dtype(bool))
                found[None] = np.less(np.arange(self.size), self.valid(request.index)[:, None], out)
        return [found[number] for number in inputs]

    def _fail(self, error: Exception, request: Request, row: int) -> Exception:
        blame(self, error, request, row, self.name)
        return error


class SlidingRows(Sliding):
    """Runs of consecutive rows. A row that several requested runs share is read once."""

    @lazy
    def stepped(self) -> tuple[int, ...]:
        return tuple(range(len(self.parent.schema.fields)))

    def run_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return self.size, *shape

    @lazy
    def length(self) -> Any:
        return ENDLESS if self.parent.length == ENDLESS else self.runs_in(self.parent.length)

    def left_out(self) -> collections.Counter[str]:
        rows = 0 if self.parent.length == ENDLESS else self.parent.length
        unused = self.unused_in(rows) if self.length else rows
        return super().left_out() + collections.Counter(unused_steps=unused)

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return Fingerprint(structure=[None, self.pad], lengths=[self.size, self.stride])

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [rows_read * self.stride + self.size]

    def valid(self, index: Array) -> Array:
        rows = min(self.parent.length, INDEX_LIMIT - 1)
        return cast(Array, np.minimum(rows - index * self.stride, self.size))

    def upstream(self, request: Request) -> Request:
        """Returns the request for the first row of each run."""
        if int(request.index.max()) * self.stride + self.size > INDEX_LIMIT:
            raise IndexError("A run of sliding reaches past row 2**63, which cannot be read.")
        bound, locality = request.rows_read_bound, request.locality
        if locality not in (None, SCATTERED):
            locality = locality[0] * self.stride, locality[1] * self.stride
        return request.replace(
            index=request.index * self.stride,
            order_epoch=np.zeros_like(request.order_epoch),
            rows_read_bound=None if bound is None else self.parent_rows_read(bound)[0],
            locality=locality,
        )

    def runs(self, request: Request, numbers: tuple[int, ...]) -> list[Column]:
        firsts, valid = self.upstream(request), self.valid(request.index)
        is_real = np.arange(self.size) < valid[:, None]
        owners, offsets = np.nonzero(is_real)
        asked = firsts.select(owners, index=firsts.index[owners] + offsets).replace(columns=numbers)
        if are_stored_arrays(self.parent) and is_real.all():  # reading again is only a copy
            found: Any = self.parent.read(asked)
            return [rows.reshape(len(request), self.size, *rows.shape[1:]) for rows in found]
        chosen, which = distinct_rows(asked)
        found = self.parent.read(asked.select(chosen).as_input().replace(columns=numbers))
        answer = []
        for number, column in zip(numbers, found, strict=True):
            field = self.parent.schema.fields[number]
            if columns.is_uniform(column):
                rows = columns.as_dense(column, columns.row_shape(column, 0))
                shape = len(request), self.size, *rows.shape[1:]
                out = request.allocate(shape, field.spec.storage)
                if is_real.all():
                    columns.gather(rows, which, out.reshape(len(which), *rows.shape[1:]))
                else:
                    out[is_real], out[~is_real] = rows[which], field.spec.zero
                answer.append(cast(Column, out))
            else:
                runs = np.split(which, np.cumsum(valid)[:-1])
                answer.append(self._stacked(columns.arrays(column), runs, field, request))
        return answer

    def _stacked(
        self, rows: list[Array], runs: list[Array], field: Field, request: Request
    ) -> Column:
        stacked = []
        for number, run in enumerate(runs):
            if len(shapes := sorted({rows[row].shape for row in run})) > 1:
                error = SpecError(
                    f"sliding: row{field.path} has the shapes {shapes[0]} and {shapes[-1]} in one "
                    "run, so they cannot be stacked. Pad it in a map first; for runs along its "
                    "own first axis, pass within=."
                )
                raise self._fail(error, request, number)
            stacked.append(padded_run(np.stack([rows[row] for row in run]), self.size, field.spec))
        return stacked


def distinct_rows(request: Request) -> tuple[Array, Array]:
    """Returns where each distinct row is first requested, and which of those each request is."""
    epochs, keys = request.random_epoch, request.index
    if (epochs != epochs[0]).any():
        ranks = [np.unique(each, return_inverse=True)[1] for each in (epochs, keys)]
        keys = ranks[0] * len(keys) + ranks[1]
    _, chosen, which = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(chosen)  # as requested, so that the earliest failure is met first
    return chosen[order], np.argsort(order)[which]


def padded_run(steps: Array, size: int, spec: Spec) -> Array:
    """Returns the steps, followed by zeros up to `size`."""
    run = np.empty((size, *steps.shape[1:]), spec.storage)
    run[: len(steps)], run[len(steps) :] = steps, spec.zero
    return run
