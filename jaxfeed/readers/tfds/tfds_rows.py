"""Random access to the shards of a dataset that TensorFlow Datasets has prepared."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.step_source import StepReader, StepSource
from jaxfeed.readers.arrow.parquet import Parquet
from jaxfeed.readers.examples import examples, tfrecord
from jaxfeed.readers.examples.array_record import ArrayRecords
from jaxfeed.readers.files import FileSource
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.indexed import IndexedRecords, IndexedSource
from jaxfeed.readers.tfds.tfds_examples import TfdsParser
from jaxfeed.readers.tfds.tfds_steps import IndexedSteps
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import first, locate
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.storage.files import File

PARQUET_COLUMN = "data"  # holds each Example


def cut_short(found: int, declared: int) -> str:
    return f"its shard ends after {found} of the {declared} records that dataset_info.json gives it"


def too_long(file: File, declared: int) -> DataError:
    return DataError(
        f"read_tfds: {file.path!r} has more than the {declared} records that dataset_info.json "
        "gives it, so they are of different datasets. Prepare or copy both again."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class TfdsRows(FileSource, StepSource):
    """Numbers the rows as `dataset_info.json` does. Those that a shard lacks are bad records.

    Attributes:
        declared: Each shard, with the number of records that it should have.
        stored: The records that the shards do have, unparsed.
    """

    name = "read_tfds"

    declared: tuple[tuple[File, int], ...]
    stored: FileSource
    parser: TfdsParser

    @classmethod
    def of(cls, form: str, declared: Sequence[tuple[File, int]], parser: TfdsParser) -> TfdsRows:
        files = [file for file, _ in declared]
        stored: FileSource
        if form == "tfrecord":
            raw = tfrecord.tfrecord_format(None)._replace(name=cls.name)
            stored = IndexedRecords.of(files, raw)
        elif form == "array_record":
            stored = ArrayRecords.of(files, None)
        else:
            stored = Parquet.of(files, [PARQUET_COLUMN], "error")
        for (file, count), (_, found) in zip(declared, stored.contents(), strict=True):
            if found > count:
                raise too_long(file, count)
        return cls(tuple(declared), stored, parser)

    def contents(self) -> tuple[tuple[File, int], ...]:
        return self.declared

    @lazy
    def schema(self) -> Schema:
        return self.parser.schema

    def options(self) -> Any:
        return self.parser.options()

    def position(self, file: int, row: int) -> str:
        is_stored = row < self.stored.starts[file + 1] - self.stored.starts[file]
        return self.stored.position(file, row) if is_stored else ""

    def records(self, request: ReadRequest) -> tuple[Array, Array]:
        """Returns the requested Examples, checked, and the span of each."""
        is_whole = self.stored.length == self.length
        starts, index = self.stored.starts, request.index
        if not is_whole:
            file_of, rows = locate(self.starts, index)
            index = starts[file_of] + rows
            if (row := first(index >= starts[file_of + 1])) is not None:
                file = file_of[row]
                found = starts[file + 1] - starts[file]
                lost = range(self.starts[file] + found, self.starts[file + 1])
                raise BadRecordError(row, cut_short(found, self.declared[file][1]), lost)
        asked = request.replace(index=index, columns=None, allocate=request.context.scratch)
        if isinstance(self.stored, IndexedSource):
            return tfrecord.checked(self.stored.fetch(asked), asked.allocate)
        try:
            return examples.joined(cast(Array, self.stored.parse(asked)[0]))
        except BadRecordError as bad:
            raise BadRecordError(bad.row, bad.why, bad.lost if is_whole else None) from None

    def parse(self, request: ReadRequest) -> list[Column]:
        return self.parser.parse(*self.records(request), request)

    def steps(self, numbers: tuple[int, ...]) -> StepReader | None:
        return IndexedSteps.of(self, numbers)
