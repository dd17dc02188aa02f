"""Formats whose records are found by a scan, which is kept in the index cache.

An entry has `table`, a row of little-endian int64 for each record, starting with its first byte
and the byte after its last; and `data`, the plain bytes, if the file itself does not hold them. Its
notes give the `width` of a row, and under `damage`, by row, why that stretch is no record.
"""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed.context import Context
from jaxfeed.formats.base import BadRecordError, FileNode
from jaxfeed.lazy import lazy
from jaxfeed.plan.request import Request
from jaxfeed.rows.indices import first
from jaxfeed.rows.spec import Array
from jaxfeed.storage import compression, index, mapping
from jaxfeed.storage.files import File
from jaxfeed.storage.records import Fetched, Records

SCAN_BYTES = 1 << 22


class Scan:
    """One pass over a file, and the entry that it writes.

    Attributes:
        data: What to scan: the file, or after `unpack`, its plain bytes.
        cut: Why `data` ends before it should, if it does.
    """

    def __init__(self, file: File, folder: pathlib.Path, advance: index.Advance) -> None:
        self.file, self.data, self.folder, self.advance = file, file, folder, advance
        self.cut: str | None = None
        self.count = self._bytes = 0
        self.notes: dict[str, Any] = {"width": 2, "damage": {}}
        (folder / "table").touch()

    def unpack(self, chunks: Iterable[bytes]) -> None:
        self.data, self.cut = compression.write(self.file, chunks, self.folder / "data")

    def read(self, start: int) -> Array:
        chunk = np.frombuffer(self.data.read(start, start + SCAN_BYTES), np.uint8)
        self.advance(len(chunk) if self.data is self.file else 0)
        return chunk

    def add(self, rows: Any) -> None:
        table = np.asarray(rows, "<i8").reshape(-1, self.notes["width"])
        self.count, self._bytes = self.count + len(table), self._bytes + table.nbytes
        if self._bytes > compression.most_bytes(self.file):
            raise compression.too_large(self.file)
        with (self.folder / "table").open("ab") as out:
            out.write(table.tobytes())

    def add_damage(self, start: int, why: str, *rest: int) -> None:
        """Notes a stretch that counts as one bad record."""
        self.notes["damage"][str(self.count)] = why
        self.add([start, start, *rest, *[-1] * (self.notes["width"] - 2 - len(rest))])


Scanner: TypeAlias = Callable[[Scan], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    file: File
    entry: index.Entry

    @lazy
    def data(self) -> File:
        return self.entry.files.get("data", self.file)

    @lazy
    def count(self) -> int:
        return int(self.entry.files["table"].size // (8 * self.entry.notes["width"]))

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

        return index.Job.of(file, how, build)

    return tuple(map(Part, found, index.entries(list(map(job, found)), f"{reader}: indexing")))


def downloaded(found: Sequence[File], reader: str) -> list[File]:
    """Returns local files, with a copy in the cache standing for each remote one."""

    def copy(scan: Scan) -> None:
        scan.unpack(scan.read(start).tobytes() for start in range(0, scan.file.size, SCAN_BYTES))

    copies = iter(parts([file for file in found if file.store], reader, "copy", copy))
    return [next(copies).data if file.store else file for file in found]


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedNode(FileNode):
    parts: tuple[Part, ...]

    def contents(self) -> list[tuple[File, int]]:
        return [(part.file, part.count) for part in self.parts]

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

    def fetch(self, request: Request) -> Fetched:
        if self._damage and (row := first(np.isin(request.index, self._damaged))) is not None:
            raise BadRecordError(row, self._damage[int(request.index[row])])
        return self.records.fetch(request)

    def position(self, file: int, row: int, context: Context) -> str:
        part = self.parts[file]
        offset = part.table(Context())[row, 0]
        return f"offset {offset}" + " when unpacked" * (part.data is not part.file)
