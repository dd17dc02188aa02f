"""Files of lines, however they were saved; and `read_text`, whose rows they are.

A row of their index has a third entry: the number of the line that the record starts on.
"""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfeed.context import Context
from jaxfeed.errors import DataError, SpecError
from jaxfeed.formats import indexed, nested
from jaxfeed.formats.base import BadRecordError
from jaxfeed.formats.indexed import IndexedNode, Part, Scan
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import first
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.storage import compression, limits
from jaxfeed.storage.files import File
from jaxfeed.storage.records import Records

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_PIECE = 1 << 18
# Types come from so many first records, of so many files. Both decide a row's spec.
_SAMPLE_ROWS, _SAMPLE_FILES, _SAMPLE_BYTES = 1000, 8, 1 << 23


def checked_encoding(encoding: Any) -> str:
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise SpecError(
            f'encoding is {encoding!r}. Name a text encoding, such as "cp1252".'
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def prepare(scan: Scan, encoding: str) -> int:
    """Makes the data plain UTF-8, and returns where its text starts. A byte-order mark wins."""
    head = scan.file.read(0, 4096)
    if packed := compression.is_compressed(head):
        head = compression.head(scan.file)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), encoding)
    if head.startswith(b"PK\3\4") or (
        head.count(0) * 8 > len(head) and not encoding.startswith(("utf-16", "utf-32"))
    ):
        raise DataError(
            f"{scan.file.path!r} is not text: it starts with {head[:16]!r}. If it is UTF-16 with "
            'no byte-order mark, pass encoding="utf-16-le"; if it is a workbook, export it.'
        )
    if packed or encoding != "utf-8":
        chunks = compression.chunks(scan.file, scan.advance)
        scan.unpack(chunks if encoding == "utf-8" else compression.as_utf8(chunks, encoding))
    scan.notes["width"] = 3
    return len(codecs.BOM_UTF8) * (scan.data.read(0, 3) == codecs.BOM_UTF8)


def find(
    scan: Scan,
    start: int,
    line: int = 1,
    cells: tuple[int, int, bool] = (-1, -1, False),
    blank: bool = False,
) -> None:
    """Indexes the lines from `start` on, the `blank` ones too if asked.

    Args:
        cells: For CSV, the delimiter, the quote, and whether spaces may precede a quote.
    """
    from jaxfeed.formats import scan_kernels as kernels

    state, size = np.zeros(kernels.STATE_SIZE, np.int64), scan.data.size
    state[[kernels.START, kernels.LINE, kernels.FIRST_LINE]] = start, line, line
    out, rules = np.empty((min(size, _PIECE), 3), np.int64), np.array([*cells, blank])
    for base in range(start, size, indexed.SCAN_BYTES):
        chunk = scan.read(base)
        for at in range(0, len(chunk), _PIECE):
            piece = chunk[at : at + _PIECE]
            found = out[: kernels.find_lines(piece, base + at, state, rules, out)]
            _check_length(scan, found)
            scan.add(found)
        last = [state[kernels.START], base + len(chunk), state[kernels.FIRST_LINE]]
        _check_length(scan, np.array([last]))
    start, line = int(state[kernels.START]), int(state[kernels.FIRST_LINE])
    scan.notes["empty_rows"] = int(
        state[kernels.EMPTY_ROWS] + (state[kernels.CONTENT] == kernels.DELIMITERS)
    )
    if scan.cut:
        scan.add_damage(start, scan.cut, line)
    elif state[kernels.FIELD] == kernels.QUOTED:
        scan.add_damage(start, "a quote opens in it and never closes", line)
    elif start < size and (blank or state[kernels.CONTENT] & kernels.TEXT):
        scan.add([start, size, line])


def _check_length(scan: Scan, lines: Array) -> None:
    if (row := first(lines[:, 1] - lines[:, 0] > limits.LINE_BYTES)) is not None:
        raise DataError(
            f"Line {lines[row, 2]} of {scan.file.path!r}, at offset {lines[row, 0]}, is longer "
            f"than the limit of {limits.LINE_BYTES} bytes. Check the file's format, and its quotes."
        )


def decoded(lines: list[bytes]) -> list[str]:
    try:
        return list(map(bytes.decode, lines))
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        why = f'it is not UTF-8, near {near!r}. Pass its true encoding, such as encoding="cp1252"'
        raise BadRecordError(lines.index(error.object), why) from None


def samples(parts: Sequence[Part]) -> Iterator[tuple[Part, list[bytes]]]:
    """Yields the first records of a few files, spread from the first to the last."""
    filled = [part for part in parts if part.count]
    chosen = {(len(filled) - 1) * n // (_SAMPLE_FILES - 1) for n in range(_SAMPLE_FILES)}
    for part in map(filled.__getitem__, sorted(chosen) if filled else ()):
        with contextlib.closing(Context()) as context:
            ends = part.table(context)[:_SAMPLE_ROWS, 1]
            count = max(int(ends.searchsorted(_SAMPLE_BYTES)), 1)
            yield part, Records([part]).fetch(Request.of(range(count), context)).strings()


class Lines(IndexedNode):
    def position(self, file: int, row: int, context: Context) -> str:
        line = self.parts[file].table(Context())[row, 2]
        return f"line {line}, {super().position(file, row, context)}"


@dataclasses.dataclass(frozen=True, eq=False)
class Text(Lines):
    name = "read_text"
    how_saved: Any

    @classmethod
    def of(cls, files: list[File], encoding: str, blank: bool) -> Text:
        return cls(plain_parts(files, cls.name, encoding, blank), ["lines", encoding, blank])

    def find_schema(self) -> Schema:
        return Schema.of(Spec((), str))

    def options(self) -> Any:
        return self.how_saved

    def parse(self, request: Request) -> list[Column]:
        return [nested.objects(decoded(self.fetch(request).strings()), len(request))]


def plain_parts(files: list[File], reader: str, encoding: str, blank: bool) -> tuple[Part, ...]:
    """Indexes files in which every line end counts, with the `blank` lines too if asked."""

    def scanner(scan: Scan) -> None:
        find(scan, prepare(scan, encoding), blank=blank)

    return indexed.parts(files, reader, ["lines", encoding, blank], scanner)
