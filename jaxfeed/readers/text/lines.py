"""Files of lines, however they were saved; and `read_text`, whose rows they are.

A frame has a third entry: the number of the line that the record starts on.
"""

import codecs
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from jaxfeed.errors import DataError, SpecError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import framing, nested
from jaxfeed.readers.framing import BadRecordError, Frames, Header, PlainBytes, RecordFormat
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import first
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.storage import compression, limits
from jaxfeed.storage.files import File
from jaxfeed.storage.progress import Advance
from jaxfeed.storage.ranges import Fetched


def checked_encoding(encoding: Any) -> str:
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise SpecError(
            f'encoding is {encoding!r}. Name a text encoding, such as "cp1252".'
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


@dataclasses.dataclass(frozen=True)
class Text:
    """The base of the framings of text. A byte-order mark overrides `encoding`."""

    encoding: str

    width: ClassVar[int] = 3

    def converted(self, file: File, advance: Advance) -> Iterable[bytes] | None:
        head = file.read(0, 4096)
        if is_compressed := compression.is_compressed(head):
            head = compression.head(file)
        marked = {"utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}
        encoding = marked.get(json.detect_encoding(head), self.encoding)
        if head.startswith(b"PK\3\4") or (
            head.count(0) * 8 > len(head) and not encoding.startswith(("utf-16", "utf-32"))
        ):
            raise DataError(
                f"{file.path!r} is not text: it starts with {head[:16]!r}. If it is UTF-16 with no "
                'byte-order mark, pass encoding="utf-16-le"; if it is a workbook, export it.'
            )
        if encoding != "utf-8":
            return compression.as_utf8(compression.chunks(file, advance), encoding)
        return compression.chunks(file, advance) if is_compressed else None

    def read_header(self, data: PlainBytes) -> tuple[Header, list[int]]:
        """Framing starts at an offset, on a line, and after a CR or not."""
        return {}, [len(codecs.BOM_UTF8) * (data.read(0, 3) == codecs.BOM_UTF8), 1, 0]


@dataclasses.dataclass(frozen=True)
class Lines(Text):
    """Every line end ends a record."""

    keep_blank: bool

    def key(self) -> Any:
        return ["lines", self.encoding, self.keep_blank]

    def frames(self, data: PlainBytes, header: Header, start: list[int]) -> Iterator[Frames]:
        return find(data, start, keep_blank=self.keep_blank)


def find(
    data: PlainBytes,
    start: list[int],
    cells: tuple[int, int, bool] = (-1, -1, False),
    keep_blank: bool = False,
) -> Iterator[Frames]:
    """Yields the lines from `start` on. Where it was started does not change how they are grouped.

    Args:
        cells: For CSV, the delimiter, the quote, and whether spaces may precede a quote.
    """
    from jaxfeed.readers import scan_kernels as kernels

    (end, line, after_cr), rules = start, np.array([*cells, keep_blank])
    state = np.zeros(kernels.STATE_SIZE, np.int64)
    state[[kernels.START, kernels.LINE, kernels.FIRST_LINE]] = end, line, line
    state[kernels.AFTER_CR], begun, step = after_cr, end, min(data.block_bytes, framing.SCAN_BYTES)
    while len(piece := data.view(end, end - end % step + step)):
        state[kernels.EMPTY_ROWS] = 0
        end, out = end + len(piece), kernels.find_lines(piece, end, state, rules)
        del piece  # the reader may free the block before it asks for the next
        begun, line = int(state[kernels.START]), int(state[kernels.FIRST_LINE])
        if end - (out.item(0) if len(out) else begun) > limits.LINE_BYTES:
            _check_lengths(data, np.append(out, [[begun, end, line]], axis=0))
        resume_at = [begun, line, int(state[kernels.AFTER_CR] and begun == end)]
        yield Frames(out, resume_at, None, int(state[kernels.EMPTY_ROWS]))
    content, at_end = state[kernels.CONTENT], [end, line, 0]
    if data.cut or state[kernels.FIELD] == kernels.QUOTED:
        why = data.cut or "a quote opens in it and never closes"
        yield Frames.damaged(why, begun, at_end, line)
    elif begun < end:
        last = np.array([[begun, end, line]])[: int(keep_blank or content & kernels.TEXT)]
        yield Frames(last, at_end, None, int(content == kernels.DELIMITERS))


def _check_lengths(data: PlainBytes, lines: Array) -> None:
    if (row := first(lines[:, 1] - lines[:, 0] > limits.LINE_BYTES)) is not None:
        raise DataError(
            f"Line {lines[row, 2]} of {data.path!r}, at offset {lines[row, 0]}, is longer "
            f"than the limit of {limits.LINE_BYTES} bytes. Check the file's format, and its quotes."
        )


def decoded(lines: list[bytes]) -> list[str]:
    try:
        return list(map(bytes.decode, lines))
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        why = f'it is not UTF-8, near {near!r}. Pass its true encoding, such as encoding="cp1252"'
        raise BadRecordError(lines.index(error.object), why) from None


@dataclasses.dataclass(frozen=True)
class TextDecoder:
    """Gives each line as a `str`."""

    lines: Lines

    schema = Schema.of(Spec((), str))

    def options(self) -> Any:
        return self.lines.key()

    def decode(self, records: Fetched, headers: Any, request: ReadRequest) -> list[Column]:
        data, edges = records.in_one_array()
        views = map(data.data.__getitem__, map(slice, *edges.T.tolist()))
        try:
            return [nested.objects(map(str, views, itertools.repeat("utf-8")), len(request))]
        except UnicodeDecodeError:
            return [nested.objects(decoded(records.strings()), len(request))]


def text_format(encoding: str, skip_blank: bool) -> RecordFormat:
    lines = Lines(checked_encoding(encoding), not skip_blank)
    return RecordFormat("read_text", lines, lambda samples, headers: TextDecoder(lines))
