"""A column as flat values and sizes, which is how caches, saves and the wire all hold it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Spec

INT = np.dtype("<i8")


def flatten(column: Column) -> Array:
    """Returns the entries of all the rows, end to end. There must be a row."""
    parts = [buffer.reshape(-1) for buffer in columns.buffers([column])]
    return np.ascontiguousarray(np.concatenate(parts) if parts[1:] else parts[0])


def rebuild(entries: Array, shape: tuple[Any, ...], shapes: Array) -> Column:
    """The reverse of `flatten`, given each row's shape. `shape` has `None` where they differ."""
    if None not in shape:
        return entries.reshape(len(shapes), *shape)
    if None not in shape[1:]:
        offsets = ragged.offsets_of(shapes[:, 0])
        return ragged.unchecked(entries.reshape(offsets[-1], *shape[1:]), offsets)
    rows = ragged.unchecked(entries, ragged.offsets_of(shapes.prod(axis=1)))
    return list(map(np.reshape, rows, shapes))


def encode_text(strings: Array) -> tuple[bytes, Array]:
    """Returns the strings end to end, with `str` as UTF-8, and where each starts and stops."""
    raw = [s.encode(errors="surrogatepass") if isinstance(s, str) else s for s in strings.flat]
    edges = ragged.offsets_of(list(map(len, raw)))
    return b"".join(raw), np.column_stack([edges[:-1], edges[1:]]).astype(INT)


def decode_text(raw: Iterable[bytes], spec: Spec) -> Array:
    strings = (s.decode(errors="surrogatepass") for s in raw) if spec.dtype is str else raw
    return np.fromiter(strings, object)
