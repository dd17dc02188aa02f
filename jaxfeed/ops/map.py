"""`map` and `random_map`: a user's function on each row."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.ops import declared_lengths
from jaxfeed.plan import measuring, sampling
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.row_op import RowOp
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import blame, each_row
from jaxfeed.plan.request import Request
from jaxfeed.rows import as_given, collate, columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema

SPOT_CHECK_ROWS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Map(RowOp):
    """Calls a function on each row."""

    name = "map"
    function: Function

    def fingerprint(self) -> Fingerprint:
        return self.function.fingerprint()

    def with_objects(self, names: tuple[str, ...]) -> Self:
        return dataclasses.replace(self, function=self.function.with_objects(names))

    def schema(self) -> Schema:
        return self._schema

    def results(self, request: Request, inputs: list[Column] | None) -> Callable[[int], Any]:
        """Returns a function that computes the result for one requested row, by its number."""
        rows = self._arguments(request, inputs)
        stage, identities = request.seeds or (0, request.index)
        return self.function.on(rows, stage, request.random_epoch, identities)

    def compute(self, inputs: list[Column] | None, request: Request) -> list[Column]:
        """If `inputs` is `None`, it reads the rows itself, perhaps as a user's code gave them."""
        result_of = self.results(request, inputs)
        collator = collate.Collator(self._schema, len(request), request.allocate)
        try:
            collator.fill(result_of, request.context.check_open)
        except Exception as error:
            blame(self.input, error, request, len(collator), str(self.function))
            raise
        return collator.columns()

    @lazy
    def has_python_rows(self) -> bool:
        return type(self) is Map and self.function.declared is None

    def _arguments(self, request: Request, inputs: list[Column] | None) -> list[Any]:
        """Returns the rows to call the function with. They become columns only if they must."""
        if (
            inputs is None
            and self.input.traits.has_python_rows
            and self.function.lengths_from is None
        ):
            return list(
                self.input.read(request.as_input().replace(python_rows=True, columns=(0,)))[0]
            )
        return as_given.rows_of(self.input.schema, inputs or self.input.read(request.as_input()))

    def _first_result(self, request: Request) -> Any:
        result_of = self.results(request, None)
        return each_row(self.input, request, str(self.function), result_of)[0]

    @lazy
    def _schema(self) -> Schema:
        firsts = sampling.probes(self.input, self._first_result, str(self.function))
        return self.function.declared or self.function.inferred(firsts, self.input.schema)

    @lazy
    def length_columns(self) -> dict[int, int]:
        """For each result column whose lengths are declared, the input column that tells them."""
        if (given := self.function.lengths_from) is None:
            return {}

        def sample(request: Request) -> tuple[list[Column], list[Column]]:
            return self.input.read(request), self.compute(self.input.read(request), request)

        @functools.cache
        def samples() -> list[tuple[list[Column], list[Column]]]:
            return list(
                itertools.islice(
                    sampling.probes(self.input, sample, str(self.function)), SPOT_CHECK_ROWS
                )
            )

        def agrees(result: int, length_column: int) -> bool:
            field = self.input.schema.fields[length_column]
            return all(
                declared_lengths.read_from(field, inputs[length_column])[0]
                == columns.lengths(results[result])[0]
                for inputs, results in samples()
            )

        return declared_lengths.resolve(given, self.input.schema, self._schema, agrees)

    def prepare_for_workers(self) -> None:
        _ = self.length_columns

    def knows_lengths(self, column: int) -> bool:
        if column in self.length_columns:
            return measuring.has_lengths(self.input, [self.length_columns[column]])
        return measuring.length_in(self._schema, column) is not None

    def _lengths(self, request: Request, column: int) -> Array:
        if column not in self.length_columns:
            return np.full(len(request), measuring.length_in(self._schema, column))
        field = self.input.schema.fields[length_column := self.length_columns[column]]
        if field.spec.shape:
            return measuring.lengths(self.input, request, [length_column])[0]
        sizes = declared_lengths.read_from(
            field, self.input.read(request.as_input().replace(columns=(length_column,)))[0]
        )
        for row in np.flatnonzero(sizes < 0)[:1].tolist():
            error = DataError(f"row{field.path} is {sizes[row]}, which is no length. Mend it.")
            blame(self.input, error, request, row, str(self.function))
            raise error
        return sizes

    def produce(self, request: Request) -> list[Column]:
        if request.python_rows:
            result_of = self.results(request, None)
            rows = each_row(
                self.input, request, str(self.function), lambda n: as_given.copied(result_of(n))
            )
            return [np.fromiter(rows, object, len(rows))]
        if request.lengths:
            wanted = request.wanted(len(self._schema.fields))
            if all(map(self.knows_lengths, wanted)):
                return [self._lengths(request, column) for column in wanted]
        if not self.length_columns:
            return request.answer(self.compute(None, request))
        inputs, fields = self.input.read(request.as_input()), self.input.schema.fields
        declared = {
            n: declared_lengths.read_from(fields[t], inputs[t])
            for n, t in self.length_columns.items()
        }
        found = self.compute(inputs, request)
        if broken := declared_lengths.first_mismatch(declared, found, self._schema):
            blame(self.input, broken[1], request, broken[0], str(self.function))
            raise broken[1]
        return request.answer(found)
