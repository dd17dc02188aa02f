"""Columns, and the ways in which their rows are moved.

A column is a dense array with a row per entry of axis 0, a `Ragged` if only the rows' first axis
varies, or else a list with an array per row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed.rows import ragged
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Field, Spec

Column: TypeAlias = Array | Ragged | list[Any]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]

_CACHED_BYTES = 1 << 19  # rows on their way to a cast pass through a buffer that stays in cache


def gather(source: Array, index: Array, out: Array) -> Array:
    """Copies rows of `source` into `out`, casting if need be. The indices must be in range."""
    # On any other layout, `take` copies the whole source first.
    plain = source.flags.c_contiguous and source.flags.aligned
    if plain and source.dtype == out.dtype:
        return source.take(index, axis=0, out=out, mode="clip")  # the default mode buffers
    step = max(_CACHED_BYTES // max(source[:1].nbytes, 1), 1)
    for start in range(0, len(index), step):
        rows = index[start : start + step]
        out[start : start + step] = source.take(rows, axis=0) if plain else source[rows]
    return out


def take(column: Column, index: Array, allocate: Allocate = np.empty) -> Column:
    """Returns a copy of the given rows. The indices must be in range."""
    if isinstance(column, list):
        return [column[row].copy() for row in index.tolist()]
    if isinstance(column, Ragged):
        starts = column.offsets[index]
        sizes = column.offsets[index + 1] - starts
        offsets = ragged.offsets_of(sizes)
        places = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
        values = take(column.values, places, allocate)
        assert isinstance(values, np.ndarray)
        return ragged.unchecked(values, offsets)
    return gather(column, index, allocate((len(index), *column.shape[1:]), _held_as(column.dtype)))


def _held_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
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
    """Returns the rows as users see them: a row with no axes is a NumPy scalar or a string."""
    if isinstance(column, list):
        return [row if row.ndim else row[()] for row in column]
    return list(column)


def concatenate(parts: Sequence[Column], allocate: Allocate = np.empty) -> Column:
    """Returns the rows of all parts, in order."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if dense := _alike(parts):
        out = allocate((sum(map(len, dense)), *dense[0].shape[1:]), dense[0].dtype)
        return np.concatenate(dense, out=out)
    flat = [as_ragged(p) for p in parts if not isinstance(p, list) and getattr(p, "ndim", 2) > 1]
    if len(flat) == len(parts) and (values := _alike([part.values for part in flat])):
        sizes = np.concatenate([part.lengths for part in flat])
        return ragged.unchecked(np.concatenate(values), ragged.offsets_of(sizes))
    return [row for part in parts for row in arrays(part)]


def scatter(parts: Sequence[Column], places: Sequence[Array], allocate: Allocate) -> Column:
    """Returns one column in which the rows of each part stand at that part's places."""
    count = sum(map(len, places))
    if dense := _alike(parts):
        out = allocate((count, *dense[0].shape[1:]), dense[0].dtype)
        for part, where in zip(dense, places, strict=True):
            out[where] = part
        return out
    order = np.empty(count, np.int64)
    order[np.concatenate(places)] = np.arange(count)
    return take(concatenate(parts), order, allocate)


def _alike(parts: Sequence[Column]) -> list[Array]:
    """Returns the parts if they are all dense with one row shape, and otherwise nothing."""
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


def row_shape(column: Column, row: int) -> tuple[int, ...]:
    return tuple(column.shape[1:] if isinstance(column, np.ndarray) else column[row].shape)


def first_misfit(column: Column, spec: Spec) -> int | None:
    """Returns the first row whose shape `spec` does not admit."""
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


def as_dense(column: Column, shape: tuple[int, ...]) -> Array:
    """Returns a column whose rows all have `shape` as one array."""
    if isinstance(column, Ragged):
        return column.values.reshape(len(column), *shape)
    return np.stack(column) if isinstance(column, list) else column


def presented(column: Column, field: Field) -> Array | Ragged:
    """Returns a column as users see it. Its type follows from the spec wherever one is declared."""
    spec = field.spec
    if isinstance(column, np.ndarray) and (field.guessed or spec.is_fixed):
        return column
    if isinstance(column, list):
        column = from_rows(column) if column else empty(spec)
    if field.guessed or spec.is_fixed:
        shape = row_shape(column, 0) if len(column) else None
        if shape is not None and first_misfit(column, Spec(shape, spec.dtype)) is None:
            return as_dense(column, shape)
        if not isinstance(column, list):
            return column
    elif spec.shape and None not in spec.shape[1:] and not isinstance(column, list):
        return as_ragged(column)
    return np.fromiter(arrays(column), object, len(column))


def nbytes(column: Column) -> int:
    """Returns about how much memory a column holds."""
    if isinstance(column, list):
        return sum(map(nbytes, column))
    values = column.values if isinstance(column, Ragged) else column
    return column.nbytes + (sum(map(len, values.flat)) if values.dtype.kind == "O" else 0)
