"""Limits on row indices, and helpers for arrays of them."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxfeed.rows.spec import Array

ENDLESS: Any = math.inf  # the length of a sequence that never ends
INDEX_LIMIT = 2**63  # row numbers are int64

_FIRST_NUMBERS, _FEW_LABELS = np.arange(1 << 16), 64


def up_to(count: int) -> Array:
    """Returns 0, 1, ..., `count - 1`, which must not be written to.

    It is usually a view. NumPy gives up the GIL to fill an array, and must then win it back.
    """
    return _FIRST_NUMBERS[:count] if count <= len(_FIRST_NUMBERS) else np.arange(count)


def all_of(value: int, count: int) -> Array:
    """Returns `value`, `count` times over. Like `up_to`, it fills no array."""
    return np.ndarray((count,), np.int64, value.to_bytes(8, sys.byteorder, signed=True), 0, (0,))


def groups(labels: Array) -> Iterator[tuple[int, Array]]:
    """Yields each distinct label, in increasing order, with the positions where it occurs."""
    if len(labels) <= _FEW_LABELS:  # a few calls of NumPy would cost more than this loop
        places: dict[int, list[int]] = {}
        for place, label in enumerate(labels.tolist()):
            places.setdefault(label, []).append(place)
        yield from ((label, np.array(places[label])) for label in sorted(places))
        return
    fits_16_bits = (
        len(labels) > 512 and labels.dtype == np.int64 and labels.view("u8").max() < 2**16
    )
    order = np.argsort(labels.astype("u2") if fits_16_bits else labels, kind="stable")  # by radix
    ordered = labels[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()]
    for start, stop in zip(starts, [*starts[1:], len(order)], strict=True):
        yield ordered.item(start), order[start:stop]


def locate(starts: Array, index: Array) -> tuple[Array, Array]:
    """Returns the part that holds each index and the offset within it, given the parts' starts."""
    part_of = np.searchsorted(starts, index, side="right") - 1
    return part_of, index - starts[part_of]


def first(mask: Array) -> int | None:
    """Returns the position of the first true entry, if there is one."""
    return int(mask.astype(bool, copy=False).argmax()) if mask.any() else None


def distinct(labels: Array, count: int) -> Array:
    """Returns the labels that occur, in rising order. All are below `count`."""
    return np.flatnonzero(np.bincount(labels)) if count <= 4 * len(labels) else np.unique(labels)


def at(values: Array, rows: Array | slice) -> Array:
    """Returns `values[rows]`. `take` is about twice as fast as indexing by an array."""
    return values[rows] if isinstance(rows, slice) else values.take(rows, 0)
