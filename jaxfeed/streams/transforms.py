"""Window stages that keep, change, multiply or reorder rows."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan import functions, maps
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import each_row
from jaxfeed.plan.request import Request
from jaxfeed.plan.stage import ItemShapes, NoRowsError
from jaxfeed.rows import collate
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.streams import tables
from jaxfeed.streams.chain import Output, Window
from jaxfeed.streams.stage import WindowStage
from jaxfeed.streams.tables import Deferred, Table


def selected(request: Request, window: Window, rows: Array) -> Output:
    return Output(window.items.picked(rows, request.allocate), rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Map(WindowStage):
    """Runs one of the map nodes over each window."""

    name = "map"
    function: Function
    kind: type[maps.Map]

    one_to_one = calls_function = True
    needs_values = False

    @lazy
    def _node(self) -> maps.Map:
        return self.kind(self.inlet, self.function)

    @lazy
    def random_stages(self) -> int:
        return self._node.random_stages

    @property
    def schema_must_wait(self) -> bool:
        return self.may_block

    def find_schema(self) -> Schema:
        return self._node.schema

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self._node.item_shapes(start, stop)

    def knows_lengths(self, column: int) -> bool:
        return self._node.knows_lengths(column)

    def run(self, request: Request, window: Window) -> Output:
        """The node times itself, whenever it is read."""
        return (super().run if self.needs_values else self.apply)(request, window)

    def apply(self, request: Request, window: Window) -> Output:
        if window.defers:
            return Output(
                Deferred.of(
                    functools.partial(self._read, request, window), len(request), window.items
                ),
                None,
            )
        return Output(Table(self._node.read(request)), None)

    def _read(self, rows: Request, window: Window, request: Request) -> list[Column]:
        asked, context = request.with_rows_of(rows, request.index), request.context
        if request.lengths or context.call_in_process is None:
            return self._node.read(asked)
        own = window.narrowed(request.index, Table(self.inlet.read(asked.as_input())))
        whole = own.request(
            context, step=request.step, report=request.report, allocate=request.allocate
        )
        output = context.call(lambda: self.inlet.describe(asked), self.apply, whole, own)
        return request.answer(tables.values(output.items))

    def prepare_for_workers(self) -> None:
        super().prepare_for_workers()
        self._node.prepare_for_workers()

    def facts(self, reach: int) -> dict[str, Any]:
        return self.function.facts()

    def cache_key(self) -> Any:
        return self.function.cache_key()


@dataclasses.dataclass(frozen=True, eq=False)
class _Calling(WindowStage):
    function: Function
    window: int | None

    calls_function = True

    @property
    def window_rows(self) -> int | None:
        return self.window

    def facts(self, reach: int) -> dict[str, Any]:
        return self.function.facts() | {"lengths": self.window}

    def cache_key(self) -> Any:
        return self.function.cache_key()


class Filter(_Calling):
    name = "filter"

    def apply(self, request: Request, window: Window) -> Output:
        rows, call = functions.rows_of(self.schema, window.columns), self.function.call
        keep = np.empty(len(rows), bool)

        def visit(row: int) -> None:
            verdict = call(rows[row])
            if verdict is None or getattr(verdict, "size", 1) != 1:
                raise SpecError(
                    f"{self.function} returned {reprlib.repr(verdict)}. Return one True or False; "
                    "for an array, use any() or all()."
                )
            keep[row] = bool(verdict)

        each_row(self.inlet, request, str(self.function), visit)
        request.report.count("filtered_rows", request.step[~keep])
        return selected(request, window, np.flatnonzero(keep))


@dataclasses.dataclass(frozen=True, eq=False)
class SkippingMap(Map):
    """Leaves out the rows for which the function raises one of `errors`."""

    name = "map or skip"
    errors: tuple[type[Exception], ...]

    one_to_one = False
    needs_values = True

    def knows_lengths(self, column: int) -> bool:
        return True

    def apply(self, request: Request, window: Window) -> Output:
        result_of = self._node.results(request, window.columns)
        collator = collate.Collator(self.schema, len(request), request.allocate)
        keep = np.ones(len(request), bool)

        def visit(row: int) -> None:
            try:
                result = result_of(row)
            except self.errors as error:
                keep[row] = False
                if request.context.is_first_time(self):
                    origin = self.inlet.origin(request.select(np.array([row])))
                    message = "%s leaves out %s, and will count any others in stats(): %s"
                    logging.getLogger("jaxfeed").warning(message, self.function, origin, error)
            except Exception as error:
                error.add_note(f"jaxfeed: to skip this too, pass on_error={type(error).__name__}.")
                raise
            else:
                collator.add(result)

        each_row(self.inlet, request, str(self.function), visit)
        request.report.count("bad_records", request.step[~keep])
        return Output(Table(collator.columns()), np.flatnonzero(keep))


class FlatMap(_Calling):
    name = "flat_map"
    repeats_rows = True

    def _results(self, row: Any) -> Iterator[Any]:
        results = self.function.call(row)
        if isinstance(results, Mapping | str | bytes) or not isinstance(results, Iterable):
            raise SpecError(
                f"{self.function} returned {reprlib.repr(results)}. Return a list of rows, or "
                "yield them; for one row each time, use map."
            )
        if getattr(results, "cardinality", 0) == ENDLESS:
            raise SpecError(f"{self.function} returned an endless plan. Bound it with take(n).")
        return iter(results)

    def _first_results(self, request: Request) -> list[Any]:
        (row,) = functions.rows_of(self.parent.schema, self.inlet.read(request))
        found: list[Any] = []
        what = str(self.function)
        each_row(self.inlet, request, what, lambda _: found.extend(self._results(row)))
        return found

    def find_schema(self) -> Schema:
        if self.function.declared:
            return self.function.declared
        rows = itertools.chain.from_iterable(self.inlet.probes(self._first_results, self.name))
        for first in rows:
            return collate.infer(itertools.chain([first], rows))
        raise NoRowsError(f"{self.function} gave nothing for the first rows. Pass spec=.")

    def apply(self, request: Request, window: Window) -> Output:
        rows = functions.rows_of(self.parent.schema, window.columns)
        collator = collate.Collator(self.schema, len(rows))
        sources: list[int] = []

        def visit(row: int) -> None:
            for result in self._results(rows[row]):
                request.context.check_open()
                collator.add(result)
                sources.append(row)

        each_row(self.inlet, request, str(self.function), visit)
        return Output(Table(collator.columns()), np.array(sources, np.int64))


@dataclasses.dataclass(frozen=True, eq=False)
class Shuffle(WindowStage):
    name = "shuffle windows"
    seed: int
    window: int

    is_row_wise = needs_values = False

    @property
    def window_rows(self) -> int:
        return self.window

    def find_length(self) -> Any:
        return self.parent.length

    def apply(self, request: Request, window: Window) -> Output:
        noise = window.noise(randomness.key(self.name, self.seed))
        return selected(request, window, np.argsort(noise, kind="stable"))

    def facts(self, reach: int) -> dict[str, Any]:
        return {"seeds": self.seed, "lengths": self.window}
