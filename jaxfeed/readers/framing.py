"""The two halves of a format of records: framing finds the records, and decoding makes columns.

Neither knows how the file is accessed. `readers/indexed.py` stores the frames in an index and reads
records in any order. `readers/scanned.py` decodes each run of frames as soon as it is found.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np

from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.storage.files import File
from jaxfeed.storage.progress import Advance
from jaxfeed.storage.ranges import Fetched

T = TypeVar("T")

SCAN_BYTES = 1 << 22  # how much of a file is framed at a time
# Types are inferred from this many first records, of this many files. They decide a row's spec.
SAMPLE_ROWS, SAMPLE_FILES, SAMPLE_BYTES = 1000, 8, 1 << 23
_LATER_SAMPLE = 50_000, 1 << 24  # records and bytes

Header: TypeAlias = dict[str, Any]  # what decoding must know of one file, as JSON values


class BadRecordError(Exception):
    """One of the requested rows cannot be read, for a reason that lies in its file.

    Attributes:
        row: Its place in the request.
        lost: The rows of the source that the same fault spoils, if there are others.
    """

    def __init__(self, row: int, why: str, lost: range | None = None) -> None:
        self.row, self.why, self.lost = int(row), why, lost


def sound_and_lost(
    rows: range, read: Callable[[range], T]
) -> Iterator[tuple[range, T | BadRecordError]]:
    """Yields runs of `rows` in order, each with what `read` gave for it or with why it is bad."""
    waiting: list[tuple[range, BadRecordError | None]] = [(rows, None)]
    while waiting:
        part, error = waiting.pop()
        if error is not None:
            yield part, error
        elif part:
            try:
                found = read(part)
            except BadRecordError as bad:
                lost = bad.lost or range(part[bad.row], part[bad.row] + 1)
                lost = range(max(lost.start, part.start), min(lost.stop, part.stop))
                middle = (lost.stop + part.stop) // 2  # halving keeps the work near linear
                waiting += [(range(middle, part.stop), None), (range(lost.stop, middle), None)]
                waiting += [(lost, bad.with_traceback(None)), (range(part.start, lost.start), None)]
            else:
                yield part, found


class PlainBytes(Protocol):
    """A file's bytes, decompressed and, if they are text, in UTF-8. They are read front to back.

    Attributes:
        cut: Why the bytes end before they should. It is known once a read has reached the end.
    """

    path: str
    cut: str | None
    block_bytes: int  # how many to frame in one step

    def read(self, start: int, stop: int) -> bytes:
        """Returns a range of the bytes, which is shorter only at the end."""

    def view(self, start: int, stop: int) -> Array:
        """Returns the same range as an array, which need not be a copy."""


class Frames(NamedTuple):
    """Consecutive records of a file.

    Attributes:
        table: A row of int64 for each record: its first byte, the byte after its last, and whatever
            else the format keeps.
        resume_at: Where framing goes on after them. The first entry is an offset.
        damage: If set, the one row of `table` stands for a stretch that is no record, and why.
        empty_rows: How many records among them held nothing, and were left out.
        doubt: Why they may not be the records that were meant.
    """

    table: Array
    resume_at: list[int]
    damage: str | None = None
    empty_rows: int = 0
    doubt: str | None = None

    @classmethod
    def damaged(cls, why: str, start: int, resume_at: list[int], *rest: int) -> Frames:
        return cls(np.array([[start, start, *rest]]), resume_at, why)


class Framing(Protocol):
    """Finds where each record of a file starts and ends."""

    width: ClassVar[int]  # the entries in a row of `Frames.table`

    def key(self) -> Any:
        """Returns, as a JSON value, all the options that decide the frames. It names an index."""

    def converted(self, file: File, advance: Advance) -> Iterable[bytes] | None:
        """Returns the plain bytes in pieces, or `None` if the file holds them as they are."""

    def read_header(self, data: PlainBytes) -> tuple[Header, list[int]]:
        """Returns the file's header, and where framing starts."""

    def frames(self, data: PlainBytes, header: Header, start: list[int]) -> Iterator[Frames]:
        """Yields the records from `start` on."""


class Sample(NamedTuple):
    """The first records of a file.

    Attributes:
        read: Returns the first records, up to a number of them and a number of bytes.
        damage: Says, by a record's number, why it is bad.
    """

    path: str
    header: Header
    read: Callable[[int, int], list[bytes]]
    damage: Mapping[str, str]

    def first_records(self) -> list[bytes]:
        return self.read(SAMPLE_ROWS, SAMPLE_BYTES)

    def later_records(self) -> list[bytes]:
        """Returns more, for a column that has no value in the first records."""
        return self.read(*_LATER_SAMPLE)[len(self.first_records()) :]


class Decoder(Protocol):
    """Turns records into columns."""

    @property
    def schema(self) -> Schema: ...

    def options(self) -> Any:
        """Returns, as a JSON value, all besides the records and the spec that decides values."""

    def decode(
        self, records: Fetched, headers: Iterable[tuple[Header, Array]], request: ReadRequest
    ) -> list[Column]:
        """Returns the wanted columns, or raises `BadRecordError` for any one of the bad records.

        Args:
            headers: Each header among the records' files, with the records that it applies to.
        """


@runtime_checkable
class _NestingDecoder(Protocol):
    """The decoder of a format whose values may nest."""

    def with_objects(self, names: tuple[str, ...]) -> Decoder: ...


def with_objects(decoder: Decoder, names: tuple[str, ...]) -> Decoder:
    """Returns a decoder that gives the named columns as Python lists and dicts, if it has any."""
    return decoder.with_objects(names) if isinstance(decoder, _NestingDecoder) else decoder


class RecordFormat(NamedTuple):
    """A reader's format, with its options.

    Attributes:
        name: That of the reader.
        decoder: Makes the decoder from samples of a few files, and the headers of all that are
            known. It reads the samples only if it must infer types.
        minds_doubts: A file is refused if any of its frames have a `doubt`.
    """

    name: str
    framing: Framing
    decoder: Callable[[Iterable[Sample], Mapping[str, Header]], Decoder]
    minds_doubts: bool = True


def sampled(files: Sequence[T]) -> list[T]:
    """Returns the files to take samples from, which are spread from the first to the last."""
    chosen = {(len(files) - 1) * n // (SAMPLE_FILES - 1) for n in range(SAMPLE_FILES)}
    return [files[number] for number in sorted(chosen)] if files else []


def where_is(frame: Sequence[int], is_converted: bool) -> str:
    """Says where a record lies, given its row of the table. A third entry is a line number."""
    line = f"line {frame[2]}, " if len(frame) == 3 else ""
    return f"{line}offset {frame[0]}" + " when unpacked" * is_converted


def warn_of_empty(where: str, names: Sequence[str], assumed: str) -> None:
    """Warns of columns whose type is a guess, because no sampled record has a value in them."""
    if names:
        logging.getLogger("jaxfeed").warning(
            "%s has no value for %s in its first records, so that is read as %s. Give the true "
            "type in types=, or leave it out of columns=.",
            where,
            list(names)[:10],
            assumed,
        )
