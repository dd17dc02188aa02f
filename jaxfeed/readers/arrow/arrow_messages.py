"""Finds the record batches of an Arrow IPC file from their headers, without reading their bodies.

pyarrow does not say where a batch lies. Each message is a marker, a size, a FlatBuffer and a body.
"""

import struct
from typing import NamedTuple

from jaxfeed.storage.files import File

_MAGIC, _MARKER = b"ARROW1", b"\xff" * 4
_SCHEMA, _RECORD_BATCH = 1, 3
_PEEK_BYTES = 1 << 12
_MOST_DICTIONARIES = 64  # each is fetched again with every later batch


class Messages(NamedTuple):
    """The ranges of a file's messages.

    Attributes:
        preamble: Those of the schema and the dictionaries. A batch needs the ones before it.
        batches: For each record batch, its first byte, its rows, and the byte after its last.
    """

    preamble: list[tuple[int, int]]
    batches: list[tuple[int, int, int]]


def find_messages(file: File) -> Messages | None:
    """Returns `None` for a file that is compressed whole, damaged, or unusually laid out."""
    is_file = file.read(0, len(_MAGIC)) == _MAGIC
    found, at = Messages([], []), 8 * is_file
    try:
        while (head := file.read(at, at + _PEEK_BYTES)).startswith(_MARKER):
            (size,) = struct.unpack_from("<I", head, 4)
            if not size:  # the end of the stream
                at += 8
                break
            header = head[8:] if size + 8 <= len(head) else file.read(at + 8, at + 8 + size)
            kind, rows, body = _described(header)
            start, at = at, at + 8 + size + body
            if at > file.size or (kind == _SCHEMA) == bool(found.preamble):
                return None
            if kind == _RECORD_BATCH:
                found.batches.append((start, rows, at))
            else:
                found.preamble.append((start, at))
    except struct.error:
        return None
    if is_file:  # a footer follows, and then its size and the magic word
        tail = file.read(file.size - 10, file.size)
        at += tail.endswith(_MAGIC) and int.from_bytes(tail[:4], "little") + len(tail)
    return found if at == file.size and 0 < len(found.preamble) <= _MOST_DICTIONARIES else None


def _described(header: bytes) -> tuple[int, int, int]:
    """Returns a message's kind, its rows if it is a record batch, and the size of its body."""

    def number(form: str, at: int | None) -> int:
        return 0 if at is None else int(struct.unpack_from(form, header, at)[0])

    def field(table: int, place: int) -> int | None:
        """Returns where a table's field lies, or `None` if it has its default of 0."""
        layout, entry = table - number("<i", table), 4 + 2 * place
        offset = number("<H", layout + entry) if entry < number("<H", layout) else 0
        return table + offset if offset else None

    message = number("<I", 0)
    kind, inner, rows = number("<B", field(message, 1)), field(message, 2), 0
    if kind == _RECORD_BATCH and inner is not None:
        rows = number("<Q", field(inner + number("<I", inner), 0))
    return kind, rows, number("<Q", field(message, 3))
