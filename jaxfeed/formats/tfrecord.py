"""TFRecord files: each record is its length, a CRC of that, its bytes, and a CRC of those."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.formats import indexed, nested
from jaxfeed.formats.base import BadRecordError
from jaxfeed.formats.examples import Parser
from jaxfeed.formats.indexed import IndexedNode, Scan
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.storage import compression, limits
from jaxfeed.storage.files import File

_HEADER, _FOOTER = 12, 4


@dataclasses.dataclass(frozen=True, eq=False)
class TFRecords(IndexedNode):
    name = "read_tfrecord"
    parser: Parser | None

    @classmethod
    def of(cls, files: list[File], parser: Parser | None) -> TFRecords:
        return cls(indexed.parts(files, cls.name, "tfrecord", _scan), parser)

    def find_schema(self) -> Schema:
        return self.parser.schema if self.parser else Schema.of(Spec((), bytes))

    def options(self) -> Any:
        return self.parser and self.parser.options()

    def parse(self, request: Request) -> list[Column]:
        from jaxfeed.formats import scan_kernels

        framed = self.fetch(request).joined(request.context.scratch)
        data, offsets = framed.values, framed.offsets
        if (row := scan_kernels.first_corrupt(data, offsets)) >= 0:
            raise BadRecordError(row, "its CRC is wrong, so its bytes have been damaged")
        spans = np.column_stack([offsets[:-1] + _HEADER, offsets[1:] - _FOOTER])
        if self.parser is not None:
            return self.parser.parse(data, spans, request)
        view = data.data
        return [nested.objects((view[a:b].tobytes() for a, b in spans.tolist()), len(spans))]


def _scan(scan: Scan) -> None:
    from jaxfeed.formats import scan_kernels as kernels

    head = scan.file.read(0, 16)
    is_plain = len(head) >= _HEADER and kernels.record_length(np.frombuffer(head, np.uint8), 0) >= 0
    if not is_plain and (compression.is_compressed(head) or compression.is_zlib(head)):
        scan.unpack(compression.chunks(scan.file, scan.advance, may_be_zlib=True))
    size, at = scan.data.size, 0
    spans = np.empty((min(size, indexed.SCAN_BYTES) // (_HEADER + _FOOTER) + 1, 2), np.int64)
    while at < size:
        chunk = scan.read(at)
        count, stop = kernels.find_records(chunk, 0, size - at, limits.RECORD_BYTES, spans)
        scan.add(spans[:count] + at)
        at += stop
        if count:
            continue
        length = kernels.record_length(chunk, 0) if len(chunk) >= _HEADER else None
        if length is None or (length >= 0 and length <= limits.RECORD_BYTES):
            scan.add_damage(at, scan.cut or "the file ends within it, so it was cut short")
            return
        if length > 0:
            scan.add_damage(at, f"its {length} bytes are over the limit of {limits.RECORD_BYTES}")
            at += length + _HEADER + _FOOTER
            continue
        following = _next_header(scan, at + 1, size if at else min(size, indexed.SCAN_BYTES))
        if at == 0 and following == size:
            raise DataError(
                f"read_tfrecord: {scan.file.path!r} is not a TFRecord file: record 0, at offset 0, "
                f"has a wrong CRC and starts with {bytes(chunk[:_HEADER])!r}. Check the pattern."
            )
        scan.add_damage(at, f"its length has a wrong CRC, so {following - at} bytes are lost")
        at = following
    if scan.cut:
        scan.add_damage(size, scan.cut)


def _next_header(scan: Scan, at: int, until: int) -> int:
    """Returns where the records go on after damage, or the file's end."""
    from jaxfeed.formats import scan_kernels as kernels

    while at + _HEADER <= until:
        chunk = scan.read(at)
        if (place := kernels.find_header(chunk, 0)) >= 0:
            return at + place
        at += len(chunk) - _HEADER + 1
    return scan.data.size
