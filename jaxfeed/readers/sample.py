"""Fingerprints of a source's values, which tell apart sources of the same size."""

import contextlib
import hashlib
import json
import zlib
from typing import Any

import numpy as np

from jaxfeed.plan.contracts.column_source import ColumnSource, ReadRequest
from jaxfeed.plan.contracts.operation import UNKNOWN
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context

_BYTES_PER_LEAF = 1 << 16
_BYTES_AT_ONCE = 1 << 20


def fingerprint(source: ColumnSource, rows: int) -> object:
    """Hashes the start of up to `rows` evenly spaced rows, from the first to the last.

    A row that cannot be read must not stop a checkpoint: its error arrives when it is due.
    """
    digest = hashlib.blake2b(digest_size=8)
    last, count = source.length - 1, min(rows, source.length)
    with contextlib.closing(Context()) as context:
        for number in range(count):
            request = ReadRequest(np.array([last * number // max(count - 1, 1)]), context)
            try:
                found = source.read(request)
            except Exception:
                return UNKNOWN
            add_first_row(digest, found)
    return digest.hexdigest()


def add_first_row(digest: hashlib.blake2b, found: list[Column]) -> None:
    for column in found:
        row = columns.arrays(column)[0]
        row = row if (image := getattr(row, "original", None)) is None else np.asarray(image)
        digest.update(_bytes(row)[:_BYTES_PER_LEAF])


def checksum(column: Column) -> int:
    """Covers every value, and where the rows end."""
    total = zlib.crc32(column.offsets.tobytes()) if isinstance(column, Ragged) else 0
    for array in map(np.atleast_1d, columns.buffers([column])):
        total = zlib.crc32(repr(array.shape).encode(), total)
        step = max(_BYTES_AT_ONCE // max(array[:1].nbytes, 1), 1)
        for start in range(0, len(array), step):
            total = zlib.crc32(_bytes(array[start : start + step]), total)
    return total


def _bytes(array: Array) -> bytes:
    if array.dtype.kind in "OT":
        return b"\0".join(map(_text, array.flat))
    return array.tobytes()


def _text(value: Any) -> bytes:
    if not isinstance(value, str | bytes):  # a `repr` could hold an address
        value = json.dumps(value, skipkeys=True, default=lambda inner: type(inner).__name__)
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value
