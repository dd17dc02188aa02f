"""`map` with a `RowsFunction`, such as a tokenizer."""

from collections.abc import Callable
from typing import Any, Self, cast

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.map import Map
from jaxfeed.plan.contracts.row_op import RowOp
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.plan.node import blaming
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema


class MapRows(Map):
    """Gives the function the fields that it reads, and passes the others through."""

    def with_objects(self, names: tuple[str, ...]) -> Self:
        return self

    @lazy
    def _call(self) -> RowsFunction:
        return cast(RowsFunction, self.function.call)

    @lazy
    def _fields(self) -> tuple[list[int], Schema]:
        return self._call.fields(self.input.schema)

    @lazy
    def _schema(self) -> Schema:
        schema, declared = self._fields[1], self.function.declared
        if declared is not None and declared.spec_tree() != schema.spec_tree():
            raise SpecError(f"{self.function} gives {schema.spec_tree()}. Omit spec=.")
        return schema

    def results(self, request: Request, inputs: list[Column] | None) -> Callable[[int], Any]:
        return RowOp.results(self, request, cast(list[Column], inputs))

    def produce(self, request: Request) -> list[Column]:
        with blaming(self.input, request, str(self.function)):
            return super().produce(request)

    def compute(self, inputs: list[Column] | None, request: Request) -> list[Column]:
        inputs = inputs or self.input.read(request.as_input().replace(allocate=request.allocate))
        made = iter(self._call.compute(self.input.schema, [inputs[n] for n in self._fields[0]]))
        return [next(made) if f.tag is None else inputs[f.tag] for f in self._schema.fields]
