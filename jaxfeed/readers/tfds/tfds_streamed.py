"""Reads the shards of a TFDS dataset from front to back, for `stream=True`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.shard_source import ShardBlock
from jaxfeed.readers import nested
from jaxfeed.readers.arrow.parquet import Parquet
from jaxfeed.readers.examples import array_record, examples, tfrecord
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.streamed import AT_END, StreamedFiles
from jaxfeed.readers.tfds import tfds_rows
from jaxfeed.readers.tfds.tfds_examples import TfdsParser
from jaxfeed.readers.tfds.tfds_folders import Shard
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.storage import paths
from jaxfeed.storage.files import File
from jaxfeed.storage.plain_bytes import PlainBuffer
from jaxfeed.storage.read_ahead import CheckedFile, StreamedFile
from jaxfeed.storage.records import Fetched

_BLOCK_BYTES = 1 << 22


class _Run(NamedTuple):
    """Consecutive records of a shard, which can be read until the next run is asked for.

    Attributes:
        read: Takes the numbers of some of them. Returns their bytes, and the span of each.
        offset: Where the next run starts, in a format that cannot seek to a record's number.
    """

    rows: range
    read: Callable[[Array], tuple[Array, Array]]
    offset: int = 0


def _refusal(why: str, lost: range | None = None) -> Callable[[Array], Any]:
    def refuse(rows: Array) -> Any:
        raise BadRecordError(0, why, lost)

    return refuse


def _tfrecord_runs(file: File, row: int, offset: int, context: Context) -> Iterator[_Run]:
    file, framing = StreamedFile.of(file, context), tfrecord.TFRecordFraming()
    data = PlainBuffer(file, framing.converted(file, lambda size: None))

    def read(table: Array, first_row: int, rows: Array) -> tuple[Array, Array]:
        own = table[rows - first_row]
        held = np.frombuffer(data.read(start := int(own[0, 0]), int(own[-1, 1])), np.uint8)
        framed = Fetched(own[:, :1] + (held.ctypes.data - start), np.diff(own), [held])
        return tfrecord.checked(framed, context.scratch)

    data.release(offset)
    for frames in framing.frames(data, {}, [offset]):
        rows, sound = (
            range(row, row + len(frames.table)),
            functools.partial(read, frames.table, row),
        )
        # Damage at the end of a file frames no bytes, and must not be met again on resuming.
        is_last = frames.damage and frames.resume_at[0] == frames.table[0, 0]
        offset = -1 if is_last else frames.resume_at[0]
        yield _Run(rows, _refusal(frames.damage) if frames.damage else sound, offset)
        data.release(frames.resume_at[0])
        row = rows.stop


def _array_record_runs(file: File, row: int, offset: int, context: Context) -> Iterator[_Run]:
    own = Context(cache_bytes=context.cache_bytes)  # what it keeps is let go with the scan

    def read(rows: Array) -> tuple[Array, Array]:
        return examples.joined(
            nested.objects(array_record.read_records(file, rows, own), len(rows))
        )

    count = array_record.count_records(file, own)
    step = max(_BLOCK_BYTES * count // file.size, 1)
    return (_Run(range(at, min(at + step, count)), read) for at in range(row, count, step))


def _parquet_runs(file: File, row: int, offset: int, context: Context) -> Iterator[_Run]:
    source = Parquet.of([CheckedFile.of(file, context)], [tfds_rows.PARQUET_COLUMN], "error")

    def read(own: Context, rows: Array) -> tuple[Array, Array]:
        found: Any = source.parse(ReadRequest(rows, own))[0]
        return examples.joined(found)

    stop = 0
    for group in source.groups:
        if (stop := stop + group.rows) > row:
            own = Context(cache_bytes=context.cache_bytes)  # holds this one group
            yield _Run(range(max(stop - group.rows, row), stop), functools.partial(read, own))


_RUNS = {"tfrecord": _tfrecord_runs, "array_record": _array_record_runs, "parquet": _parquet_runs}


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedTfds(StreamedFiles):
    """A scan resumes at `[record, offset]`, and reads no further than the split does."""

    name = "read_tfds"

    form: str
    shards: Sequence[Shard]
    parser: TfdsParser

    def __post_init__(self) -> None:
        vars(self).update(schema=self.parser.schema)

    def options(self) -> Any:
        return self.parser.options()

    def fingerprint(self) -> Fingerprint:
        ranges = [[shard.rows.start, shard.rows.stop] for shard in self.shards]
        return super().fingerprint()._replace(structure=["stream", self.skips, ranges])

    def describe(self, shard: int, row: int) -> str:
        return super().describe(shard, row + self.shards[shard].rows.start)

    def scan(self, shard: int, start: Any, context: Context) -> Iterator[ShardBlock]:
        if start == AT_END:
            return
        file, declared, wanted = self.shards[shard]
        paths.refuse_pointer(self.name, file)
        row, offset = start or (0 if self.form == "tfrecord" else wanted.start, 0)

        def block(run: _Run, rows: range, resume_at: Any) -> ShardBlock:
            def decode(request: ReadRequest) -> list[Column]:
                return self.parser.parse(*run.read(request.index), request)

            where = functools.partial("record {1} of {0!r}".format, file.path)
            return self.block(decode, rows, where, context, resume_at)

        for run in _RUNS[self.form](file, row, offset, context) if offset >= 0 else ():
            if (row := run.rows.stop) > declared:
                raise tfds_rows.too_long(file, declared)
            ends_early = wanted.stop <= row and wanted.stop < declared
            if rows := range(max(run.rows.start, wanted.start), min(row, wanted.stop)):
                yield block(run, rows, AT_END if ends_early else [row, run.offset])
            if ends_early:
                return
        if lost := range(max(row, wanted.start), wanted.stop):
            refuse = _refusal(tfds_rows.cut_short(row, declared), lost)
            yield block(_Run(lost, refuse), lost, AT_END)
