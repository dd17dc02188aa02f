"""The loops that take regular CSV and JSON records apart. Import this module at first use.

Each accepts only what Python's own parsers read in the same way, and gives up on anything else. No
loop reads outside a record: the bytes between records may not be mapped. Numba fails to type `:=`
in a loop.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from jaxfeed.readers.text import byte_search
from jaxfeed.readers.text.byte_search import WIDTH
from jaxfeed.rows.compiler import numba
from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array

F = TypeVar("F", bound=Callable[..., Any])

CONVERTED, LONG, OTHER = range(3)  # what `read_numbers` makes of a cell
ABSENT, NULL, TRUE, FALSE, NUMBER, STRING = range(6)  # the kinds of JSON value

_CR, _LF, _SPACE, _TAB, _QUOTE, _BACKSLASH, _COMMA, _COLON = b'\r\n \t"\\,:'
_OPEN_LIST, _OPEN_OBJECT, _CLOSE_OBJECT, _MINUS, _PLUS, _POINT, _ZERO, _E, _U = b"[{}-+.0eu"
_POWERS = np.array([float(10**n) for n in range(23)])  # those that a float holds exactly
_NULL, _TRUE, _FALSE = (int.from_bytes(word) for word in (b"null", b"true", b"false"))
_DEEPEST, _LONGEST_NUMBER = 16, 64
_ESCAPED, _HEX = np.zeros(256, np.uint8), np.full(256, -1 << 20, np.int64)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def _helper(function: F) -> F:
    """Compiles a function that only kernels call. It need not count references to arrays."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # it compiles sooner
    jit: Any = numba.njit
    return cast(F, jit(function, _nrt=False, forceinline=True, **unwrapped))


@_helper
def _byte(data: Array, at: int, stop: int) -> int:
    """Returns -1 at the end of the record."""
    return np.int64(data[np.uint64(at)]) if at < stop else -1  # type: ignore[return-value]


@_helper
def _after_character(data: Array, at: int, stop: int) -> int:
    """Passes over a character of several bytes. Returns -1 if it is not UTF-8."""
    lead, second = _byte(data, at, stop), _byte(data, at + 1, stop)
    low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    if not (0xC2 <= lead <= 0xF4 and low <= second <= high):
        return -1
    end = at + 2 + (lead >= 0xE0) + (lead >= 0xF0)
    for place in range(at + 2, end):
        if _byte(data, place, stop) & 0xC0 != 0x80:
            return -1
    return end


@_helper
def _is_equal(data: Array, start: int, stop: int, name: Array, first: int, last: int) -> bool:
    if stop - start != last - first:
        return False
    while start < stop and data[start] == name[first]:
        start, first = start + 1, first + 1
    return start == stop


@_helper
def _after_digits(data: Array, at: int, stop: int, value: int) -> tuple[int, int]:
    """Returns where some digits end, and `value` with them appended. It wraps past 18 digits."""
    while _ZERO <= _byte(data, at, stop) <= _ZERO + 9:
        at, value = at + 1, value * 10 + (_byte(data, at, stop) - _ZERO)
    return at, value


@compiled
def read_numbers(data: Array, spans: Array, decimal: int, integers: Array, marks: Array) -> int:
    """Converts plainly written numbers, and returns how many spans are not `CONVERTED`.

    Args:
        decimal: The decimal mark, or 0 for a column of integers.
        integers: Takes the values, which are float64 if there is a decimal mark.
        marks: Takes `LONG` for a float that needs more than one rounding, and `OTHER` for the rest.
    """
    floats, left = integers.view(np.float64), 0
    for row in range(len(spans)):
        first, stop, mark = spans[row, 0], spans[row, 1], OTHER
        is_negative = _byte(data, first, stop) == _MINUS
        first += is_negative
        at, value = _after_digits(data, first, stop, 0)
        digits, sign, integers[row] = at - first, 1 - 2 * is_negative, 0
        if not 1 <= digits <= 18 or (digits > 1 and data[first] == _ZERO):
            pass
        elif at == stop:
            if not decimal:
                integers[row], mark = sign * value, CONVERTED
            elif digits <= 15:
                floats[row], mark = sign * value, CONVERTED
        elif decimal:
            exponent, is_plain = 0, True
            if _byte(data, at, stop) == decimal:
                end, value = _after_digits(data, at + 1, stop, value)
                digits, exponent, is_plain, at = end - first - 1, at + 1 - end, end > at + 1, end
            if _byte(data, at, stop) | 0x20 == _E:
                after = _byte(data, at + 1, stop)
                start = at + 1 + ((after == _MINUS) | (after == _PLUS))
                at, power = _after_digits(data, start, stop, 0)
                exponent += -power if after == _MINUS else power
                is_plain &= 1 <= at - start <= 2
            if is_plain and at == stop and digits <= _LONGEST_NUMBER:
                mark = LONG
                if digits <= 18 and value <= 1 << 53 and -22 <= exponent <= 22:
                    scale, mark = _POWERS[abs(exponent)], CONVERTED
                    floats[row] = sign * (value / scale if exponent < 0 else value * scale)
        marks[row] = mark
        left += mark != CONVERTED
    return left


@compiled
def copy_cells(data: Array, spans: Array, out: Array, offsets: Array) -> None:
    """Copies spans end to end. A third entry that is not 0 says that quotes in one are doubled."""
    place = offsets[0] = 0
    for row in range(len(spans)):
        at, stop = spans[row, 0], spans[row, 1]
        if spans[row, 2]:
            while at < stop:
                out[place] = data[at]
                at, place = at + 1 + (data[at] == _QUOTE), place + 1
        else:
            for step in range(np.uint64(stop - at)):
                out[np.uint64(place) + step] = data[np.uint64(at) + step]
            place += stop - at
        offsets[row + 1] = place


@_helper
def _end_of_cell(data: Array, at: int, stop: int, mark: int) -> int:
    """Returns the place of the next `mark`, or `stop`, or -1 if the text before is irregular."""
    while at < stop:
        if at + WIDTH <= stop:
            passed = byte_search.first_of(data, at, mark, _CR, 0x80, 0x80)
            at += passed
            if passed == WIDTH:
                continue
        byte = _byte(data, at, stop)
        if byte == mark:
            break
        at = at + 1 if byte < 0x80 else _after_character(data, at, stop)
        if at < 0 or byte == _CR:
            return -1
    return at


@compiled
def find_cells(data: Array, records: Array, rules: Array, slots: Array, spans: Array) -> bool:
    """Writes `spans[slots[column], row]` for `copy_cells`. Returns whether all are regular.

    Args:
        rules: The delimiter; the quote, or 0; and then the name of the last column. A record that
            ends with that may repeat the header, and so is irregular.
        slots: For each column, its place in `spans`, or -1 if it is not wanted.
    """
    delimiter, quote = rules[0] + 0, rules[1] + 0 if rules[1] else -2  # as int64
    for row in range(len(records)):
        at, stop, start, end = records[row, 0], records[row, 1], 0, 0
        for slot in slots:
            if at > stop:
                return False
            has_quotes = False
            if _byte(data, at, stop) == quote:
                start, end = at + 1, _end_of_cell(data, at + 1, stop, quote)
                while end >= 0 and _byte(data, end + 1, stop) == quote:
                    end, has_quotes = _end_of_cell(data, end + 2, stop, quote), True
                if end == stop or (0 <= end < stop - 1 and data[end + 1] != delimiter):
                    return False
                at = end + 2
            else:
                start, end = at, _end_of_cell(data, at, stop, delimiter)
                at = end + 1
            if end < 0:
                return False
            if slot >= 0:
                spans[slot, row, 0], spans[slot, row, 1] = start, end
                spans[slot, row, 2] = has_quotes
        while start < end and data[start] == _SPACE:
            start += 1
        while start < end and data[end - 1] == _SPACE:
            end -= 1
        if at <= stop or _is_equal(data, start, end, rules, 2, len(rules)):
            return False
    return True


@_helper
def _after_space(data: Array, at: int, stop: int) -> int:
    while _byte(data, at, stop) in (_SPACE, _TAB, _CR, _LF):
        at += 1
    return at


@_helper
def _code_unit(data: Array, at: int, stop: int) -> int:
    """Returns what the escape of six bytes at `at` stands for, or less than 0 if there is none."""
    if at + 6 > stop or data[at] != _BACKSLASH or data[at + 1] != _U:
        return -1
    code = 0
    for place in range(at + 2, at + 6):
        code = code * 16 + _HEX[data[place]]
    return code


@_helper
def _after_string(data: Array, at: int, stop: int) -> int:
    """Checks a string, from after its opening quote. Returns the place after it, or -1."""
    while 0 <= at < stop:
        if at + WIDTH <= stop:
            passed = byte_search.first_of(data, at, _QUOTE, _BACKSLASH, 0x80, 0xA0)
            at += passed
            if passed == WIDTH:
                continue
        byte = _byte(data, at, stop)
        if byte == _QUOTE:
            return at + 1
        if byte != _BACKSLASH:
            at = at + 1 if _SPACE <= byte < 0x80 else _after_character(data, at, stop)
        elif _ESCAPED[_byte(data, at + 1, stop)]:
            at += 2
        else:
            at = at + 6 if _code_unit(data, at, stop) >= 0 else -1
    return -1


@_helper
def _copy_string(data: Array, at: int, stop: int, out: Array, place: int) -> tuple[int, int]:
    """Like `_after_string`, but copies it unescaped, and does not check that it is UTF-8.

    It also returns where the copy ends. `out` needs room for all the rest of the record.
    """
    while at < stop:
        if at + WIDTH <= stop:
            byte_search.copy(data, at, out, place)
            passed = byte_search.first_of(data, at, _QUOTE, _BACKSLASH, 0, _SPACE)
            if passed == WIDTH:
                at, place = at + WIDTH, place + WIDTH
                continue
            at, place = at + passed, place + passed
        byte = _byte(data, at, stop)
        if byte == _QUOTE:
            return at + 1, place
        if byte < _SPACE:
            break
        if byte != _BACKSLASH:
            out[place], at, place = byte, at + 1, place + 1
        elif _ESCAPED[_byte(data, at + 1, stop)]:
            out[place], at, place = _ESCAPED[data[at + 1]], at + 2, place + 1
        else:
            code, at = _code_unit(data, at, stop), at + 6
            if code >> 10 == 0x36 and _code_unit(data, at, stop) >> 10 == 0x37:
                low = _code_unit(data, at, stop)
                code, at = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF), at + 6
            if code < 0 or 0xD800 <= code < 0xE000:
                break
            more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            out[place] = code >> 6 * more | (0xFF80 >> more & 0xFF if more else 0)
            for step in range(1, more + 1):
                out[place + step] = 0x80 | code >> 6 * (more - step) & 0x3F
            place += more + 1
    return -1, place


@_helper
def _after_scalar(data: Array, at: int, stop: int) -> tuple[int, int]:
    """Checks a number or a word. Returns the place after it, or -1, and its kind."""
    first = at + (_byte(data, at, stop) == _MINUS)
    end = _after_digits(data, first, stop, 0)[0]
    if end == first:
        word = 0
        for size in range(1, 6):
            word = word << 8 | _byte(data, at + size - 1, stop)
            if word in (_NULL, _TRUE, _FALSE):
                is_whole = size == 4 + (word == _FALSE)
                kind = NULL if word == _NULL else TRUE if word == _TRUE else FALSE
                return at + size if is_whole else -1, kind
        return -1, ABSENT
    is_sound = data[first] != _ZERO or end == first + 1
    if _byte(data, end, stop) == _POINT:
        first, end = end + 1, _after_digits(data, end + 1, stop, 0)[0]
        is_sound &= end > first
    if _byte(data, end, stop) | 0x20 == _E:
        first = end + 1 + (_byte(data, end + 1, stop) in (_MINUS, _PLUS))
        end = _after_digits(data, first, stop, 0)[0]
        is_sound &= end > first
    return end if is_sound and end - at <= _LONGEST_NUMBER else -1, NUMBER


@_helper
def _after_colon(data: Array, at: int, stop: int) -> int:
    if at < 0:
        return -1
    at = _after_space(data, at, stop)
    return _after_space(data, at + 1, stop) if _byte(data, at, stop) == _COLON else -1


@_helper
def _after_value(data: Array, at: int, stop: int) -> int:
    """Checks a value of any kind. Returns the place after it, or -1."""
    depth = objects = 0  # `objects` has a bit for each open bracket, with the innermost lowest
    while True:
        if objects & 1:
            is_key = _byte(data, at, stop) == _QUOTE
            at = _after_colon(data, _after_string(data, at + 1, stop) if is_key else -1, stop)
        if at < 0 or depth > _DEEPEST:
            return -1
        byte = _byte(data, at, stop)
        if byte in (_OPEN_LIST, _OPEN_OBJECT):
            depth, objects = depth + 1, objects << 1 | (byte == _OPEN_OBJECT)
            at = _after_space(data, at + 1, stop)
            if _byte(data, at, stop) != byte + 2:  # "]" and "}" are two codes after their openers
                continue
        elif byte == _QUOTE:
            at = _after_string(data, at + 1, stop)
        else:
            at = _after_scalar(data, at, stop)[0]
        while depth and at >= 0:
            at = _after_space(data, at, stop)
            byte = _byte(data, at, stop)
            if byte == _COMMA:
                at = _after_space(data, at + 1, stop)
                break
            at = at + 1 if byte == (_OPEN_OBJECT if objects & 1 else _OPEN_LIST) + 2 else -1
            depth, objects = depth - 1, objects >> 1
        if not depth or at < 0:
            return at


@compiled
def find_values(
    data: Array,
    records: Array,
    keys: tuple[Array, Array, bool],
    spans: Array,
    text: Array,
    offsets: Array,
) -> int:
    """Finds the scalars under some keys of objects. Returns the number of strings, or -1.

    Args:
        keys: The keys end to end, their offsets, and whether a record may have others.
        spans: Zeros. `spans[key, row]` takes a value's start, stop and kind. The start of a string
            is its number.
        text: Takes the strings end to end, and `offsets` where they start. It is as long as the
            records together.
    """
    names, edges, allows_others = keys
    count, strings, place = len(edges) - 1, 0, 0
    follower = np.zeros(count + 1, np.int64)  # the key that last came after each
    offsets[0] = 0
    for row in range(len(records)):
        stop, last = records[row, 1], count
        at = _after_space(data, records[row, 0], stop)
        mark = _COMMA if _byte(data, at, stop) == _OPEN_OBJECT else 0
        while mark == _COMMA:
            start = _after_space(data, at + 1, stop)
            if _byte(data, start, stop) != _QUOTE:
                return -1
            at, end = _copy_string(data, start + 1, stop, text, place)
            at = _after_colon(data, at, stop)
            if at < 0:
                return -1
            key, tried = follower[last], 0
            while tried < count and not _is_equal(
                text, place, end, names, edges[key], edges[key + 1]
            ):
                key, tried = (key + 1) % count, tried + 1
            if tried == count:
                is_sound = allows_others and _after_string(data, start + 1, stop) >= 0
                at = _after_value(data, at, stop) if is_sound else -1
            elif spans[key, row, 2] != ABSENT:
                return -1
            else:
                follower[last], last, start = key, key, at
                if _byte(data, at, stop) == _QUOTE:
                    at, place = _copy_string(data, at + 1, stop, text, place)
                    start, kind, strings = strings, STRING, strings + 1
                    offsets[strings] = place
                else:
                    at, kind = _after_scalar(data, at, stop)
                spans[key, row, 0], spans[key, row, 1], spans[key, row, 2] = start, at, kind
            if at < 0:
                return -1
            at = _after_space(data, at, stop)
            mark = _byte(data, at, stop)
        if mark != _CLOSE_OBJECT or _after_space(data, at + 1, stop) != stop:
            return -1
    return strings
