"""The loops that find lines and TFRecord records. Import this module at first use."""

import numpy as np

from jaxfeed.readers.text import byte_search
from jaxfeed.readers.text.byte_search import WIDTH
from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array

# What `find_lines` carries from one chunk to the next.
START, LINE, FIRST_LINE, FIELD, CONTENT, AFTER_CR, EMPTY_ROWS, STATE_SIZE = range(8)
AT_START, BARE, QUOTED, AFTER_QUOTE = range(4)  # the values of FIELD
TEXT, DELIMITERS = 1, 2  # the bits of CONTENT

_CR, _LF, _SPACE, _TAB = b"\r\n \t"


@compiled
def find_lines(chunk: Array, base: int, state: Array, rules: Array) -> Array:
    """Returns the start, stop and number of each line that ends in `chunk`.

    A line end within a quoted field does not count, by the rules of Python's `csv`. A line is blank
    if it has only spaces, tabs and delimiters; `state` counts those that have delimiters.

    Args:
        rules: The delimiter and the quote, or -1; whether spaces may precede a quote; and whether
            to keep blank lines.
    """
    delimiter, quote, spaced, keep_blank = rules[0], rules[1], rules[2] != 0, rules[3] != 0
    start, line, first_line, field = state[START], state[LINE], state[FIRST_LINE], state[FIELD]
    content, after_cr, count = state[CONTENT], state[AFTER_CR] != 0, 0
    place, wanted, out = 0, quote if quote >= 0 else _LF, np.empty((1024, 3), np.int64)
    while place < len(chunk):
        if content & TEXT and not spaced:
            # Of the bytes before the next quote or line end, only the last can matter.
            ahead, passed = place, WIDTH
            while passed == WIDTH and ahead + WIDTH <= len(chunk):
                passed = byte_search.first_of(chunk, ahead, _LF, _CR, wanted, 1)
                ahead += passed
            place = max(ahead - 1, place)
        byte = np.int64(chunk[place])
        if (byte == _LF) | (byte == _CR):
            is_new = byte == _CR or not after_cr
            line += is_new
            if field != QUOTED:
                if is_new and (content & TEXT or keep_blank):
                    if count == len(out):
                        out = np.concatenate((out, out))
                    out[count, 0], out[count, 1], out[count, 2] = start, base + place, first_line
                    count += 1
                state[EMPTY_ROWS] += content == DELIMITERS
                start, first_line, field, content = base + place + 1, line, AT_START, 0
        elif field == QUOTED:
            field = AFTER_QUOTE if byte == quote else QUOTED
        elif byte == delimiter:
            field, content = AT_START, content | DELIMITERS
        elif byte == quote and field != BARE:
            field, content = QUOTED, content | TEXT
        else:
            field = AT_START if spaced and byte == _SPACE and field == AT_START else BARE
            content |= TEXT * (byte != _SPACE and byte != _TAB)
        after_cr, place = byte == _CR, place + 1
    state[START], state[LINE], state[FIRST_LINE], state[FIELD] = start, line, first_line, field
    state[CONTENT], state[AFTER_CR] = content, after_cr
    return out[:count]


def _crc_tables() -> Array:
    """Table `k` gives the CRC32C of a byte that is followed by `k` zero bytes."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    tables = [table]
    while len(tables) < 8:
        tables.append((tables[-1] >> 8) ^ table[tables[-1] & 0xFF])
    return np.stack(tables)


_TABLES = _crc_tables()


@compiled
def _word(data: Array, at: int) -> int:
    word = np.int64(0)  # Numba's `int` would leave a byte unsigned
    for place in range(4):
        word |= np.int64(data[at + place]) << 8 * place
    return int(word)


@compiled
def masked_crc(data: Array) -> int:
    """Returns the CRC32C of `data`, rotated and offset as TFRecord stores it."""
    crc, t = np.uint32(0xFFFFFFFF), _TABLES
    for step in range(len(data) // 8):
        b = data[step * 8 : step * 8 + 8]
        crc = np.uint32(
            (t[3, b[4]] ^ t[2, b[5]] ^ t[1, b[6]] ^ t[0, b[7]])
            ^ (t[7, np.uint8(crc ^ b[0])] ^ t[6, np.uint8(crc >> 8 ^ b[1])])
            ^ (t[5, np.uint8(crc >> 16 ^ b[2])] ^ t[4, np.uint8(crc >> 24 ^ b[3])])
        )
    for byte in data[len(data) // 8 * 8 :]:
        crc = np.uint32(crc >> 8 ^ t[0, np.uint8(crc ^ byte)])
    plain = np.int64(crc) ^ 0xFFFFFFFF
    return int(((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@compiled
def record_length(chunk: Array, at: int) -> int:
    """Returns the length in the 12-byte header at `at`, or -1 if its CRC is wrong."""
    if chunk[at + 7] >= 0x40 or masked_crc(chunk[at : at + 8]) != _word(chunk, at + 8):
        return -1
    return _word(chunk, at) | _word(chunk, at + 4) << 32


@compiled
def find_records(chunk: Array, longest: int, out: Array) -> tuple[int, int]:
    """Follows the headers for as long as they are sound and their records end within `chunk`.

    Returns how many spans, framing included, it has written, and where it has stopped.
    """
    count = at = 0
    while at + 12 <= len(chunk):
        length = record_length(chunk, at)
        if length < 0 or length > longest or at + length + 16 > len(chunk):
            break
        out[count, 0], out[count, 1] = at, at + length + 16
        count, at = count + 1, at + length + 16
    return count, at


@compiled
def find_header(chunk: Array, at: int) -> int:
    """Returns the first place from `at` on that holds a sound header, or -1."""
    for place in range(at, len(chunk) - 11):
        if _word(chunk, place + 4) == 0 and record_length(chunk, place) >= 0:
            return place
    return -1


@compiled
def first_corrupt(data: Array, offsets: Array) -> int:
    """Returns the first of some framed records whose header or contents fail their CRC, or -1."""
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        if stop - start < 16 or record_length(data, start) != stop - start - 16:
            return row
        if masked_crc(data[start + 12 : stop - 4]) != _word(data, stop - 4):
            return row
    return -1
