"""Consecutive items of a stream: as columns, or as references that are read when they are needed.

References let the planner reorder rows without copying them, and let every host plan all of a
window and then read only the rows that it keeps.

Items that come from shards have *places*, so that errors can name the file. A place is a
`ShardNode.key`, a shard and a row of it; or -1 three times. A stage that `reshapes` gives places to
all its items, and adds to each key, above its 32 bits, a hash of the lengths that shaped the item.
So places also tell whether a restored window holds what it did when the state was saved.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np

from jaxfeed.algorithms.packed_rows import PackedRows
from jaxfeed.lazy import lazy
from jaxfeed.plan import routing
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.plan.routing import Read
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.dense import DenseColumns
from jaxfeed.rows.indices import all_of, at, groups, up_to
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import spans

_SHORTEST_RUN = 1024  # on average; shorter ones are quicker to copy together
_SHORT_TABLE = 1024  # rows, on average; joining so many scalars costs less than reading a table
_BYTES_PER_REFERENCE = 32  # an estimate of what one deferred item costs, for the memory budget


NO_SOURCE = (1 << 32) - 1  # as a key, and as the mask of a key's own bits
NO_ID = -2  # the id of an item that has no place


@dataclasses.dataclass
class Table:
    """Items that have been read, as a column for each field."""

    columns: list[Column]
    places: Array | None = None

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def cut(self, start: int, stop: int) -> Table:
        if not self.columns or stop - start == len(self.columns[0]):
            return self
        parts = [columns.cut(column, start, stop) for column in self.columns]
        return Table(parts, None if self.places is None else self.places[start:stop])

    def picked(self, rows: Array, allocate: Allocate) -> Table:
        parts = [columns.take(column, rows, allocate) for column in self.columns]
        return Table(parts, None if self.places is None else self.places.take(rows, 0))

    def read(self, request: Request) -> list[Column]:
        return [request.take_from(self.columns[n]) for n in request.wanted(len(self.columns))]

    def table(self, request: Request, copies: bool = False) -> Table:
        return self.picked(up_to(len(self)), request.allocate) if copies else self

    def runs(self) -> list[tuple[Array, Table]]:
        return [(up_to(len(self)), self)] if self.columns else []

    def nbytes(self) -> int:
        return int(self.row_bytes * len(self))

    @lazy
    def ids(self) -> Array:
        """A number for each item, which stays the same if files are moved or added."""
        return _ids(self.places, len(self))

    @lazy
    def row_bytes(self) -> float:
        return columns.nbytes(self.columns) / max(len(self), 1)

    @lazy
    def dense(self) -> DenseColumns:
        return DenseColumns(self.columns)

    @lazy
    def holds_scalars(self) -> bool:
        """Whether each field of an item is one number, or one object such as a string."""
        return {type(c) is np.ndarray and c.ndim == 1 for c in self.columns} == {True}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Table, (self.columns, self.places)  # addresses mean nothing in another process


@dataclasses.dataclass
class _Unread:
    """A function that reads some items when they are needed, and the memory that it keeps.

    Attributes:
        packed: If they are packed rows, those, with the label of their stage.
    """

    read: Read
    count: int
    row_bytes: float
    places: Array | None = None
    packed: tuple[PackedRows, str] | None = None

    def __len__(self) -> int:
        return self.count

    @lazy
    def ids(self) -> Array:
        return _ids(self.places, self.count)


@dataclasses.dataclass
class Deferred:
    """Items that have not been read. Item `i` is item `index[i]` of `sources[which[i]]`.

    Attributes:
        known_ids: Their `ids`, once those have been gathered. Items made of these inherit them.
    """

    sources: Sequence[Table | _Unread]
    which: Array
    index: Array
    known_ids: Array | None = None

    @classmethod
    def of(cls, read: Read, count: int, *inputs: Items, **known: Any) -> Deferred:
        """`inputs` are what `read` keeps alive. `known` are further attributes of `_Unread`."""
        row_bytes = sum(each.nbytes() for each in inputs) / max(count, 1)
        return cls([_Unread(read, count, row_bytes, **known)], all_of(0, count), up_to(count))

    @classmethod
    def rows_of(cls, node: Node, rows: Request) -> Deferred:
        """Returns the rows that `node` would give for the request `rows`."""

        def read(request: Request) -> list[Column]:
            asked = request.with_rows_of(rows, request.index)
            return node.read(asked) if asked.lengths else node.compute(asked)

        return cls.of(read, len(rows))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def places(self) -> Array | None:
        if not len(self) or not has_places(self):
            return None
        return self._own([_places_of(source) for source in self.sources])

    @property
    def ids(self) -> Array:
        if self.known_ids is None:
            self.known_ids = (
                self._own([each.ids for each in self.sources]) if len(self) else up_to(0)
            )
        return self.known_ids

    def _own(self, held: list[Array]) -> Array:
        """Returns the items' entries, given those of each source."""
        if len(held) == 1:
            return held[0].take(self.index, 0)
        return np.asarray(np.concatenate(held).take(_once_joined(held, self.which, self.index), 0))

    def runs(self) -> list[tuple[Array, Table]]:
        """Returns views of the tables that hold the items, each with its items' numbers.

        It returns none unless each table holds only numbers, and gives many consecutive rows.
        """
        sources: Sequence[Any] = self.sources
        are_dense = all(isinstance(each, Table) and each.dense.forms for each in sources)
        if not are_dense or len(self) < _SHORTEST_RUN * len(sources):
            return []
        found = []
        for number, items in groups(self.which):
            start = (rows := self.index.take(items)).item(0)
            if not np.array_equal(rows - start, up_to(len(rows))):
                return []
            found.append((items, sources[number].cut(start, start + len(rows))))
        return found

    def cut(self, start: int, stop: int) -> Deferred:
        part = self.picked(slice(start, stop), np.empty)
        if len(self.sources) > len(part):  # so that later work does not grow with the others
            used, part.which = np.unique(part.which, return_inverse=True)
            part.sources = [self.sources[number] for number in used.tolist()]
        return part

    def picked(self, rows: Array | slice, allocate: Allocate) -> Deferred:
        ids = None if self.known_ids is None else at(self.known_ids, rows)
        return Deferred(self.sources, at(self.which, rows), at(self.index, rows), ids)

    def read(self, request: Request) -> list[Column]:
        which, index = self.which.take(request.index), self.index.take(request.index)
        is_whole = request.columns is None and not request.lengths
        if not (found := is_whole and self._in_one_pass(which, index, request.allocate)):
            routes = [
                (self.sources[number].read, request.select(rows, index=index[rows]), rows)
                for number, rows in groups(which)
            ]
            found = routing.read_rows(routes, request)
        request.context.check_sound()
        return found

    def read_apart(self, request: Request) -> list[Column]:
        """Like `read`, but leaves the items of several sources in a list, which copies none."""
        if len(self.sources) == 1:
            return self.read(request)
        items: list[Any] = [None] * len(request)
        for _, rows in groups(self.which.take(request.index)):
            by_item = zip(*map(columns.arrays, self.read(request.select(rows))), strict=True)
            for row, item in zip(rows.tolist(), by_item, strict=True):
                items[row] = item
        return list(map(list, zip(*items, strict=True)))

    def _in_one_pass(self, which: Array, index: Array, allocate: Allocate) -> list[Column] | None:
        """Writes each row straight to its place, if all the sources are of one plain kind."""
        sources: Sequence[Any] = self.sources
        if all(isinstance(source, Table) for source in sources):
            dense = DenseColumns.gather([table.dense for table in sources], which, index, allocate)
            return dense or _from_short_tables(sources, which, index, allocate)
        packed: list[Any] = [getattr(source, "packed", None) for source in sources]
        if not all(each and each[0].forms == packed[0][0].forms for each in packed):
            return None
        out = [allocate((len(index), *shape), dtype) for dtype, shape in packed[0][0].forms]
        for number, places in groups(which):
            rows, label = packed[number]
            made = functools.partial(_first_rows, out, len(places))
            spans.timed(label, made, rows.write, index[places], out, places)
        return list(out)

    def table(self, request: Request, copies: bool = False) -> Table:
        """Reads all the items. `request` has a row for each, which gives its step.

        Unless it `copies`, the result may be a view of a source.
        """
        if not copies and len(self.sources) == 1 and isinstance(held := self.sources[0], Table):
            start, stop = self.index.item(0), self.index.item(0) + len(self)
            is_writable = all(array.flags.writeable for array in columns.buffers(held.columns))
            if is_writable and np.array_equal(self.index, np.arange(start, stop)):
                return held.cut(start, stop)
        return Table(self.read(request.replace(index=up_to(len(self)))), self.places)

    def nbytes(self) -> int:
        row_bytes = sum(source.row_bytes for source in self.sources) / max(len(self.sources), 1)
        return int(len(self) * (_BYTES_PER_REFERENCE + row_bytes))


Items: TypeAlias = Table | Deferred


def values(items: Items) -> list[Column]:
    """Returns the columns of items that are known to have been read."""
    assert isinstance(items, Table)
    return items.columns


def _once_joined(parts: Sequence[Sized], which: Array, index: Array) -> Array:
    """Returns where row `index[i]` of `parts[which[i]]` lies if the parts are put end to end."""
    rows = np.array([0, *itertools.accumulate(map(len, parts))]).take(which)
    rows += index
    return rows


def _from_short_tables(
    held: Sequence[Table], which: Array, index: Array, allocate: Allocate
) -> list[Column] | None:
    """A shuffle of large records, such as files, draws a row or two from each of many tables."""
    if not all(table.holds_scalars for table in held):
        return None
    fields = list(zip(*(table.columns for table in held), strict=True))
    if sum(map(len, fields[0])) > _SHORT_TABLE * min(len(held), len(index)):
        return None
    rows = _once_joined(fields[0], which, index)
    return [columns.take(columns.concatenate(parts), rows, allocate) for parts in fields]


def _first_rows(out: list[Array], count: int, _: None) -> list[Array]:
    """For statistics: as much of `out` as was written."""
    return [column[:count] for column in out]


def has_places(items: Items) -> bool:
    sources = [items] if isinstance(items, Table) else items.sources
    return any(source.places is not None for source in sources)


def set_places(made: Items, places: Array | None) -> None:
    """Gives places to the items that a stage has just made, as a `Table` or by `Deferred.of`."""
    (made if isinstance(made, Table) else made.sources[0]).places = places


def stamped(items: Items, salt: int, positions: Array, origins: Array) -> Items:
    """Adds `salt` to the items' places. Item `i`, if it has none, gets `positions[origins[i]]`."""
    if not has_places(items):
        places = np.empty((len(items), 3), np.int64)
        places[:, 0], places[:, 1] = NO_SOURCE + (salt << 32), -1
        places[:, 2] = positions.take(origins)
        return with_places(items, places)
    if not (unknown := items.ids == NO_ID).any() and not salt:
        return items
    places = _places_of(items).copy()
    places[unknown, 0], places[unknown, 2] = NO_SOURCE, positions[origins[unknown]]
    places[:, 0] += salt << 32
    return with_places(items, places)


def with_places(items: Items, places: Array) -> Items:
    """Returns the same items with other places."""
    if isinstance(items, Table):
        return Table(items.columns, places)
    source, *others = items.sources
    if others or isinstance(source, Table) or not np.array_equal(items.index, up_to(len(items))):
        return Deferred.of(items.read, len(items), items, places=places)
    return Deferred([dataclasses.replace(source, places=places)], items.which, items.index)


def places_with_ids(ids: Any) -> Array:
    """Returns places for the items that a worker has made, which keep their ids."""
    places = np.full((len(ids), 3), NO_SOURCE)
    places[:, 2] = ids
    return places


def _places_of(items: Items | _Unread) -> Array:
    places = items.places
    return np.broadcast_to(-1, (len(items), 3)) if places is None else places


def _ids(places: Array | None, count: int) -> Array:
    return all_of(NO_ID, count) if places is None else places[:, 2] + (places[:, 0] >> 32)


def _all_read(parts: Sequence[Items]) -> bool:
    return all(isinstance(part, Table) for part in parts)


def joined_places(parts: Sequence[Items]) -> Array | None:
    return np.concatenate(list(map(_places_of, parts))) if any(map(has_places, parts)) else None


def joined(parts: Sequence[Items], allocate: Allocate) -> Items:
    """Returns the items of all parts, in order."""
    if len(parts) == 1:
        return parts[0]
    if _all_read(parts):
        by_field = zip(*map(values, parts), strict=True)
        return Table([columns.concatenate(c, allocate) for c in by_field], joined_places(parts))
    return references(parts)


def references(parts: Sequence[Items]) -> Deferred:
    """Returns the items of all parts, in order, without copying any."""
    sources: dict[int, tuple[int, Table | _Unread]] = {}
    which, index, ids = [], [], list[Any]()
    for part in parts:
        if isinstance(part, Table):
            part = Deferred([part], all_of(0, len(part)), up_to(len(part)))
        numbers = [sources.setdefault(id(s), (len(sources), s))[0] for s in part.sources]
        is_kept = numbers == list(range(len(numbers)))
        which.append(part.which if is_kept else np.array(numbers).take(part.which))
        index.append(part.index)
        ids.append(part.known_ids)
    distinct = [source for _, source in sources.values()]
    known = None if any(each is None for each in ids) else np.concatenate(ids)
    return Deferred(distinct, np.concatenate(which), np.concatenate(index), known)


def scattered(parts: Sequence[Items], places: Sequence[Array], allocate: Allocate) -> Items:
    """Merges the parts, so that the items of `parts[n]` land at the indices `places[n]`."""
    if len(parts) == 1:
        return parts[0]
    order = np.empty(sum(map(len, parts)), np.int64)
    order[np.concatenate(places)] = np.arange(len(order))
    if not _all_read(parts):
        return references(parts).picked(order, allocate)
    by_field, in_shards = zip(*map(values, parts), strict=True), joined_places(parts)
    merged = [columns.scatter(column, places, allocate) for column in by_field]
    return Table(merged, None if in_shards is None else in_shards.take(order, 0))


def zipped(parts: Sequence[Items], owners: Callable[[], Sequence[tuple[int, int]]]) -> Items:
    """Returns the parts side by side. `owners` returns what `routing.read_fields` needs."""
    if _all_read(parts):
        return Table([column for part in parts for column in values(part)], parts[0].places)
    reads = [part.read for part in parts]

    def read(request: Request) -> list[Column]:
        return routing.read_fields(owners(), reads, request)

    return Deferred.of(read, len(parts[0]), *parts, places=parts[0].places)
