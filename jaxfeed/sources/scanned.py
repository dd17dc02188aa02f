"""Reads files of any `RecordFormat` from front to back, with no index and no local copy."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from jaxfeed.context import Context
from jaxfeed.contracts.column_source import ReadRequest
from jaxfeed.contracts.operation import Fingerprint
from jaxfeed.contracts.shard_source import ShardBlock, ShardSource
from jaxfeed.errors import DataError
from jaxfeed.formats import framing
from jaxfeed.formats.framing import (
    SCAN_BYTES,
    BadRecordError,
    Decoder,
    Frames,
    Framing,
    Header,
    RecordFormat,
    Sample,
)
from jaxfeed.rows.spec import Array
from jaxfeed.storage import compression, files
from jaxfeed.storage.files import File
from jaxfeed.storage.records import Fetched


class _Buffer:
    """A file's plain bytes, held from the last `release` up to the furthest `read`."""

    def __init__(self, file: File, framing: Framing) -> None:
        chunks = framing.converted(file, lambda size: None)
        self._file, self._chunks = file, None if chunks is None else iter(chunks)
        self.path, self.cut, self.is_converted = file.path, cast("str | None", None), bool(chunks)
        self._held, self._start = bytearray(), 0

    def read(self, start: int, stop: int) -> bytes:
        while (end := self._start + len(self._held)) < stop and self._extend(end, stop):
            pass
        return bytes(self._held[start - self._start : stop - self._start])

    def _extend(self, end: int, stop: int) -> bool:
        chunk: bytes | None = None
        if self._chunks is None:
            chunk = self._file.read(end, max(stop, end + SCAN_BYTES)) or None
        else:
            try:
                chunk = next(self._chunks, None)
            except Exception as error:
                self.cut, _ = compression.describe_damage(error)
        self._held += chunk or b""
        return chunk is not None

    def release(self, offset: int) -> None:
        """Lets go of the bytes before `offset`. A converted file is read up to there."""
        while self._chunks and (end := self._start + len(self._held)) < offset:
            self._held, self._start = bytearray(), end
            if not self._extend(end, offset):
                break
        del self._held[: offset - self._start]
        self._start = offset

    def records(self, table: Array) -> Fetched:
        start = int(table[0, 0])
        data = np.frombuffer(self.read(start, int(table[-1, 1])), np.uint8)
        return Fetched(table[:, :1] + (data.ctypes.data - start), np.diff(table[:, :2]), [data])


def _frames(file: File, framing: Framing, start: Any) -> Iterator[tuple[_Buffer, Header, Frames]]:
    if file.store is not None:
        file.store.refresh()
    file.check_unchanged()
    header, first_record = framing.read_header(data := _Buffer(file, framing))
    data.release((start := start or first_record)[0])
    yield data, header, Frames(np.empty((0, framing.width), np.int64), start)
    for frames in framing.frames(data, header, start):
        yield data, header, frames
        data.release(frames.resume_at[0])


def _sample(file: File, framing: Framing) -> Sample:
    damage: dict[str, str] = {}

    def first_records(most_rows: int, most_bytes: int) -> list[bytes]:
        records: list[bytes] = []
        for data, _, frames in _frames(file, framing, None):
            if frames.damage:
                damage[str(len(records))] = frames.damage
            table = frames.table[: most_rows - len(records)]
            if len(table := table[: max(table[:, 1].searchsorted(most_bytes), not records)]):
                records += data.records(table).strings()
            if len(table) < len(frames.table):
                break
        return records

    return Sample(file.path, next(_frames(file, framing, None))[1], first_records, damage)


@dataclasses.dataclass
class _CountingRequest(ReadRequest):
    counts: collections.Counter[str]

    def count(self, name: str, rows: Array) -> None:
        self.counts[name] += len(rows)


@dataclasses.dataclass(frozen=True, eq=False)
class ScannedRecords(ShardSource):
    """Each file is a shard. It gives the rows that `IndexedRecords` would, in their order."""

    files: Sequence[File]
    form: RecordFormat
    decoder: Decoder

    @classmethod
    def of(cls, files: Sequence[File], form: RecordFormat) -> ScannedRecords:
        samples = [_sample(file, form.framing) for file in framing.sampled(files)]
        return cls(files, form, form.decoder(samples, {s.path: s.header for s in samples}))

    def __post_init__(self) -> None:
        vars(self).update(name=self.form.name, schema=self.decoder.schema)

    def shard_count(self) -> int:
        return len(self.files)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(files=files.identity(self.files), data=files.sample(self.files))

    def cache_key(self) -> Any:
        stamps = [file.stamp for file in self.files]
        return [repr(self.schema.spec_tree()), self.decoder.options(), stamps]

    def scan(self, shard: int, start: Any, context: Context) -> Iterator[ShardBlock]:
        for data, header, frames in _frames(self.files[shard], self.form.framing, start):
            table, counts = frames.table, collections.Counter(empty_rows=frames.empty_rows)
            bad, found = BadRecordError(0, frames.damage) if frames.damage else None, []
            while count := len(table) if bad is None else bad.row:
                rows, scratch = np.arange(count), context.scratch
                request = _CountingRequest(rows, context, counts, allocate=scratch)
                try:
                    found = self.decoder.decode(
                        data.records(table[:count]), [(header, rows)], request
                    )
                    break
                except BadRecordError as error:  # the rows before it are delivered first
                    bad = error
            if bad is None:
                yield ShardBlock(found, frames.resume_at, counts)
                continue
            yield ShardBlock(found, None, counts)
            where = framing.where_is(table[bad.row].tolist(), data.is_converted)
            raise DataError(f"{self.name}: the record at {where} of {data.path!r}: {bad.why}.")
