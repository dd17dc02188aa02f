"""Nodes that compute new items from their parent's, one for one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxfeed.context import Context
from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan import declared_lengths, functions, measuring
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import Unary, each_row
from jaxfeed.plan.request import Request
from jaxfeed.plan.stage import ItemShapes, Stage, static_shapes
from jaxfeed.rows import collate, columns, leaves
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema, Shape, Spec

_SPOT_CHECK_ROWS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Map(Unary):
    """Calls a function on each row."""

    name = "map"
    function: Function

    @lazy
    def random_stages(self) -> int:
        return self.parent.random_stages + (self.function.seed is not None)

    def facts(self, reach: int) -> dict[str, Any]:
        return self.function.facts()

    def cache_key(self) -> Any:
        return self.function.cache_key()

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return Stage.item_shapes(self, start, stop)

    def results(self, request: Request, inputs: list[Column]) -> Callable[[int], Any]:
        rows = functions.rows_of(self.parent.schema, inputs)
        identities = self.parent.identities(request)
        return self.function.on(rows, self.random_stages, request.random_epoch, identities)

    def _first_result(self, request: Request) -> Any:
        result_of, found = self.results(request, self.parent.read(request)), []
        each_row(self, request, str(self.function), lambda row: found.append(result_of(row)))
        return found[0]

    def find_schema(self) -> Schema:
        what = str(self.function)
        return self.function.declared or collate.infer(self.parent.probes(self._first_result, what))

    @lazy
    def length_columns(self) -> dict[int, int]:
        """For each result column whose lengths are promised, the input column that tells them."""
        if (given := self.function.lengths_from) is None:
            return {}

        def sample(request: Request) -> tuple[list[Column], list[Column]]:
            return self.parent.read(request), self._compute(request, self.parent.read(request))

        @functools.cache
        def samples() -> list[tuple[list[Column], list[Column]]]:
            return list(
                itertools.islice(self.parent.probes(sample, str(self.function)), _SPOT_CHECK_ROWS)
            )

        def agrees(result: int, teller: int) -> bool:
            field = self.parent.schema.fields[teller]
            return all(
                declared_lengths.told(field, inputs[teller])[0]
                == columns.lengths(results[result])[0]
                for inputs, results in samples()
            )

        return declared_lengths.resolve(given, self.parent.schema, self.schema, agrees)

    def prepare_for_workers(self) -> None:
        _ = self.schema, self.length_columns

    def knows_lengths(self, column: int) -> bool:
        if column in self.length_columns:
            return measuring.has_lengths(self.parent, [self.length_columns[column]])
        return measuring.declared_length(self, column) is not None

    def _lengths(self, request: Request, column: int) -> Array:
        if column not in self.length_columns:
            return np.full(len(request), measuring.declared_length(self, column))
        field = self.parent.schema.fields[teller := self.length_columns[column]]
        if field.spec.shape:
            return measuring.lengths(self.parent, request, [teller])[0]
        sizes = declared_lengths.told(
            field, self.parent.read(request.as_input().replace(columns=(teller,)))[0]
        )
        for row in np.flatnonzero(sizes < 0)[:1].tolist():
            error = DataError(f"row{field.path} is {sizes[row]}, which is no length. Mend it.")
            self.blame(error, request, row, str(self.function))
            raise error
        return sizes

    def _compute(self, request: Request, inputs: list[Column]) -> list[Column]:
        result_of = self.results(request, inputs)
        collator = collate.Collator(self.schema, len(request), request.allocate)
        each_row(self, request, str(self.function), lambda row: collator.add(result_of(row)))
        return collator.columns()

    def produce(self, request: Request) -> list[Column]:
        if request.lengths:
            wanted = request.wanted(len(self.schema.fields))
            if all(map(self.knows_lengths, wanted)):
                return [self._lengths(request, column) for column in wanted]
        inputs, fields = self.parent.read(request.as_input()), self.parent.schema.fields
        promised = {
            n: declared_lengths.told(fields[t], inputs[t]) for n, t in self.length_columns.items()
        }
        found = self._compute(request, inputs)
        if promised and (broken := declared_lengths.first_broken(promised, found, self.schema)):
            self.blame(broken[1], request, broken[0], str(self.function))
            raise broken[1]
        return request.answer(found)


class MapBatches(Map):
    """Calls a function on each batch. Batches are large, so only shared results are copied."""

    def produce(self, request: Request) -> list[Column]:
        # Fields that the function passes through are then already where they are wanted.
        inputs = self.parent.read(request.as_input().replace(allocate=request.allocate))
        result_of, schema = self.results(request, inputs), self.schema
        given = functions.owners(inputs)
        found: list[Column] = [[] for _ in schema.fields]

        def visit(row: int) -> None:
            values = collate.flatten_row(schema, result_of(row), "batch")
            functions.copy_shared(values, given, request.allocate)
            for field, value, column in zip(schema.fields, values, found, strict=True):
                assert isinstance(column, list)
                name = "batch" + field.path
                column.append(leaves.conform(value, field.spec, name, collate.hint(field)))

        each_row(self, request, str(self.function), visit)
        return request.answer(found)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        """Learns each form by calling the function on the first batch, cut or tiled to fit."""
        inputs = self.parent.item_shapes(start, stop)
        declared = Stage.item_shapes(self, start, stop)
        if not inputs:
            return []
        fixed = static_shapes(inputs)
        if not fixed or (self.function.declared and any(_row_is_free(s) for s in declared[0])):
            return declared

        def forms_from(request: Request) -> list[ItemShapes]:
            found = [self._form_from(request, form) for form in fixed]
            return found + declared * (len(fixed) < len(inputs))

        return list(dict.fromkeys(next(self.parent.probes(forms_from, str(self.function)))))

    def _form_from(self, request: Request, form: ItemShapes) -> ItemShapes:
        sample = (columns.arrays(column)[0] for column in self.parent.read(request))
        fitted: list[Column] = [[np.resize(a, s)] for a, s in zip(sample, form, strict=True)]
        try:
            values = collate.flatten_row(self.schema, self.results(request, fitted)(0), "batch")
        except Exception as error:
            error.add_note(f"jaxfeed: in {self.function}, on a trial batch of shapes {form}.")
            raise
        return tuple(np.shape(value) for value in values)


def _row_is_free(shape: Shape | None) -> bool:
    return shape is None or None in shape[1:]


class MapColumns(Map):
    """Calls a row-wise function on many rows at once."""

    @lazy
    def _given(self) -> Schema:
        """The input's schema, in which a field whose first rows differ counts as declared free.

        So the function is given the same type of column however few rows it is given.
        """
        schema = self.parent.schema
        if any(field.guessed and not field.spec.is_fixed for field in schema.fields):
            with contextlib.closing(Context()) as context, contextlib.suppress(Exception):
                found = self.parent.read(self._first_rows(context))
                fields = (
                    dataclasses.replace(f, guessed=f.guessed and columns.is_uniform(column))
                    for f, column in zip(schema.fields, found, strict=True)
                )
                return Schema(schema.structure, tuple(fields))
        return schema

    def prepare_for_workers(self) -> None:
        super().prepare_for_workers()
        _ = self._given

    def _first_rows(self, context: Context) -> Request:
        return next(self.parent.first_items(context, _SPOT_CHECK_ROWS, _SPOT_CHECK_ROWS))

    @contextlib.contextmanager
    def _noting(self, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            first = self.origin(request.select(slice(1)))
            error.add_note(f"jaxfeed: in {self.function}, on {len(request)} rows from {first} on.")
            raise

    def _compute(self, request: Request, inputs: list[Column]) -> list[Column]:
        return self._columns(request, self.schema, inputs)

    def _columns(self, request: Request, schema: Schema, inputs: list[Column]) -> list[Column]:
        given = functions.columns_tree(self._given, inputs)
        with self._noting(request):
            values = collate.flatten_row(schema, self.function.call(given))
            functions.copy_shared(values, functions.owners(inputs), request.allocate)
            found = functions.checked_columns(schema, values, "result")
            for field, column in zip(schema.fields, found, strict=True):
                if len(column) != len(request):
                    raise SpecError(
                        f"result{field.path} has {len(column)} rows, but the function was given "
                        f"{len(request)}. With batched=True, return one row for each row."
                    )
        return found

    def find_schema(self) -> Schema:
        def infer(request: Request) -> Schema:
            # Two rows, so that a function which squeezes its input keeps the rows' axis.
            twice = request.select(np.zeros(2, np.int64))
            given = functions.columns_tree(self._given, self.parent.read(twice))
            with self._noting(request):
                return functions.infer_from_columns(self.function.call(given))

        schema = self.function.declared or next(self.parent.probes(infer, str(self.function)))
        self._check_row_wise(schema)
        return schema

    def _check_row_wise(self, schema: Schema) -> None:
        """Refuses a function whose results would depend on how rows happen to be grouped."""
        with contextlib.closing(Context()) as context:
            try:
                request = self._first_rows(context)
                asked = [request, *(request.select(i) for i in request.index[:, None])]
                together, *alone = [self._columns(a, schema, self.parent.read(a)) for a in asked]
            except Exception:
                return  # it is raised when its row is due
        apart = [columns.concatenate(parts) for parts in zip(*alone, strict=True)]
        for path in functions.differing_fields(schema, together, apart):
            raise SpecError(
                f"{self.function} with batched=True is not row-wise: result{path} changes with "
                "the rows that are passed along. For work across rows, call map after batch; "
                "for randomness, use random_map."
            )


class WithIndex(Unary):
    """Adds each row's position and epoch."""

    name = "with_index"

    def find_schema(self) -> Schema:
        added = dict.fromkeys(("index", "epoch"), Spec((), np.int64))
        return self.parent.schema.extended(added, "with_index")

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return Stage.item_shapes(self, start, stop)

    def knows_lengths(self, column: int) -> bool:
        number = self.schema.columns_of(self.parent.schema)[column]
        return number is not None and self.parent.knows_lengths(number)

    def produce(self, request: Request) -> list[Column]:
        numbers = self.schema.columns_of(self.parent.schema)
        wanted = request.wanted(len(numbers))
        inherited = tuple(n for column in wanted if (n := numbers[column]) is not None)
        found = iter(self.parent.read(request.replace(columns=inherited)) if inherited else ())
        added = {'["index"]': request.index, '["epoch"]': request.random_epoch}
        return [
            added[self.schema.fields[column].path].copy()
            if numbers[column] is None
            else next(found)
            for column in wanted
        ]
