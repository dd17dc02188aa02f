"""`filter`: the rows for which a user's function is true."""

import math
import reprlib
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import SpecError
from jaxfeed.ops.calls import CallsEachRow
from jaxfeed.plan.contracts.block_op import Block, Keep
from jaxfeed.plan.node import Node
from jaxfeed.plan.streams.window_node import chain_of
from jaxfeed.rows import as_given, columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array

_MANY_ROWS, _MOST_BYTES = 1 << 14, 1 << 25


class Filter(CallsEachRow):
    """Keeps the rows for which the function is true."""

    name = "filter"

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

        block.each_row(visit)
        block.count("filtered_rows", np.flatnonzero(~keep))
        return Keep(np.flatnonzero(keep))


class FilterColumns(CallsEachRow):
    """Keeps the rows for which a function of many rows at once is true."""

    name = "filter"

    def apply(self, block: Block) -> Keep:
        try:
            keep = self._verdicts(block.columns())
        except Exception:
            for row in range(len(block)):  # names the first row that fails alone
                self._alone(block, row)
            raise
        for row in sorted({int(keep.argmin()), int(keep.argmax())}):
            if self._alone(block, row) != keep[row]:  # it fails from the window's first row on
                raise RowError(
                    0,
                    SpecError(
                        f"{self.function} with batched=True is not row-wise: a row's verdict "
                        "changes with its neighbours. Compare each row with fixed values."
                    ),
                )
        block.count("filtered_rows", np.flatnonzero(~keep))
        return Keep(np.flatnonzero(keep))

    def _verdicts(self, rows: list[Column]) -> Array:
        keep = np.asarray(self.function.call(as_given.columns_tree(self.input.schema, rows)))
        if keep.dtype != bool or keep.shape != (len(rows[0]),):
            raise SpecError(
                f"{self.function} returned {keep.dtype} of shape {keep.shape} for {len(rows[0])} "
                'row(s). With batched=True, return a boolean for each, as in columns["x"] > 0.'
            )
        return keep

    def _alone(self, block: Block, row: int) -> bool:
        try:
            return bool(
                self._verdicts([columns.cut(own, row, row + 1) for own in block.columns()])[0]
            )
        except Exception as error:
            raise RowError(row, error) from None


def batched_window(rows: Node) -> int | None:
    """A call is worth many small rows of numbers. It decides later windows: never change it."""
    if rows.traits.is_live:
        return None
    chain = chain_of(rows)
    specs = [f.spec for node in (rows, chain.base if chain else rows) for f in node.schema.fields]
    if any(spec.is_text or spec.dtype is object or not spec.is_fixed for spec in specs):
        return None
    row_bytes = sum(
        math.prod(filter(None, own.shape or ())) * own.storage.itemsize for own in specs
    )
    return _MANY_ROWS if row_bytes * _MANY_ROWS <= _MOST_BYTES else None
