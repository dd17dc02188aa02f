"""Random access to files whose records are found by a scan, which is kept in the index cache.

An entry has `table`, a row of little-endian int64 for each record, starting with its first byte
and the byte after its last; and `data`, the plain bytes, if the file itself does not hold them. Its
notes give the `width` of a row, and under `damage`, by row, why that stretch is no record.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeAlias, cast

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import framing
from jaxfeed.readers.files import FileSource
from jaxfeed.readers.framing import (
    BadRecordError,
    Decoder,
    Framing,
    Header,
    RecordFormat,
    Sample,
)
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import first, groups, locate
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage import compression, index, mapping
from jaxfeed.storage.files import File
from jaxfeed.storage.plain_bytes import SMALL_BLOCK
from jaxfeed.storage.ranges import Fetched
from jaxfeed.storage.records import Records

_COUNTERS = ("empty_rows", "skipped_files")  # the notes that count towards `stats()`


class Scan:
    """One pass over a file, and the entry that it writes.

    Attributes:
        data: What to scan: the file, or after `unpack`, its plain bytes.
        cut: Why `data` ends before it should, if it does.
    """

    block_bytes = SMALL_BLOCK

    def __init__(self, file: File, folder: pathlib.Path, advance: index.Advance) -> None:
        self.file, self.data, self.folder, self.advance = file, file, folder, advance
        self.path, self.cut = file.path, cast("str | None", None)
        self.count = self._bytes = 0
        self.notes: dict[str, Any] = {"width": 2, "damage": {}}
        (folder / "table").touch()

    def unpack(self, chunks: Iterable[bytes]) -> None:
        self.data, self.cut = compression.write(self.file, chunks, self.folder / "data")

    def read(self, start: int, stop: int) -> bytes:
        chunk = self.data.read(start, stop)
        self.advance(len(chunk) if self.data is self.file else 0)
        return chunk

    def view(self, start: int, stop: int) -> Array:
        return np.frombuffer(self.read(start, stop), np.uint8)

    def add(self, rows: Any) -> None:
        table = np.asarray(rows, "<i8").reshape(-1, self.notes["width"])
        self.count, self._bytes = self.count + len(table), self._bytes + table.nbytes
        if self._bytes > compression.most_bytes(self.file):
            raise compression.too_large(self.file)
        with (self.folder / "table").open("ab") as out:
            out.write(table.tobytes())

    def add_damage(self, start: int, why: str) -> None:
        """Notes a stretch that counts as one bad record."""
        self.notes["damage"][str(self.count)] = why
        self.add([start, start, *[-1] * (self.notes["width"] - 2)])


Scanner: TypeAlias = Callable[[Scan], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One file with its index."""

    file: File
    entry: index.Entry

    @lazy
    def data(self) -> File:
        return self.entry.files.get("data", self.file)

    @lazy
    def count(self) -> int:
        return int(self.entry.files["table"].size // (8 * self.entry.notes["width"]))

    @lazy
    def header(self) -> Header:
        notes = self.entry.notes
        return {
            key: notes[key] for key in notes if key not in ("width", "damage", "doubt", *_COUNTERS)
        }

    def table(self, context: Context) -> Array:
        mapped = mapping.shared(self.entry.files["table"], context)
        return mapped.bytes.view("<i8").reshape(-1, self.entry.notes["width"])

    def spans(self, rows: Array, context: Context) -> Array:
        return self.table(context)[rows, None, :2]


def parts(found: Sequence[File], reader: str, how: Any, scanner: Scanner) -> tuple[Part, ...]:
    """Indexes the files. `how` holds all that, besides a file, decides what `scanner` writes."""

    def job(file: File) -> index.Job:
        def build(folder: pathlib.Path, advance: index.Advance) -> dict[str, Any]:
            scanner(scan := Scan(file, folder, advance))
            if file.store is None:
                file.check_unchanged()
            return scan.notes

        return index.Job.of(file, how, build, functools.partial(_is_outdated, file, how))

    entries = index.entries(list(map(job, found)), f"{reader}: indexing")
    return tuple(map(Part, found, entries))


def _is_outdated(file: File, how: Any, entry: index.Entry) -> bool:
    """Whether an earlier release may have framed the file wrongly, or only warned of that."""
    if "warning" in entry.notes:
        return True
    if entry.has_checksums:  # the release that wrote none read only a file's first stream
        return False
    if how == "arrow" or ("data" in entry.files and entry.notes["damage"]):
        return True
    return "data" in entry.files and compression.has_streams(file.read(0, 16))


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedSource(FileSource):
    """Files whose records are fetched by the offsets in their indexes."""

    parts: tuple[Part, ...]

    def contents(self) -> list[tuple[File, int]]:
        return [(part.file, part.count) for part in self.parts]

    def left_out(self) -> dict[str, int]:
        counts = collections.Counter(super().left_out())
        for part in self.parts:
            counts.update({name: part.entry.notes.get(name, 0) for name in _COUNTERS})
        return counts

    @lazy
    def records(self) -> Records:
        return Records(self.parts, tables=[part.entry.files["table"] for part in self.parts])

    @lazy
    def _damage(self) -> dict[int, str]:
        return {
            start + int(row): why
            for start, part in zip(self.starts.tolist(), self.parts, strict=False)
            for row, why in part.entry.notes["damage"].items()
        }

    @lazy
    def _damaged(self) -> Array:
        return np.fromiter(self._damage, np.int64)

    def fetch(self, request: ReadRequest) -> Fetched:
        if self._damage and (row := first(np.isin(request.index, self._damaged))) is not None:
            raise BadRecordError(row, self._damage[int(request.index[row])])
        return self.records.fetch(request.index, request.context, request.locality)

    def position(self, file: int, row: int) -> str:
        part = self.parts[file]
        return framing.where_is(part.table(Context())[row].tolist(), part.data is not part.file)


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedRecords(IndexedSource):
    """Random access to any `RecordFormat`."""

    reader: str
    decoder: Decoder

    @classmethod
    def of(cls, files: Sequence[File], form: RecordFormat) -> IndexedRecords:
        scanner = functools.partial(index_frames, framing=form.framing)
        found = parts(files, form.name, form.framing.key(), scanner)
        for part in found:
            if form.minds_doubts and (doubt := part.entry.notes.get("doubt")):
                raise DataError(f"{form.name}: {doubt}")
        samples = map(_sample, framing.sampled([part for part in found if part.count]))
        return cls(found, form.name, form.decoder(samples, {p.file.path: p.header for p in found}))

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.reader

    @lazy
    def schema(self) -> Schema:
        return self.decoder.schema

    def with_objects(self, names: tuple[str, ...]) -> Self:
        return dataclasses.replace(self, decoder=framing.with_objects(self.decoder, names))

    def options(self) -> Any:
        return self.decoder.options()

    def parse(self, request: ReadRequest) -> list[Column]:
        return self.decoder.decode(self.fetch(request), self._headers(request.index), request)

    @lazy
    def _first_alike(self) -> Array:
        """For each file, the number of the first that has the same header."""
        firsts: dict[str, int] = {}
        return np.array([firsts.setdefault(repr(p.header), n) for n, p in enumerate(self.parts)])

    def _headers(self, rows: Array) -> Iterator[tuple[Header, Array]]:
        for number, where in groups(self._first_alike[locate(self.starts, rows)[0]]):
            yield self.parts[number].header, where


def index_frames(scan: Scan, framing: Framing) -> None:
    """Writes all of a file's frames into its index."""
    if (chunks := framing.converted(scan.file, scan.advance)) is not None:
        scan.unpack(chunks)
    header, start = framing.read_header(scan)
    scan.notes |= {"width": framing.width, "empty_rows": 0, **header}
    for frames in framing.frames(scan, header, start):
        if frames.damage:
            scan.notes["damage"][str(scan.count)] = frames.damage
        if frames.doubt:
            scan.notes.setdefault("doubt", frames.doubt)
        scan.notes["empty_rows"] += frames.empty_rows
        scan.add(frames.table)


def _sample(part: Part) -> Sample:
    def first_records(most_rows: int, most_bytes: int) -> list[bytes]:
        with contextlib.closing(Context()) as context:
            ends = part.table(context)[:most_rows, 1]
            rows = np.arange(max(int(ends.searchsorted(most_bytes)), 1))
            return Records([part]).fetch(rows, context).strings()

    return Sample(part.file.path, part.header, first_records, part.entry.notes["damage"])
