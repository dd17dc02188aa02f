"""The loops that cut steps out of a `tf.train.Example`. Import this module at first use."""

from typing import Any

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.readers.examples.example_kernels import BYTES, FLOATS, _field
from jaxfeed.readers.tfds import bytes_objects
from jaxfeed.rows import intrinsics
from jaxfeed.rows.compiler import cgutils, intrinsic, numba, types
from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array

STRINGS = -1  # the kind of a list that has one string in each step, which becomes `bytes` at once
HEADER_BYTES = 12  # the most that `assemble` puts before a piece
_ONE_STRING = 1 << 3 | 2  # the tag of a string in a list, or of all its numbers when packed
# These decide the checksums that the index cache holds.
_MIXER = np.uint64(0xBF58476D1CE4E5B9)
_FACTORS = randomness.fold(randomness.key("steps"), np.arange(1024)).astype(np.uint32) | 1


@compiled
def find_steps(data: Array, lists: Array, kind: int, steps: Array, out: Array, odd: Array) -> None:
    """Writes where each record's steps start in its list, and then where the last one ends.

    The lists have been parsed, so they are sound. A record is marked `odd` if its list is not laid
    out as protocol buffers do by default, or its values do not divide among its steps.
    """
    row = 0
    for record in range(len(lists)):
        start, stop, count = lists[record, 0], lists[record, 1], steps[record]
        cuts, row = out[row : row + count + 1], row + count + 1
        cuts[:] = start
        if not count:
            continue
        values, at = 0, start
        if kind != BYTES and start < stop:
            tag, start, end = _field(data, start, stop)
            odd[record] |= tag != _ONE_STRING or end != stop
            if kind == FLOATS:
                values = (stop - start) // 4
            else:
                for place in range(start, stop):
                    values += data[place] < 0x80
        while kind == BYTES and at < stop:
            values, at = values + 1, _field(data, at, stop)[2]
        odd[record] |= values % count != 0
        if odd[record]:
            continue
        at = cuts[0] = start
        for step in range(count):
            for _ in range(values // count):
                if kind == BYTES:
                    tag, _, at = _field(data, at, stop)
                    odd[record] |= tag != _ONE_STRING
                elif kind == FLOATS:
                    at += 4
                else:
                    while data[at] >= 0x80:
                        at += 1
                    at += 1
            cuts[step + 1] = at


def _emit_pointer(typing: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), build


_pointer: Any = intrinsic(_emit_pointer)
_array_at: Any = numba.carray  # type: ignore[attr-defined]


@compiled
def _hashed(address: int, size: int) -> np.uint64:
    """Sums blocks of words, each word times an odd number. Unlike a CRC, that vectorises."""
    total, words = np.uint64(size), _array_at(_pointer(address), size // 4, np.uint32)
    for first in range(0, len(words), len(_FACTORS)):
        block, part = words[first : first + len(_FACTORS)], np.uint64(0)
        for place in range(len(block)):
            part += np.uint64(block[place]) * np.uint64(_FACTORS[place])
        total = total * _MIXER + part
    for byte in _array_at(_pointer(address + words.nbytes), size % 4, np.uint8):
        total = total * _MIXER + np.uint64(byte)
    return total


@compiled
def _checksum(table: Array, row: int, shifts: Array) -> np.uint64:
    """Hashes what lies between two rows of a table, whose columns are shifted to give addresses."""
    total = np.uint64(0)
    for column in range(len(shifts)):
        start, stop = table[row, column], table[row + 1, column]
        total = (total + _hashed(start + shifts[column], stop - start)) * _MIXER
    return total >> np.uint64(32)


@compiled
def add_checksums(data: Array, table: Array, steps: Array, origins: Array) -> None:
    """Fills the last column of a table that has `steps + 1` rows for each record at `origins`."""
    row, shifts = 0, np.empty(table.shape[1] - 1, np.int64)
    for record in range(len(steps)):
        shifts[:] = np.int64(data.ctypes.data) + origins[record]
        for step in range(row, row + steps[record]):
            table[step, -1] = _checksum(table, step, shifts)
        row += steps[record] + 1


@compiled
def _header(out: Array, at: int, field: int, size: int) -> int:
    out[at] = field << 3 | 2
    for place in range(5):
        out[at + 1 + place] = (size >> 7 * place) & 0x7F | (0x80 if place < 4 else 0)
    return at + 6


@compiled
def _new_strings(
    addresses: Array, columns: Array, stepped: Array, rows: Array, slots: Array
) -> tuple[Array, Array]:
    """Makes a `bytes` for each step of these stepped lists. Returns their addresses and sizes."""
    count = len(columns) * (rows[:, 2] - rows[:, 1]).sum()
    places, sizes, number = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for record in range(len(rows)):
        first, last = rows[record, 1], rows[record, 2]
        for step in range(first, last):
            for own, column in enumerate(columns):
                start, stop = stepped[step, column], stepped[step + 1, column]
                address = addresses[record, column] + start - stepped[first, column]
                field, header = _array_at(_pointer(address), stop - start, np.uint8), 2
                while header < len(field) and field[header - 1] >= 0x80:
                    header += 1
                sizes[number] = max(len(field) - header, 0)
                places[number] = slots[record, own] + (step - first) * slots.itemsize
                number += 1
    return bytes_objects.allocate(places, sizes) if count else places, sizes


@compiled
def assemble(
    addresses: Array,
    kinds: Array,
    carried: Array,
    stepped: Array,
    rows: Array,
    out: Array,
    located: Array,
    slots: Array,
) -> int:
    """Copies each record's pieces to `out`, each as a Feature, and notes their spans.

    The steps of a list of `STRINGS` are copied to new `bytes` instead. It checks each step while
    that is in the CPU's cache. Returns the first record whose checksums are wrong, or -1.

    Args:
        addresses: `[record, list]`: where a piece starts.
        kinds: The kind of list of which a piece is some values, or 0 if it is a whole Feature.
        carried: The table for the pieces of kind 0, which come first.
        stepped: The table for the others.
        rows: Each record's first row in `carried`, and its first and last in `stepped`.
        slots: `[record, list of STRINGS]`: the address of its first step in an object array.
    """
    at, split, shifts = 0, carried.shape[1] - 1, np.empty(len(kinds), np.int64)
    strings, number = np.flatnonzero(kinds[split:] == STRINGS), 0
    targets, sizes = _new_strings(addresses[:, split:], strings, stepped, rows, slots)
    base, own_shifts, step_shifts = np.int64(out.ctypes.data), shifts[:split], shifts[split:]
    for record in range(len(rows)):
        own, first, last = rows[record, 0], rows[record, 1], rows[record, 2]
        for column in range(len(kinds)):
            kind = kinds[column]
            if kind:
                start, stop = stepped[first, column - split], stepped[last, column - split]
            else:
                start, stop = carried[own, column], carried[own + 1, column]
            located[column, record, 0], size = at, stop - start
            if kind == BYTES:
                at = _header(out, at, kind, size)
            elif kind > 0:
                at = _header(out, _header(out, at, kind, size + 6), 1, size)
            if kind != STRINGS:
                intrinsics.memcpy(base + at, addresses[record, column], size)
                at += size
            shifts[column], located[column, record, 1] = addresses[record, column] - start, at
        if _checksum(carried, own, own_shifts) != carried[own, -1]:
            return record
        for step in range(first, last):
            for string in strings:
                end = stepped[step + 1, string] + step_shifts[string]
                intrinsics.memcpy(targets[number], end - sizes[number], sizes[number])
                number += 1
            if _checksum(stepped, step, step_shifts) != stepped[step, -1]:
                return record
    return -1
