"""Numba kernels for copying, padding and packing. Import this lazily: Numba is slow to load.

Nothing here checks bounds, so callers must compute every offset from the arrays that they pass.
"""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from jaxfeed.errors import Error
from jaxfeed.rows import intrinsics
from jaxfeed.rows.compiler import caching, numba, rtsys
from jaxfeed.rows.spec import Array

F = TypeVar("F", bound=Callable[..., Any])

# Bounds the search of first-fit packing. It decides which examples share a row: never change it.
_MAX_OPEN_ROWS = 256
_CACHE_BYTES = 4 << 20  # an output larger than this would not stay in cache
_GATHERED_ROWS = 2048  # so few that their indices stay in cache for all the columns
_GROUP_ROWS = 16  # first-fit skips this many rows at once if none of them has room
_CUT_SHORT = (EOFError, pickle.UnpicklingError)


class _FastLoadingCache(caching.FunctionCache):
    """A Numba disk cache that loads machine code without importing Numba's compiler.

    That saves half a second and 60 MB in every process. On a miss, Numba imports the rest itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        try:
            return super().load_overload(sig, _WithoutRefresh(target_context))  # type: ignore[no-untyped-call]
        except _CUT_SHORT:  # as after a crash, or on a disk that filled
            with contextlib.suppress(OSError):
                self.flush()  # type: ignore[no-untyped-call]
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError, *_CUT_SHORT):  # the kernel works without its cache
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


class _WithoutRefresh:
    """Wraps a Numba target context to disable `refresh`, which does the slow imports."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def refresh(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def compiled(function: F) -> F:
    """Compiles `function` on first use, releasing the GIL and caching the code on disk."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise Error("jaxfeed's loops must be compiled. Unset NUMBA_DISABLE_JIT.")
    kernel: Any = numba.njit(nogil=True)(function)
    with contextlib.suppress(RuntimeError):  # there is nowhere to write a cache
        kernel.enable_caching()
        if type(getattr(kernel, "_cache", None)) is caching.FunctionCache:
            kernel._cache = _FastLoadingCache(function)  # type: ignore[no-untyped-call]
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
def gather_columns(sources: Array, which: Array, rows: Array, targets: Array) -> None:
    """Copies row `rows[i]` of table `which[i]` to row `i`, in every column.

    Args:
        sources: The address of each column of each table.
        targets: For each column, the address to copy to and the bytes in a row.
    """
    for first in range(0, len(rows), _GATHERED_ROWS):
        stop = min(first + _GATHERED_ROWS, len(rows))
        for column in range(len(targets)):
            target, width, starts = (
                targets[column, 0],
                targets[column, 1],
                sources[:, column].copy(),
            )
            # A copy of a constant size is compiled to one instruction.
            if width == 4:
                for row in range(first, stop):
                    intrinsics.memcpy(target + 4 * row, starts[which[row]] + 4 * rows[row], 4)
            elif width == 8:
                for row in range(first, stop):
                    intrinsics.memcpy(target + 8 * row, starts[which[row]] + 8 * rows[row], 8)
            else:
                for row in range(first, stop):
                    source = starts[which[row]] + width * rows[row]
                    intrinsics.memcpy(target + width * row, source, width)


@compiled
def _clear(target: int, size: int, streams: bool) -> None:
    """Zeroes `size` bytes. If `streams`, large ranges are written past the CPU cache."""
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
    """Like `copy_runs` with increasing `places`, but zeroes the rest of the target's `entries`."""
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
    """Copies rows from `source + index * stride` to `target`, with non-temporal stores.

    An output row has `width` bytes, which must be at least 64. `widens` casts uint16 to 32 bits.
    """
    shift = 1 if widens else 0
    for row in range(len(index)):
        start, out = source + index[row] * stride, target + row * width
        next_start = source + index[min(row + 1, len(index) - 1)] * stride
        head, last = -out % 64, width - 64
        if head:  # a row's unaligned ends get ordinary stores, which overlap the aligned lines
            intrinsics.copy_line(out, start, widens, False)
        for offset in range(head, last + 1, 64):
            intrinsics.prefetch(next_start + (offset >> shift))
            intrinsics.copy_line(out + offset, start + (offset >> shift), widens, True)
        if (out + width) % 64:
            intrinsics.copy_line(out + last, start + (last >> shift), widens, False)
    intrinsics.fence()


@compiled
def pack_rows(
    rows: Array, edges: Array, pieces: Array, source: int, fill: Array, out: Array, places: Array
) -> int:
    """Writes the bytes of some packed rows of one field, and returns how many entries are real.

    Args:
        edges: Where each row's pieces begin in `pieces`.
        pieces: For each, its start among the entries at `source`, its size, and its segment id.
        fill: The bytes of one entry, with which to fill up a row.
        places: The row of `out` that each of `rows` goes to.
    """
    width, real = len(fill), 0
    for number, row in enumerate(rows):
        target = np.int64(out.ctypes.data) + places[number] * out.shape[1]
        end = target + out.shape[1]
        for start, size, _ in pieces[edges[row] : edges[row + 1]]:
            intrinsics.memcpy(target, source + start * width, size * width)
            target, real = target + size * width, real + size
        if fill.any():
            for place in range(target, end, width):
                intrinsics.memcpy(place, np.int64(fill.ctypes.data), width)
        else:
            intrinsics.zero(target, end - target)
    return real


@compiled
def number_rows(
    rows: Array, edges: Array, pieces: Array, segments: Array, positions: Array, places: Array
) -> None:
    """Writes the segment ids and the positions of the rows that `pack_rows` writes."""
    for turn, row in enumerate(rows):
        used, number = 0, places[turn]
        for _, size, segment_id in pieces[edges[row] : edges[row + 1]]:
            segment, position = segments[number, used:], positions[number, used:]
            for offset in range(size):
                segment[offset], position[offset] = segment_id, offset
            used += size
        segments[number, used:], positions[number, used:] = 0, 0


@compiled
def split_fit(sizes: Array, length: int, most_segments: int) -> Array:
    """Lays examples end to end, and cuts them wherever a row is full or has its most segments.

    Returns a column for each piece: its example, row, segment id, start in the example, and size.
    """
    pieces = np.empty((5, len(sizes) + sizes.sum() // length + 1), np.int64)
    count = row = used = segments = 0
    for example, size in enumerate(sizes):
        done = 0
        while done < size:
            part, segments = min(size - done, length - used), segments + 1
            pieces[:, count] = example, row, segments, done, part
            count, done, used = count + 1, done + part, used + part
            if used == length or segments == most_segments:
                row, used, segments = row + 1, 0, 0
    return pieces[:, :count]


@compiled
def first_fit(sizes: Array, capacity: Array, most_segments: int) -> tuple[Array, Array]:
    """Puts each example in the first open row that has room for all its fields.

    Args:
        sizes: The length of each example in each field. None may exceed that field's `capacity`.
        most_segments: The most examples in a row.

    Returns:
        Each example's row, and its segment id within the row (from 1).
    """
    examples, fields = sizes.shape
    used = np.zeros((examples + _GROUP_ROWS, fields), np.int64)
    members = np.zeros(examples, np.int64)
    rows, numbers = np.empty(examples, np.int64), np.empty(examples, np.int64)
    opened = 0
    # For each group of rows, the least that any of them has used of field 0.
    least_used = np.zeros(examples // _GROUP_ROWS + 1, np.int64)
    for example in range(examples):
        row = max(opened - _MAX_OPEN_ROWS, 0)
        limit = capacity[0] - sizes[example, 0]
        while row < opened:
            if least_used[row // _GROUP_ROWS] > limit:
                row += _GROUP_ROWS - row % _GROUP_ROWS
                continue
            if used[row, 0] <= limit:
                fits = members[row] < most_segments
                for field in range(1, fields):
                    fits &= used[row, field] + sizes[example, field] <= capacity[field]
                if fits:
                    break
            row += 1
        opened = max(opened, row + 1)
        members[row] += 1
        rows[example], numbers[example] = row, members[row]
        for field in range(fields):
            used[row, field] += sizes[example, field]
        first, least = row - row % _GROUP_ROWS, used[row, 0]
        for other in range(first, first + _GROUP_ROWS):
            least = min(least, used[other, 0])
        least_used[row // _GROUP_ROWS] = least
    return rows, numbers


@compiled
def best_fit(sizes: Array, capacity: Array, most_segments: int) -> tuple[Array, Array]:
    """Puts each example in the row that it leaves the least room in, by field 0.

    The arguments and results are those of `first_fit`. Rows are kept in a list for each amount of
    room, and a bit for each list says whether it has any.
    """
    examples, fields = sizes.shape
    used, members = np.zeros((examples, fields), np.int64), np.zeros(examples, np.int64)
    rows, numbers = np.empty(examples, np.int64), np.empty(examples, np.int64)
    heads, following = np.full(capacity[0] + 1, -1, np.int32), np.empty(examples, np.int32)
    has_rows, opened = np.zeros(capacity[0] // 64 + 1, np.uint64), 0
    one = np.uint64(1)
    for example in range(examples):
        room, row, before, tried = sizes[example, 0], -1, -1, 0
        while row < 0 and room <= capacity[0] and tried < _MAX_OPEN_ROWS:
            bits = has_rows[room >> 6] >> np.uint64(room & 63)
            if not bits:
                room = (room | 63) + 1
                continue
            while not bits & one:
                bits, room = bits >> one, room + 1
            row, before = heads[room], -1
            while row >= 0:
                fits, tried = True, tried + 1
                for field in range(1, fields):
                    fits &= used[row, field] + sizes[example, field] <= capacity[field]
                if fits:
                    break
                row, before = following[row] if tried < _MAX_OPEN_ROWS else -1, row
            room += row < 0
        if row < 0:
            row, opened = opened, opened + 1
        elif before >= 0:
            following[before] = following[row]
        else:
            heads[room] = following[row]
            if heads[room] < 0:
                has_rows[room >> 6] &= ~(one << np.uint64(room & 63))
        members[row] += 1
        rows[example], numbers[example] = row, members[row]
        for field in range(fields):
            used[row, field] += sizes[example, field]
        if members[row] < most_segments:
            room = capacity[0] - used[row, 0]
            following[row], heads[room] = heads[room], row
            has_rows[room >> 6] |= one << np.uint64(room & 63)
    return rows, numbers
