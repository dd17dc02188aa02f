"""Finds the source rows that make up one item of a plan."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, cast

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import DataError, SpecError, StateError
from jaxfeed.iteration import states, stream_reader
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.recipes.handover import Recipes
from jaxfeed.plan.recipes.outline import part_names
from jaxfeed.plan.request import Request
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Tally, Traversal
from jaxfeed.plan.streams.shard_node import ShardNode
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.window import Output
from jaxfeed.plan.streams.windows import open_cursor
from jaxfeed.rows import columns, user_columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Threads


class SourceRow(str):
    """A sentence that names one row of a source.

    Attributes:
        part: The name of the part of a mix that it lies in, or its path if mixes are nested.
        path: That of its file or, for `from_shards`, its shard. It is `None` if there is none.
        record: Its number there, or else in the source, counted from 0.
    """

    part: str | None
    path: Any
    record: int
    _place: tuple[Node, int | None, int]

    def __new__(cls, source: Node, part: str | None, shard: int | None, row: int) -> Self:
        if shard is not None:
            self = super().__new__(cls, source.op.describe(shard, row))
            self.path, self.record = source.op.name_of(shard), row + source.op.first_record(shard)
        else:
            self = super().__new__(cls, source.origin(Request.of([row])))
            self.path, self.record = source.op.place_of(row) if source.op else (None, row)
        self.part, self._place = part, (source, shard, row)
        return self

    def __reduce__(self) -> Any:
        return str, (str(self),)

    def read(self) -> Any:
        """Returns the row as the source gives it. A streamed shard is read from its front."""
        return read_all([self])[0]


def read_all(rows: Sequence[SourceRow]) -> list[Any]:
    """Reads some source rows, with one scan of each shard."""
    wanted, found = collections.defaultdict(set), dict[Any, Any]()
    for source, shard, record in (row._place for row in rows):
        wanted[source, shard].add(record)
    with contextlib.closing(Context()) as context:
        for (source, shard), own in wanted.items():
            records = np.array(sorted(own))
            if shard is None:
                read = source.read(Request.of(records, context))
            else:
                read = _scanned(cast(ShardNode, source), shard, records, context)
            values = user_columns.rows_of(source.schema, read)
            found |= {(source, shard, n): each for n, each in zip(records, values, strict=True)}
    return [found[row._place] for row in rows]


def _scanned(node: ShardNode, shard: int, records: Array, context: Context) -> list[Column]:
    before, parts = 0, []
    for block in node.op.scan(shard, None, context):
        own = records[(before <= records) & (records < before + block.records)] - before
        if len(places := own if block.kept is None else block.kept.searchsorted(own)):
            parts.append([columns.take(column, places) for column in block.columns])
        if (before := before + block.records) > records[-1]:
            joined = list(map(columns.concatenate, zip(*parts, strict=True)))
            return node.with_place_columns(joined, shard, records)
        if block.error is not None:
            raise block.error
    raise DataError(f"{node.op.describe(shard, records[-1])} is no longer there. Restore the file.")


def source_of_row(row: SourceRow) -> Node:
    return row._place[0]


def source_rows(plan: Node, step: int | None, state: Any = None) -> list[SourceRow]:
    """A Stream is skipped to the step from `state`."""
    if plan.traits.is_live:
        raise SpecError("A live input's rows have no place to name. cache(path) it first.")
    if any(stage.traits.is_remote_stream for stage in stages_of(plan)):
        raise SpecError("Workers do not say where their rows lie. Ask the plan that they serve.")
    try:
        plan, start, position = (plan, 0, None) if state is None else states.load(plan, state)
    except StateError as error:
        error.add_note("jaxfeed: to name the rows of a step, use the plan that saved the state.")
        raise
    step = start if step is None else arguments.integer("step", step, 0)
    if step < start and not plan.random_access:
        raise SpecError(f"The state is at step {start}, after step {step}. Pass an earlier state.")
    run = Run(Threads(), plan)
    try:
        if plan.random_access:
            if step >= plan.length:
                raise _past_the_end(step, plan.length)
            return list(_origins(plan, Request.of([step], run.context), None))
        passed, position, _ = stream_reader.skip(plan, position, run, step - start)
        tracer = _Tracer(None, {}, itertools.count())
        traversal = Traversal(run, Tally(), defers=True, trace=tracer, history=Recipes())
        traversal = traversal.replace(whole_shards=bool(position and position.whole_shards))
        cursor = open_cursor(plan, traversal, position and position.root)
        if start + passed < step or not cursor.ready(1):
            raise _past_the_end(step, start + passed)
        return list(tracer.rows_behind([cursor.take(1)], set()))
    finally:
        run.close(lifetime.deadline())


def _past_the_end(step: int, count: int) -> SpecError:
    return SpecError(f"There is no step {step}: the plan has {count}, counted from 0.")


def _within(outer: str | None, name: str | None) -> str | None:
    return "/".join(filter(None, [outer, name])) or None


def _origins(node: Node, request: Request, part: str | None) -> Iterator[SourceRow]:
    routes, names = node.routes(request), part_names(node)
    for route in routes:
        first = request.index[route.rows][:1]
        name = names[cast(Any, node).locate(first)[0][0]] if names else None
        yield from _origins(route.parent, route.request, _within(part, name))
    for row in () if routes else request.index.tolist():
        yield SourceRow(node, part, None, row)


# Given the number of an item, returns the source rows and the earlier items that went into it.
_Inputs: TypeAlias = Callable[[int], Iterable["SourceRow | Items"]]


class _Tracer(NamedTuple):
    """Gives each item, as its place, the number of an entry in `made` and its own number."""

    part: str | None
    made: dict[int, _Inputs]
    numbers: Iterator[int]

    def within(self, part: str | None) -> _Tracer:
        return self._replace(part=_within(self.part, part))

    def shards(self, node: Node, items: Items) -> Items:
        places = cast(Array, items.places)
        return self._noted(items, lambda n: [SourceRow(node, self.part, *places[n, 1:].tolist())])

    def window(
        self, base: Node, rows: Request | Items, outputs: list[Output], made: Items
    ) -> Items:
        if isinstance(rows, Request):
            request = rows
            rows = self._noted(
                Table([request.index]),
                lambda n: _origins(base, request.select(slice(n, n + 1)), self.part),
            )
        given = Table([np.arange(len(rows))], rows.places)

        def inputs(number: int) -> list[Items]:
            own = [number]
            for output in reversed(outputs):
                own = list(dict.fromkeys(itertools.chain(*map(output.inputs_of, own))))
            return [given.picked(np.array(own, np.int64), np.empty)]

        return self._noted(made, inputs)

    def joined(self, made: Items, inputs: Sequence[Sequence[Items]]) -> Items:
        return self._noted(made, inputs.__getitem__)

    def _noted(self, items: Items, inputs: _Inputs) -> Items:
        number, places = next(self.numbers), np.full((len(items), 3), tables.NO_SOURCE)
        self.made[number], places[:, 1], places[:, 2] = inputs, number, np.arange(len(items))
        return tables.with_places(items, places)

    def rows_behind(
        self, inputs: Iterable[SourceRow | Items], seen: set[Any]
    ) -> Iterator[SourceRow]:
        """Yields each source row once, though it may have been cut into several items."""
        for each in inputs:
            if isinstance(each, SourceRow):
                yield each
                continue
            for _, number, item in cast(Array, each.places).tolist() if len(each) else ():
                if (number, item) not in seen:
                    seen.add((number, item))
                    yield from self.rows_behind(self.made[number](item), seen)
