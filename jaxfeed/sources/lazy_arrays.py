"""`from_arrays(lazy=True)`: columns that stay in HDF5, Zarr or TensorStore until they are read."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import SCATTERED, ColumnSource, ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.readers import sample
from jaxfeed.rows import columns, leaves, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.runtime.context import Context
from jaxfeed.sources import memory, stored_arrays
from jaxfeed.sources.stored_arrays import StoredArray
from jaxfeed.storage.chunks import Chunk, ChunkCache

_MOST_AT_ONCE = 32  # chunks that are being fetched for one read


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArrays(ColumnSource):
    """Stored arrays, with any columns in memory beside them."""

    name = "from_arrays"
    stored: tuple[StoredArray | Column, ...]
    schema: Schema
    length: int
    version: str | None

    @classmethod
    def of(cls, given: Any, version: str | None) -> ColumnSource:
        structure, values = tree.flatten(given)
        names = ["arrays" + path for path in structure.paths()]
        arrays = list(map(stored_arrays.recognise, values))
        for array, value, name in zip(arrays, values, names, strict=True):
            if array is None and hasattr(value, "shape") and not _is_in_memory(value):
                raise SpecError(
                    f"{name} is a {type(value).__module__}.{type(value).__name__}, which cannot be "
                    "read lazily. Open it with h5py, Zarr, TensorStore or xarray, or load it with "
                    "np.asarray."
                )
        if not any(arrays):
            return memory.Arrays.of(given)
        found = [
            (array, _spec(array, name)) if array else memory.column_and_field(value, name)
            for array, value, name in zip(arrays, values, names, strict=True)
        ]
        stored: tuple[Any, ...] = tuple(column for column, _ in found)
        lengths = [c.shape[0] if isinstance(c, StoredArray) else len(c) for c in stored]
        memory.check_lengths(names, lengths)
        schema = Schema.of(structure.build([described for _, described in found]))
        return cls(stored, schema, lengths[0], version)

    def read(self, request: ReadRequest) -> list[Column]:
        return [self._column(number, request) for number in request.wanted(len(self.stored))]

    def _column(self, number: int, request: ReadRequest) -> Column:
        array, field = self.stored[number], self.schema.fields[number]
        if not isinstance(array, StoredArray):
            return request.take_from(array)
        if request.lengths:
            return np.full(len(request), array.shape[1], np.int64)
        array = array.in_run(request.context)
        dtype = field.spec.storage if field.spec.is_fixed else np.dtype(object)
        try:
            values = _gather(array, dtype, request)
        except Exception as error:
            row = _first_unreadable(array, request)
            where = self.describe(request.index[row])
            error.add_note(f"jaxfeed: in {self.name}, reading arrays{field.path} at {where}.")
            raise RowError(row, error) from None
        return values if field.spec.is_fixed else columns.from_rows(list(values))

    def knows_lengths(self, column: int) -> bool:
        is_stored = isinstance(self.stored[column], StoredArray)
        return not is_stored or self.schema.fields[column].spec.is_fixed

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=self.length, versions=self.version, data=self._sample)

    @lazy
    def _sample(self) -> object:
        """Samples one row only, since each may cost a download of a large chunk."""
        return sample.fingerprint(self, rows=1)

    def value_key(self, is_portable: bool) -> Any:
        held = [column for column in self.stored if not isinstance(column, StoredArray)]
        key = [
            repr(self.schema.spec_tree()),
            sample.fingerprint(self, 16),
            *map(sample.checksum, held),
        ]
        locations = (array.location() for array in self.stored if isinstance(array, StoredArray))
        return key if is_portable else [key, list(locations)]

    def unseen_inputs(self) -> list[str]:
        arrays = (array for array in self.stored if isinstance(array, StoredArray))
        return [] if self.version else list(filter(None, (array.place() for array in arrays)))


def _is_in_memory(value: Any) -> bool:
    is_table = type(value).__module__.partition(".")[0] in ("pandas", "polars", "jaxfeed")
    return is_table or hasattr(value, "__dlpack__") or not value.shape


def _spec(array: StoredArray, name: str) -> Spec:
    if array.dtype.kind != "O":
        return Spec(array.shape[1:], array.dtype)
    notes: Any = array.dtype.metadata or {}
    if isinstance(entries := notes.get("vlen"), np.dtype):  # how h5py marks rows of many lengths
        if len(array.shape) > 1:
            raise SpecError(
                f"{name} has shape {array.shape} and entries of varying length, so its rows are "
                "not arrays. Store it with one axis, or leave it out."
            )
        return Spec((None,), entries)
    with contextlib.closing(Context()) as context:
        first = array.read(slice(min(array.shape[0], 1)), context)
    return Spec(array.shape[1:], leaves.to_array(first, name)[1])


def _gather(array: StoredArray, dtype: np.dtype[Any], request: ReadRequest) -> Array:
    """Reads the rows, and keeps each chunk whose other rows will soon be wanted."""
    index, context, size = request.index, request.context, array.chunk_rows
    rows, order = np.unique(index, return_inverse=True)
    numbers, counts = np.unique((rows + array.phase) // size, return_counts=True)
    edges = (np.stack([numbers, numbers + 1]) * size - array.phase).clip(0, array.shape[0])
    is_kept = counts < edges[1] - edges[0]
    if request.locality == SCATTERED or 2 * size * array.row_bytes > context.cache_bytes():
        is_kept[:] = False

    if not is_kept.any():
        values = array.read(_as_slice(rows), context)
        if values.dtype == dtype and values.flags.c_contiguous and np.array_equal(rows, index):
            return values
        return columns.gather(
            values, order, request.allocate((len(index), *values.shape[1:]), dtype)
        )

    out = request.allocate((len(index), *array.shape[1:]), dtype)

    def copy(values: Array, starts: Array, places: Array) -> None:
        columns.copy_runs(values, starts, out, places, np.ones_like(places))

    def load(key: tuple[StoredArray, int, int]) -> Chunk:
        context.check_open()
        values, count = array.start(slice(*key[1:]), context), key[2] - key[1]
        nbytes = columns.nbytes([values()]) if dtype.hasobject else count * array.row_bytes
        return Chunk(values, nbytes, count)

    chunk_of = np.searchsorted(numbers, (index + array.phase) // size)
    if len(direct := np.flatnonzero(~is_kept[chunk_of])):
        rows, order = np.unique(index[direct], return_inverse=True)
        copy(array.read(_as_slice(rows), context), order, direct)
    places = {
        (array, int(edges[0, chunk]), int(edges[1, chunk])): where
        for chunk, where in groups(chunk_of)
        if is_kept[chunk]
    }
    served = {key: len(where) for key, where in places.items()}
    at_once = max(
        min(context.cache_bytes() // 4 // max(size * array.row_bytes, 1), _MOST_AT_ONCE), 1
    )
    chunks = ChunkCache.of(context).each(served, load, min(array.threads, at_once))
    while started := list(itertools.islice(chunks, at_once)):
        for key, values in started:
            copy(values(), index[places[key]] - key[1], places[key])
    return out


def _as_slice(rows: Array) -> slice | Array:
    """Every library reads a slice faster than a list of the same rows."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first < len(rows) else rows


def _first_unreadable(array: StoredArray, request: ReadRequest) -> int:
    """Returns the first of the requested rows whose chunk fails, or 0 if none does any longer."""
    _, firsts = np.unique((request.index + array.phase) // array.chunk_rows, return_index=True)
    for row in np.sort(firsts).tolist():
        request.context.check_open()
        try:
            array.read(_as_slice(request.index[row : row + 1]), request.context)
        except Exception:
            return int(row)
    return 0
