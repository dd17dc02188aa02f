"""The loops that parse `tf.train.Example` and `SequenceExample`. Import this module at first use.

A span is a pair of places in `data`, with -1 for what is absent. Each loop that checks its input
returns the first item that is malformed, or -1.
"""

import numpy as np

from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array

BYTES, FLOATS, INTEGERS = 1, 2, 3  # the fields of a Feature; 0 is none
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


@compiled
def _varint(data: Array, at: int, stop: int) -> tuple[int, int]:
    """Returns a number and the place after it, which is -1 if the number does not end in time."""
    value = shift = 0
    while at < stop and shift < 70:
        byte = np.int64(data[at])
        value |= int((byte & 0x7F) << shift)
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return value, at
    return 0, -1


@compiled
def _field(data: Array, at: int, stop: int) -> tuple[int, int, int]:
    """Returns a field's tag, which is -1 if it is malformed, and the span of its contents."""
    tag, start = _varint(data, at, stop)
    if start < 0 or tag < 8:
        return -1, 0, 0
    wire, size = tag & 7, -1
    if wire == _DELIMITED:
        size, start = _varint(data, start, stop)
    elif wire == _VARINT:
        size = _varint(data, start, stop)[1] - start
    elif wire == _FIXED32:
        size = 4
    elif wire == _FIXED64:
        size = 8
    if start < 0 or size < 0 or size > stop - start:
        return -1, 0, 0
    return tag, start, start + size


@compiled
def _name_at(data: Array, start: int, stop: int, names: Array, edges: Array) -> int:
    for number in range(len(edges) - 1):
        if edges[number + 1] - edges[number] == stop - start:
            place = 0
            while place < stop - start and data[start + place] == names[edges[number] + place]:
                place += 1
            if place == stop - start:
                return number
    return -1


@compiled
def locate(data: Array, spans: Array, field: int, names: Array, edges: Array, out: Array) -> int:
    """Finds the named entries of the map in `field` of each record. The last of a name counts.

    `out[name, record]` is the span of the entry's value.
    """
    for row in range(len(spans)):
        at = spans[row, 0]
        while at < spans[row, 1]:
            tag, entry, at = _field(data, at, spans[row, 1])
            if tag < 0:
                return row
            while tag == (field << 3 | _DELIMITED) and entry < at:
                kind, part, entry = _field(data, entry, at)
                if kind != (1 << 3 | _DELIMITED):
                    if kind < 0:
                        return row
                    continue
                key = key_stop = value = value_stop = 0
                while part < entry:
                    kind, start, part = _field(data, part, entry)
                    if kind < 0:
                        return row
                    if kind == (1 << 3 | _DELIMITED):
                        key, key_stop = start, part
                    elif kind == (2 << 3 | _DELIMITED):
                        value, value_stop = start, part
                number = _name_at(data, key, key_stop, names, edges)
                if number >= 0:
                    out[number, row, 0], out[number, row, 1] = value, value_stop
    return -1


@compiled
def members(data: Array, spans: Array, counts: Array, out: Array) -> int:
    """Counts the entries of field 1 in each span, and lists their spans if `out` has room."""
    total = 0
    for row in range(len(spans)):
        at, counts[row] = spans[row, 0], 0
        while at < spans[row, 1]:
            tag, start, at = _field(data, at, spans[row, 1])
            if tag < 0:
                return row
            if tag == (1 << 3 | _DELIMITED):
                if total < len(out):
                    out[total, 0], out[total, 1] = start, at
                counts[row] += 1
                total += 1
    return -1


@compiled
def open_features(data: Array, spans: Array, kinds: Array, lists: Array) -> int:
    """Finds which kind of list each Feature holds, and that list's span."""
    for row in range(len(spans)):
        at, kinds[row], lists[row, 0], lists[row, 1] = spans[row, 0], 0, 0, 0
        while at < spans[row, 1]:
            tag, start, at = _field(data, at, spans[row, 1])
            if tag < 0:
                return row
            if tag & 7 == _DELIMITED and tag >> 3 <= INTEGERS:
                kinds[row], lists[row, 0], lists[row, 1] = tag >> 3, start, at
    return -1


@compiled
def count_numbers(data: Array, lists: Array, kind: int, counts: Array) -> int:
    """Counts the floats or integers in each list, whether packed or not."""
    single = _FIXED32 if kind == FLOATS else _VARINT
    for row in range(len(lists)):
        at, count = lists[row, 0], 0
        while at < lists[row, 1]:
            tag, start, at = _field(data, at, lists[row, 1])
            if tag < 0 or (tag >> 3 == 1 and tag & 7 != single and tag & 7 != _DELIMITED):
                return row
            if tag >> 3 != 1 or start == at:
                continue
            if kind == FLOATS:
                if (at - start) % 4:
                    return row
                count += (at - start) // 4
            else:
                if data[at - 1] >= 0x80:
                    return row
                run, unfinished = data[start:at], np.int64(0)
                for place in range(len(run)):
                    unfinished += np.int64(run[place]) >> 7
                count += len(run) - int(unfinished)
        counts[row] = count
    return -1


@compiled
def copy_floats(data: Array, lists: Array, out: Array) -> None:
    """Copies, as bytes, the floats that `count_numbers` has counted."""
    total = 0
    for row in range(len(lists)):
        at = lists[row, 0]
        while at < lists[row, 1]:
            tag, start, at = _field(data, at, lists[row, 1])
            if tag >> 3 == 1:
                run, target = data[start:at], out[total : total + at - start]
                for place in range(len(run)):
                    target[place] = run[place]
                total += len(run)


@compiled
def decode_integers(data: Array, lists: Array, out: Array) -> int:
    """Decodes the integers that `count_numbers` has counted. Their sizes decide no branch."""
    total = np.uint64(0)
    for row in range(len(lists)):
        at = lists[row, 0]
        while at < lists[row, 1]:
            tag, start, at = _field(data, at, lists[row, 1])
            if tag >> 3 != 1:
                continue
            run, value, shift, longest = data[start:at], np.int64(0), np.int64(0), np.int64(0)
            for place in range(len(run)):
                byte = np.int64(run[place])
                value |= (byte & 0x7F) << (shift & 63)
                out[total] = value
                goes_on = -(byte >> 7)
                total += np.uint64(1 + goes_on)
                value &= goes_on
                shift = (shift + 7) & goes_on
                longest = max(longest, shift)
            if longest > 63:
                return row
    return -1
