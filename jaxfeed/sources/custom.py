"""Runs a user's `Source` as a `ColumnSource`, and checks all that it returns."""

import contextlib
import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import SCATTERED, ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.source import Source
from jaxfeed.rows import columns, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import first, groups
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.rows.user_columns import checked_columns
from jaxfeed.sources.indexable import UserSource
from jaxfeed.storage.chunks import Chunk, ChunkCache


@dataclasses.dataclass(frozen=True, eq=False)
class Custom(UserSource):
    """Asks for each distinct row once and in order, then copies the rows to where they go."""

    @lazy
    def schema(self) -> Schema:
        if self.declared is None and not hasattr(self.source, "spec"):
            raise SpecError(
                f"{self._class} has no spec. Set it to a tree of jf.Spec(shape, dtype)."
            )
        return self.declared or Schema.of(self.source.spec)

    def __post_init__(self) -> None:
        _ = self.schema
        if self.source.chunk_rows is not None:
            arguments.integer(f"{self._class}.chunk_rows", self.source.chunk_rows, 1)
        if not isinstance(fingerprint := self.source.fingerprint, str | int | None):
            raise TypeError(
                f"{self._class}.fingerprint is {reprlib.repr(fingerprint)}. Make it a string, as "
                "an attribute or a property; for bytes, use hex()."
            )

    @property
    def _class(self) -> str:
        return type(self.source).__name__

    def fingerprint(self) -> Fingerprint:
        if (own := self.source.fingerprint) is None:
            return super().fingerprint()
        return Fingerprint(lengths=self.length, versions=self.version, data=own)

    def varies(self) -> bool:
        return self.source.fingerprint is None and super().varies()

    @lazy
    def _keys(self) -> list[Any]:
        """The top-level name of each field, or `None` if the rows are not dicts."""
        structure = self.schema.structure
        if structure.kind is not dict:
            return [None] * len(self.schema.fields)
        pairs = zip(structure.keys, structure.children, strict=True)
        return [key for key, child in pairs for _ in child.paths()]

    def knows_lengths(self, column: int) -> bool:
        return column in self._fields_with_lengths

    @lazy
    def _fields_with_lengths(self) -> set[int]:
        has_lengths = self.length and type(self.source).lengths is not Source.lengths
        return set(self._lengths(np.zeros(1, np.int64))) if has_lengths else set()

    def _lengths(self, indices: Array) -> dict[int, Array]:
        """Returns the user's lengths, by the number of the field."""
        lengths, what = self.source.lengths(indices), f"{self._class}.lengths"
        if isinstance(lengths, Mapping):
            by_field = {self.schema.find(key, f"A key of {what}"): n for key, n in lengths.items()}
        else:
            shapes = enumerate(field.spec.shape for field in self.schema.fields)
            by_field = {number: lengths for number, shape in shapes if shape and shape[0] is None}
        for sizes in map(np.asarray, by_field.values()):
            if sizes.shape != indices.shape or sizes.dtype.kind not in "iu" or sizes.min() < 0:
                raise SpecError(
                    f"{what} returned {reprlib.repr(sizes)} for {len(indices)} indices. Return an "
                    "integer, at least 0, for each."
                )
        return {number: np.asarray(sizes, np.int64) for number, sizes in by_field.items()}

    def read(self, request: ReadRequest) -> list[Column]:
        wanted = request.wanted(len(self.schema.fields))
        indices, order = np.unique(request.index, return_inverse=True)
        try:
            if request.lengths:
                lengths = self._lengths(indices)
                return [lengths[number][order] for number in wanted]
            if self.source.chunk_rows and request.locality != SCATTERED:
                with contextlib.suppress(Exception):  # it may lie in a row that is not yet due
                    return self._read_chunks(request, wanted)
            return [
                columns.take(c, order, request.allocate) for c in self._columns(indices, wanted)
            ]
        except Exception as error:
            rows = np.array2string(indices, threshold=6, separator=", ")
            error.add_note(f"jaxfeed: in {self.name}, on the rows {rows} of {self._class}.")
            raise

    def _read_chunks(self, request: ReadRequest, wanted: tuple[int, ...]) -> list[Column]:
        """Reads whole chunks, and keeps each until all its rows have been served."""
        size = self.source.chunk_rows

        def load(key: tuple[Any, ...]) -> Chunk:
            indices = np.arange(key[0] * size, min((key[0] + 1) * size, self.length))
            copies = [columns.take(c, indices % size) for c in self._columns(indices, wanted)]
            return Chunk(copies, columns.nbytes(copies), len(indices))

        places = {(number, self, wanted): rows for number, rows in groups(request.index // size)}
        served = {key: len(rows) for key, rows in places.items()}
        parts = {
            key: [columns.take(column, request.index[places[key]] % size) for column in chunk]
            for key, chunk in ChunkCache.of(request.context).each(served, load)
        }
        order = [places[key] for key in parts]
        return [
            columns.scatter(c, order, request.allocate) for c in zip(*parts.values(), strict=True)
        ]

    def _columns(self, indices: Array, wanted: tuple[int, ...]) -> list[Column]:
        """Calls the user's `read`, and returns the wanted columns if they are as declared."""
        what, keys = f"{self._class}.read", list(dict.fromkeys(self._keys[n] for n in wanted))
        result = self.source.read(indices.copy(), None if set(keys) == set(self._keys) else keys)
        fields = self.schema.field_tree()
        if keys != [None]:
            fields = {key: fields[key] for key in keys}
            if isinstance(result, Mapping) and all(key in result for key in keys):
                result = {key: result[key] for key in keys}
        part = Schema.of(fields)
        try:
            values = part.structure.flatten(result)
        except tree.StructureMismatchError:
            raise SpecError(
                f"{what} returned {tree.Structure.of(result)}, but {part.structure} is wanted. "
                "Return a tree like the spec, with a column in each leaf."
            ) from None
        checked = checked_columns(part, values, f"{what}(...)")
        by_path = {field.path: column for field, column in zip(part.fields, checked, strict=True)}
        lengths = self._lengths(indices) if self._fields_with_lengths.intersection(wanted) else {}
        for number in wanted:
            column = by_path[path := self.schema.fields[number].path]
            if len(column) != len(indices):
                raise SpecError(
                    f"{what}(...){path} has {len(column)} rows, but there are {len(indices)} "
                    "indices. Return one row for each index."
                )
            real = columns.lengths(column) if number in lengths else None
            if real is not None and (row := first(real != lengths[number])) is not None:
                raise SpecError(
                    f"Row {indices[row]} of {what}(...){path} has length {real[row]}, but "
                    f"lengths() says {lengths[number][row]}. Mend it, or return a dict by field."
                )
        return [by_path[self.schema.fields[number].path] for number in wanted]
