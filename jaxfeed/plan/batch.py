"""The node whose items are batches of its parent's items."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.plan.lazy import lazy
from jaxfeed.plan.node import Unary
from jaxfeed.plan.request import INDEX_LIMIT, Request
from jaxfeed.plan.stage import ENDLESS, Form
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema, Spec

REMAINDERS = ("keep", "drop", "pad")


@dataclasses.dataclass(frozen=True, eq=False)
class Batch(Unary):
    """Groups consecutive rows. All the batches of a request are gathered in one read."""

    name = "batch"
    size: int
    remainder: str

    @lazy
    def _tail(self) -> int:
        return 0 if self.parent.length == ENDLESS else self.parent.length % self.size

    def find_length(self) -> int:
        if self.parent.length == ENDLESS:
            return self.parent.length
        return self.parent.length // self.size + (self._tail > 0 and self.remainder != "drop")

    @lazy
    def _row_shapes(self) -> list[Any]:
        """The shape of each field: from the spec, or from the first row where axes are free."""
        specs = [field.spec for field in self.parent.schema.fields]
        if all(spec.is_fixed for spec in specs) or self.parent.length == 0:
            return [spec.shape for spec in specs]
        first = next(self.parent.probes(self.parent.read, self.name))
        return [columns.row_shape(column, 0) for column in first]

    def _schema_with(self, size: int | None) -> Schema:
        shapes = (None if shape is None else (size, *shape) for shape in self._row_shapes)
        schema = self.parent.schema.with_shapes(shapes)
        if self.remainder == "pad":
            return schema.extended({"valid": Spec((size,), bool)}, 'remainder="pad"')
        return schema

    def find_schema(self) -> Schema:
        return self._schema_with(None if self._tail and self.remainder == "keep" else self.size)

    def forms(self, start: int, stop: int) -> list[Form]:
        stop = min(stop, self.length)
        short = self._tail > 0 and self.remainder == "keep" and stop == self.length
        sizes = [self.size] * (start < stop - short) + [self._tail] * (short and start < stop)
        return [tuple(f.spec.shape for f in self._schema_with(size).fields) for size in sizes]

    def upstream(self, request: Request) -> Request:
        numbers = request.index.tolist()
        first, last = numbers[0], max(numbers)
        if (last + 1) * self.size > INDEX_LIMIT:
            raise IndexError(f"Batch {last} lies past row 2**63, the last that can be read.")
        if numbers == list(range(first, first + len(numbers))):
            index = np.arange(first * self.size, (last + 1) * self.size, dtype=np.int64)
        else:
            index = (request.index[:, None] * self.size + np.arange(self.size)).ravel()
        rows = request.but(
            index=index,
            order_epoch=request.order_epoch.repeat(self.size),
            random_epoch=request.random_epoch.repeat(self.size),
            step=request.step.repeat(self.size),
            columns=None,
            lengths=False,
            reach=None if request.reach is None else request.reach * self.size,
        )
        if self._tail and last == self.parent.length // self.size:
            return rows.select(index < self.parent.length)
        return rows

    def read(self, request: Request) -> list[Column]:
        rows = self.upstream(request)
        found = [self._dense(*pair, rows) for pair in enumerate(self.parent.read(rows))]
        if self._tail and self.remainder == "drop":
            last = request.step[request.index == self.length - 1]
            request.report.count("dropped_rows", last, self._tail)
        if len(rows) == len(request) * self.size and self.remainder != "pad":
            return request.answer([a.reshape(len(request), self.size, *a.shape[1:]) for a in found])
        sizes = np.where(request.index == self.length - 1, self._tail or self.size, self.size)
        if self.remainder == "pad":
            return request.answer(self._filled(found, sizes, request))
        offsets = ragged.offsets_of(sizes)
        return request.answer([ragged.unchecked(values, offsets) for values in found])

    def _dense(self, number: int, column: Column, rows: Request) -> Array:
        field, shape = self.parent.schema.fields[number], self._row_shapes[number]
        if isinstance(column, np.ndarray) and column.shape[1:] == shape:
            return column
        if (row := columns.first_misfit(column, Spec(shape, field.spec.dtype))) is not None:
            error = SpecError(
                f"row{field.path} has shape {columns.row_shape(column, row)}, but the first row "
                f"has {shape}. batch needs rows of one shape: crop or pad them in a map."
            )
            self.parent.blame(error, rows, row, self.name)
            raise error
        return columns.as_dense(column, shape)

    def _filled(self, found: list[Array], sizes: Array, request: Request) -> list[Column]:
        """Returns whole batches, with zero rows after each short one's, and the `valid` field."""
        valid = np.arange(self.size) < sizes[:, None]
        result: list[Column] = []
        for number, field in zip(self._sources, self.schema.fields, strict=True):
            if number is None:
                result.append(valid)
                continue
            values = found[number]
            shape = (*valid.shape, *values.shape[1:])
            if len(values) == valid.size:
                result.append(values.reshape(shape))
            else:
                whole = request.allocate(shape, values.dtype)
                whole[valid], whole[~valid] = values, field.spec.zero
                result.append(whole)
        return result

    @lazy
    def _sources(self) -> list[int | None]:
        return self.schema.columns_of(self.parent.schema)

    def origin(self, request: Request) -> str:
        first = self.parent.origin(self.upstream(request).select(slice(1)))
        return f"batch {request.index[0]}, which starts with {first}"

    def left_out(self) -> collections.Counter[str]:
        unread = self._tail if self.length == 0 else 0
        return super().left_out() + collections.Counter(dropped_rows=unread)

    def facts(self, reach: int) -> dict[str, Any]:
        return {"structure": self.remainder, "lengths": self.size}

    def parent_reaches(self, reach: int) -> list[int]:
        return [reach * self.size]
