"""The contract of an operation that turns each row into one other row."""

import abc
import dataclasses
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import SpecError
from jaxfeed.plan.contracts.operation import Operation
from jaxfeed.plan.node import ItemShapes, Node, blaming
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns, user_columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Field, Schema


@dataclasses.dataclass(frozen=True, eq=False)
class RowOp(Operation):
    """Computes each row from one row of `input` alone, for many rows in a call.

    It works on Datasets and Streams alike. Since it cannot change the order, it runs only on the
    rows that a host needs, and those are shared among all threads or processes.
    """

    input: Node
    has_python_rows = False  # it can answer a request for `python_rows`

    def schema(self) -> Schema:
        """Returns the fields of the output."""
        return self.input.schema

    @abc.abstractmethod
    def compute(self, inputs: list[Column], request: Request) -> list[Column]:
        """Returns a column for each field, given all the input's columns for the requested rows.

        `inputs` are its own to change or return. `request.allocate` gives memory for large
        results. To fail on one row, raise `RowError(row, error)`.
        """

    def knows_lengths(self, column: int) -> bool:
        """Whether `produce` tells the lengths of a field's rows without computing them."""
        return False

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return [tuple(field.spec.shape for field in self.schema().fields)]

    def produce(self, request: Request) -> list[Column]:
        """Reads the input and calls `compute`. Override it only to read something else."""
        inputs = self.input.read(request.as_input().replace(allocate=request.allocate))
        with blaming(self.input, request, str(getattr(self, "function", self.name))):
            made = self.compute(inputs, request)
        fields = self.schema().fields
        if len(made) != len(fields) or not all(map(_fits, made, fields, repeat(len(request)))):
            found = [(len(column), getattr(column, "dtype", list)) for column in made]
            raise SpecError(
                f"{self.name} made columns of {found} from {len(request)} rows, which does not fit "
                f"{self.schema().spec_tree()}. Give one row for each, and define schema() if the "
                "fields change."
            )
        return request.answer(made)

    def results(self, request: Request, inputs: list[Column]) -> Callable[[int], Any]:
        """For `on_error`: returns a function that gives one row's result, or raises its error.

        The rows are computed together or, if one of them is bad, each alone.
        """

        def rows(start: int, stop: int) -> list[Any]:
            part = [columns.take(column, np.arange(start, stop)) for column in inputs]
            try:
                found = self.compute(part, request.select(slice(start, stop)))
            except RowError as wrapper:
                raise wrapper.error from None
            return user_columns.rows_of(self.schema(), found)

        try:
            return rows(0, len(request)).__getitem__
        except Exception:
            return lambda row: rows(row, row + 1)[0]

    def prepare_for_workers(self) -> None:
        """Computes whatever it infers from the first rows now, so that it is pickled too."""


def _fits(column: Column, field: Field, count: int) -> bool:
    spec = field.spec
    is_typed = spec.storage.hasobject or getattr(column, "dtype", spec.storage) == spec.storage
    is_shaped = not spec.is_fixed or getattr(column, "shape", (0,))[1:] == spec.shape
    return len(column) == count and is_typed and is_shaped
