"""What all sources of files share: naming and finding bad records, and identifying the files."""

import contextlib
import dataclasses
import logging
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ColumnSource, ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.readers.framing import BadRecordError, sound_and_lost
from jaxfeed.rows import ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import locate
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.storage import index
from jaxfeed.storage.files import File, identity, sample

T = TypeVar("T")
_SCAN_BYTES, _SCAN_ROWS, _SCAN_ROOM = 1 << 22, 1 << 14, 1 << 28


@dataclasses.dataclass(frozen=True, eq=False)
class FileSource(ColumnSource):
    """Rows that lie in files, each file's after the last's. `name` is that of the reader."""

    noun: ClassVar[str] = "record"

    skipped_files: int = dataclasses.field(default=0, kw_only=True)

    def left_out(self) -> dict[str, int]:
        return {"skipped_files": self.skipped_files}

    def contents(self) -> Sequence[tuple[File, int]]:
        """Returns each file with the number of its rows."""
        raise NotImplementedError

    def options(self) -> Any:
        """Returns, as a JSON value, whatever besides the files and the spec decides the values."""
        return None

    def parse(self, request: ReadRequest) -> list[Column]:
        """Answers as `read` does, or raises `BadRecordError` for any one of the bad rows."""
        raise NotImplementedError

    def verify(self, request: ReadRequest) -> None:
        """Raises `BadRecordError` if a row is to be left out under `on_error="skip"`."""
        self.parse(request)

    def position(self, file: int, row: int) -> str:
        """Says more closely where a row lies in its file."""
        return ""

    @lazy
    def starts(self) -> Array:
        return ragged.offsets_of([count for _, count in self.contents()])

    @lazy
    def files(self) -> list[File]:
        return [file for file, _ in self.contents()]

    @lazy
    def length(self) -> int:
        return int(self.starts[-1])

    def read(self, request: ReadRequest) -> list[Column]:
        try:
            return self.parse(request)
        except BadRecordError as bad:
            complaint = self.complaint(request.index[bad.row], bad)
            message = f'{complaint} To leave bad records out, pass on_error="skip".'
            raise RowError(bad.row, DataError(message)) from None

    def complaint(self, row: int, bad: BadRecordError) -> str:
        return f"{self.name}: {self.describe(row)}: {bad.why}."

    def describe(self, row: int) -> str:
        (file,), (number,) = locate(self.starts, np.array([row]))
        where = self.position(file, number)
        return f"{self.noun} {number} of {self.files[file].path!r}" + f" ({where})" * bool(where)

    def place_of(self, row: int) -> tuple[str, int]:
        file = int(self.starts.searchsorted(row, "right")) - 1
        return self.files[file].path, row - self.starts.item(file)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=self.length, **self._identity)

    @lazy
    def _identity(self) -> dict[str, Any]:
        return {"files": identity(self.files), "data": sample(self.files)}

    def value_key(self, is_portable: bool) -> Any:
        return self.how() if is_portable else [self.how(), [file.stamp for file in self.files]]

    def how(self) -> Any:
        """Returns, as a JSON value, all besides the files that decides the values."""
        return [self.name, repr(self.schema.spec_tree()), self.options()]

    def scans(self) -> Iterator[tuple[int, index.Job]]:
        """Yields the first row of each stretch of rows, and the job that finds its bad rows."""
        for number, file in enumerate(self.files):
            rows = range(*self.starts[number : number + 2].tolist())
            yield rows.start, index.Job.of(file, ["bad", self.how()], self.scan(rows, file.size))

    def checked_runs(
        self, rows: range, size: int, read: Callable[[ReadRequest], T], advance: index.Advance
    ) -> Iterator[tuple[range, T | BadRecordError]]:
        """Yields `sound_and_lost` for all of `rows`, which take `size` bytes, a few at a time."""
        step = min(max(_SCAN_BYTES * len(rows) // max(size, 1), 1), _SCAN_ROWS)
        with contextlib.closing(Context(cache_bytes=lambda: _SCAN_ROOM)) as context:

            def read_run(run: range) -> T:
                return read(ReadRequest(np.arange(run.start, run.stop), context))

            for at in range(0, len(rows), step):
                for run, found in sound_and_lost(rows[at : at + step], read_run):
                    yield run, found
                    advance(size * len(run) // len(rows))

    def scan(self, rows: range, size: int) -> index.Build:
        """Returns a function that finds the bad ones among `rows`, which take `size` bytes."""

        def build(folder: pathlib.Path, advance: index.Advance) -> dict[str, Any]:
            complaint = None
            with (folder / "rows").open("wb") as bad:
                for run, found in self.checked_runs(rows, size, self.verify, advance):
                    if isinstance(found, BadRecordError):
                        bad.write((np.array(run, "<i8") - rows.start).tobytes())
                        complaint = complaint or self.complaint(run.start, found)
            return {"first": complaint}

        return build


def bad_rows(source: FileSource) -> Array:
    """Returns the rows that cannot be read. The check is made once, and kept in the index cache."""
    starts, jobs = zip(*source.scans(), strict=True)
    entries = index.entries(jobs, f"{source.name}: checking")
    pairs = zip(starts, entries, strict=True)
    bad = np.concatenate([np.fromfile(e.files["rows"].path, "<i8") + start for start, e in pairs])
    if not len(bad):
        return bad
    example = next(entry.notes["first"] for entry in entries if entry.notes["first"])
    if len(bad) == source.length:
        raise DataError(f"All {len(bad)} records are bad. The first: {example}")
    logging.getLogger("jaxfeed").warning(
        "Leaving out %d of %d records. The first: %s", len(bad), source.length, example
    )
    return bad
