"""Reads a TFDS split from front to back: its format's own scan, held to the declared counts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self, cast

from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.readers.arrow.parquet import Parquet
from jaxfeed.readers.examples import examples
from jaxfeed.readers.examples.array_record import ArrayRecordScanner
from jaxfeed.readers.examples.tfrecord import TFRecordDecoder, TFRecordFraming
from jaxfeed.readers.scanned import RecordScanner
from jaxfeed.readers.streamed import AT_END, Run, Scanner, StreamedFiles
from jaxfeed.readers.tfds import tfds_rows
from jaxfeed.readers.tfds.tfds_examples import TfdsParser
from jaxfeed.readers.tfds.tfds_folders import Shard
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.storage.files import File
from jaxfeed.storage.read_ahead import ScannedFile


def _parquet_runs(parser: TfdsParser, file: File, row: int, context: Context) -> Iterator[Run]:
    """Seeks by a record's number, as the other formats of TFDS do, and not by its group."""
    scanned = ScannedFile.of(file, context, in_order=False)
    source, stop = Parquet.of([scanned], [tfds_rows.PARQUET_COLUMN], "error"), 0

    def decode(own: Context, request: ReadRequest) -> list[Column]:
        found = cast(Array, source.parse(ReadRequest(request.index, own))[0])
        return parser.parse(*examples.joined(found), request)

    for group in source.groups:
        if (stop := stop + group.rows) > row:
            own = Context(cache_bytes=context.cache_bytes)  # holds this one group
            yield Run(
                range(max(stop - group.rows, row), stop), functools.partial(decode, own), str, 0
            )


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedTfds(StreamedFiles):
    """A scan resumes at `[record, offset]`, and reads no further than the split does.

    The offset is that of a TFRecord file, or -1 after damage at its end.
    """

    form: str
    shards: Sequence[Shard]
    parser: TfdsParser

    @classmethod
    def of(cls, form: str, shards: Sequence[Shard], parser: TfdsParser) -> StreamedTfds:
        scanner: Scanner = ArrayRecordScanner(parser)
        if form == "tfrecord":
            scanner = RecordScanner("read_tfds", TFRecordFraming(), TFRecordDecoder(parser))
        return cls("read_tfds", [shard.file for shard in shards], scanner, form, shards, parser)

    def fingerprint(self) -> Fingerprint:
        ranges = [[shard.rows.start, shard.rows.stop] for shard in self.shards]
        return super().fingerprint()._replace(structure=["stream", self.skips, ranges])

    def sizes(self) -> Sequence[int]:
        return [len(shard.rows) for shard in self.shards]

    def rows_per_size(self) -> float:
        return 1

    def first_record(self, shard: int) -> int:
        return self.shards[shard].rows.start

    def subset(self, shards: Sequence[int]) -> Self:
        return dataclasses.replace(super().subset(shards), shards=[self.shards[n] for n in shards])

    def runs(self, shard: int, start: Any, context: Context) -> Iterator[Run]:
        (file, declared, wanted), is_framed = self.shards[shard], self.form == "tfrecord"
        row, offset = start or (0 if is_framed else wanted.start, 0)
        if self.form == "parquet":
            stored = _parquet_runs(self.parser, file, row, context)
        else:
            stored = self.scanner.runs(file, [offset] if is_framed else row, context)

        def where(first: int, number: int) -> str:
            return f"record {first + number} of {file.path!r}"

        for run in stored if offset >= 0 else ():
            first, row = row, row + len(run.rows)
            if row > declared:
                raise tfds_rows.too_long(file, declared)
            if is_framed:
                offset = -1 if run.resume_at == AT_END else run.resume_at[0]
            ends_early = wanted.stop <= row and wanted.stop < declared
            if rows := run.rows[max(wanted.start - first, 0) : max(wanted.stop - first, 0)]:
                named = functools.partial(where, first - run.rows.start)
                yield Run(rows, run.decode, named, AT_END if ends_early else [row, offset])
            if ends_early:
                return
        if lost := range(max(row, wanted.start), wanted.stop):
            why = tfds_rows.cut_short(row, declared)
            yield Run.damaged(functools.partial(where, 0), why, AT_END, lost)
