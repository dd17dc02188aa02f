"""The loops that NumPy cannot express. Importing Numba is slow, so import this module at first use.

Nothing here checks bounds: callers compute every offset from the arrays that they pass.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from jaxfeed.rows.spec import Array

F = TypeVar("F", bound=Callable[..., Any])

# Bounds the search of first-fit packing. It decides which examples share a row: never change it.
_MOST_OPEN_ROWS = 256
_GROUP = 16  # rows that the search passes over at once if none has room


def compiled(function: F) -> F:
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # there is nowhere to write a cache
        return cast(F, numba.njit(nogil=True)(function))


def _memcpy_definition(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2])
        cgutils.raw_memcpy(builder, to, start, values[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


_memcpy: Any = intrinsic(_memcpy_definition)


@compiled
def copy_runs(
    source: int, starts: Array, target: int, places: Array, sizes: Array, width: int
) -> None:
    """Copies runs of `width`-byte entries between two addresses, so it serves any dtype."""
    for run in range(len(sizes)):
        _memcpy(target + places[run] * width, source + starts[run] * width, sizes[run] * width)


@compiled
def number_runs(places: Array, sizes: Array, ids: Array, segments: Array, positions: Array) -> None:
    """Writes each run's id into `segments`, and 0, 1, 2, ... into `positions`."""
    for run in range(len(sizes)):
        segment = segments[places[run] : places[run] + sizes[run]]
        position = positions[places[run] : places[run] + sizes[run]]
        number = ids[run]
        for offset in range(len(segment)):
            segment[offset] = number
            position[offset] = offset


@compiled
def first_fit(sizes: Array, capacity: Array) -> tuple[Array, Array, Array]:
    """Puts each example in the first open row that has room for all its fields.

    Args:
        sizes: An entry per example and field, none above that field's `capacity`.

    Returns:
        Each example's row, its number within the row (from 1), and its offset in each field.
    """
    examples, fields = sizes.shape
    used = np.zeros((examples + _GROUP, fields), np.int64)
    members = np.zeros(examples, np.int64)
    rows, numbers = np.empty(examples, np.int64), np.empty(examples, np.int64)
    offsets = np.empty((examples, fields), np.int64)
    opened = 0
    least_used = np.zeros(examples // _GROUP + 1, np.int64)  # of field 0, in each group of rows
    for example in range(examples):
        row = max(opened - _MOST_OPEN_ROWS, 0)
        limit = capacity[0] - sizes[example, 0]
        while row < opened:
            if least_used[row // _GROUP] > limit:
                row += _GROUP - row % _GROUP
                continue
            if used[row, 0] <= limit:
                fits = True
                for field in range(1, fields):
                    fits &= used[row, field] + sizes[example, field] <= capacity[field]
                if fits:
                    break
            row += 1
        opened = max(opened, row + 1)
        members[row] += 1
        rows[example], numbers[example] = row, members[row]
        for field in range(fields):
            offsets[example, field] = used[row, field]
            used[row, field] += sizes[example, field]
        first, least = row - row % _GROUP, used[row, 0]
        for other in range(first, first + _GROUP):
            least = min(least, used[other, 0])
        least_used[row // _GROUP] = least
    return rows, numbers, offsets
