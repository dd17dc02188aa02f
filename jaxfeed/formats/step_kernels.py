"""The loops that cut steps out of a `tf.train.Example`. Import this module at first use."""

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.formats.example_kernels import BYTES, FLOATS, _field
from jaxfeed.rows import intrinsics
from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array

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


@compiled
def _hashed(data: Array, start: int, stop: int) -> np.uint64:
    """Sums blocks of words, each word times an odd number. Unlike a CRC, that vectorises."""
    total, end = np.uint64(stop - start), stop - (stop - start) % 4
    words = data[start:end].view(np.uint32)
    for first in range(0, len(words), len(_FACTORS)):
        block, part = words[first : first + len(_FACTORS)], np.uint64(0)
        for place in range(len(block)):
            part += np.uint64(block[place]) * np.uint64(_FACTORS[place])
        total = total * _MIXER + part
    for place in range(end, stop):
        total = total * _MIXER + np.uint64(data[place])
    return total


@compiled
def _checksum(data: Array, table: Array, row: int, shifts: Array) -> np.uint64:
    """Hashes what lies between two rows of a table, whose columns are shifted to give places."""
    total = np.uint64(0)
    for column in range(len(shifts)):
        start, stop = table[row, column] + shifts[column], table[row + 1, column] + shifts[column]
        total = (total + _hashed(data, start, stop)) * _MIXER
    return total >> np.uint64(32)


@compiled
def add_checksums(data: Array, table: Array, steps: Array, origins: Array) -> None:
    """Fills the last column of a table that has `steps + 1` rows for each record at `origins`."""
    row, shifts = 0, np.empty(table.shape[1] - 1, np.int64)
    for record in range(len(steps)):
        shifts[:] = origins[record]
        for step in range(row, row + steps[record]):
            table[step, -1] = _checksum(data, table, step, shifts)
        row += steps[record] + 1


@compiled
def _header(out: Array, at: int, field: int, size: int) -> int:
    out[at] = field << 3 | 2
    for place in range(5):
        out[at + 1 + place] = (size >> 7 * place) & 0x7F | (0x80 if place < 4 else 0)
    return at + 6


@compiled
def assemble(
    addresses: Array,
    kinds: Array,
    carried: Array,
    stepped: Array,
    rows: Array,
    out: Array,
    located: Array,
) -> int:
    """Copies each record's pieces to `out`, each as a Feature, and notes their spans.

    It checks each record while its copy is in the CPU's cache. Returns the first whose checksums
    are wrong, or -1.

    Args:
        addresses: `[record, list]`: where a piece starts.
        kinds: The kind of list of which a piece is some values, or 0 if it is a whole Feature.
        carried: The table for the pieces of kind 0, which come first.
        stepped: The table for the others.
        rows: Each record's first row in `carried`, and its first and last in `stepped`.
    """
    at, split, shifts = 0, carried.shape[1] - 1, np.empty(len(kinds), np.int64)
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
            elif kind:
                at = _header(out, _header(out, at, kind, size + 6), 1, size)
            intrinsics.memcpy(np.int64(out.ctypes.data) + at, addresses[record, column], size)
            shifts[column], at = at - start, at + size
            located[column, record, 1] = at
        if _checksum(out, carried, own, shifts[:split]) != carried[own, -1]:
            return record
        for step in range(first, last):
            if _checksum(out, stepped, step, shifts[split:]) != stepped[step, -1]:
                return record
    return -1
