"""Columns as a header and chunks of raw bytes. `worker.proto` describes the format."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from jaxfeed.remote import messages
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Spec
from jaxfeed.storage.compression import zstd

CHUNK = (4 << 20) - 4096  # so that a message is within any gRPC client's default limit
MOST_MESSAGE_BYTES = 64 << 20
MOST_ANSWER_BYTES = 16 << 30
_DENSE, _RAGGED, _ROWS = range(3)
_DATA_TAG = b"\x12"
_INT = np.dtype("<i8")
_BYTES_A_STRING = 64  # what a Python object costs, beyond its text


class MalformedError(Exception):
    """An answer breaks the contract."""


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _flat(column: Column) -> tuple[int, Array, Array]:
    """Returns a column's kind of layout, that layout, and its values."""
    if isinstance(column, Ragged):
        return _RAGGED, column.offsets, column.values
    if isinstance(column, np.ndarray):
        return _DENSE, np.empty(0, _INT), column
    layout = np.array([size for row in column for size in (row.ndim, *row.shape)], _INT)
    return _ROWS, layout, np.concatenate([row.reshape(-1) for row in column] or [layout])


def write(found: Sequence[Column], compress: bool, **header: Any) -> Iterator[bytes]:
    """Yields serialised `FetchResponse`s. Small arrays share a chunk."""
    described, buffers = [], []
    for kind, layout, values in map(_flat, found):
        own, text = [_raw(layout)], b""
        if values.dtype.hasobject:
            strings = [
                s.encode(errors="surrogatepass") if isinstance(s, str) else s for s in values.flat
            ]
            text = b"".join(strings)
            own += [_raw(np.array(list(map(len, strings)), _INT)), memoryview(text)]
        else:
            own.append(_raw(values))
        buffers += own
        described.append(
            {
                "layout": kind,
                "layout_entries": len(layout),
                "shape": values.shape,
                "text_bytes": len(text),
            }
        )
    header |= {"columns": described, "compressed": compress}
    yield messages.FetchResponse(header=header).SerializeToString()
    pieces: list[Any] = []
    room = CHUNK
    for left in buffers:
        while left:
            pieces.append(left[:room])
            left, room = left[room:], room - len(pieces[-1])
            if not room:
                yield _data(pieces, compress)
                pieces, room = [], CHUNK
    if pieces:
        yield _data(pieces, compress)


def _data(pieces: list[Any], compress: bool) -> bytes:
    """Frames a chunk by hand, since protobuf would copy it twice more."""
    pieces = [zstd.compress(b"".join(pieces), 1)] if compress else pieces
    size, head = sum(map(len, pieces)), bytearray(_DATA_TAG)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join([head, bytes([size]), *pieces])


class Reader:
    """Reads one answer, believing nothing in it."""

    def __init__(self, responses: Iterator[bytes]) -> None:
        self._responses, self._left = responses, memoryview(b"")
        try:
            self.header = messages.FetchResponse.FromString(next(responses, b"")).header
        except DecodeError as error:
            raise MalformedError(f"its header is not a FetchResponse ({error})") from None

    def columns(self, specs: Sequence[Spec], rows: int | None, allocate: Allocate) -> list[Column]:
        """Returns columns that fit `specs`, all with `rows` rows or, if `None`, with one number."""
        described = self.header.columns
        if len(described) != len(specs):
            raise MalformedError(f"it has {len(described)} columns, not {len(specs)}")
        total = 0
        for entry, spec in zip(described, specs, strict=True):
            if not entry.shape or min(entry.layout_entries, entry.text_bytes, *entry.shape) < 0:
                raise MalformedError("it has a negative size")
            width = _BYTES_A_STRING if spec.is_text else spec.storage.itemsize
            total += math.prod(entry.shape) * width + entry.shape[0] + entry.text_bytes
            total += entry.layout_entries * _BYTES_A_STRING
        if total > MOST_ANSWER_BYTES:
            raise MalformedError(f"its {total} bytes are over the limit of {MOST_ANSWER_BYTES}")
        try:
            found = [self._column(*pair, allocate) for pair in zip(described, specs, strict=True)]
        except (ValueError, zstd.ZstdError) as error:
            raise MalformedError(str(error)) from None
        if self._left or next(self._responses, None) is not None:
            raise MalformedError("it has more bytes than its header lists")
        for column, spec in zip(found, specs, strict=True):
            if len(column) != (len(found[0]) if rows is None else rows):
                raise MalformedError(f"a column has {len(column)} rows")
            if columns.first_misfit(column, spec) is not None:
                raise MalformedError(f"a column does not fit {spec}")
        return found

    def _column(self, entry: Any, spec: Spec, allocate: Allocate) -> Column:
        layout, shape = self._filled(np.empty(entry.layout_entries, _INT)), tuple(entry.shape)
        if spec.is_text:
            edges = ragged.offsets_of(self._filled(np.empty(math.prod(shape), _INT)))
            pieces = Ragged(self._filled(np.empty(entry.text_bytes, np.uint8)), edges)
            strings: Any = (piece.tobytes() for piece in pieces)
            if spec.dtype is str:
                strings = (text.decode(errors="surrogatepass") for text in strings)
            values = np.fromiter(strings, object, len(pieces)).reshape(shape)
        else:
            values = self._filled(allocate(shape, spec.storage))
        if entry.layout != _ROWS:
            return Ragged(values, layout) if entry.layout == _RAGGED else values
        sizes, shapes, at = layout.tolist(), [], 0
        while at < len(sizes):
            shapes.append(sizes[at + 1 : (at := at + 1 + max(sizes[at], 0))])
        rows = Ragged(values, ragged.offsets_of([min(math.prod(s), 2**62) for s in shapes]))
        return list(map(np.reshape, rows, shapes))

    def _filled(self, array: Array) -> Array:
        out = array.reshape(-1).view(np.uint8)
        while len(out):
            if not self._left:
                self._left = self._chunk()
            count = min(len(out), len(self._left))
            out[:count] = np.frombuffer(self._left[:count], np.uint8)
            out, self._left = out[count:], self._left[count:]
        return array

    def _chunk(self) -> memoryview:
        message = next(self._responses, b"")
        start = next((n + 1 for n in range(1, min(len(message), 6)) if message[n] < 0x80), 0)
        size = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(message[1:start]))
        if message[:1] != _DATA_TAG or not start or start + size != len(message):
            raise MalformedError("it has fewer bytes than its header lists")
        data = memoryview(message)[start:]
        if self.header.compressed:
            data = memoryview(zstd.ZstdDecompressor().decompress(data, CHUNK))
        return data
