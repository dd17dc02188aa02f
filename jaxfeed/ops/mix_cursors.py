"""Reads a mix in order: a part at each turn, or many rows of many parts at once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfeed.errors import ClosedError
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.checksums import Checksums, Seen
from jaxfeed.plan.streams.cursor import Cursor, EarlierPosition, Position, Traversal
from jaxfeed.plan.streams.in_turn import TURNS_AT_ONCE, ready_in_turn, take_in_turn
from jaxfeed.plan.streams.positions import window_has_changed
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.windows import gather, open_cursor
from jaxfeed.rows.indices import ENDLESS, groups, up_to
from jaxfeed.rows.spec import Array

if TYPE_CHECKING:
    from jaxfeed.ops.mix import Mix


class MixPosition(NamedTuple):
    """The rows taken so far, each ended part with its length, and every part's position.

    After a change of recipe the turns are those that the new weights would have given from row 0,
    while each part goes on from its own position.

    Attributes:
        offsets: How many more rows each part has given than those turns say.
        parked: By name, the rows that each dropped part gave, and its `EarlierPosition`.
        ahead: How many rows have been taken since all of the above. See `BulkCursor`.
        seen: As in `WindowPosition`, for those rows.
    """

    rows: int
    ended: tuple[tuple[int, int], ...]
    parts: list[Position]
    offsets: list[int] | None = None
    parked: dict[str, tuple[int, EarlierPosition]] | None = None
    ahead: int = 0
    seen: Mapping[str, list[int]] | None = None


class MixCursor(Cursor):
    """Assumes that each part is endless. When one ends, it works out the turns again."""

    def __init__(self, mix: Mix, traversal: Traversal, position: Any) -> None:
        self._schedule, self._traversal, self.position = mix.schedule, traversal, position
        lengths = [part.length for part in mix.parts]
        if (lane := traversal.lane) is not None:
            epoch = traversal.random_epoch
            lengths = [lane.length(p.length, epoch) if p.random_access else None for p in mix.parts]
        self._start: MixPosition = position or MixPosition(0, (), [None] * len(mix.parts))
        self._row, self._ended, offsets = self._start.rows, self._start.ended, self._start.offsets
        self._unread = {  # to count once
            part: length - (offsets[part] if offsets else 0)
            for part, length in enumerate(lengths)
            if length not in (None, ENDLESS)
        }
        is_lean = mix.leaves_rows_unread and traversal.takes_references
        for_parts = traversal.replace(defers=True) if is_lean else traversal
        self._parts: list[Cursor] = []
        for number, (part, at) in enumerate(zip(mix.parts, self._start.parts, strict=True)):
            if traversal.trace and mix.names:
                for_parts = for_parts.replace(trace=traversal.trace.within(mix.names[number]))
            self._parts.append(open_cursor(part, for_parts, at))
        self._timeline = mix.timeline(lane, dict(self._ended))
        self._turns = self._ranks = np.empty(0, np.int64)
        self._to_pass = self._start.ahead
        self._asks_early = not mix.traits.lanes_agree  # hosts must ask the parts in one order

    def ready(self, wanted: int) -> int:
        while self._to_pass and (ready := self._ready(self._to_pass)):
            self._to_pass -= len(self.take(ready))
        return self._ready(wanted if self._asks_early else 1)

    def _ready(self, wanted: int) -> int:
        while self._row < self._timeline.length:
            if not len(self._turns):
                stop = min(self._row + TURNS_AT_ONCE, self._timeline.length)
                self._turns, self._ranks = self._timeline.locate(np.arange(self._row, stop))
            turns, first = self._turns[:wanted], int(self._turns[0])
            if self._parts[first].ready(int((turns == first).sum())):
                return ready_in_turn(turns, self._parts)
            self._ended += ((first, int(self._ranks[0])),)
            self._timeline = self._timeline.with_length(first, self._ended[-1][1], self._row)
            self._turns = self._ranks = np.empty(0, np.int64)
        unread, self._unread = self._unread, {}
        used = self._timeline.counts(self._row) if unread else []
        self._traversal.tally.counts.update(
            unmixed_rows=sum(n - used[p] for p, n in unread.items())
        )
        return 0

    def take(self, count: int) -> Items:
        table = take_in_turn(self._turns[:count], self._parts, self._traversal)
        self._row += count
        self._turns, self._ranks = self._turns[count:], self._ranks[count:]
        parts = [part.position for part in self._parts]
        self.position = MixPosition(self._row, self._ended, parts, *self._start[3:5])
        self._traversal.tally.mix_rows = max(self._traversal.tally.mix_rows, self._row)
        return table

    def laps(self) -> int:
        last_start, quotas = self._schedule.phases[-1]
        ended = dict(self._ended)
        read = [n for n, quota in enumerate(quotas) if quota and n not in ended]
        return min((self._parts[n].laps() for n in read), default=0) * (self._row >= last_start)

    def close(self) -> None:
        for part in self._parts:
            part.close()


class BulkCursor(MixCursor):
    """Takes many rows from each of many endless parts at once, and hands them out from a buffer.

    Asking a part for a row costs as much as asking it for hundreds.
    """

    def __init__(self, mix: Mix, traversal: Traversal, position: Any, size: int) -> None:
        super().__init__(mix, traversal, position)
        self._size, self._offset, self._laps = size, self._start.ahead, 0
        self._before = self._after = self._start._replace(ahead=0, seen=None)
        self._is_checked = mix.traits.reshapes and not traversal.trace
        self._ids = Checksums(up_to(0))
        self._buffer: Items = Table([])
        self._error: Exception | None = None

    def ready(self, wanted: int) -> int:
        while self._offset >= len(self._buffer):
            if self._error is not None:
                raise self._error
            offset, before = self._offset - len(self._buffer), self._after
            self._refill()
            self._offset, self._before = offset, before
            if self._is_checked and len(self._buffer):
                self._ids = Checksums(self._buffer.ids)
                if 0 < offset <= len(self._buffer) and self._start.seen not in (None, self._seen()):
                    self._buffer, self._error = Table([]), window_has_changed()
        return len(self._buffer) - self._offset

    def _seen(self) -> Seen:
        ids = self._ids
        return Seen(lambda count: [ids.of(0, count), 0], self._offset)

    def _refill(self) -> None:
        """If a part fails, the buffer ends where its next row would have been."""
        turns, _ = self._timeline.locate(np.arange(self._row, self._row + self._size))
        by_part, count, allocate = (
            list(groups(turns)),
            self._size,
            self._traversal.run.destination.empty,
        )
        taken, places = list[Items](), list[Array]()
        for number, rows in by_part:
            own: list[Items] = []
            try:
                gather(self._parts[number], int(rows.searchsorted(count)), own)
            except ClosedError:
                raise
            except Exception as error:
                count, self._error = int(rows[sum(map(len, own))]), error
            taken += own
            places.append(rows[: sum(map(len, own))])
        self._buffer = Table([])
        if taken:
            order = np.argsort(np.concatenate(places), kind="stable")[:count]
            self._buffer = tables.joined(taken, np.empty).picked(order, allocate)
        self._row += count
        self._after = self._after._replace(rows=self._row, parts=[p.position for p in self._parts])
        self._laps = super().laps()

    def laps(self) -> int:
        return self._laps  # the parts move only in `_refill`, and asking them all is slow

    def take(self, count: int) -> Items:
        self._offset += count
        seen = self._seen() if self._is_checked else None
        self.position = self._before._replace(ahead=self._offset, seen=seen)
        tally = self._traversal.tally
        tally.mix_rows = max(tally.mix_rows, self._before.rows + self._offset)
        return self._buffer.cut(self._offset - count, self._offset)
