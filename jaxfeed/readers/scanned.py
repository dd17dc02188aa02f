"""Reads files of any `RecordFormat` from front to back, with no index and no local copy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import framing, streamed
from jaxfeed.readers.framing import Decoder, Frames, Framing, Header, RecordFormat, Sample
from jaxfeed.readers.streamed import AT_END, Run, Scanner
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage.files import File
from jaxfeed.storage.plain_bytes import LARGE_BLOCK, SMALL_BLOCK, PlainBuffer
from jaxfeed.storage.ranges import Fetched
from jaxfeed.storage.read_ahead import ScannedFile


def _frames(
    file: File, framing: Framing, start: Any, block_bytes: int = SMALL_BLOCK
) -> Iterator[tuple[PlainBuffer, Header, Frames]]:
    """Yields each run of frames while its bytes are held. The first is empty."""
    data = PlainBuffer(file, framing.converted(file, lambda size: None), block_bytes=block_bytes)
    header, first_record = framing.read_header(data)
    data.release((start := start or first_record)[0])
    yield data, header, Frames(np.empty((0, framing.width), np.int64), start)
    for frames in framing.frames(data, header, start):
        yield data, header, frames
        data.release(frames.resume_at[0])


def _records(data: PlainBuffer, table: Array) -> Fetched:
    start = int(table[0, 0])
    held = data.view(start, int(table[-1, 1]))
    return Fetched(table[:, :1] + (held.ctypes.data - start), table[:, 1:2] - table[:, :1], [held])


def _sample(framing: Framing, file: File) -> Sample:
    damage: dict[str, str] = {}
    file = ScannedFile.of(file, Context())

    @functools.cache
    def first_records(most_rows: int, most_bytes: int) -> list[bytes]:
        records: list[bytes] = []
        for data, _, frames in _frames(file, framing, None):
            if frames.damage:
                damage[str(len(records))] = frames.damage
            table = frames.table[: most_rows - len(records)]
            if len(table := table[: max(table[:, 1].searchsorted(most_bytes), not records)]):
                records += _records(data, table).strings()
            if len(table) < len(frames.table):
                break
        return records

    sample = Sample(file.path, next(_frames(file, framing, None))[1], first_records, damage)
    sample.read(1, 1)  # now, while the other files are being sampled too
    return sample


@dataclasses.dataclass(frozen=True, eq=False)
class RecordScanner(Scanner):
    """Decodes each run of records as soon as it is framed. A scan resumes where framing does."""

    reader: str
    framing: Framing
    decoder: Decoder
    block_bytes: int = SMALL_BLOCK
    minds_doubts: bool = True

    @classmethod
    def of(cls, files: Sequence[File], form: RecordFormat) -> RecordScanner:
        look = functools.partial(_sample, form.framing)
        samples = streamed.sample_files(form.name, files, look, lambda each: any(each.read(1, 1)))
        decoder = form.decoder(samples, {sample.path: sample.header for sample in samples})
        return cls(form.name, form.framing, decoder, minds_doubts=form.minds_doubts)

    @property
    def schema(self) -> Schema:
        return self.decoder.schema

    def options(self) -> Any:
        return self.decoder.options()

    def alone(self) -> Self:
        return dataclasses.replace(self, block_bytes=LARGE_BLOCK)

    def with_objects(self, names: tuple[str, ...]) -> Self:
        return dataclasses.replace(self, decoder=framing.with_objects(self.decoder, names))

    def runs(self, file: File, start: Any, context: Context) -> Iterator[Run]:
        last, scanned = start, ScannedFile.of(file, context)
        for data, header, frames in _frames(scanned, self.framing, start, self.block_bytes):
            if frames.doubt and self.minds_doubts:
                raise DataError(f"{self.reader}: {frames.doubt}")
            if len(frames.table) or frames.empty_rows:
                # Damage at the end of a file frames no bytes, so its place is not a new one.
                last = AT_END if frames.damage and frames.resume_at == last else frames.resume_at
                yield self._run(data, header, frames, last)._replace(
                    counts={"empty_rows": frames.empty_rows}
                )

    def _run(self, data: PlainBuffer, header: Header, frames: Frames, resume_at: Any) -> Run:
        def where(row: int) -> str:
            place = framing.where_is(frames.table[row].tolist(), data.is_converted)
            return f"the record at {place} of {data.path!r}"

        def decode(request: ReadRequest) -> list[Column]:
            records = _records(data, frames.table[request.index])
            return self.decoder.decode(records, [(header, np.arange(len(request)))], request)

        if frames.damage:
            return Run.damaged(where, frames.damage, resume_at)
        release = functools.partial(data.shrink, frames.resume_at[0])
        return Run(range(len(frames.table)), decode, where, resume_at, release=release)
