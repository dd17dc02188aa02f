"""Fetches records, which are ranges of files, by their numbers."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.rows import ragged
from jaxfeed.rows.indices import distinct, groups, locate
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.storage import stores
from jaxfeed.storage.chunks import Chunk, ChunkCache
from jaxfeed.storage.files import File
from jaxfeed.storage.ranges import Fetched, Ranges, download

_READ_AHEAD = 1 << 22
_FEW_PARTS = 4
# The access pattern, which tells a source how much to fetch and keep around each row. `None` is in
# order. `(block, window)` is that of a block shuffle: the rows of an aligned run of `block` rows
# are all wanted within one stretch of `window` reads.
Locality: TypeAlias = tuple[int, int] | None


class Part(Protocol):
    """The records of one file."""

    @property
    def data(self) -> File:
        """Holds the bytes."""

    @property
    def count(self) -> int: ...

    def spans(self, rows: Array, context: Context) -> Array:
        """Returns `[row, piece] -> (start, stop)`. A piece that a record lacks is `(-1, -1)`."""


class Records:
    """The records of several files, end to end.

    Args:
        tables: If given, for each part the file of its spans: a row of int64 for each record, all
            of one width, that starts with the span. They are then gathered without a loop.
    """

    def __init__(self, parts: Sequence[Part], pieces: int = 1, tables: Sequence[File] = ()) -> None:
        self.parts, self._pieces, self._tables = parts, pieces, tables
        self.starts = ragged.offsets_of([part.count for part in parts])
        self.files = [part.data for part in parts]
        self._sizes = np.array([file.size for file in self.files])
        self._row_bytes = np.array(
            [t.size // max(p.count, 1) for t, p in zip(tables, parts, strict=False)]
        )

    def spans(self, part_of: Array, rows: Array, context: Context) -> Array:
        """Returns `[row, piece] -> (start, stop)` of some rows of some parts, checked."""
        if self._tables and len(distinct(part_of, len(self.parts))) > _FEW_PARTS:
            offsets, tables = rows * self._row_bytes[part_of], Ranges.of(self._tables, context)
            spans = tables.copy(part_of, offsets, 16, context).view("<i8").reshape(-1, 1, 2)
        else:
            spans = np.empty((len(rows), self._pieces, 2), np.int64)
            for number, where in groups(part_of):
                spans[where] = self.parts[number].spans(rows[where], context)
        starts, stops, ends = spans[..., 0], spans[..., 1], self._sizes[part_of, None]
        wrong = (starts < 0) | (starts > stops) | (stops > ends)
        if not stops.all():  # only a file's first record can end at its start
            wrong |= (stops == 0) & (rows > 0)[:, None] & (ends > 0)
        if (wrong := wrong & (stops >= 0)).any():
            data = self.files[part_of[wrong.any(axis=1).argmax()]]
            raise DataError(
                f"The index of {data.path!r} is damaged. Delete jaxfeed's cache folder."
            )
        return spans

    def fetch(self, index: Array, context: Context, locality: Locality = None) -> Fetched:
        """Returns some records, in mapped files or in downloaded bytes."""
        part_of, rows = locate(self.starts, index)
        spans, ranges = self.spans(part_of, rows, context), Ranges.of(self.files, context)
        starts, stops = spans[..., 0], spans[..., 1]
        remote = (
            [each for each in groups(part_of) if self.files[each[0]].store]
            if ranges.has_remote
            else []
        )
        if not (remote and (block := self._block(self.parts[remote[0][0]], locality, context))):
            return ranges.fetch(part_of, starts, stops, context)
        places = {
            (self, number, block, first): where[rows]
            for number, where in remote
            for first, rows in groups(index[where] // block * block)
        }
        local = np.ones(len(index), bool)
        local[np.concatenate(list(places.values()))] = False
        found, addresses = (
            ranges.fetch(part_of[local], starts[local], stops[local], context),
            starts.copy(),
        )
        addresses[local], wanted = found.addresses, {key: len(rows) for key, rows in places.items()}
        load = functools.partial(self._load, context)
        for key, (start, data) in ChunkCache.of(context).each(wanted, load, stores.CONNECTIONS):
            found.owners.append(data)
            addresses[places[key]] += data.ctypes.data - start
        return Fetched(addresses, np.where(stops < 0, -1, stops - starts), found.owners)

    def _block(self, part: Part, locality: Locality, context: Context) -> int | None:
        """Returns how many rows to fetch and keep together, if that is worth it and they fit."""
        row_bytes = part.data.size / part.count
        block, window = locality or (max(int(_READ_AHEAD / max(row_bytes, 1)), 1),) * 2
        return block if block > 1 and window * row_bytes <= context.cache_bytes() / 2 else None

    def _load(self, context: Context, key: tuple[Any, int, int, int]) -> Chunk:
        _, number, block, first = key
        part, start = self.parts[number], int(self.starts[number])
        rows = np.arange(max(first - start, 0), min(first - start + block, part.count))
        edges = part.spans(rows, context)
        edges = edges[edges >= 0] if edges.max() >= 0 else np.zeros(1, np.int64)
        ((start, data),) = download(part.data, np.array([[edges.min(), edges.max()]]), context)
        return Chunk((start, np.frombuffer(data, np.uint8)), len(data), len(rows))
