"""Consecutive items of a stream: as columns, or as references that are read when they are needed.

References let every host plan all of a window, and then read only the rows that it keeps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from jaxfeed.plan import routing
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report, Request
from jaxfeed.plan.routing import Read
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.indices import groups
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context

_BYTES_PER_REFERENCE = 64  # an estimate of what one deferred item costs, for the memory budget


@dataclasses.dataclass(slots=True)
class Table:
    """Items that have been read, as a column for each field.

    Attributes:
        places: If the items come from shards, where each began, so that errors can name the file.
            It has a row for each: a `ShardNode.key`, a shard and a row of it; or -1 three times.
    """

    columns: list[Column]
    places: Array | None = None

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def cut(self, start: int, stop: int) -> Table:
        parts = [columns.cut(column, start, stop) for column in self.columns]
        return Table(parts, None if self.places is None else self.places[start:stop])

    def picked(self, rows: Array, allocate: Allocate) -> Table:
        parts = [columns.take(column, rows, allocate) for column in self.columns]
        return Table(parts, None if self.places is None else self.places[rows])

    def read(self, request: Request) -> list[Column]:
        return [request.take_from(self.columns[n]) for n in request.wanted(len(self.columns))]

    def nbytes(self) -> int:
        return columns.nbytes(self.columns)


@dataclasses.dataclass(frozen=True, slots=True)
class _Recipe:
    """A function that reads some items when they are needed."""

    read: Read
    inputs: Sequence[Items]  # what `read` keeps alive

    def nbytes(self) -> int:
        return sum(table.nbytes() for table in self.inputs)


@dataclasses.dataclass(slots=True)
class Deferred:
    """Items that have not been read. Item `i` is item `index[i]` of `sources[which[i]]`."""

    sources: Sequence[Table | _Recipe]
    which: Array
    index: Array
    places: Array | None = None  # as in `Table`

    @classmethod
    def of(cls, read: Read, count: int, *inputs: Items) -> Deferred:
        return cls([_Recipe(read, inputs)], np.zeros(count, np.int64), np.arange(count))

    @classmethod
    def rows_of(cls, node: Node, rows: Request) -> Deferred:
        """Returns the rows that `node` would give for the request `rows`."""

        def read(request: Request) -> list[Column]:
            asked = request.with_rows_of(rows, request.index)
            return node.read(asked) if asked.lengths else node.compute(asked)

        return cls.of(read, len(rows))

    def __len__(self) -> int:
        return len(self.index)

    def cut(self, start: int, stop: int) -> Deferred:
        part = self.picked(slice(start, stop), np.empty)
        if len(self.sources) > len(part):  # so that later work does not grow with the others
            used, part.which = np.unique(part.which, return_inverse=True)
            part.sources = [self.sources[number] for number in used.tolist()]
        return part

    def picked(self, rows: Array | slice, allocate: Allocate) -> Deferred:
        places = None if self.places is None else self.places[rows]
        return Deferred(self.sources, self.which[rows], self.index[rows], places)

    def read(self, request: Request) -> list[Column]:
        index = self.index[request.index]
        routes = [
            (self.sources[number].read, request.select(rows, index=index[rows]), rows)
            for number, rows in groups(self.which[request.index])
        ]
        return routing.read_rows(routes, request)

    def table(self, context: Context, allocate: Allocate, report: Report) -> Table:
        """Reads all the items. An item's step is its place here."""
        request = Request.of(np.arange(len(self)), context, allocate=allocate)
        return Table(self.read(request.replace(report=report)), self.places)

    def nbytes(self) -> int:
        return len(self) * _BYTES_PER_REFERENCE + sum(source.nbytes() for source in self.sources)


Items: TypeAlias = Table | Deferred


def values(items: Items) -> list[Column]:
    """Returns the columns of items that are known to have been read."""
    assert isinstance(items, Table)
    return items.columns


def _all_read(parts: Sequence[Items]) -> bool:
    return all(isinstance(part, Table) for part in parts)


def _places(parts: Sequence[Items]) -> Array | None:
    if all(part.places is None for part in parts):
        return None
    return np.concatenate(
        [np.full((len(p), 3), -1) if p.places is None else p.places for p in parts]
    )


def joined(parts: Sequence[Items], allocate: Allocate) -> Items:
    """Returns the items of all parts, in order."""
    if _all_read(parts):
        by_field = zip(*map(values, parts), strict=True)
        return Table([columns.concatenate(column, allocate) for column in by_field], _places(parts))
    sources: dict[int, tuple[int, Table | _Recipe]] = {}
    which, index = [], []
    for part in parts:
        if isinstance(part, Table):
            part = Deferred([part], np.zeros(len(part), np.int64), np.arange(len(part)))
        numbers = [sources.setdefault(id(s), (len(sources), s))[0] for s in part.sources]
        which.append(np.array(numbers)[part.which])
        index.append(part.index)
    distinct = [source for _, source in sources.values()]
    return Deferred(distinct, np.concatenate(which), np.concatenate(index), _places(parts))


def scattered(parts: Sequence[Items], places: Sequence[Array], allocate: Allocate) -> Items:
    """Merges the parts, so that the items of `parts[n]` land at the indices `places[n]`."""
    if len(parts) == 1:
        return parts[0]
    if _all_read(parts):
        by_field = zip(*map(values, parts), strict=True)
        merged = Table([columns.scatter(column, places, allocate) for column in by_field])
        if (in_shards := _places(parts)) is not None:
            merged.places = in_shards[np.argsort(np.concatenate(places))]
        return merged
    return joined(parts, allocate).picked(np.argsort(np.concatenate(places)), allocate)


def zipped(parts: Sequence[Items], owners: Callable[[], Sequence[tuple[int, int]]]) -> Items:
    """Returns the parts side by side. `owners` returns what `routing.read_fields` needs."""
    if _all_read(parts):
        return Table([column for part in parts for column in values(part)], parts[0].places)
    reads = [part.read for part in parts]
    return Deferred.of(
        lambda asked: routing.read_fields(owners(), reads, asked), len(parts[0]), *parts
    )
