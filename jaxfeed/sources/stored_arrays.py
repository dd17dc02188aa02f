"""Reads rows from the arrays of h5py, Zarr, TensorStore and xarray."""

from __future__ import annotations

import abc
import contextlib
import hashlib
import itertools
import math
import os
import pickle
import sys
import urllib.parse
import zlib
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.rows import tree
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context


class StoredArray(abc.ABC):
    """An array whose rows stay in storage.

    Attributes:
        chunk_rows: How many rows are stored together.
        phase: Row `i` lies in chunk `(i + phase) // chunk_rows`.
        threads: How many should call `start` at one time.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int
    phase = 0
    threads = 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @abc.abstractmethod
    def read(self, rows: slice | Array, context: Context) -> Array:
        """Returns a new array of some sorted, distinct rows. No chunk is read twice."""

    def start(self, rows: slice, context: Context) -> Callable[[], Array]:
        """Returns a function that gives the rows. The library may read them in the meantime."""
        values = self.read(rows, context)
        return lambda: values

    def in_run(self, context: Context) -> StoredArray:
        """Returns the fastest reader of the same values."""
        return self

    @abc.abstractmethod
    def location(self) -> Any:
        """Returns, as a JSON value, what tells this array from others on this machine."""

    def place(self) -> str | None:
        """Returns the folder or URL of its chunks, if `location` does not change with them."""
        return None

    def attributes(self) -> Mapping[str, Any]:
        return {}


def recognise(value: Any) -> StoredArray | None:
    """Returns `None` for anything but an array of these libraries that has a first axis."""
    for module, name, kind in (
        ("h5py", "Dataset", _Hdf5),
        ("zarr", "Array", _Zarr),
        ("tensorstore", "TensorStore", _TensorStore),
        ("xarray", "DataArray", _Xarray),
        ("xarray", "Variable", _Xarray),
    ):
        is_theirs = isinstance(value, getattr(sys.modules.get(module), name, ()))
        if is_theirs and value.shape:
            return kind(value)
    return None


def with_groups_as_dicts(given: Any) -> Any:
    """Replaces each Zarr group with a dict of its members. An h5py group is a mapping already."""
    is_group = isinstance(given, getattr(sys.modules.get("zarr"), "Group", ()))
    if is_group:
        given = {name: given[name] for name in sorted(given)}
    if isinstance(given, getattr(sys.modules.get("xarray"), "Dataset", ())):
        firsts = {name: array.dims[:1] for name, array in cast(Any, given).items()}
        if len(set(firsts.values())) > 1:
            raise SpecError(
                f"The variables' first dimensions differ, so they share no rows: {firsts}. "
                'Choose some, and put one first, as in data[names].transpose("time", ...).'
            )
    if type(given) is dict:
        return {name: with_groups_as_dicts(value) for name, value in given.items()}
    return tuple(map(with_groups_as_dicts, given)) if type(given) is tuple else given


def refuse_packed(given: Any) -> None:
    """NetCDF and the CF conventions store numbers that only give values with their attributes."""
    structure, values = tree.flatten(given)
    for path, array in zip(structure.paths(), map(recognise, values), strict=True):
        notes = array.attributes() if array else {}
        for name, neutral in (("scale_factor", 1), ("add_offset", 0)):
            if np.any(notes.get(name, neutral) != neutral):
                raise SpecError(
                    f"arrays{path} has the attribute {name}={notes[name]}, so its stored numbers "
                    "are not its values. Pass raw=True, and apply scale_factor, add_offset and any "
                    "_FillValue in a map."
                )


class _Zarr(StoredArray):
    threads = 8

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape, np.dtype(array.dtype)
        self.chunk_rows = max(array.chunks[0], 1)

    def read(self, rows: slice | Array, context: Context) -> Array:
        return np.asarray(
            self._array[rows] if isinstance(rows, slice) else self._array.oindex[rows]
        )

    def in_run(self, context: Context) -> StoredArray:
        return context.resource(self, self._through_tensorstore, lasting=True)

    def _through_tensorstore(self) -> StoredArray:
        """Opens an array of numbers in a local folder with TensorStore, which is twice as fast."""
        array, local = self._array, getattr(sys.modules["zarr"].storage, "LocalStore", None)
        if (
            type(array.store) is local
            and self.dtype.kind in "biuf"
            and array.fill_value is not None
        ):
            with contextlib.suppress(ImportError, ValueError):  # it lacks some codecs
                import tensorstore

                folder = {
                    "driver": "file",
                    "path": f"{(array.store.root / array.path).absolute()}/",
                }
                driver = "zarr3" if array.metadata.zarr_format == 3 else "zarr"
                opened = tensorstore.open({"driver": driver, "kvstore": folder}, read=True).result()
                if opened.shape == self.shape:
                    return _TensorStore(opened)
        return self

    def location(self) -> Any:
        if (held := getattr(self._array.store, "_store_dict", None)) is not None:  # in memory
            return [[key, zlib.crc32(held[key].to_bytes())] for key in sorted(held)]
        return [str(self._array.store), self._array.path]

    def place(self) -> str | None:
        if root := getattr(self._array.store, "root", None):
            return f"{root}/{self._array.path}"
        return None if hasattr(self._array.store, "_store_dict") else str(self._array.store_path)

    def attributes(self) -> Mapping[str, Any]:
        return dict(self._array.attrs)


class _TensorStore(StoredArray):
    def __init__(self, array: Any) -> None:
        self._array = array = array.translate_to[0]  # a slice keeps its parent's row numbers
        self.shape, self.dtype = array.shape, array.dtype.numpy_dtype
        layout = array.chunk_layout
        self.chunk_rows = (layout.read_chunk.shape or [1])[0] or 1
        self.phase = -((layout.grid_origin or [0])[0] or 0) % self.chunk_rows

    def read(self, rows: slice | Array, context: Context) -> Array:
        return np.asarray(self._array[rows].read().result())

    def start(self, rows: slice, context: Context) -> Callable[[], Array]:
        future = self._array[rows].read()
        return lambda: np.asarray(future.result())

    def location(self) -> Any:
        try:
            return self._array.spec().to_json()
        except ValueError:  # a view that is computed by a function has no spec
            return None

    def place(self) -> str | None:
        return urllib.parse.unquote(getattr(self._array.kvstore, "url", "")).removeprefix("file://")

    def __getstate__(self) -> dict[str, Any]:
        if getattr(self._array.kvstore, "url", "").startswith("memory:"):
            raise SpecError(
                "A TensorStore in memory:// is empty in any other process. Store it in files, or "
                "leave out lazy=True."
            )
        return self.__dict__


class _Xarray(StoredArray):
    """Reads through xarray, which applies any scale, offset and fill value."""

    def __init__(self, array: Any) -> None:
        self._variable = variable = getattr(array, "variable", array)
        self.shape, self.dtype, self._name = array.shape, array.dtype, getattr(array, "name", None)
        stored = variable.encoding.get("preferred_chunks", {}).get(variable.dims[0], 1)
        self.chunk_rows = max(variable.chunks[0]) if variable.chunks else int(np.max(stored))

    def read(self, rows: slice | Array, context: Context) -> Array:
        return np.array(self._variable[rows].values)

    def location(self) -> Any:
        if self._variable._in_memory:
            return hashlib.blake2b(pickle.dumps(self._variable.values)).hexdigest()
        return [str(self._name), list(map(str, self._variable.dims)), self.shape]

    def place(self) -> str | None:
        """A variable of a Zarr store, or one that is computed, does not say where it lies."""
        source: str = self._variable.encoding.get("source", "xarray://")
        return None if self._variable._in_memory else source

    def attributes(self) -> Mapping[str, Any]:
        return dict(self._variable.attrs)


class _Hdf5(StoredArray):
    """Reads through the user's handle while that is open, and otherwise opens the file again."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.shape, self.dtype = dataset, dataset.shape, dataset.dtype
        self.chunk_rows, self._name = (dataset.chunks or [1])[0], dataset.name
        file = dataset.file
        is_on_disk = file.driver in ("sec2", "stdio", "direct", "windows") and self._name
        self._path: str | None = os.path.abspath(file.filename) if is_on_disk else None

    def read(self, rows: slice | Array, context: Context) -> Array:
        dataset = self._dataset or context.resource(self, self._open)  # a closed one is false
        if isinstance(rows, slice):
            return np.asarray(dataset[rows])
        # HDF5 is slow to select a list of rows, so this reads spans that no chunk straddles.
        apart = (np.diff(rows) > 1) & (np.diff(rows // self.chunk_rows) > 0)
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(apart) + 1), len(rows)]):
            first, last = int(rows[start]), int(rows[stop - 1])
            out[start:stop] = dataset[first : last + 1][rows[start:stop] - first]
        return out

    def _open(self) -> Any:
        import h5py

        try:
            return h5py.File(self._file_path(), "r")[self._name]
        except BlockingIOError:  # the process that built the plan has it open for writing
            return h5py.File(self._file_path(), "r", locking=False)[self._name]

    def _file_path(self) -> str:
        if self._path is None:
            raise SpecError(
                f"The HDF5 dataset {self._name!r} is not in a file on disk, so it cannot be opened "
                "again. Keep it open and use Threads, or open it by its path."
            )
        return self._path

    def location(self) -> Any:
        return [self._path, self._name, self._path and os.stat(self._path).st_mtime_ns]

    def attributes(self) -> Mapping[str, Any]:
        return cast(Mapping[str, Any], self._dataset.attrs)

    def __getstate__(self) -> dict[str, Any]:
        self._file_path()
        if self._dataset and self._dataset.file.mode != "r":
            self._dataset.file.flush()
        return self.__dict__ | {"_dataset": None}
