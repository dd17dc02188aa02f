"""`map` with a `RowsFunction`, such as a tokenizer."""

from collections.abc import Callable
from typing import Any, cast

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.map import Map
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.plan.node import blaming
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns, user_columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema


class MapRows(Map):
    """Gives the function the fields that it reads, and passes the others through."""

    @lazy
    def _call(self) -> RowsFunction:
        return cast(RowsFunction, self.function.call)

    @lazy
    def _fields(self) -> tuple[list[int], Schema]:
        return self._call.fields(self.parent.schema)

    @lazy
    def schema(self) -> Schema:
        schema, declared = self._fields[1], self.function.declared
        if declared is not None and declared.spec_tree() != schema.spec_tree():
            raise SpecError(f"{self.function} gives {schema.spec_tree()}. Omit spec=.")
        return schema

    def prepare_for_workers(self) -> None:
        _ = self.schema, self.length_columns

    def results(self, request: Request, inputs: list[Column] | None = None) -> Callable[[int], Any]:
        """For `on_error`: computes the rows together or, if one of them is bad, each alone."""
        inputs = inputs or self.parent.read(request.as_input())

        def rows(start: int, stop: int) -> list[Any]:
            part = [columns.cut(column, start, stop) for column in inputs]
            return user_columns.rows_of(self.schema, self._columns(part))

        def alone(row: int) -> Any:
            try:
                return rows(row, row + 1)[0]
            except RowError as wrapper:
                raise wrapper.error from None

        try:
            return rows(0, len(request)).__getitem__
        except RowError:
            return alone

    def _compute(self, request: Request, inputs: list[Column] | None) -> list[Column]:
        inputs = inputs or self.parent.read(request.as_input().replace(allocate=request.allocate))
        with blaming(self, request, str(self.function)):
            return self._columns(inputs)

    def _columns(self, inputs: list[Column]) -> list[Column]:
        made = iter(self._call.compute(self.parent.schema, [inputs[n] for n in self._fields[0]]))
        return [next(made) if f.tag is None else inputs[f.tag] for f in self.schema.fields]
