"""`map(batched=True)`: a user's function on many rows at once."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.map import SPOT_CHECK_ROWS, Map
from jaxfeed.plan import functions, sampling
from jaxfeed.plan.contracts.row_op import RowOp
from jaxfeed.plan.request import Request
from jaxfeed.rows import as_given, collate, columns, user_columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema
from jaxfeed.runtime.context import Context


class MapColumns(Map):
    """Calls a row-wise function on many rows at once."""

    takes_columns = True

    @lazy
    def _input_schema(self) -> Schema:
        """The input's schema, with each field whose first rows differ in shape marked as free.

        The function then gets such a field as a `Ragged` even when it is given only one row.
        """
        schema = self.input.schema
        if any(field.is_inferred and not field.spec.is_fixed for field in schema.fields):
            with contextlib.closing(Context()) as context, contextlib.suppress(Exception):
                found = self.input.read(self._first_rows(context))
                fields = (
                    dataclasses.replace(f, is_inferred=f.is_inferred and columns.is_uniform(column))
                    for f, column in zip(schema.fields, found, strict=True)
                )
                return Schema(schema.structure, tuple(fields))
        return schema

    def prepare_for_workers(self) -> None:
        super().prepare_for_workers()
        _ = self._input_schema

    def _first_rows(self, context: Context) -> Request:
        return next(self.input.first_items(context, SPOT_CHECK_ROWS, SPOT_CHECK_ROWS))

    @contextlib.contextmanager
    def _noting(self, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            first = self.input.origin(request.select(slice(1)))
            error.add_note(f"jaxfeed: in {self.function}, on {len(request)} rows from {first} on.")
            raise

    def results(self, request: Request, inputs: list[Column] | None) -> Callable[[int], Any]:
        return RowOp.results(self, request, cast(list[Column], inputs))

    def compute(self, inputs: list[Column] | None, request: Request) -> list[Column]:
        return self._columns(request, self._schema, inputs or self.input.read(request.as_input()))

    def _columns(self, request: Request, schema: Schema, inputs: list[Column]) -> list[Column]:
        argument = as_given.columns_tree(self._input_schema, inputs)
        with self._noting(request):
            values = collate.flatten_row(schema, self.function.call(argument))
            found = user_columns.checked_columns(schema, values, "result")
            del values
            functions.copy_shared(found, functions.owners(inputs), request.allocate)
            for field, column in zip(schema.fields, found, strict=True):
                if len(column) != len(request):
                    raise SpecError(
                        f"result{field.path} has {len(column)} rows, but the function was given "
                        f"{len(request)}. With batched=True, return one row for each row."
                    )
        return found

    @lazy
    def _schema(self) -> Schema:
        def infer(request: Request) -> Schema:
            # Two rows, so that a function which squeezes its input keeps the rows' axis.
            twice = request.select(np.zeros(2, np.int64))
            argument = as_given.columns_tree(self._input_schema, self.input.read(twice))
            with self._noting(request):
                return user_columns.infer_from_columns(
                    self.function.call(argument), self.input.schema
                )

        schema = self.function.declared or next(
            sampling.probes(self.input, infer, str(self.function))
        )
        self._check_row_wise(schema)
        return schema

    def _check_row_wise(self, schema: Schema) -> None:
        """Refuses a function whose results would depend on how rows happen to be grouped."""
        with contextlib.closing(Context()) as context:
            try:
                request = self._first_rows(context)
                asked = [request, *(request.select(i) for i in request.index[:, None])]
                inputs = [copy.deepcopy(self.input.read(each)) for each in asked]  # it may write
                together, *alone = map(self._columns, asked, itertools.repeat(schema), inputs)
            except Exception:
                return  # it is raised when its row is due
        apart = [columns.concatenate(parts) for parts in zip(*alone, strict=True)]
        for path in functions.differing_fields(schema, together, apart):
            raise SpecError(
                f"{self.function} with batched=True is not row-wise: result{path} changes with "
                "the rows that are passed along. For work across rows, call map after batch; "
                "for randomness, use random_map."
            )
