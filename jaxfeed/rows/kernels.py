"""The loops that NumPy cannot express. Importing Numba is slow, so import this module at first use.

Nothing here checks bounds: callers compute every offset from the arrays that they pass.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching
from numba.core.runtime.nrt import rtsys

from jaxfeed.errors import Error
from jaxfeed.rows import intrinsics
from jaxfeed.rows.spec import Array

F = TypeVar("F", bound=Callable[..., Any])

# Bounds the search of first-fit packing. It decides which examples share a row: never change it.
_MOST_OPEN_ROWS = 256
_CACHE_BYTES = 4 << 20  # an output larger than this would not stay in cache
_GROUP = 16  # rows that the search passes over at once if none has room


class _Cache(caching.FunctionCache):
    """Loads machine code without first importing all that Numba needs to compile.

    That saves half a second and 60 MB in every process. Compiling imports the rest by itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return super().load_overload(sig, _Refreshed(target_context))  # type: ignore[no-untyped-call]


class _Refreshed:
    def __init__(self, context: Any) -> None:
        self._context = context

    def refresh(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def compiled(function: F) -> F:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise Error("jaxfeed's loops must be compiled. Unset NUMBA_DISABLE_JIT.")
    kernel: Any = numba.njit(nogil=True)(function)
    with contextlib.suppress(RuntimeError):  # there is nowhere to write a cache
        kernel.enable_caching()
        if type(getattr(kernel, "_cache", None)) is caching.FunctionCache:
            kernel._cache = _Cache(function)  # type: ignore[no-untyped-call]
    return cast(F, kernel)


@compiled
def copy_runs(
    source: int, starts: Array, target: int, places: Array, sizes: Array, width: int
) -> None:
    """Copies runs of `width`-byte entries between two addresses, so it serves any dtype."""
    for run in range(len(sizes)):
        intrinsics.memcpy(
            target + places[run] * width, source + starts[run] * width, sizes[run] * width
        )


@compiled
def _clear(target: int, size: int, streams: bool) -> None:
    if not streams or size < 512:
        intrinsics.zero(target, size)
        return
    first, last = (target + 63) & -64, (target + size) & -64
    intrinsics.zero(target, first - target)
    for line in range(first, last, 64):
        intrinsics.stream_zeros(line)
    intrinsics.zero(last, target + size - last)


@compiled
def pad_runs(
    source: int, starts: Array, target: int, places: Array, sizes: Array, width: int, entries: int
) -> None:
    """As `copy_runs`, for rising places. What lies between them, up to `entries`, is zeroed."""
    done, streams = 0, entries * width > _CACHE_BYTES
    for run in range(len(sizes)):
        _clear(target + done * width, (places[run] - done) * width, streams)
        intrinsics.memcpy(
            target + places[run] * width, source + starts[run] * width, sizes[run] * width
        )
        done = places[run] + sizes[run]
    _clear(target + done * width, (entries - done) * width, streams)
    intrinsics.fence()


@compiled
def stream_rows(
    index: Array, source: int, stride: int, target: int, width: int, widens: bool
) -> None:
    """Fills consecutive rows of `width` bytes, at least 64, from `source + index * stride`."""
    shift = 1 if widens else 0
    for row in range(len(index)):
        start, to = source + index[row] * stride, target + row * width
        following = source + index[min(row + 1, len(index) - 1)] * stride
        head, last = -to % 64, width - 64
        if head:  # the ends overlap the aligned lines between them
            intrinsics.copy_line(to, start, widens, False)
        for at in range(head, last + 1, 64):
            intrinsics.prefetch(following + (at >> shift))
            intrinsics.copy_line(to + at, start + (at >> shift), widens, True)
        if (to + width) % 64:
            intrinsics.copy_line(to + last, start + (last >> shift), widens, False)
    intrinsics.fence()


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
