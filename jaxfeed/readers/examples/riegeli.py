"""Finds the chunks of an ArrayRecord file, so that a store is asked only for those that are read.

The file is a Riegeli file. Its last block holds the offset of a footer, which lists the chunks.
Only that much is parsed here: ArrayRecord's own library checks and decodes the chunks.
"""

import io
import struct
from typing import NamedTuple

import numpy as np

from jaxfeed.errors import DataError, raise_if_out_of_memory
from jaxfeed.readers.damage import is_damage
from jaxfeed.rows import ragged
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits
from jaxfeed.storage.files import File

_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 1 << 16, 24, 40
_POSTSCRIPT = 256  # bytes: more than the last block uses
_CODECS = {ord("b"): "brotli", ord("s"): "snappy", ord("z"): "zstd"}
_OFFSET, _RECORDS = 1, 3  # the numbers of those fields in the footer's messages


class Directory(NamedTuple):
    """Where a file's chunks lie.

    Attributes:
        offsets: Each chunk's first byte, and then the footer's.
        first_rows: Each chunk's first record, and then the number of records.
        tail: The ranges that the library needs to open the file, each as `(start, bytes)`.
    """

    offsets: Array
    first_rows: Array
    tail: list[tuple[int, bytes]]


def read_directory(file: File) -> Directory:
    """Raises `DataError` if the file does not end as an ArrayRecord file does."""
    import pyarrow as pa
    from google.protobuf.message import DecodeError

    last = max(file.size - _BLOCK, 0)
    postscript = file.read(last, last + _POSTSCRIPT)
    try:
        if file.size % _BLOCK:
            raise ValueError(f"its size is no multiple of {_BLOCK}")
        start = _fields(_records(postscript, last)[0], _OFFSET)[0]
        if not 0 < start < last:
            raise ValueError("its footer is out of range")
        footer = file.read(start, last)
        entries = b"".join(_records(footer, start)[1:])  # the first holds the writer's options
        offsets, counts = _fields(entries, _OFFSET), _fields(entries, _RECORDS)
        if len(offsets) != len(counts) or (np.diff([*offsets, start]) <= 0).any():
            raise ValueError("its footer is damaged")
    except (
        ValueError,
        LookupError,
        struct.error,
        DecodeError,
        pa.ArrowException,
        OSError,
    ) as error:
        if isinstance(error, DataError) or (isinstance(error, OSError) and not is_damage(error)):
            raise
        raise_if_out_of_memory(error)
        raise not_array_record(file, str(error)) from None
    tail = [(start, footer.rstrip(b"\0")), (last, postscript)]
    return Directory(np.array([*offsets, start]), ragged.offsets_of(counts), tail)


def not_array_record(file: File, cause: str) -> DataError:
    return DataError(
        f"read_array_record: {file.path!r} is cut short or is not an ArrayRecord file ({cause}). "
        "Write or copy it again."
    )


def _records(data: bytes, start: int) -> list[bytes]:
    """Decodes the simple chunk that `data`, which lies at `start` in the file, begins with."""
    edges = range(-start % _BLOCK, len(data), _BLOCK)  # each block of the file has a header
    pieces = (data[edge + _BLOCK_HEADER : edge + _BLOCK] for edge in edges)
    chunk = data[: edges.start] + b"".join(pieces)
    (size,) = struct.unpack_from("<Q", chunk, 8)
    body = io.BytesIO(chunk[_CHUNK_HEADER : _CHUNK_HEADER + size])
    codec = body.read(1)[0]
    sizes = _unpacked(body.read(_varint(body)), codec)
    values = _unpacked(body.read(), codec)
    records, end = [], len(sizes.getbuffer())
    while sizes.tell() < end:
        records.append(values.read(_varint(sizes)))
    return records


def _unpacked(data: bytes, codec: int) -> io.BytesIO:
    import pyarrow as pa

    source = io.BytesIO(data)
    if not codec:
        return source
    if (size := _varint(source)) > limits.RECORD_BYTES:
        raise ValueError(f"its footer has {size} bytes")
    return io.BytesIO(pa.decompress(source.read(), size, _CODECS[codec], asbytes=True))


def _varint(source: io.BytesIO) -> int:
    value = shift = 0
    while (byte := source.read(1)[0]) >= 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _fields(messages: bytes, number: int) -> list[int]:
    """Returns the values of one field in protocol buffers that lie end to end."""
    from google.protobuf import empty_pb2, unknown_fields

    found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(messages))
    return [field.data for field in found if field.field_number == number]
