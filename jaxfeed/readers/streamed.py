"""What the readers share under `stream=True`: each file is a shard, opened only when it is due."""

import collections
import dataclasses
import logging
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.operation import UNKNOWN, Fingerprint
from jaxfeed.plan.contracts.shard_source import ShardBlock, ShardSource
from jaxfeed.readers import framing
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import files as storage_files
from jaxfeed.storage import paths
from jaxfeed.storage.files import File

T = TypeVar("T")
Decode: TypeAlias = Callable[[ReadRequest], list[Column]]
AT_END = "end"  # as `resume_at`: nothing more can be read from the file
_MOST_TRIED = 64  # files, in search of some that are neither empty nor damaged
_HASHED_BYTES = 1024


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


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedFiles(ShardSource):
    """Gives the rows that the reader's Dataset has, in their order. `name` is that of the reader.

    Attributes:
        skips: Bad records are left out and counted, and do not end the stream.
    """

    files: Sequence[File]
    skips: bool = dataclasses.field(default=False, kw_only=True)
    skipped_files: int = dataclasses.field(default=0, kw_only=True)

    def options(self) -> Any:
        """Returns, as a JSON value, whatever besides the files and the spec decides the values."""
        raise NotImplementedError

    def shard_count(self) -> int:
        return len(self.files)

    def describe(self, shard: int, row: int) -> str:
        return f"{'sound ' * self.skips}record {row} of {self.files[shard].path!r}"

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

    def portable_key(self) -> Any:
        return [repr(self.schema.spec_tree()), self.options()]

    def cache_key(self) -> Any:
        return [self.portable_key(), [file.stamp for file in self.files]]

    def block(
        self, decode: Decode, rows: range, where: Callable[[int], str], context: Context, at: Any
    ) -> ShardBlock:
        """Decodes some records: all the sound ones if it `skips`, or else those before a bad one.

        Args:
            where: Names one of `rows`, and its file.
            at: Where the scan resumes after them.
        """
        parts, counts, error = [], collections.Counter[str](), None
        waiting = [rows]
        while waiting:
            if not (part := waiting.pop()):
                continue
            index, counted = np.arange(part.start, part.stop), collections.Counter[str]()
            try:
                parts.append(decode(_CountingRequest(index, context, counted)))
                counts += counted
            except BadRecordError as bad:
                lost = bad.lost or range(part[bad.row], part[bad.row] + 1)
                lost = range(max(lost.start, part.start), min(lost.stop, part.stop))
                complaint = f"{self.name}: {where(lost.start)}: {bad.why}."
                if self.skips:
                    counts["bad_records"] += len(lost)
                    self._mention_skipping(complaint, context)
                    middle = (lost.stop + part.stop) // 2  # halving keeps the work near linear
                    waiting += [range(middle, part.stop), range(lost.stop, middle)]
                else:
                    error = DataError(
                        f'{complaint} To leave bad records out, pass on_error="skip".'
                    )
                waiting.append(range(part.start, lost.start))
        joined = [columns.concatenate(column) for column in zip(*parts, strict=True)]
        return ShardBlock(joined, at, counts, error)

    def damaged(self, where: str, why: str, context: Context, at: Any) -> ShardBlock:
        """Returns the block for a stretch of a file that is no record. It counts as a bad one."""

        def refuse(request: ReadRequest) -> list[Column]:
            raise BadRecordError(0, why)

        return self.block(refuse, range(1), lambda row: where, context, at)

    def _mention_skipping(self, complaint: str, context: Context) -> None:
        if context.is_first_time(self):
            logging.getLogger("jaxfeed").warning(
                "Leaving out a bad record, and counting any others in stats(). %s", complaint
            )
