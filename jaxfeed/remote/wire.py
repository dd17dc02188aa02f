"""Encodes and decodes an answer: a header, then data messages, as `worker.proto` specifies."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from jaxfeed.remote import messages
from jaxfeed.rows import columns, flat, ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Spec
from jaxfeed.storage.compression import zstd

DATA_BYTES = (4 << 20) - 4096  # per message, to stay under gRPC's default limit
MAX_MESSAGE_BYTES = 64 << 20
MAX_ANSWER_BYTES = 16 << 30
_DENSE, _RAGGED, _ROWS = range(3)
_DATA_TAG = b"\x12"  # protobuf's tag for `FetchResponse.data`
_OBJECT_BYTES = 64  # the estimated overhead of one Python object, such as a string


class MalformedError(Exception):
    """An answer does not follow `worker.proto`, or does not match its request."""


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _flatten(column: Column) -> tuple[int, Array, Array]:
    """Returns a column's `Layout` code, its layout array, and its values."""
    if isinstance(column, Ragged):
        return _RAGGED, column.offsets, column.values
    if isinstance(column, np.ndarray):
        return _DENSE, np.empty(0, flat.INT), column
    layout = np.array([size for row in column for size in (row.ndim, *row.shape)], flat.INT)
    return _ROWS, layout, flat.flatten(column) if column else layout


def write(answer: Sequence[Column], compress: bool, **header: Any) -> Iterator[bytes]:
    """Yields serialised `FetchResponse`s. Small arrays share a data message."""
    described, buffers = [], []
    for kind, layout, values in map(_flatten, answer):
        text = b""
        if values.dtype.hasobject:
            text, spans = flat.encode_text(values)
            buffers += [_raw(layout), _raw(np.diff(spans)), memoryview(text)]
        else:
            buffers += [_raw(layout), _raw(values)]
        counts = {"layout_entries": len(layout), "text_bytes": len(text)}
        described.append({"layout": kind, "shape": values.shape, **counts})
    header |= {"columns": described, "compressed": compress}
    yield messages.FetchResponse(header=header).SerializeToString()
    pieces: list[Any] = []
    room = DATA_BYTES
    for buffer in buffers:
        while buffer:
            pieces.append(buffer[:room])
            buffer, room = buffer[room:], room - len(pieces[-1])
            if not room:
                yield _data_message(pieces, compress)
                pieces, room = [], DATA_BYTES
    if pieces:
        yield _data_message(pieces, compress)


def _data_message(pieces: list[Any], compress: bool) -> bytes:
    """Serialises a data message by hand, because protobuf would copy the bytes twice more."""
    pieces = [zstd.compress(b"".join(pieces), 1)] if compress else pieces
    size, head = sum(map(len, pieces)), bytearray(_DATA_TAG)
    while size >= 0x80:  # the length, as a varint
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join([head, bytes([size]), *pieces])


class Reader:
    """Decodes one answer. It checks every size and shape, because the sender is not trusted."""

    def __init__(self, responses: Iterator[bytes]) -> None:
        self._responses, self._unread = responses, memoryview(b"")
        try:
            self.header = messages.FetchResponse.FromString(next(responses, b"")).header
        except DecodeError as error:
            raise MalformedError(f"its header is not a FetchResponse ({error})") from None

    def columns(self, specs: Sequence[Spec], rows: int | None, allocate: Allocate) -> list[Column]:
        """Returns columns that fit `specs`. Each has `rows` rows; if `None`, any equal number."""
        described = self.header.columns
        if len(described) != len(specs):
            raise MalformedError(f"it has {len(described)} columns, not {len(specs)}")
        total = 0
        for entry, spec in zip(described, specs, strict=True):
            if not entry.shape or min(entry.layout_entries, entry.text_bytes, *entry.shape) < 0:
                raise MalformedError("it has a negative size")
            width = _OBJECT_BYTES if spec.is_text else spec.storage.itemsize
            total += math.prod(entry.shape) * width + entry.shape[0] + entry.text_bytes
            total += entry.layout_entries * _OBJECT_BYTES
        if total > MAX_ANSWER_BYTES:
            raise MalformedError(f"its {total} bytes are over the limit of {MAX_ANSWER_BYTES}")
        try:
            decoded = [self._column(*pair, allocate) for pair in zip(described, specs, strict=True)]
        except (ValueError, zstd.ZstdError) as error:
            raise MalformedError(str(error)) from None
        if self._unread or next(self._responses, None) is not None:
            raise MalformedError("it has more bytes than its header lists")
        for column, spec in zip(decoded, specs, strict=True):
            if len(column) != (len(decoded[0]) if rows is None else rows):
                raise MalformedError(f"a column has {len(column)} rows")
            if columns.first_misfit(column, spec) is not None:
                raise MalformedError(f"a column does not fit {spec}")
        return decoded

    def _column(self, entry: Any, spec: Spec, allocate: Allocate) -> Column:
        layout, shape = (
            self._read_into(np.empty(entry.layout_entries, flat.INT)),
            tuple(entry.shape),
        )
        if spec.is_text:
            edges = ragged.offsets_of(self._read_into(np.empty(math.prod(shape), flat.INT)))
            pieces = Ragged(self._read_into(np.empty(entry.text_bytes, np.uint8)), edges)
            values = flat.decode_text((piece.tobytes() for piece in pieces), spec).reshape(shape)
        else:
            values = self._read_into(allocate(shape, spec.storage))
        if entry.layout != _ROWS:
            return Ragged(values, layout) if entry.layout == _RAGGED else values
        sizes, shapes, at = layout.tolist(), [], 0
        while at < len(sizes):
            shapes.append(sizes[at + 1 : (at := at + 1 + max(sizes[at], 0))])
        rows = Ragged(values, ragged.offsets_of([min(math.prod(s), 2**62) for s in shapes]))
        return list(map(np.reshape, rows, shapes))

    def _read_into(self, array: Array) -> Array:
        out = array.reshape(-1).view(np.uint8)
        while len(out):
            if not self._unread:
                self._unread = self._next_data()
            count = min(len(out), len(self._unread))
            out[:count] = np.frombuffer(self._unread[:count], np.uint8)
            out, self._unread = out[count:], self._unread[count:]
        return array

    def _next_data(self) -> memoryview:
        message = next(self._responses, b"")
        # Parse the tag and the varint length by hand, to avoid protobuf's copies.
        start = next((n + 1 for n in range(1, min(len(message), 6)) if message[n] < 0x80), 0)
        size = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(message[1:start]))
        if message[:1] != _DATA_TAG or not start or start + size != len(message):
            raise MalformedError("it has fewer bytes than its header lists")
        data = memoryview(message)[start:]
        if self.header.compressed:
            data = memoryview(zstd.ZstdDecompressor().decompress(data, DATA_BYTES))
        return data
