"""`filter`: the rows for which a user's function is true."""

import math
import reprlib
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import SpecError
from jaxfeed.ops.calls import CallsEachRow
from jaxfeed.plan.contracts.block_op import Block, Keep, Windowing
from jaxfeed.plan.node import Node
from jaxfeed.plan.streams.window_node import chain_of
from jaxfeed.rows import as_given, columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array

_WINDOWS, _MOST_BYTES = (1 << 16, 1 << 14, 1 << 12), 1 << 23


class Filter(CallsEachRow):
    """Keeps the rows for which the function is true."""

    name = "filter"

    def windowing(self) -> Windowing:
        return super().windowing()._replace(only_looks=True)

    def apply(self, block: Block) -> Keep:
        keep, call = np.empty(len(block), bool), self.function.call

        def visit(number: int, row: Any) -> None:
            verdict = call(row)
            if verdict is None or getattr(verdict, "size", 1) != 1:
                raise SpecError(
                    f"{self.function} returned {reprlib.repr(verdict)}. Return one True or False; "
                    "for an array, use any() or all()."
                )
            keep[number] = bool(verdict)

        block.each_row(visit, copies=True)
        block.count("filtered_rows", np.flatnonzero(~keep))
        return Keep(np.flatnonzero(keep))


class FilterColumns(CallsEachRow):
    """Keeps the rows for which a function of many rows at once is true."""

    name = "filter"

    def windowing(self) -> Windowing:
        return super().windowing()._replace(reads_runs=True, only_looks=True)

    def apply(self, block: Block) -> Keep:
        keep, judged = np.empty(len(block), bool), []
        for rows, run in block.runs():
            try:
                keep[rows] = verdicts = self._verdicts(run, 0, len(rows))
            except Exception:
                for place in range(len(rows)):  # names the first row that fails alone
                    self._alone(rows, run, place)
                raise
            judged.append((rows, run, verdicts.copy()))
        self._check_row_wise(*max(judged, key=lambda each: len(each[0])))
        block.count("filtered_rows", np.flatnonzero(~keep))
        return Keep(np.flatnonzero(keep))

    def _check_row_wise(self, rows: Array, run: list[Column], verdicts: Array) -> None:
        for place in sorted({int(verdicts.argmin()), int(verdicts.argmax())}):
            if self._alone(rows, run, place) != verdicts[place]:
                error = SpecError(
                    f"{self.function} with batched=True is not row-wise: a row's verdict changes "
                    "with its neighbours. Compare each row with fixed values."
                )
                raise RowError(0, error)  # it fails from the window's first row on

    def _verdicts(self, run: list[Column], start: int, stop: int) -> Array:
        views = [columns.cut(column, start, stop) for column in run]
        views = [[row.view() for row in v] if isinstance(v, list) else v for v in views]
        for array in columns.buffers(views):  # it may be a reader's own memory
            array.setflags(write=False)
        keep = np.asarray(self.function.call(as_given.columns_tree(self.input.schema, views)))
        if keep.dtype != bool or keep.shape != (stop - start,):
            raise SpecError(
                f"{self.function} returned {keep.dtype} of shape {keep.shape} for {stop - start} "
                'row(s). With batched=True, return a boolean for each, as in columns["x"] > 0.'
            )
        return keep

    def _alone(self, rows: Array, run: list[Column], place: int) -> bool:
        try:
            return bool(self._verdicts(run, place, place + 1)[0])
        except Exception as error:
            raise RowError(rows.item(place), error) from None


def batched_window(rows: Node) -> int | None:
    """A call is worth many small rows of numbers. It decides later windows: never change it."""
    if rows.traits.is_live:
        return None
    chain = chain_of(rows)
    row_bytes = max(map(_row_bytes, (rows, chain.base if chain else rows)))
    return next((size for size in _WINDOWS if size * row_bytes <= _MOST_BYTES), None)


def _row_bytes(rows: Node) -> float:
    specs = [field.spec for field in rows.schema.fields]
    if any(spec.is_text or spec.dtype is object or not spec.is_fixed for spec in specs):
        return math.inf
    return sum(math.prod(filter(None, own.shape or ())) * own.storage.itemsize for own in specs)
