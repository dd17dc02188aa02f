"""Functions that gather, copy, slice and join the rows of columns.

A column holds one field of many rows, in one of three ways:

- a dense array with the rows along axis 0, if they all have one shape;
- a `Ragged`, if only the rows' first axis varies;
- a list with one array for each row, otherwise.

A "run" is a range of consecutive entries along axis 0, such as one row of a `Ragged`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.rows import ragged, streaming
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Field, Spec

Column: TypeAlias = Array | Ragged | list[Any]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]

FEWEST_RUNS_TO_COMPILE = 32  # fewer are copied without Numba, which is slow to load
_SAMPLED_OBJECTS = 128  # of a long column of strings, to estimate its size
_CAST_BUFFER_BYTES = 1 << 20  # rows are cast through a buffer that fits the CPU cache


class LazyRagged(Ragged):
    """A lazy selection of rows from a `Ragged`. Nothing is copied until `values` is read."""

    __slots__ = ("source", "starts")

    def __init__(self, stored: Ragged, index: Array) -> None:
        self.source, self.starts = stored.values, stored.offsets[index]
        self.offsets = ragged.offsets_of(stored.offsets[1:][index] - self.starts)

    @staticmethod
    def can_hold(stored: Ragged) -> bool:
        return stored.dtype.isnative and stored.dtype.kind not in "OUST"

    def gather_values(self, allocate: Allocate) -> Array:
        shape = (int(self.offsets[-1]), *self.source.shape[1:])
        values = allocate(shape, _storage_dtype(self.source.dtype))
        copy_runs(self.source, self.starts, values, self.offsets[:-1], self.lengths)
        return values

    def __getattr__(self, name: str) -> Array:
        if name != "values":
            raise AttributeError(name)
        self.values = self.gather_values(np.empty)
        return self.values


def runs(column: Ragged) -> tuple[Array, Array]:
    """Returns the array that holds the rows and where each starts, without copying any."""
    if isinstance(column, LazyRagged):
        return column.source, column.starts
    return column.values, column.offsets[:-1]


def gather(source: Array, index: Array, out: Array) -> Array:
    """Copies rows of `source` into `out`, casting if need be. The indices must be in range."""
    if streaming.suits(source, out):
        return streaming.gather(source, index, out)
    # On any other layout, `take` copies the whole source first.
    is_contiguous = source.flags.c_contiguous and source.flags.aligned
    if is_contiguous and source.dtype == out.dtype:
        return source.take(index, axis=0, out=out, mode="clip")  # mode="raise" copies twice
    step = max(_CAST_BUFFER_BYTES // max(source[:1].nbytes, 1), 1)
    buffer = np.empty((min(step, len(index)), *source.shape[1:]), source.dtype)
    for start in range(0, len(index), step):
        rows = index[start : start + step]
        gathered = (
            source.take(rows, 0, buffer[: len(rows)], "clip") if is_contiguous else source[rows]
        )
        out[start : start + step] = gathered
    return out


def take(column: Column, index: Array, allocate: Allocate = np.empty) -> Column:
    """Returns a copy of the given rows. The indices must be in range."""
    if isinstance(column, list):
        return [column[row].copy() for row in index.tolist()]
    if isinstance(column, Ragged):
        rows = LazyRagged(column, index)
        return ragged.unchecked(rows.gather_values(allocate), rows.offsets)
    return gather(
        column, index, allocate((len(index), *column.shape[1:]), _storage_dtype(column.dtype))
    )


def take_from(parts: Sequence[Column], which: Array, rows: Array, allocate: Allocate) -> Column:
    """Returns row `rows[i]` of `parts[which[i]]` for each `i`. The rows must be in range."""
    sources = list(buffers(parts))
    first, kind = sources[0] if sources else None, type(parts[0])
    if (
        first is None
        or kind is list
        or len(rows) < FEWEST_RUNS_TO_COMPILE
        or first.dtype.hasobject
        or any(type(part) is not kind for part in parts)
        or any((a.dtype, a.shape[1:]) != (first.dtype, first.shape[1:]) for a in sources)
        or not all(array.flags.c_contiguous for array in sources)
    ):
        places = [np.flatnonzero(which == number) for number in range(len(parts))]
        return scatter(
            [take(p, rows[positions]) for p, positions in zip(parts, places, strict=True)],
            places,
            allocate,
        )
    from jaxfeed.rows import kernels

    # The kernel is given absolute addresses, so that one call can copy from all the parts.
    def copy(arrays: list[Array], starts: Array, sizes: Array, out: Array) -> None:
        width, places = out[:1].nbytes, ragged.offsets_of(sizes)[:-1]
        addresses = np.array([array.ctypes.data for array in arrays])[which] + starts * width
        kernels.copy_runs(0, addresses, out.ctypes.data, places * width, sizes * width, 1)

    sizes = np.ones_like(rows)
    if kind is Ragged:
        edges = np.empty(2 * len(rows), np.int64)
        copy([part.offsets for part in parts if isinstance(part, Ragged)], rows, 2 * sizes, edges)
        rows, sizes = edges[::2], edges[1::2] - edges[::2]
    out = allocate((int(sizes.sum()), *first.shape[1:]), first.dtype)
    copy(sources, rows, sizes, out)
    return ragged.unchecked(out, ragged.offsets_of(sizes)) if kind is Ragged else out


def copy_runs(source: Array, starts: Array, out: Array, places: Array, sizes: Array) -> None:
    """Copies `sizes[i]` entries of axis 0 from `starts[i]` to `places[i]`. All must be in range."""
    if _can_use_kernel(source, out, sizes):
        from jaxfeed.rows import kernels

        assert out.flags.c_contiguous and source.shape[1:] == out.shape[1:]
        width = out[:1].nbytes
        kernels.copy_runs(source.ctypes.data, starts, out.ctypes.data, places, sizes, width)
        return
    for start, place, size in zip(starts.tolist(), places.tolist(), sizes.tolist(), strict=True):
        out[place : place + size] = source[start : start + size]


def pad_runs(
    source: Array, starts: Array, out: Array, places: Array, sizes: Array, fill: Any
) -> None:
    """Like `copy_runs`, but sets the rest of `out` to `fill`. `places` must be increasing."""
    if _can_use_kernel(source, out, sizes) and not any(np.array(fill, out.dtype).tobytes()):
        from jaxfeed.rows import kernels

        assert out.flags.c_contiguous and source.shape[1:] == out.shape[1:]
        to, width = out.ctypes.data, out[:1].nbytes
        kernels.pad_runs(source.ctypes.data, starts, to, places, sizes, width, len(out))
    else:
        out.fill(fill)
        copy_runs(source, starts, out, places, sizes)


def _can_use_kernel(source: Array, out: Array, sizes: Array) -> bool:
    is_byte_copy = (
        source.dtype == out.dtype and not out.dtype.hasobject and source.flags.c_contiguous
    )
    return is_byte_copy and len(sizes) >= FEWEST_RUNS_TO_COMPILE


def cut(column: Column, start: int, stop: int) -> Column:
    """Returns a view of consecutive rows."""
    if isinstance(column, Ragged):
        offsets = column.offsets[start : stop + 1]
        return ragged.unchecked(column.values[offsets[0] : offsets[-1]], offsets - offsets[0])
    return column[start:stop]


def _storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind in "UST":
        return np.dtype(object)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def empty(spec: Spec) -> Column:
    """Returns a column of no rows."""
    return np.empty((0, *(size or 0 for size in spec.shape or ())), spec.storage)


def as_ragged(column: Array | Ragged) -> Ragged:
    if isinstance(column, Ragged):
        return column
    rows, width, *rest = column.shape
    return ragged.unchecked(column.reshape(rows * width, *rest), np.arange(rows + 1) * width)


def from_rows(rows: list[Array]) -> Column:
    """Returns the most compact column that holds `rows`, of which there is at least one."""
    if len({row.shape[1:] if row.ndim else None for row in rows}) > 1:
        return rows
    if rows[0].ndim == 0:
        return np.stack(rows)
    return ragged.unchecked(np.concatenate(rows), ragged.offsets_of([len(row) for row in rows]))


def arrays(column: Column) -> list[Array]:
    """Returns the rows as arrays, even those that are scalars."""
    if isinstance(column, np.ndarray):
        return [column[row, ...] for row in range(len(column))]
    return list(column)


def leaves(column: Column) -> list[Any]:
    """Returns the rows as users see them: a 0-d row becomes a NumPy scalar or a string."""
    if isinstance(column, list):
        return [row if row.ndim else row[()] for row in column]
    return list(column)


def concatenate(parts: Sequence[Column], allocate: Allocate = np.empty) -> Column:
    """Returns the rows of all parts, in order."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if dense := _if_all_dense(parts):
        out = allocate((sum(map(len, dense)), *dense[0].shape[1:]), dense[0].dtype)
        return np.concatenate(dense, out=out)
    flat = [as_ragged(p) for p in parts if not isinstance(p, list) and getattr(p, "ndim", 2) > 1]
    if len(flat) == len(parts) and (values := _if_all_dense([part.values for part in flat])):
        sizes = np.concatenate([part.lengths for part in flat])
        return ragged.unchecked(np.concatenate(values), ragged.offsets_of(sizes))
    return [row for part in parts for row in arrays(part)]


def scatter(parts: Sequence[Column], places: Sequence[Array], allocate: Allocate) -> Column:
    """Merges the parts into one column, in which row `j` of `parts[i]` is row `places[i][j]`."""
    count = sum(map(len, places))
    if dense := _if_all_dense(parts):
        out = allocate((count, *dense[0].shape[1:]), dense[0].dtype)
        for part, where in zip(dense, places, strict=True):
            out[where] = part
        return out
    order = np.empty(count, np.int64)
    order[np.concatenate(places)] = np.arange(count)
    return take(concatenate(parts), order, allocate)


def _if_all_dense(parts: Sequence[Column]) -> list[Array]:
    """Returns the parts if they are all dense with one row shape, or else an empty list."""
    dense = [part for part in parts if isinstance(part, np.ndarray)]
    return dense if len(dense) == len(parts) and len({p.shape[1:] for p in dense}) == 1 else []


def lengths(column: Column, index: Array | None = None) -> Array:
    """Returns the size of the first axis of each row, or of the given rows."""
    index = np.arange(len(column)) if index is None else index
    if isinstance(column, Ragged):
        sizes: Array = column.offsets[index + 1] - column.offsets[index]
        return sizes
    if isinstance(column, list):
        return np.array([len(column[row]) for row in index.tolist()], np.int64)
    return np.full(len(index), column.shape[1], np.int64)


def shapes(column: Column, rank: int) -> Array:
    """Returns the shape of each row, all of which have `rank` axes."""
    if isinstance(column, list):
        if (odd := next((row for row in column if row.ndim != rank), None)) is not None:
            raise SpecError(
                f"A row has shape {odd.shape}, but the first has {rank} axes. If they are images, "
                "convert them all to one mode in a map."
            )
        return np.array([row.shape for row in column], np.int64).reshape(len(column), rank)
    result = np.empty((len(column), rank), np.int64)
    if isinstance(column, Ragged):
        result[:, 0], result[:, 1:] = column.lengths, runs(column)[0].shape[1:]
    else:
        result[:] = column.shape[1:]
    return result


def row_shape(column: Column, row: int) -> tuple[int, ...]:
    if isinstance(column, Ragged):
        return int(column.offsets[row + 1] - column.offsets[row]), *runs(column)[0].shape[1:]
    return tuple(column.shape[1:] if isinstance(column, np.ndarray) else column[row].shape)


def first_misfit(column: Column, spec: Spec) -> int | None:
    """Returns the index of the first row whose shape does not fit `spec`, or `None`."""
    if isinstance(column, list):
        return next((i for i, row in enumerate(column) if not spec.admits(row.shape)), None)
    if len(column) == 0:
        return None
    if not spec.admits(row_shape(column, 0)):
        return 0
    if isinstance(column, Ragged) and spec.shape and spec.shape[0] is not None:
        wrong = column.lengths != spec.shape[0]
        return int(wrong.argmax()) if wrong.any() else None
    return None


def is_uniform(column: Column) -> bool:
    return first_misfit(column, Spec(row_shape(column, 0), bool)) is None


def as_dense(column: Column, shape: tuple[int, ...]) -> Array:
    """Returns a column whose rows all have `shape` as one array."""
    if isinstance(column, Ragged):
        return column.values.reshape(len(column), *shape)
    return np.stack(column) if isinstance(column, list) else column


def for_user(column: Column, field: Field) -> Array | Ragged:
    """Converts a column to the type that users see: a dense array, `Ragged` or object array.

    A declared spec decides the type. With an inferred spec, the shapes of the rows decide it.
    """
    spec = field.spec
    if isinstance(column, np.ndarray) and (field.is_inferred or spec.is_fixed):
        return column
    if isinstance(column, list):
        column = from_rows(column) if column else empty(spec)
    if field.is_inferred or spec.is_fixed:
        if len(column) and is_uniform(column):
            return as_dense(column, row_shape(column, 0))
        if not isinstance(column, list):
            return column
    elif spec.shape and None not in spec.shape[1:] and not isinstance(column, list):
        return as_ragged(column)
    return np.fromiter(arrays(column), object, len(column))


def buffers(columns: Sequence[Column]) -> Iterator[Array]:
    """Yields the arrays that hold the values of some columns."""
    for column in columns:
        if isinstance(column, list):
            yield from column
        else:
            yield column.values if isinstance(column, Ragged) else column


def nbytes(columns: Sequence[Column]) -> int:
    """Returns about how much memory some columns hold."""
    total = 0
    for column in columns:
        if isinstance(column, LazyRagged):
            total += int(column.offsets[-1]) * column.source[:1].nbytes
            continue
        for array in buffers([column]):
            total += array.nbytes
            if array.dtype.kind == "O" and array.size:
                sample = array.flat[:: array.size // _SAMPLED_OBJECTS | 1].tolist()
                total += sum(map(operator.length_hint, sample)) * array.size // len(sample)
    return total
