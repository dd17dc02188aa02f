"""The one source behind `stream=True`: each file is a shard, which its format's `Scanner` reads."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np

from jaxfeed.algorithms.lanes import RowShare
from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.operation import UNKNOWN, Fingerprint
from jaxfeed.plan.contracts.shard_source import ShardBlock, ShardSource
from jaxfeed.readers import framing
from jaxfeed.readers.framing import BadRecordError, sound_and_lost
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import files as storage_files
from jaxfeed.storage import paths
from jaxfeed.storage.files import File

T = TypeVar("T")
Decode: TypeAlias = Callable[[ReadRequest], list[Column]]
AT_END = "end"  # as `resume_at`: nothing more can be read from the file
_MOST_TRIED = 64  # files, in search of some that are neither empty nor damaged
_HASHED_BYTES, _SAMPLE_BYTES = 1024, 1 << 20


def sample_files(
    reader: str, files: Sequence[File], look: Callable[[File], T], has_rows: Callable[[T], Any]
) -> list[T]:
    """Returns what `look` finds in a few files, which are spread from the first to the last.

    A damaged file is passed over, so that its error arrives when its rows are due.
    """

    def attempt(file: File) -> T | DataError:
        try:
            paths.refuse_pointer(reader, file)
            return look(file)
        except DataError as error:
            return error

    left, outcomes = [file for file in files if file.size] or list(files), list[T | DataError]()
    while left and len(outcomes) < _MOST_TRIED:
        chosen = framing.sampled(left)
        outcomes += thread_map(attempt, chosen, len(chosen))
        if useful := [o for o in outcomes if not isinstance(o, DataError) and has_rows(o)]:
            return useful
        left = sorted((file for file in left if file not in chosen), key=lambda file: -file.size)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, DataError)]:
        raise errors[0]
    return cast(list[T], outcomes)


@dataclasses.dataclass
class _CountingRequest(ReadRequest):
    counts: collections.Counter[str]

    def count(self, name: str, rows: Array) -> None:
        self.counts[name] += len(rows)


class Run(NamedTuple):
    """Consecutive records of a file. They can be decoded until the next run is asked for.

    Attributes:
        rows: The numbers by which `decode` and `where` know them.
        decode: Returns the columns of some of them, or raises `BadRecordError`.
        where: Names one of them, and its file.
        resume_at: Where the scan goes on after them, as JSON. Saved state holds it.
        counts: What to add to the counters in `stats()`.
        release: Frees their bytes once they are decoded. The next run may not be due for long.
    """

    rows: range
    decode: Decode
    where: Callable[[int], str]
    resume_at: Any
    counts: Mapping[str, int] = {}
    release: Callable[[], object] = int

    @classmethod
    def damaged(
        cls, where: Callable[[int], str], why: str, resume_at: Any, rows: range = range(1)
    ) -> "Run":
        """Returns a stretch of a file that cannot be read. Its `rows` count as bad records."""

        def refuse(request: ReadRequest) -> list[Column]:
            raise BadRecordError(0, why, rows)

        return cls(rows, refuse, where, resume_at)


@dataclasses.dataclass(frozen=True)
class _Start(File):
    """The first bytes of a file, which a scan takes for one that has been cut short."""

    whole: File = dataclasses.field(kw_only=True)

    def read_checked(self, start: int, stop: int, context: Context) -> bytes:
        return self.whole.read(start, min(stop, self.size))


class Scanner:
    """Reads the files of one format from front to back."""

    if TYPE_CHECKING:  # a subclass has it as a field or as a property

        @property
        def schema(self) -> Schema: ...

    def alone(self) -> Self:
        """Returns a form that may hold more, for when few other shards are open."""
        return self

    def with_objects(self, names: tuple[str, ...]) -> Self:
        """See `Operation.with_objects`."""
        return self

    def sample(self, file: File, context: Context) -> tuple[int, int]:
        """Returns the rows in so many of a file's first bytes, and how many those are."""
        start = _Start(file.path, min(file.size, _SAMPLE_BYTES), whole=file)
        return sum(len(run.rows) for run in self.runs(start, None, context)), start.size

    def options(self) -> Any:
        """Returns, as a JSON value, whatever besides the files and the spec decides the values."""

    def runs(self, file: File, start: Any, context: Context) -> Iterator[Run]:
        """Yields a file's records from `start`: a run's `resume_at`, or `None` for the front."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedFiles(ShardSource):
    """Gives the rows that the reader's Dataset has, in their order.

    Attributes:
        skips: Bad records are left out and counted, and do not end the stream.
    """

    reader: str
    files: Sequence[File]
    scanner: Scanner
    skips: bool = dataclasses.field(default=False, kw_only=True)
    skipped_files: int = dataclasses.field(default=0, kw_only=True)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.reader

    @lazy
    def schema(self) -> Schema:
        return self.scanner.schema

    def shard_count(self) -> int:
        return len(self.files)

    def is_local(self, shard: int) -> bool:
        return self.files[shard].store is None

    def sizes(self) -> Sequence[int]:
        return [file.size for file in self.files]

    def alone(self) -> ShardSource:
        return dataclasses.replace(self, scanner=self.scanner.alone())

    def with_objects(self, names: tuple[str, ...]) -> Self:
        return dataclasses.replace(self, scanner=self.scanner.with_objects(names))

    def describe(self, shard: int, row: int) -> str:
        return f"record {row + self.first_record(shard)} of {self.files[shard].path!r}"

    def name_of(self, shard: int) -> str:
        return self.files[shard].path

    def by_age(self) -> Sequence[int]:
        return sorted(range(len(self.files)), key=lambda shard: self.files[shard].modified)

    def subset(self, shards: Sequence[int]) -> Self:
        return dataclasses.replace(self, files=[self.files[shard] for shard in shards])

    def rows_per_size(self) -> float | None:
        chosen = framing.sampled([file for file in self.files if file.size])[::3]
        with contextlib.closing(Context()) as context:
            rows, sizes = zip(*(self.scanner.sample(file, context) for file in chosen), strict=True)
        return float(sum(rows) / sum(sizes)) or None

    def left_out(self) -> dict[str, int]:
        return {"skipped_files": self.skipped_files}

    def fingerprint(self) -> Fingerprint:
        identity = storage_files.identity(self.files)
        return Fingerprint(structure=["stream", self.skips], files=identity, data=self._sample())

    def _sample(self) -> Any:
        """Hashes the middle of two files, to tell apart data with the same names and sizes."""

        def middle(file: File) -> int:
            start = max((file.size - _HASHED_BYTES) // 2, 0)
            return zlib.crc32(file.read(start, start + _HASHED_BYTES))

        try:
            return thread_map(middle, [self.files[0], self.files[-1]], 2)
        except (DataError, FileNotFoundError):  # which is raised again when the file is due
            return UNKNOWN

    def value_key(self, is_portable: bool) -> Any:
        how = [repr(self.schema.spec_tree()), self.scanner.options()]
        return how if is_portable else [how, [file.stamp for file in self.files]]

    def runs(self, shard: int, start: Any, context: Context) -> Iterator[Run]:
        return self.scanner.runs(self.files[shard], start, context)

    def scan(self, shard: int, start: Any, context: Context) -> Iterator[ShardBlock]:
        if start != AT_END:
            paths.refuse_pointer(self.name, self.files[shard])
            yield from map(
                functools.partial(self._block, context), self.runs(shard, start, context)
            )

    def scan_share(
        self, shard: int, start: Any, context: Context, share: RowShare, first_row: int
    ) -> Iterator[ShardBlock]:
        if self.skips or start == AT_END:  # every lane must find the same bad records
            yield from self.scan(shard, start, context)
            return
        paths.refuse_pointer(self.name, self.files[shard])
        for run in self.runs(shard, start, context):
            counts = collections.Counter(run.counts if share.is_first else {})
            own = share.rows(first_row, count := len(run.rows)) + run.rows.start
            try:
                found = run.decode(_CountingRequest(own, context, counts)) if len(own) else []
            except BadRecordError:
                yield self._block(context, run)
            else:
                run.release()
                yield ShardBlock(found, run.resume_at, counts, None, count, own - run.rows.start)
            first_row += count

    def _block(self, context: Context, run: Run) -> ShardBlock:
        """Decodes a run: all the sound records if it `skips`, or else those before a bad one."""

        def decode(rows: range) -> tuple[list[Column], collections.Counter[str]]:
            request = _CountingRequest(
                np.arange(rows.start, rows.stop), context, collections.Counter()
            )
            return run.decode(request), request.counts

        parts, kept, counts, error = [], [], collections.Counter(run.counts), None
        for rows, found in sound_and_lost(run.rows, decode):
            if not isinstance(found, BadRecordError):
                parts.append(found[0])
                kept.append(rows)
                counts += found[1]
                continue
            complaint = f"{self.name}: {run.where(rows.start)}: {found.why}."
            if not self.skips:
                error = DataError(f'{complaint} To leave bad records out, pass on_error="skip".')
                break
            counts["bad_records"] += len(rows)
            if context.is_first_time(self):
                logging.getLogger("jaxfeed").warning(
                    "Leaving out a bad record, and counting any others in stats(). %s", complaint
                )
        run.release()
        joined = (
            parts[0]
            if len(parts) == 1
            else list(map(columns.concatenate, zip(*parts, strict=True)))
        )
        if not counts["bad_records"]:
            return ShardBlock(joined, run.resume_at, counts, error)
        numbers = np.fromiter(itertools.chain(*kept), np.int64) - run.rows.start
        return ShardBlock(joined, run.resume_at, counts, None, len(run.rows), numbers)
