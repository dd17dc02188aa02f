"""TFRecord files: each record is its length, a CRC of that, its bytes, and a CRC of those."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import framing, nested
from jaxfeed.readers.examples.examples import Parser, Parses
from jaxfeed.readers.framing import BadRecordError, Frames, Header, PlainBytes, RecordFormat, Sample
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.storage import compression, limits
from jaxfeed.storage.files import File
from jaxfeed.storage.progress import Advance
from jaxfeed.storage.ranges import Fetched

HEADER_BYTES, _FOOTER_BYTES = 12, 4


class TFRecordFraming:
    """Follows the lengths. After a damaged one, it searches for the next sound header."""

    width: ClassVar[int] = 2

    def key(self) -> Any:
        return "tfrecord"

    def converted(self, file: File, advance: Advance) -> Iterable[bytes] | None:
        head = file.read(0, 16)
        is_plain = len(head) >= HEADER_BYTES and _length(head) >= 0
        if not is_plain and (compression.is_compressed(head) or compression.is_zlib(head)):
            return compression.chunks(file, advance, may_be_zlib=True)
        return None

    def read_header(self, data: PlainBytes) -> tuple[Header, list[int]]:
        return {}, [0]

    def frames(self, data: PlainBytes, header: Header, start: list[int]) -> Iterator[Frames]:
        from jaxfeed.readers import scan_kernels as kernels

        (at,) = start
        spans = np.empty((framing.SCAN_BYTES // (HEADER_BYTES + _FOOTER_BYTES), 2), np.int64)
        while len(array := data.view(at, at + framing.SCAN_BYTES)):
            count, stop = kernels.find_records(array, limits.RECORD_BYTES, spans)
            frames = Frames(spans[:count] + at, [at + stop]) if count else _one(data, at)
            if frames is None:
                why = data.cut or "the file ends within it, so it was cut short"
                yield Frames.damaged(why, at, [at])
                return
            yield frames
            (at,) = frames.resume_at
        if data.cut:
            yield Frames.damaged(data.cut, at, [at])


def _length(header: bytes) -> int:
    from jaxfeed.readers import scan_kernels as kernels

    return kernels.record_length(np.frombuffer(header, np.uint8), 0)


def _one(data: PlainBytes, at: int) -> Frames | None:
    """Frames a record that is long or damaged. Returns `None` if the file ends within it."""
    if len(header := data.read(at, at + HEADER_BYTES)) < HEADER_BYTES:
        return None
    stop = at + HEADER_BYTES + (length := _length(header)) + _FOOTER_BYTES
    if length > limits.RECORD_BYTES:
        why = f"its {length} bytes are over the limit of {limits.RECORD_BYTES}"
        return Frames.damaged(why, at, [stop])
    if length >= 0:
        return Frames(np.array([[at, stop]]), [stop]) if data.read(stop - 1, stop) else None
    from jaxfeed.readers import scan_kernels as kernels

    stop = at + 1
    while len(chunk := data.read(stop, stop + framing.SCAN_BYTES)) >= HEADER_BYTES:
        if (place := kernels.find_header(np.frombuffer(chunk, np.uint8), 0)) >= 0 or at == 0:
            break
        stop += len(chunk) - HEADER_BYTES + 1
    else:
        place = len(chunk) if at else -1
    if place < 0:
        raise DataError(
            f"read_tfrecord: {data.path!r} is not a TFRecord file: record 0, at offset 0, has a "
            f"wrong CRC and starts with {header!r}. Check the pattern."
        )
    why = f"its length has a wrong CRC, so {stop + place - at} bytes are lost"
    return Frames.damaged(why, at, [stop + place])


@dataclasses.dataclass(frozen=True)
class TFRecordDecoder:
    """Checks each record's CRCs, and gives it as `bytes` or as `parser` parses it."""

    parser: Parses | None

    @property
    def schema(self) -> Schema:
        return self.parser.schema if self.parser else Schema.of(Spec((), bytes))

    def options(self) -> Any:
        return self.parser and self.parser.options()

    def decode(self, records: Fetched, headers: Any, request: ReadRequest) -> list[Column]:
        data, spans = checked(records, request.context.scratch)
        if self.parser is not None:
            return self.parser.parse(data, spans, request)
        view = data.data
        return [nested.objects((view[a:b].tobytes() for a, b in spans.tolist()), len(spans))]


def checked(records: Fetched, allocate: Allocate) -> tuple[Array, Array]:
    """Copies framed records and checks their CRCs. Returns the copy, and the span of each in it."""
    from jaxfeed.readers import scan_kernels

    framed = records.joined(allocate)
    data, offsets = framed.values, framed.offsets
    if (row := scan_kernels.first_corrupt(data, offsets)) >= 0:
        raise BadRecordError(row, "its CRC is wrong, so its bytes have been damaged")
    return data, np.column_stack([offsets[:-1] + HEADER_BYTES, offsets[1:] - _FOOTER_BYTES])


def tfrecord_format(parser: Parser | None) -> RecordFormat:
    def decoder(samples: Iterable[Sample], headers: Any) -> TFRecordDecoder:
        if parser is not None:  # the first record of all nearly always settles it
            parser.refuse_absent(_growing(sample) for sample in samples)
        return TFRecordDecoder(parser)

    return RecordFormat("read_tfrecord", TFRecordFraming(), decoder)


def _growing(sample: Sample) -> Iterator[bytes]:
    yield from sample.read(1, 1)
    yield from sample.first_records()[1:]
