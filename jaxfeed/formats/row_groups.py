"""Formats that hold Arrow columns in groups of rows, each of which is loaded whole and kept."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.formats import nested
from jaxfeed.formats.base import BadRecordError, FileNode
from jaxfeed.formats.nested import Leaf, Lists
from jaxfeed.plan.lazy import lazy
from jaxfeed.plan.node import groups
from jaxfeed.plan.request import Context, Request
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.storage import records
from jaxfeed.storage.chunks import Chunk, Chunks
from jaxfeed.storage.files import File

_REMOTE_LOADS = 8


class Group(NamedTuple):
    file: int
    number: int  # within the file
    rows: int


class UnreadableError(Exception):
    """A group's bytes are damaged."""


def describe(
    reader: str, files: Sequence[File], schemas: Sequence[Any], names: Any, nulls: Any
) -> tuple[Schema, tuple[Leaf, ...]]:
    """Returns the schema and the leaves of the named columns, which all files must agree on."""
    from jaxfeed.formats import arrow_values

    first: dict[tuple[str, ...], Leaf] | None = None
    for file, schema in zip(files, schemas, strict=True):
        if first is not None and schema.equals(schemas[0]):
            continue
        own = nested.chosen(reader, names, schema.names, repr(file.path))
        if twice := [name for name in own if schema.names.count(name) > 1]:
            raise SpecError(
                f"{reader}: {file.path!r} has two columns named {twice[0]!r}. Omit them."
            )
        found = {f.keys: f for n in own for f in arrow_values.leaves(schema.field(n).type, (n,))}
        first = found if first is None else first
        for keys in sorted(first.keys() | found.keys()):
            if first.get(keys) != found.get(keys):
                ours, theirs = (e[keys].spec if keys in e else "missing" for e in (found, first))
                raise SpecError(
                    f"{reader}: {'.'.join(keys)!r} is {ours} in {file.path!r}, but {theirs} in "
                    f"{files[0].path!r}. Leave it out of columns=, or read the files apart."
                )
    return nested.arranged(nested.with_fills((first or {}).values(), nulls))


@dataclasses.dataclass(frozen=True, eq=False)
class RowGroups(FileNode):
    noun = "row"
    sources: tuple[File, ...]
    groups: tuple[Group, ...]
    described: Schema
    leaves: tuple[Leaf, ...]

    def load(self, group: Group, context: Context) -> tuple[Any, int]:
        """Returns the group as an Arrow table or batch, and the memory that it holds."""
        raise NotImplementedError

    @property
    def is_remote(self) -> bool:
        return False

    @lazy
    def _group_starts(self) -> Array:
        return ragged.offsets_of([group.rows for group in self.groups])

    def contents(self) -> list[tuple[File, int]]:
        counts = [0] * len(self.sources)
        for group in self.groups:
            counts[group.file] += group.rows
        return list(zip(self.sources, counts, strict=True))

    def find_schema(self) -> Schema:
        return self.described

    def options(self) -> Any:
        return [repr(leaf.fill) for leaf in self.leaves]

    def knows_lengths(self, column: int) -> bool:
        return True  # the groups that tell them are those that the host's own rows lie in

    def _decode(self, context: Context, key: tuple[RowGroups, int]) -> Chunk:
        """A leaf is kept as a column if that costs nothing, and otherwise as its Arrow array."""
        from jaxfeed.formats import arrow_values

        context.check_open()
        group = self.groups[key[1]]
        try:
            table, nbytes = self.load(group, context)
        except UnreadableError as error:
            return Chunk(str(error), 1024, group.rows)
        arrays = {
            name: arrow_values.whole(table[name]) for name in {f.keys[0] for f in self.leaves}
        }
        found = []
        for leaf in self.leaves:
            plain = arrow_values.plain(arrays[leaf.keys[0]], leaf)
            found.append(arrays[leaf.keys[0]] if plain is None else plain)
            nbytes += 1024 + getattr(getattr(plain, "offsets", None), "nbytes", 0)
        return Chunk(found, nbytes, group.rows)

    def parse(self, request: Request) -> list[Column]:
        group_of, rows = records.locate(self._group_starts, request.index)
        places = {(self, number): where for number, where in groups(group_of)}
        wanted = request.wanted(len(self.leaves))
        parts: list[list[Column]] = []
        order, filled = [], []
        served = {key: 0 if request.lengths else len(where) for key, where in places.items()}
        load = functools.partial(self._decode, request.context)
        own = request if len(places) == 1 else request.but(allocate=request.context.scratch)
        for key, found in Chunks.of(request.context).each(
            served, load, _REMOTE_LOADS if self.is_remote else 1
        ):
            where = places[key]
            if isinstance(found, str):
                raise BadRecordError(
                    where[0], found, range(*self._group_starts[key[1] : key[1] + 2])
                )
            within: list[Array] = []
            try:
                parts.append(
                    [
                        _pick(found[n], rows[where], Lists(self.leaves[n], [], within), own)
                        for n in wanted
                    ]
                )
            except BadRecordError as bad:
                raise BadRecordError(where[bad.row], bad.why) from None
            order.append(where)
            filled += [where[each] for each in within]
        nested.count_filled(request, filled)
        if len(parts) == 1:
            return parts[0]
        return [columns.scatter(each, order, request.allocate) for each in zip(*parts, strict=True)]


def _pick(kept: Any, rows: Array, lists: Lists, request: Request) -> Column:
    from jaxfeed.formats import arrow_values

    if not isinstance(kept, np.ndarray | ragged.Ragged | list):
        kept, rows = arrow_values.column(arrow_values.take(kept, rows), lists), np.arange(len(rows))
    return (
        columns.lengths(kept, rows)
        if request.lengths
        else columns.take(kept, rows, request.allocate)
    )
