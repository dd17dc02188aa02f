"""Fetches records, which are ranges of files, by their numbers."""

import ctypes
import dataclasses
import types
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, cast

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.rows import ragged
from jaxfeed.rows.columns import FEWEST_RUNS_TO_COMPILE, Allocate
from jaxfeed.rows.indices import distinct, groups, locate
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import mapping, stores
from jaxfeed.storage.chunks import Chunk, ChunkCache
from jaxfeed.storage.files import File
from jaxfeed.storage.mapping import MappedFiles

_GAP = 1 << 16  # reading this much more costs less than another request
_LONGEST_READ = 1 << 24
_READ_AHEAD = 1 << 22
_FEW_PARTS = 4


class Part(Protocol):
    """The records of one file."""

    @property
    def data(self) -> File:
        """Holds the bytes."""

    @property
    def count(self) -> int: ...

    def spans(self, rows: Array, context: Context) -> Array:
        """Returns `[row, piece] -> (start, stop)`. A piece that a record lacks is `(-1, -1)`."""


@dataclasses.dataclass(frozen=True)
class Fetched:
    """Pieces of records, in memory that `owners` keeps alive. One that is absent is -1 long."""

    addresses: Array
    sizes: Array
    owners: list[Any]

    def in_one_array(self) -> tuple[Array, Array]:
        """Returns bytes that span the records' first pieces, and each one's start and stop in them.

        Nothing is copied. The array keeps the records alive, and may be read only within them.
        """
        edges = np.empty((len(self.sizes), 2), np.int64)
        np.subtract(self.addresses[:, 0], low := int(self.addresses[:, 0].min()), out=edges[:, 0])
        np.add(edges[:, 0], self.sizes[:, 0], out=edges[:, 1])
        described = {"data": (low, True), "shape": (int(edges.max()),), "typestr": "|u1"}
        return np.asarray(types.SimpleNamespace(__array_interface__=described, owner=self)), edges

    def select(self, rows: Array) -> "Fetched":
        return Fetched(self.addresses[rows], self.sizes[rows], self.owners)

    def strings(self, piece: int = 0) -> list[bytes]:
        sizes = np.maximum(self.sizes[:, piece], 0)
        return list(map(ctypes.string_at, self.addresses[:, piece].tolist(), sizes.tolist()))

    def views(self) -> Iterator[Any]:
        """Yields each record's first piece as a buffer, which is valid while this object lives."""
        for address, size in zip(
            self.addresses[:, 0].tolist(), self.sizes[:, 0].tolist(), strict=True
        ):
            yield (ctypes.c_char * size).from_address(address)

    def joined(self, allocate: Allocate) -> Ragged:
        """Returns a copy of each record's first piece, end to end."""
        addresses, sizes = self.addresses[:, 0].copy(), self.sizes[:, 0].copy()
        offsets = ragged.offsets_of(sizes)
        out = allocate((int(offsets[-1]),), np.dtype(np.uint8))
        if len(sizes) >= FEWEST_RUNS_TO_COMPILE:
            from jaxfeed.rows import kernels

            kernels.copy_runs(0, addresses, out.ctypes.data, offsets[:-1], sizes, 1)
        else:
            places = (offsets[:-1] + out.ctypes.data).tolist()
            for place, address, size in zip(
                places, addresses.tolist(), sizes.tolist(), strict=True
            ):
                ctypes.memmove(place, address, size)
        return ragged.unchecked(out, offsets)


class Records:
    """The records of several files, end to end.

    Args:
        tables: If given, for each part the file of its spans: a row of int64 for each record, all
            of one width, that starts with the span. They are then gathered without a loop.
    """

    def __init__(self, parts: Sequence[Part], pieces: int = 1, tables: Sequence[File] = ()) -> None:
        self.parts, self._pieces, self._tables = parts, pieces, tables
        self.starts = ragged.offsets_of([part.count for part in parts])
        self._data = [part.data for part in parts]
        self._sizes = np.array([file.size for file in self._data])
        self._is_remote = np.array([file.store is not None for file in self._data])
        self._has_remote = bool(self._is_remote.any())

    def _spans(self, part_of: Array, rows: Array, touched: Array, context: Context) -> Array:
        if self._tables and len(touched) > _FEW_PARTS:
            tables = context.resource((self, "tables"), lambda: mapping.MappedFiles(self._tables))
            row_bytes = self._tables[touched[0]].size // self.parts[touched[0]].count
            offsets = (rows * row_bytes)[:, None]
            places, owners = tables.find(part_of, offsets, offsets + 16, context)
            copied = Fetched(places, np.full_like(places, 16), owners).joined(np.empty)
            return copied.values.view("<i8").reshape(-1, 1, 2)
        spans = np.empty((len(rows), self._pieces, 2), np.int64)
        for number, where in groups(part_of):
            spans[where] = self.parts[number].spans(rows[where], context)
        return spans

    def fetch(self, request: ReadRequest) -> Fetched:
        """Returns the requested records, in mapped files or in downloaded bytes."""
        context = request.context
        part_of, rows = locate(self.starts, request.index)
        spans = self._spans(part_of, rows, distinct(part_of, len(self.parts)), context)
        starts, stops, ends = spans[..., 0], spans[..., 1], self._sizes[part_of, None]
        absent, is_zeroed = stops < 0, cast(Array, np.False_)
        if not stops.all():  # only a file's first record can end at its start
            is_zeroed = (stops == 0) & (rows > 0)[:, None] & (ends > 0)
        if (
            wrong := ~absent & ((starts < 0) | (starts > stops) | (stops > ends) | is_zeroed)
        ).any():
            data = self.parts[part_of[wrong.any(axis=1).argmax()]].data
            raise DataError(
                f"The index of {data.path!r} is damaged. Delete jaxfeed's cache folder."
            )
        mapped = context.resource(self, lambda: MappedFiles(self._data))
        if not self._has_remote:
            addresses, owners = mapped.find(part_of, starts, stops, context)
        else:
            at, addresses = ~self._is_remote[part_of], starts.copy()
            addresses[at], owners = mapped.find(part_of[at], starts[at], stops[at], context)
            if remote := [(n, where) for n, where in groups(part_of) if self._is_remote[n]]:
                self._download(request, remote, spans, bases := np.zeros_like(starts), owners)
                addresses += bases
        return Fetched(addresses, np.where(absent, -1, stops - starts), owners)

    def _download(
        self,
        request: ReadRequest,
        remote: list[tuple[int, Array]],
        spans: Array,
        bases: Array,
        owners: list[Any],
    ) -> None:
        """Fetches the spans, and fills in `bases`: where each one's file would start in memory."""

        def keep(start: int, data: bytes) -> int:
            owners.append(view := np.frombuffer(data, np.uint8))
            return view.ctypes.data - start

        if block := self._block(request, self.parts[remote[0][0]]):
            places = {
                (self, number, block, first): where[rows]
                for number, where in remote
                for first, rows in groups(request.index[where] // block * block)
            }
            wanted, context = {key: len(rows) for key, rows in places.items()}, request.context
            found = ChunkCache.of(context).each(
                wanted, lambda key: self._load(*key[1:], context), stores.CONNECTIONS
            )
            for key, (start, data) in found:
                bases[places[key]] = keep(start, data)
            return
        plans = [
            (self.parts[n].data, where, *coalesce(spans[where].reshape(-1, 2)))
            for n, where in remote
        ]
        reads = [(file, start, stop) for file, _, ranges, _ in plans for start, stop in ranges]

        def read(job: tuple[File, int, int]) -> int:
            request.context.check_open()
            job[0].check_once(request.context)
            return keep(job[1], job[0].read(job[1], job[2]))

        fetched = iter(thread_map(read, reads, stores.CONNECTIONS))
        for _, where, ranges, range_of in plans:
            own = np.array([next(fetched) for _ in ranges] or [0])
            bases[where] = own[range_of].reshape(len(where), -1)

    def _block(self, request: ReadRequest, part: Part) -> int | None:
        """Returns how many rows to fetch and keep together, if that is worth it and they fit."""
        row_bytes = part.data.size / part.count
        block, window = request.locality or (max(int(_READ_AHEAD / max(row_bytes, 1)), 1),) * 2
        return (
            block if block > 1 and window * row_bytes <= request.context.cache_bytes() / 2 else None
        )

    def _load(self, number: int, block: int, first: int, context: Context) -> Chunk:
        context.check_open()
        part, start = self.parts[number], int(self.starts[number])
        rows = np.arange(max(first - start, 0), min(first - start + block, part.count))
        edges = part.spans(rows, context)
        edges = edges[edges >= 0] if edges.max() >= 0 else np.zeros(1, np.int64)
        part.data.check_once(context)
        data = part.data.read(int(edges.min()), int(edges.max()))
        return Chunk((int(edges.min()), data), len(data), len(rows))


def coalesce(spans: Array) -> tuple[list[list[int]], Array]:
    """Returns few ranges that cover the spans, and the range that each span lies in."""
    ranges: list[list[int]] = []
    range_of = np.zeros(len(spans), np.int64)
    order = np.argsort(spans[:, 0], kind="stable")
    for number, (start, stop) in zip(order.tolist(), spans[order].tolist(), strict=True):
        if stop < 0:
            continue
        if ranges and start - ranges[-1][1] <= _GAP and stop - ranges[-1][0] <= _LONGEST_READ:
            ranges[-1][1] = max(ranges[-1][1], stop)
        else:
            ranges.append([start, stop])
        range_of[number] = len(ranges) - 1
    return ranges, range_of
