"""Reads WebDataset tars in order. A sample is a run of adjacent members that share a key."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.shard_source import ShardBlock
from jaxfeed.readers import nested, streamed
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.readers.streamed import AT_END, StreamedFiles
from jaxfeed.readers.tar import tar
from jaxfeed.readers.tar.webdataset import KEY, describe_fields
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage import paths, plain_bytes
from jaxfeed.storage.files import File
from jaxfeed.storage.plain_bytes import PlainBuffer, PlainFile
from jaxfeed.storage.read_ahead import StreamedFile

_BLOCK_BYTES = 1 << 20
_SAMPLES_SEEN = 64  # of each sampled file, to learn the fields


@dataclasses.dataclass
class _Sample:
    """A sample's members by field, and the offsets of its first header and of the next sample's."""

    key: str
    start: int
    stop: int = 0
    members: dict[str, bytes] = dataclasses.field(default_factory=dict)
    damage: str | None = None
    passed_over: int = 0


def _samples(file: File, start: int) -> Iterator[_Sample]:
    """Yields the samples from an offset on. Damage that ends the file has a `stop` of 0."""
    data, passed_over = plain_bytes.unpacked(file), list[str]()
    data.release(end := start)
    sample = None
    try:
        archive = tarfile.TarFile(fileobj=cast(Any, PlainFile(data, start)), tarinfo=tar.Header)
        while member := archive.next():
            cast(Any, archive).members.clear()  # or it would list them all
            if place := tar.place_of(member, passed_over):
                key, field = place
                if sample and (sample.key != key or field in sample.members):
                    yield dataclasses.replace(sample, stop=end, passed_over=len(passed_over))
                    sample, passed_over = None, []
                sample = sample or _Sample(key, end)
                _add(sample, field, member, data)
            end = archive.offset
            data.release(end - 1)  # tarfile reads that byte again, to see that it is there
    except (tarfile.TarError, ValueError, RecursionError) as error:
        if isinstance(error, DataError):
            raise
        if not end and not data.cut:
            raise DataError(
                f"read_webdataset: {file.path!r} is not a tar file ({error})."
            ) from None
    damage = _damage_at_end(data, end)
    if sample:
        yield dataclasses.replace(sample, stop=end, passed_over=len(passed_over))
    if damage and not (sample and sample.damage):
        yield _Sample("", end, damage=damage)


def _add(sample: _Sample, field: str, member: tarfile.TarInfo, data: PlainBuffer) -> None:
    fault = tar.fault_of(member)
    if not member.isreg():
        fault = f"{member.name!r} is a link. Make the tar with -h --hard-dereference"
    start = member.offset_data
    sample.members[field] = b"" if fault else data.read(start, start + member.size)
    if not fault and len(sample.members[field]) < member.size:
        fault = data.cut or "the file ends within it, so it was cut short"
    sample.damage = sample.damage or fault


def _damage_at_end(data: PlainBuffer, end: int) -> str | None:
    """At damage, tarfile stops as it does at the block of zeros that ends an archive."""
    if data.read(end, end + tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        return data.cut or f"the file is cut short or damaged at offset {end}"
    at = end
    while piece := data.read(at, at + _BLOCK_BYTES):
        if piece.strip(b"\0"):
            return f"more data follows the archive's end at offset {end}, as when cat joins tars"
        data.release(at := at + len(piece))
    return data.cut


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedTars(StreamedFiles):
    """A scan resumes at the offset of a sample. Unless `reads_all`, it ignores other fields."""

    name = "read_webdataset"

    schema: Schema = dataclasses.field(kw_only=True)
    leaves: tuple[Leaf, ...]
    reads_all: bool

    @classmethod
    def of(cls, files: Sequence[File], chosen: Any, nulls: Any) -> StreamedTars:
        def fields_of(file: File) -> set[str]:
            samples = _samples(StreamedFile.of(file, Context()), 0)
            return {f for each in itertools.islice(samples, _SAMPLES_SEEN) for f in each.members}

        fields = set[str]().union(*streamed.sample_files(cls.name, files, fields_of, bool))
        if chosen is not None and isinstance(nulls, Mapping):
            fields |= nulls.keys() & set(chosen)  # a rare field, which the samples may lack
        schema, leaves = describe_fields(sorted(fields), files[0], chosen, nulls)
        return cls(files, leaves, chosen is None, schema=schema)

    def options(self) -> Any:
        return [repr(leaf.fill) for leaf in self.leaves]

    def scan(self, shard: int, start: Any, context: Context) -> Iterator[ShardBlock]:
        if start == AT_END:
            return
        file, held = StreamedFile.of(self.files[shard], context), list[_Sample]()
        paths.refuse_pointer(self.name, file)
        for sample in _samples(file, start or 0):
            held.append(sample)
            if sample.stop - held[0].start >= _BLOCK_BYTES and not sample.damage:
                yield self._block_of(held, file, context, sample.stop)
                held = []
        if held:
            yield self._block_of(held, file, context, AT_END)

    def _block_of(self, held: list[_Sample], file: File, context: Context, at: Any) -> ShardBlock:
        def where(row: int) -> str:
            return f"the sample {held[row].key!r} at offset {held[row].start} of {file.path!r}"

        block = self.block(
            functools.partial(self._decode, held), range(len(held)), where, context, at
        )
        passed_over = sum(sample.passed_over for sample in held)
        return block._replace(counts={**block.counts, "skipped_files": passed_over})

    def _decode(self, held: list[_Sample], request: ReadRequest) -> list[Column]:
        samples = [held[row] for row in request.index.tolist()]
        fields = {leaf.keys[0] for leaf in self.leaves}
        for row, sample in enumerate(samples):
            if sample.damage:
                raise BadRecordError(row, sample.damage)
            if self.reads_all and (others := sample.members.keys() - fields):
                why = f"it has the field {min(others)!r}, which the first samples lack"
                raise BadRecordError(row, f"{why}. List the fields in columns=")
        found: list[Column] = []
        filled: list[Array] = []
        for leaf in self.leaves:
            values = [
                s.key if leaf.keys[0] == KEY else s.members.get(leaf.keys[0]) for s in samples
            ]
            NestedColumn(leaf, [], filled).note_nulls(np.array([v is None for v in values]))
            found.append(
                nested.objects((leaf.fill if v is None else v for v in values), len(values))
            )
        nested.count_filled(request, filled)
        return found
