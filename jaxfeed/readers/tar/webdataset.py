"""Random access to WebDataset tars.

A row of the index holds the sample's first offset twice, the span of its key in the entry's `keys`
file, and then the span of each of the fields that the entry's notes list, or -1 twice.
"""

from __future__ import annotations

import dataclasses
import posixpath
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import indexed, nested
from jaxfeed.readers.indexed import IndexedSource, Part, Scan
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.readers.tar.members import TarSample, Walk
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups, locate
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.runtime.context import Context
from jaxfeed.storage import compression, mapping, records
from jaxfeed.storage.files import File
from jaxfeed.storage.plain_bytes import PlainBuffer
from jaxfeed.storage.read_ahead import ScannedFile

KEY = "__key__"
_MOST_FIELDS = 256


def _samples(scan: Scan) -> tuple[list[TarSample], list[str]]:
    """Groups members by their keys, wherever they lie. Also returns those that are passed over."""
    source = scan.data if scan.data.store is None else ScannedFile.of(scan.data, Context())
    walk, found = Walk(data := PlainBuffer(source, None, least_read=1 << 13)), list[TarSample]()
    data.path, data.cut = scan.path, scan.cut
    latest: dict[str, TarSample] = {}
    contents: dict[Any, Any] = {}
    done = 0
    for name, key, field, offset, span, link, fault in walk.members():
        scan.advance((offset - done) * (scan.data is scan.file))
        # tar stores identical files once, and links the others to the first.
        done, span = offset, contents.get(link) if link else span
        contents[posixpath.normpath(name)] = span
        if not key:
            continue
        if (sample := latest.get(key)) is None or field in sample.members:
            found.append(sample := TarSample(key, offset))
            latest[key] = sample
        sample.members[field] = span or (0, 0)
        if span is None:
            fault = f"{name!r} links to no earlier member. Make the tar with -h"
        sample.damage = fault or sample.damage
    if not walk.end and scan.cut:
        raise DataError(f"read_webdataset: {scan.path!r}: {scan.cut}.")
    scan.cut = walk.damage
    return found, walk.passed_over


def _scan(scan: Scan) -> None:
    if compression.is_compressed(scan.file.read(0, 16)):
        scan.unpack(compression.chunks(scan.file, scan.advance))
    samples, passed_over = _samples(scan)
    if passed_over:
        scan.notes["skipped_files"] = len(passed_over)
    fields = sorted({field for sample in samples for field in sample.members})
    if len(fields) > _MOST_FIELDS:
        raise DataError(
            f"read_webdataset: {scan.file.path!r} has {len(fields)} extensions, such as "
            f"{fields[-1]!r}; the limit is {_MOST_FIELDS}. A name's first dot must end its key."
        )
    if scan.cut and samples:
        last = samples[-1]
        if (
            len(last.members) < len(fields)
            or max(s[1] for s in last.members.values()) > scan.data.size
        ):
            last.damage, scan.cut = scan.cut, None
    scan.notes |= {"width": 4 + 2 * len(fields), "fields": fields}
    rows = []
    with (scan.folder / "keys").open("wb") as keys:
        for number, sample in enumerate(samples):
            if any(stop > scan.data.size for _, stop in sample.members.values()):
                sample.damage = sample.damage or "the file ends within it, so it was cut short"
            if sample.damage:
                scan.notes["damage"][str(number)], sample.members = sample.damage, {}
            row = [sample.offset, sample.offset, keys.tell()]
            row.append(row[-1] + keys.write(sample.key.encode(errors="surrogateescape")))
            rows.append(
                row + [at for field in fields for at in sample.members.get(field, (-1, -1))]
            )
    scan.add(rows)
    if scan.cut:
        scan.add_damage(scan.data.size, scan.cut)


def describe_fields(
    fields: list[str], first: File, chosen: Any, nulls: Any
) -> tuple[Schema, tuple[Leaf, ...]]:
    """Returns the schema and the leaves of samples that have these fields."""
    if not fields:
        raise DataError(f"read_webdataset: {first.path!r} has no member named KEY.EXTENSION.")
    names = nested.chosen("read_webdataset", chosen, [KEY, *fields], repr(first.path))
    leaves = (Leaf((name,), Spec((), str if name == KEY else bytes)) for name in names)
    return nested.arranged(nested.with_fills(leaves, nulls))


@dataclasses.dataclass(frozen=True, eq=False)
class _Fields:
    """Shows a file's samples as records with one piece for each of `names`."""

    part: Part
    names: tuple[str, ...]

    @property
    def data(self) -> File:
        return self.part.data

    @property
    def count(self) -> int:
        return self.part.count

    def spans(self, rows: Array, context: Context) -> Array:
        table, fields = self.part.table(context)[rows], self.part.entry.notes["fields"]
        found = np.full((len(rows), len(self.names), 2), -1)
        for piece, name in enumerate(self.names):
            if name in fields:
                found[:, piece] = table[:, 4 + 2 * fields.index(name) :][:, :2]
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class WebDataset(IndexedSource):
    """Each row is a sample: its key, and the bytes of each member by its extension."""

    name = "read_webdataset"
    noun = "sample"
    schema: Schema
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, files: list[File], columns: Any, nulls: Any) -> WebDataset:
        parts = indexed.parts(files, cls.name, "webdataset", _scan)
        fields = sorted({field for part in parts for field in part.entry.notes["fields"]})
        return cls(parts, *describe_fields(fields, files[0], columns, nulls))

    @lazy
    def _fields(self) -> tuple[str, ...]:
        return tuple(leaf.keys[0] for leaf in self.leaves if leaf.keys[0] != KEY)

    @lazy
    def records(self) -> records.Records:
        names = self._fields or ("",)
        return records.Records([_Fields(part, names) for part in self.parts], len(names))

    def options(self) -> Any:
        return [repr(leaf.fill) for leaf in self.leaves]

    def parse(self, request: ReadRequest) -> list[Column]:
        fetched = self.fetch(request)
        found: list[Column] = []
        filled: list[Array] = []
        for number in request.wanted(len(self.leaves)):
            if (leaf := self.leaves[number]).keys[0] == KEY:
                found.append(self._keys(request))
                continue
            piece = self._fields.index(leaf.keys[0])
            NestedColumn(leaf, [], filled).note_nulls(absent := fetched.sizes[:, piece] < 0)
            found.append(values := nested.objects(fetched.strings(piece), len(request)))
            values[absent] = nested.objects([leaf.fill], 1)
        nested.count_filled(request, filled)
        return found

    def _keys(self, request: ReadRequest) -> Array:
        file_of, rows = locate(self.starts, request.index)
        found = np.empty(len(rows), object)
        for number, where in groups(file_of):
            part = self.parts[number]
            text = mapping.shared(part.entry.files["keys"], request.context).bytes.data
            spans = part.table(request.context)[rows[where], 2:4].tolist()
            found[where] = [str(text[a:b], errors="surrogateescape") for a, b in spans]
        return found
