"""Reads some steps of a TFDS row, such as an RLDS episode, by an index of where each step lies.

One scan parses every record, and writes an entry for each shard. `counts` has an int64 for each
record: its steps, or -1 if it must be read whole. `cuts` has, for each of the others, two tables of
uint32 with a column for each list of the Example, and a last column of checksums. The first has two
rows: where the lists that are no steps start and end. The second has a row for each step's start,
and one for the last step's end. Places count from the start of the record.

A record's own CRC covers all of it, so the checksums stand in for that when only a part is read.
"""

from __future__ import annotations

import dataclasses
import functools
import pathlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.step_source import StepReader
from jaxfeed.readers import nested
from jaxfeed.readers.examples import examples, tfrecord
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.indexed import IndexedSource
from jaxfeed.readers.tfds.tfds_examples import TfdsParser
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups, locate
from jaxfeed.rows.spec import Array, Spec
from jaxfeed.storage import index
from jaxfeed.storage.files import File
from jaxfeed.storage.ranges import Fetched, Ranges
from jaxfeed.storage.records import Records

if TYPE_CHECKING:
    from jaxfeed.readers.tfds.tfds_rows import TfdsRows

_WHOLE_BYTES = 1 << 24  # of the records that are unpacked at a time, if parts cannot be fetched
_VERSION = 2  # of the entries
_WORD = np.dtype("<u4")


@dataclasses.dataclass(frozen=True, eq=False)
class _Layout:
    """Which of an Example's lists hold steps. The others, which are carried along, come first."""

    parser: TfdsParser
    stepped: tuple[int, ...]

    @lazy
    def carried(self) -> tuple[int, ...]:
        return tuple(n for n in range(len(self.parser.features)) if n not in self.stepped)

    @lazy
    def names(self) -> list[str]:
        return self.parser.names(self.carried + self.stepped)

    @lazy
    def kinds(self) -> Array:
        """For each list, which kind holds its steps, or 0."""
        specs = (spec for n in self.stepped for spec in self.parser.lists[n].values())
        return np.array([0] * self.split + list(map(examples.list_kind, specs)))

    @lazy
    def strings(self) -> tuple[int, ...]:
        """The features that have one `bytes` in each step, such as images. They need no parsing."""
        features = self.parser.features
        lists = (n for n in self.stepped if len(features[n].shape) == 1)
        return tuple(n for n in lists if features[n].spec.dtype is bytes)

    @lazy
    def copied_kinds(self) -> Array:
        """`kinds`, with those features told apart."""
        from jaxfeed.readers.tfds.step_kernels import STRINGS

        return np.where(np.isin(self.names, self.parser.names(self.strings)), STRINGS, self.kinds)

    @lazy
    def split(self) -> int:
        """The number of lists that are carried along."""
        return len(self.parser.names(self.carried))

    @lazy
    def widths(self) -> tuple[int, int]:
        return self.split + 1, len(self.names) - self.split + 1

    @lazy
    def runs(self) -> TfdsParser:
        """Parses a record that has been cut down to any number of steps."""
        features = list(self.parser.features)
        for n in self.stepped:
            spec = Spec((None, *features[n].shape[1:]), features[n].spec.dtype)
            features[n] = dataclasses.replace(features[n], spec=spec)
        return TfdsParser(features)

    def tables(self, data: Array, spans: Array) -> Iterator[tuple[int, bytes]]:
        """Yields each record's number of steps and its tables, or raises for any bad record."""
        from jaxfeed.readers.examples import example_kernels
        from jaxfeed.readers.tfds import step_kernels

        located, filled = examples.locate(data, spans, self.names), list[Array]()
        found = self.parser.columns(data, located[self.split :], self.stepped, np.empty, filled)
        lengths = np.array(list(map(columns.lengths, found)))
        steps, odd = lengths[0], (lengths != lengths[0]).any(axis=0)
        for rows in filled:  # a run would be padded to another size than its whole row is
            odd[rows] = True
        edges, lists = ragged.offsets_of(steps + 1), np.empty_like(spans)
        cuts = np.empty((self.widths[1] - 1, edges[-1]), np.int64)
        for out, places, kind in zip(
            cuts, located[self.split :], self.kinds[self.split :], strict=True
        ):
            example_kernels.open_features(data, places, np.empty_like(steps), lists)
            step_kernels.find_steps(data, lists, kind, steps, out, odd)
        bounds = located[: self.split].transpose(1, 2, 0).reshape(2 * len(spans), self.split)
        carried = _table(data, bounds, np.ones_like(steps), spans[:, 0])
        stepped = _table(data, cuts.T, steps, spans[:, 0])
        for row, count in enumerate(steps.tolist()):
            own = carried[2 * row : 2 * row + 2], stepped[edges[row] : edges[row + 1]]
            yield (-1, b"") if odd[row] else (count, own[0].tobytes() + own[1].tobytes())


def _table(data: Array, cuts: Array, steps: Array, origins: Array) -> Array:
    from jaxfeed.readers.tfds import step_kernels

    table = np.zeros((len(cuts), cuts.shape[1] + 1), np.int64)
    table[:, :-1] = np.maximum(cuts - np.repeat(origins, steps + 1)[:, None], 0)  # if absent
    step_kernels.add_checksums(data, table, steps, origins.copy())
    return table.astype(_WORD)


def _scan(
    source: TfdsRows, layout: _Layout, file: int, folder: pathlib.Path, advance: index.Advance
) -> dict[str, Any]:
    def tables(request: ReadRequest) -> list[tuple[int, bytes]]:
        return list(layout.tables(*source.records(request)))

    rows, counts = range(*source.starts[file : file + 2].tolist()), list[int]()
    with (folder / "cuts").open("wb") as cuts:
        for run, found in source.checked_runs(rows, source.files[file].size, tables, advance):
            if isinstance(found, BadRecordError):  # it is raised again if those rows are read
                found = [(-1, b"")] * len(run)
            counts += [count for count, _ in found]
            cuts.writelines(table for _, table in found)
    (folder / "counts").write_bytes(np.array(counts, "<i8").tobytes())
    return {}


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedSteps(StepReader):
    """From TFRecord shards it fetches only the steps. Other formats give whole records to cut."""

    source: TfdsRows
    layout: _Layout
    entries: tuple[index.Entry, ...]
    steps: Array

    @classmethod
    def of(cls, source: TfdsRows, numbers: tuple[int, ...]) -> IndexedSteps | None:
        layout = _Layout(source.parser, numbers)
        for feature in (layout.runs.features[number] for number in numbers):
            if feature.is_ambiguous or (feature.encoding != "none" and not feature.sequences):
                return None
        jobs = [
            index.Job.of(
                file,
                ["steps", _VERSION, source.how(), numbers, count],
                functools.partial(_scan, source, layout, n),
            )
            for n, (file, count) in enumerate(source.declared)
        ]
        entries = index.entries(jobs, "sliding: indexing steps")
        counts = [np.frombuffer(entry.files["counts"].read_all(), "<i8") for entry in entries]
        return cls(source, layout, tuple(entries), np.concatenate(counts).astype(np.int64))

    def counts(self, rows: Array) -> Array:
        return self.steps.take(rows)

    @lazy
    def _table_starts(self) -> Array:
        """Where each record's tables start, in words, were the shards' entries end to end."""
        carried, stepped = self.layout.widths
        return ragged.offsets_of((2 * carried + (self.steps + 1) * stepped) * (self.steps >= 0))

    def read(self, request: ReadRequest, starts: Array, stops: Array) -> list[Column]:
        try:
            return self._parse(request, starts, stops - starts)
        except BadRecordError as bad:
            raise RowError(
                bad.row, DataError(self.source.complaint(request.index[bad.row], bad))
            ) from None

    def _parse(self, request: ReadRequest, starts: Array, steps: Array) -> list[Column]:
        from jaxfeed.readers.tfds import step_kernels

        layout = self.layout
        carried, stepped = self._tables(request, starts, steps)
        edges = ragged.offsets_of(steps + 1)
        begins = np.hstack([carried[::2, :-1], stepped[edges[:-1], :-1]])
        sizes = np.hstack([carried[1::2, :-1], stepped[edges[1:] - 1, :-1]]) - begins
        falls = stepped[1:, :-1] < stepped[:-1, :-1]
        falls[edges[1:-1] - 1] = False
        self._require(not falls.any() and sizes.min() >= 0)

        kinds, offsets = layout.copied_kinds, ragged.offsets_of(steps)
        nbytes = sizes[:, kinds != step_kernels.STRINGS].sum()
        nbytes += sizes.size * step_kernels.HEADER_BYTES
        data = request.context.scratch((int(nbytes),), np.dtype(np.uint8))
        strings = {number: np.empty(offsets[-1], object) for number in layout.strings}
        slots = np.array([each.ctypes.data for each in strings.values()], np.int64)
        slots = slots + offsets[:-1, None] * slots.itemsize
        located, at = np.empty((len(layout.names), len(request), 2), np.int64), 0
        rows = np.column_stack([2 * np.arange(len(request)), edges[:-1], edges[1:] - 1])
        for where, fetched in self._fetch(request, begins, sizes):
            spans = np.empty((len(layout.names), len(where), 2), np.int64)
            pieces = fetched.addresses, kinds, carried, stepped, rows[where]
            damaged = step_kernels.assemble(*pieces, data[at:], spans, slots[where])
            if damaged >= 0:
                why = "it has been damaged since its steps were indexed. Copy the shard again"
                raise BadRecordError(where[damaged], why)
            located[:, where], at = spans + at, at + int(spans[-1, -1, 1])

        wanted, filled = request.wanted(len(layout.runs.features)), list[Array]()
        by_name = dict(zip(layout.names, located, strict=True))
        parsed = [number for number in wanted if number not in strings]
        lists = map(by_name.__getitem__, layout.runs.names(parsed))
        found = iter(layout.runs.columns(data, lists, parsed, request.allocate, filled))
        nested.count_filled(request, filled)
        return [
            ragged.unchecked(strings[n], offsets) if n in strings else next(found) for n in wanted
        ]

    def _require(self, is_sound: Any) -> None:
        """The copies that follow the index do not check bounds."""
        if not is_sound:
            raise DataError(
                f"The index of the steps in {self.source.files[0].path!r}, or in a shard beside "
                "it, is damaged. Delete jaxfeed's cache folder."
            )

    def _tables(self, request: ReadRequest, starts: Array, steps: Array) -> tuple[Array, Array]:
        """Returns the requested records' first tables, and the rows wanted of their second."""
        file_of, _ = locate(self.source.starts, request.index)
        carried, stepped = self.layout.widths
        origins = (
            self._table_starts[request.index] - self._table_starts[self.source.starts[file_of]]
        )
        begins = np.column_stack([origins, origins + 2 * carried + starts * stepped]) * 4
        sizes = np.column_stack([np.full_like(steps, 2 * carried), (steps + 1) * stepped]) * 4
        self._require((begins[:, 1] + sizes[:, 1] <= self._entry_bytes[file_of]).all())
        cuts = Ranges.of(self._cuts, request.context)

        def table(number: int, width: int) -> Array:
            copied = cuts.copy(file_of, begins[:, number], sizes[:, number], request.context)
            return copied.view(_WORD).reshape(-1, width).astype(np.int64)

        return table(0, carried), table(1, stepped)

    @lazy
    def _cuts(self) -> list[File]:
        return [entry.files["cuts"] for entry in self.entries]

    @lazy
    def _entry_bytes(self) -> Array:
        return np.array([file.size for file in self._cuts])

    def _fetch(
        self, request: ReadRequest, begins: Array, sizes: Array
    ) -> Iterator[tuple[Array, Fetched]]:
        """Yields some of the requested rows at a time, with these pieces of their records."""
        if isinstance(stored := self.source.stored, IndexedSource):
            yield np.arange(len(request)), self._from_files(stored.records, request, begins, sizes)
            return
        rows, which = np.unique(request.index, return_inverse=True)
        step = max(_WHOLE_BYTES // max(int((begins + sizes).max()), 1), 1)
        for part, where in groups(which // step):
            own = which[where] - part * step
            asked = ReadRequest(rows[part * step :][:step], request.context)
            try:
                data, spans = self.source.records(asked.replace(locality=request.locality))
            except BadRecordError as bad:
                raise BadRecordError(where[(own == bad.row).argmax()], bad.why) from None
            places = begins[where] + spans[own, :1]
            self._require((places + sizes[where] <= spans[own, 1:]).all())
            yield where, Fetched(places + data.ctypes.data, sizes[where], [data])

    def _from_files(
        self, stored: Records, request: ReadRequest, begins: Array, sizes: Array
    ) -> Fetched:
        context, (file_of, rows) = request.context, locate(self.source.starts, request.index)
        frames = stored.spans(file_of, rows, context)[:, 0]
        starts = begins + frames[:, :1] + tfrecord.HEADER_BYTES
        self._require((starts + sizes <= frames[:, 1:]).all())
        return Ranges.of(stored.files, context).fetch(file_of, starts, starts + sizes, context)
