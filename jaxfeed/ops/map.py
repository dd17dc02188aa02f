"""`map` and `random_map`: a user's function on each row."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.ops import declared_lengths
from jaxfeed.ops.map_arguments import RowArguments
from jaxfeed.plan import measuring
from jaxfeed.plan.contracts.block_op import ItemShapes
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import Node, Unary, each_row
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams.chain import Output, Window
from jaxfeed.plan.streams.tables import Deferred, Table
from jaxfeed.plan.streams.window_node import WindowNode
from jaxfeed.rows import collate, columns, leaves
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema

SPOT_CHECK_ROWS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Map(Unary):
    """Calls a function on each row."""

    name = "map"
    pickles_when_live = True
    function: Function

    @lazy
    def random_stages(self) -> int:
        return self.parent.random_stages + (self.function.seed is not None)

    def with_parents(self, parents: Sequence[Node]) -> Node:
        if parents[0].random_access:
            return super().with_parents(parents)
        return PerWindow(parents[0], self.function, type(self))

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return self.function.fingerprint()

    def cache_key(self) -> Any:
        return self.function.cache_key()

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return Node.item_shapes(self, start, stop)

    @lazy
    def has_python_rows(self) -> bool:
        return type(self) is Map and self.function.declared is None and self.parent.random_access

    @lazy
    def _arguments(self) -> RowArguments:
        return RowArguments(self.parent, self.function)

    def _on(self, request: Request, rows: list[Any]) -> Callable[[int], Any]:
        identities = self.parent.identities(request)
        return self.function.on(rows, self.random_stages, request.random_epoch, identities)

    def results(self, request: Request, inputs: list[Column] | None = None) -> Callable[[int], Any]:
        """Returns a function that computes the result for one requested row, by its number."""
        return self._on(
            request,
            self._arguments.read(request)
            if inputs is None
            else self._arguments.from_columns(inputs),
        )

    def _first_result(self, request: Request) -> Any:
        result_of = self.results(request)
        return each_row(self, request, str(self.function), result_of)[0]

    @lazy
    def schema(self) -> Schema:
        if self.function.declared:
            return self.function.declared
        schema = collate.infer(self.parent.probes(self._first_result, str(self.function)))
        # A list that passes through as an array may still be a list to the next function.
        lists = {field.path for field in self.parent.schema.fields if field.given_as == "list"}
        fields = (
            dataclasses.replace(f, given_as="list") if f.path in lists and f.spec.shape else f
            for f in schema.fields
        )
        return Schema(schema.structure, tuple(fields))

    @lazy
    def length_columns(self) -> dict[int, int]:
        """For each result column whose lengths are declared, the input column that tells them."""
        if (given := self.function.lengths_from) is None:
            return {}

        def sample(request: Request) -> tuple[list[Column], list[Column]]:
            return self.parent.read(request), self._compute(request, self.parent.read(request))

        @functools.cache
        def samples() -> list[tuple[list[Column], list[Column]]]:
            return list(
                itertools.islice(self.parent.probes(sample, str(self.function)), SPOT_CHECK_ROWS)
            )

        def agrees(result: int, length_column: int) -> bool:
            field = self.parent.schema.fields[length_column]
            return all(
                declared_lengths.read_from(field, inputs[length_column])[0]
                == columns.lengths(results[result])[0]
                for inputs, results in samples()
            )

        return declared_lengths.resolve(given, self.parent.schema, self.schema, agrees)

    def prepare_for_workers(self) -> None:
        _ = self.schema, self.length_columns
        self._arguments.prepare_for_workers()

    def knows_lengths(self, column: int) -> bool:
        if column in self.length_columns:
            return measuring.has_lengths(self.parent, [self.length_columns[column]])
        return measuring.declared_length(self, column) is not None

    def _lengths(self, request: Request, column: int) -> Array:
        if column not in self.length_columns:
            return np.full(len(request), measuring.declared_length(self, column))
        field = self.parent.schema.fields[length_column := self.length_columns[column]]
        if field.spec.shape:
            return measuring.lengths(self.parent, request, [length_column])[0]
        sizes = declared_lengths.read_from(
            field, self.parent.read(request.as_input().replace(columns=(length_column,)))[0]
        )
        for row in np.flatnonzero(sizes < 0)[:1].tolist():
            error = DataError(f"row{field.path} is {sizes[row]}, which is no length. Mend it.")
            self.blame(error, request, row, str(self.function))
            raise error
        return sizes

    def _compute(self, request: Request, inputs: list[Column] | None) -> list[Column]:
        result_of = self.results(request, inputs)
        collator = collate.Collator(self.schema, len(request), request.allocate)
        try:
            collator.fill(result_of, request.context.check_open)
        except Exception as error:
            self.blame(error, request, len(collator), str(self.function))
            raise
        return collator.columns()

    def produce(self, request: Request) -> list[Column]:
        if request.python_rows:
            result_of = self.results(request)
            rows = each_row(
                self, request, str(self.function), lambda n: leaves.copied(result_of(n))
            )
            return [np.fromiter(rows, object, len(rows))]
        if request.lengths:
            wanted = request.wanted(len(self.schema.fields))
            if all(map(self.knows_lengths, wanted)):
                return [self._lengths(request, column) for column in wanted]
        if not self.length_columns:
            return request.answer(self._compute(request, None))
        inputs, fields = self.parent.read(request.as_input()), self.parent.schema.fields
        declared = {
            n: declared_lengths.read_from(fields[t], inputs[t])
            for n, t in self.length_columns.items()
        }
        found = self._compute(request, inputs)
        if broken := declared_lengths.first_mismatch(declared, found, self.schema):
            self.blame(broken[1], request, broken[0], str(self.function))
            raise broken[1]
        return request.answer(found)


@dataclasses.dataclass(frozen=True, eq=False)
class PerWindow(WindowNode):
    """Runs a map of the class `kind` on a stream, by giving it each window as its parent."""

    name = "map"
    function: Function
    kind: type[Map]

    one_to_one = calls_function = is_row_wise = merges_windows = True
    needs_values = False

    @lazy
    def on_windows(self) -> Map:
        return self.kind(self.rows, self.function)

    @lazy
    def random_stages(self) -> int:
        return self.on_windows.random_stages

    @property
    def schema_must_wait(self) -> bool:
        return self.may_block

    @lazy
    def schema(self) -> Schema:
        return self.on_windows.schema

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.on_windows.item_shapes(start, stop)

    def knows_lengths(self, column: int) -> bool:
        return self.on_windows.knows_lengths(column)

    def run(self, request: Request, window: Window) -> Output:
        return self.apply(request, window)  # the map times itself, whenever it is read

    def apply(self, request: Request, window: Window) -> Output:
        if window.defers:
            read = functools.partial(self._read, request)
            return Output(Deferred.of(read, len(request), window.items), None)
        return Output(Table(self.on_windows.read(request)), None)

    def _read(self, rows: Request, request: Request) -> list[Column]:
        return self.on_windows.read(request.with_rows_of(rows, request.index))

    def prepare_for_workers(self) -> None:
        super().prepare_for_workers()
        self.on_windows.prepare_for_workers()

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return self.function.fingerprint()

    def cache_key(self) -> Any:
        return self.function.cache_key()


@dataclasses.dataclass(frozen=True, eq=False)
class SkippingMap(PerWindow):
    """Leaves out the rows for which the function raises one of `errors`."""

    name = "map or skip"
    errors: tuple[type[Exception], ...]

    one_to_one = False
    needs_values = True

    def knows_lengths(self, column: int) -> bool:
        return True

    def run(self, request: Request, window: Window) -> Output:
        return WindowNode.run(self, request, window)

    def apply(self, request: Request, window: Window) -> Output:
        result_of = self.on_windows.results(request, window.columns)
        collator = collate.Collator(self.schema, len(request), request.allocate)
        keep = np.ones(len(request), bool)

        def visit(row: int) -> None:
            try:
                result = result_of(row)
            except self.errors as error:
                keep[row] = False
                if request.context.is_first_time(self):
                    origin = self.rows.origin(request.select(np.array([row])))
                    message = "%s leaves out %s, and will count any others in stats(): %s"
                    logging.getLogger("jaxfeed").warning(message, self.function, origin, error)
            except Exception as error:
                error.add_note(f"jaxfeed: to skip this too, pass on_error={type(error).__name__}.")
                raise
            else:
                collator.add(result)

        each_row(self.rows, request, str(self.function), visit)
        request.count("bad_records", ~keep)
        return Output(Table(collator.columns()), np.flatnonzero(keep))
