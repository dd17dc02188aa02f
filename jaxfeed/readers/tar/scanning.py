"""Reads WebDataset tars in order. A sample is a run of adjacent members that share a key."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import nested, streamed
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.readers.streamed import AT_END, Run, Scanner
from jaxfeed.readers.tar.members import TarSample, Walk
from jaxfeed.readers.tar.webdataset import KEY, describe_fields
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage import plain_bytes
from jaxfeed.storage.files import File
from jaxfeed.storage.read_ahead import ScannedFile

_BLOCK_BYTES = 1 << 20
_SAMPLES_SEEN = 64  # of each sampled file, to learn the fields


def _samples(file: File, start: int) -> Iterator[tuple[TarSample, int, int]]:
    """Yields the samples from an offset on, each with the offset after it.

    With each comes the number of members that were passed over since the one before.
    """
    walk, sample, end = Walk(data := plain_bytes.unpacked(file, _BLOCK_BYTES), start), None, start
    fields_of: dict[str, Collection[str]] = {}
    for name, key, field, offset, span, _, fault in walk.members():
        if not key:
            continue
        if sample and (sample.key != key or field in sample.members):
            fields_of[sample.key] = tuple(sample.members)
            yield sample, offset, len(walk.passed_over)
            sample, end, walk.passed_over = None, offset, []
        if sample is None and field not in fields_of.get(key, (field,)):
            raise DataError(
                f"read_webdataset: {name!r} in {file.path!r} does not lie beside the other members "
                "of its sample, which stream=True needs. Omit it, or make the tar with --sort=name."
            )
        sample = sample or TarSample(key, end)
        if span is None:
            fault = f"{name!r} is a link. Make the tar with -h --hard-dereference"
        sample.members[field] = content = data.read(*span) if span and not fault else b""
        if span and not fault and len(content) < span[1] - span[0]:
            fault = data.cut or "the file ends within it, so it was cut short"
        sample.damage = sample.damage or fault
    if sample:
        yield sample, walk.end, len(walk.passed_over)
    if walk.damage and not (sample and sample.damage):
        yield TarSample("", walk.end, damage=walk.damage), walk.end, 0


@dataclasses.dataclass(frozen=True, eq=False)
class TarScanner(Scanner):
    """A scan resumes at the offset of a sample. Unless `reads_all`, it ignores other fields."""

    schema: Schema
    leaves: tuple[Leaf, ...]
    reads_all: bool

    @classmethod
    def of(cls, files: Sequence[File], chosen: Any, nulls: Any) -> TarScanner:
        def fields_of(file: File) -> set[str]:
            samples = _samples(ScannedFile.of(file, Context()), 0)
            return {
                f for each, _, _ in itertools.islice(samples, _SAMPLES_SEEN) for f in each.members
            }

        fields = set[str]().union(*streamed.sample_files("read_webdataset", files, fields_of, bool))
        if chosen is not None and isinstance(nulls, Mapping):
            fields |= nulls.keys() & set(chosen)  # a rare field, which the samples may lack
        return cls(*describe_fields(sorted(fields), files[0], chosen, nulls), chosen is None)

    def options(self) -> Any:
        return [repr(leaf.fill) for leaf in self.leaves]

    def runs(self, file: File, start: Any, context: Context) -> Iterator[Run]:
        def run(held: list[TarSample], resume_at: Any) -> Run:
            def where(row: int) -> str:
                return f"the sample {held[row].key!r} at offset {held[row].offset} of {file.path!r}"

            decode, counts = functools.partial(self._decode, held), {"skipped_files": skipped}
            return Run(range(len(held)), decode, where, resume_at, counts)

        held, skipped = list[TarSample](), 0
        for sample, stop, passed_over in _samples(ScannedFile.of(file, context), start or 0):
            held.append(sample)
            skipped += passed_over
            if stop - held[0].offset >= _BLOCK_BYTES and not sample.damage:
                yield run(held, stop)
                held, skipped = [], 0
        if held:
            yield run(held, AT_END)

    def _decode(self, held: list[TarSample], request: ReadRequest) -> list[Column]:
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
