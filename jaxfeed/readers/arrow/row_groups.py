"""Formats that hold Arrow columns in groups of rows, each of which is loaded whole and kept."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import nested
from jaxfeed.readers.files import FileSource
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups, locate
from jaxfeed.rows.spec import PYTHON_OBJECT, Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage.chunks import Chunk, ChunkCache
from jaxfeed.storage.files import File

_REMOTE_LOADS = 8


class Group(NamedTuple):
    """A Parquet row group or an Arrow record batch."""

    file: int
    number: int  # within the file
    rows: int


class _Kept(NamedTuple):
    """A group that has been loaded, or why it could not be."""

    leaves: list[Any]
    nbytes: int
    damage: str = ""


class UnreadableError(Exception):
    """A group's bytes are damaged."""


def describe(
    reader: str,
    files: Sequence[File],
    schemas: Sequence[Any],
    names: Any,
    nulls: Any,
    objects: Sequence[str],
) -> tuple[Schema, tuple[Leaf, ...]]:
    """Returns the schema and the leaves of the named columns, which every file must have."""
    kinds: dict[str, dict[Any, File]] = {}  # each column's types, with the first file to have each
    for number, (file, schema) in enumerate(zip(files, schemas, strict=True)):
        if number and schema.equals(schemas[0]):
            continue
        own = nested.chosen(reader, names, schema.names, repr(file.path))
        counts = collections.Counter(schema.names)
        if twice := [name for name in own if counts[name] > 1]:
            raise SpecError(
                f"{reader}: {file.path!r} has two columns named {twice[0]!r}. Omit them."
            )
        if number and (odd := kinds.keys() ^ set(own)):
            lacking, having = (file, files[0]) if min(odd) in kinds else (files[0], file)
            raise SpecError(
                f"{reader}: {min(odd)!r} is missing in {lacking.path!r}, but is in "
                f"{having.path!r}. Leave it out of columns=, or read the files apart."
            )
        for name in own:
            kinds.setdefault(name, {}).setdefault(_Type(schema.field(name).type), file)
    nested.chosen_objects(reader, objects, kinds)
    leaves = [Leaf((name,), PYTHON_OBJECT) for name in objects]
    for name, types in kinds.items():
        leaves += [] if name in objects else _common_leaves(reader, name, types)
    return nested.arranged(nested.with_fills(leaves, nulls))


class _Type(NamedTuple):
    """An Arrow type as a key. Extension types cannot be hashed."""

    type: Any

    def __hash__(self) -> int:
        return hash(str(self.type))


def _common_leaves(reader: str, name: str, files: Mapping[_Type, File]) -> list[Leaf]:
    """Returns the leaves of a column. If its types differ, they take the widest, as in pyarrow."""
    import pyarrow as pa

    from jaxfeed.readers.arrow import arrow_values

    def leaves_of(kind: Any) -> dict[tuple[str, ...], Leaf]:
        return {leaf.keys: leaf for leaf in arrow_values.leaves(kind, (name,))}

    # A file that has only nulls in the column says nothing of its type.
    typed = [k for k in files if not re.fullmatch(r"(\w*list<\w+: )*null>*", str(k.type))]
    first, *others = typed or list(files)[:1]
    leaves = leaves_of(first.type)
    if (other := next((kind for kind in others if leaves_of(kind.type) != leaves), None)) is None:
        return list(leaves.values())
    with contextlib.suppress(pa.ArrowException):
        schemas = [pa.schema({name: kind.type}) for kind in typed]
        common = leaves_of(pa.unify_schemas(schemas, promote_options="permissive").field(0).type)
        texts = (
            leaf for kind in typed for leaf in leaves_of(kind.type).values() if leaf.spec.is_text
        )
        if all(common[leaf.keys].spec.dtype is leaf.spec.dtype for leaf in texts):
            return [dataclasses.replace(leaf, is_promoted=True) for leaf in common.values()]
    theirs = leaves_of(other.type)
    keys = min(k for k in leaves.keys() | theirs.keys() if leaves.get(k) != theirs.get(k))
    here, there = (each[keys].spec if keys in each else "missing" for each in (theirs, leaves))
    raise SpecError(
        f"{reader}: {'.'.join(keys)!r} is {here} in {files[other].path!r}, but {there} in "
        f"{files[first].path!r}. Leave it out of columns=, or read the files apart."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class RowGroups(FileSource):
    """Gathers the requested rows from their groups. A subclass loads one group."""

    noun = "row"
    sources: tuple[File, ...]
    groups: tuple[Group, ...]
    schema: Schema
    leaves: tuple[Leaf, ...]

    def load(self, group: Group, context: Context) -> tuple[Any, int]:
        """Returns the group as an Arrow table or batch, and the memory that it holds."""
        raise NotImplementedError

    @lazy
    def is_remote(self) -> bool:
        return any(file.store for file in self.sources)

    @lazy
    def _group_starts(self) -> Array:
        return ragged.offsets_of([group.rows for group in self.groups])

    def contents(self) -> list[tuple[File, int]]:
        counts = [0] * len(self.sources)
        for group in self.groups:
            counts[group.file] += group.rows
        return list(zip(self.sources, counts, strict=True))

    def options(self) -> Any:
        return [repr(leaf.fill) for leaf in self.leaves]

    def with_objects(self, names: tuple[str, ...]) -> Self:
        schema, leaves = nested.as_written(self.leaves, names)
        return dataclasses.replace(self, schema=schema, leaves=leaves)

    def knows_lengths(self, column: int) -> bool:
        return True  # it loads only groups that the host needs for its own rows anyway

    def _decode(self, context: Context, key: tuple[RowGroups, int]) -> Chunk:
        """A leaf is kept as a column if that costs nothing, and otherwise as its Arrow array."""
        from jaxfeed.readers.arrow import arrow_values

        context.check_open()
        group = self.groups[key[1]]
        try:
            table, nbytes = self.load(group, context)
        except UnreadableError as error:
            return Chunk(_Kept([], 0, str(error)), 1024, group.rows)
        found = arrow_values.held(table, self.leaves)
        nbytes += sum(1024 + 8 * len(each) * isinstance(each, ragged.Ragged) for each in found)
        return Chunk(_Kept(found, nbytes), nbytes, group.rows)

    def parse(self, request: ReadRequest) -> list[Column]:
        group_of, rows = locate(self._group_starts, request.index)
        numbers, counts = np.unique(group_of, return_counts=True)
        keys = [(self, number) for number in numbers.tolist()]
        served = dict(zip(keys, (counts * (not request.lengths)).tolist(), strict=True))
        load = functools.partial(self._decode, request.context)
        threads = _REMOTE_LOADS if self.is_remote else 1
        answers, places = [], []
        held: dict[int, _Kept] = {}

        def gather(part: ReadRequest) -> None:
            where = np.flatnonzero(np.isin(group_of, list(held)))
            kept = [held.pop(number) for number in sorted(held)]
            which = np.unique(group_of[where], return_inverse=True)[1]
            try:
                answers.append(self._gather(kept, which, rows[where], part.select(where)))
            except BadRecordError as bad:
                raise BadRecordError(where[bad.row], bad.why) from None
            places.append(where)

        pinned, scratch = 0, request.replace(allocate=request.context.scratch)
        for (_, number), kept in ChunkCache.of(request.context).each(served, load, threads):
            if kept.damage:
                lost = range(*self._group_starts[number : number + 2])
                raise BadRecordError(int((group_of == number).argmax()), kept.damage, lost)
            held[number], pinned = kept, pinned + kept.nbytes
            if (
                pinned > request.context.cache_bytes() / 4
            ):  # or groups that the cache lets go would stay
                pinned = 0
                gather(scratch)
        if held:
            gather(scratch if answers else request)
        if len(answers) == 1:
            return answers[0]
        return [columns.scatter(c, places, request.allocate) for c in zip(*answers, strict=True)]

    def _gather(
        self, kept: list[_Kept], which: Array, rows: Array, request: ReadRequest
    ) -> list[Column]:
        from jaxfeed.readers.arrow import arrow_values

        found, filled = [], []
        for number in request.wanted(len(self.leaves)):
            parts, own = [group.leaves[number] for group in kept], rows.copy()
            plain = list(map(arrow_values.is_column, parts))
            for part, where in () if all(plain) and not request.lengths else groups(which):
                if not plain[part]:
                    lists = NestedColumn(self.leaves[number])
                    try:
                        taken = arrow_values.take(parts[part], rows[where])
                        parts[part] = arrow_values.column(taken, lists)
                    except BadRecordError as bad:
                        raise BadRecordError(where[bad.row], bad.why) from None
                    filled += [where[each] for each in lists.filled]
                    own[where] = np.arange(len(where))
                if request.lengths:
                    parts[part] = columns.lengths(parts[part], own[where])
                    own[where] = np.arange(len(where))
            found.append(columns.take_from(parts, which, own, request.allocate))
        nested.count_filled(request, filled)
        return found
