"""The loops that cut steps out of a `tf.train.Example`. Import this module at first use."""

import numpy as np

from jaxfeed.formats.example_kernels import BYTES, FLOATS, _field
from jaxfeed.formats.scan_kernels import masked_crc
from jaxfeed.rows import intrinsics
from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array

HEADER_BYTES = 12  # the most that `assemble` puts before a piece
_ONE_STRING = 1 << 3 | 2  # the tag of a string in a list, or of all its numbers when packed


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
def checksums(data: Array, cuts: Array, steps: Array, out: Array) -> None:
    """Sums each step's bytes over all lists. `cuts` and `out` have `steps + 1` rows a record."""
    row = 0
    for count in steps:
        for step in range(row, row + count):
            total = np.int64(0)
            for column in range(cuts.shape[1]):
                crc = masked_crc(data[cuts[step, column] : cuts[step + 1, column]])
                total = (total * 31 + crc) & 0xFFFFFFFF
            out[step] = total
        out[row + count] = 0
        row += count + 1


@compiled
def _header(out: Array, at: int, field: int, size: int) -> int:
    out[at] = field << 3 | 2
    for place in range(5):
        out[at + 1 + place] = (size >> 7 * place) & 0x7F | (0x80 if place < 4 else 0)
    return at + 6


@compiled
def assemble(addresses: Array, sizes: Array, kinds: Array, out: Array, located: Array) -> None:
    """Copies `[record, list]` pieces to `out`, each as a Feature, and notes their spans.

    A piece is some values of a list of that kind or, if the kind is 0, a whole Feature.
    """
    at = 0
    for record in range(len(sizes)):
        for column in range(len(kinds)):
            size, kind = sizes[record, column], kinds[column]
            located[column, record, 0] = at
            if kind == BYTES:
                at = _header(out, at, kind, size)
            elif kind:
                at = _header(out, _header(out, at, kind, size + 6), 1, size)
            intrinsics.memcpy(np.int64(out.ctypes.data) + at, addresses[record, column], size)
            at += size
            located[column, record, 1] = at
