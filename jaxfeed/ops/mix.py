"""`mix`: parts interleaved in exact proportions. `algorithms/mixing.py` decides the turns."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import mixing
from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import ClosedError
from jaxfeed.lazy import lazy
from jaxfeed.ops.join import RowJoin
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Cursor, EarlierPosition, Position, Traversal
from jaxfeed.plan.streams.in_turn import TURNS_AT_ONCE, ready_in_turn, take_in_turn
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.window_node import WindowRows
from jaxfeed.plan.streams.windows import gather, open_cursor, parse_position
from jaxfeed.rows.indices import ENDLESS, groups
from jaxfeed.rows.spec import Array

# A stream of more parts leaves rows unread until they are needed, so that no part holds a window.
_MOST_PARTS_READ_AHEAD = 16
_BULK_ROWS_PER_PART, _BULK_BYTES, _BYTES_OF_TEXT = 64, 1 << 25, 2048


class MixPosition(NamedTuple):
    """The rows taken so far, each ended part with its length, and every part's position.

    After a change of recipe the turns are those that the new weights would have given from row 0,
    while each part goes on from its own position.

    Attributes:
        offsets: How many more rows each part has given than those turns say.
        parked: By name, the rows that each dropped part gave, and its `EarlierPosition`.
        ahead: How many rows have been taken since all of the above. See `_BulkCursor`.
    """

    rows: int
    ended: tuple[tuple[int, int], ...]
    parts: list[Position]
    offsets: list[int] | None = None
    parked: dict[str, tuple[int, EarlierPosition]] | None = None
    ahead: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Mix(RowJoin):
    """Takes each row from the part whose turn it is.

    Attributes:
        in_order: It is a stream even if its parts are Datasets, so each has a position of its own.
        names: The name of each part, if they have names. They are sorted.
        listed: The names in the user's order, which is that of the same mix without names.
    """

    name = "mix"
    has_mix = True

    schedule: mixing.Schedule
    in_order: bool = dataclasses.field(default=False, kw_only=True)
    names: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)
    listed: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)

    @lazy
    def has_named_mix(self) -> bool:
        return self.names is not None or any(part.has_named_mix for part in self.parts)

    @lazy
    def has_named_stream_that_ends(self) -> bool:
        return (
            self.has_named_mix
            and not self.random_access
            and any(
                part.length != ENDLESS or part.has_named_stream_that_ends for part in self.parts
            )
        )

    @property
    def leaves_rows_unread(self) -> bool:
        """Whether its cursor hands out references to rows, if the consumer `takes_references`."""
        return (self.in_order or len(self.parts) > _MOST_PARTS_READ_AHEAD) and not self.is_live

    def timeline(self, lane: Lane | None, lengths: Mapping[int, int]) -> mixing.Timeline:
        """Returns the turns in a lane, given the lengths of the parts that are known to end."""
        schedule = self.schedule
        if lane is not None:  # or all lanes would read the same part at once
            schedule = dataclasses.replace(schedule, seed=lane.distinct(schedule.seed))
        return mixing.Timeline(schedule, [lengths.get(n, ENDLESS) for n in range(len(self.parts))])

    @lazy
    def random_access(self) -> bool:
        return not self.in_order and all(part.random_access for part in self.parts)

    @lazy
    def _timeline(self) -> mixing.Timeline:
        return mixing.Timeline(self.schedule, [part.length for part in self.parts])

    @lazy
    def has_schedule(self) -> bool:
        return len(self.schedule.phases) > 1 or any(part.has_schedule for part in self.parts)

    @lazy
    def cycle(self) -> int:
        return self.schedule.cycle([part.cycle for part in self.parts])

    def locate(self, index: Array) -> tuple[Array, Array]:
        return self._timeline.locate(index)

    @lazy
    def length(self) -> Any:
        lengths = [part.length for part in self.parts]
        if None not in lengths:
            return (
                self._timeline.length
                if not self.in_order or self._timeline.length == ENDLESS
                else None
            )
        last = zip(lengths, self.schedule.phases[-1][1], strict=True)
        goes_on = self.schedule.on_exhausted == "continue"
        return ENDLESS if goes_on and any(n == ENDLESS and quota for n, quota in last) else None

    def fingerprint(self, rows_read: int) -> Fingerprint:
        parts = self.schedule.fingerprint_parts(rows_read)
        if self.names is not None:
            parts["structure"] = [parts["structure"], self.names]
        return Fingerprint(**parts)

    def left_out(self) -> collections.Counter[str]:
        if not self.random_access:  # the cursor counts them when the mix ends
            return super().left_out()
        used = zip(self.parts, self._timeline.counts(self.length), strict=True)
        unused = sum(part.length - n for part, n in used if ENDLESS not in (part.length, n))
        return super().left_out() + collections.Counter(unmixed_rows=unused)

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return self._timeline.counts(rows_read)

    def parse_position(self, stored: Any) -> MixPosition:
        rows, ended, parts, offsets, parked, ahead = MixPosition(*stored)
        parts = list(map(parse_position, self.parts, parts))
        parked = parked and {
            n: (count, parse_position(self, at)) for n, (count, at) in parked.items()
        }
        return MixPosition(
            rows, tuple((n, length) for n, length in ended), parts, offsets, parked, ahead
        )

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        is_plain = traversal.sampling or traversal.is_exact or traversal.lane or not self._bulk_rows
        if is_plain:
            return _MixCursor(self, traversal, position)
        return _BulkCursor(self, traversal, position, self._bulk_rows)

    @lazy
    def _bulk_rows(self) -> int:
        """How many rows to take from the parts at once, or 0. Saved positions depend on it."""
        are_endless = all(part.length == ENDLESS for part in self.parts)
        if len(self.parts) <= _MOST_PARTS_READ_AHEAD or not are_endless or self.is_live:
            return 0
        row_bytes = 1
        try:
            specs = [field.spec for field in self.schema.fields]
            shapes = [spec.shape for spec in specs]
            if not all(spec.is_fixed for spec in specs):
                shapes = WindowRows(self.parts[0]).first_shapes() or shapes
        except Exception:  # it is raised when its row is due
            return 0
        for spec, shape in zip(specs, shapes, strict=True):
            entry_bytes = _BYTES_OF_TEXT if spec.is_text else spec.storage.itemsize
            row_bytes += entry_bytes * math.prod(size or 1 for size in shape or ())
        return max(min(_BULK_ROWS_PER_PART * len(self.parts), _BULK_BYTES // row_bytes), 1)


class _MixCursor(Cursor):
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
        self._parts = [
            open_cursor(p, for_parts, at)
            for p, at in zip(mix.parts, self._start.parts, strict=True)
        ]
        self._timeline = mix.timeline(lane, dict(self._ended))
        self._turns = self._ranks = np.empty(0, np.int64)
        self._to_pass = self._start.ahead

    def ready(self, wanted: int) -> int:
        while self._to_pass and (ready := self._ready(self._to_pass)):
            self._to_pass -= len(self.take(ready))
        return self._ready(wanted)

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


class _BulkCursor(_MixCursor):
    """Takes many rows from each of many endless parts at once, and hands them out from a buffer.

    Asking a part for a row costs as much as asking it for hundreds.
    """

    def __init__(self, mix: Mix, traversal: Traversal, position: Any, size: int) -> None:
        super().__init__(mix, traversal, position)
        self._size, self._offset = size, self._start.ahead
        self._before = self._after = self._start._replace(ahead=0)
        self._buffer: Items = Table([])
        self._error: Exception | None = None

    def ready(self, wanted: int) -> int:
        while self._offset >= len(self._buffer):
            if self._error is not None:
                raise self._error
            offset, before = self._offset - len(self._buffer), self._after
            self._refill()
            self._offset, self._before = offset, before
        return len(self._buffer) - self._offset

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

    def take(self, count: int) -> Items:
        self._offset += count
        self.position = self._before._replace(ahead=self._offset)
        tally = self._traversal.tally
        tally.mix_rows = max(tally.mix_rows, self._before.rows + self._offset)
        return self._buffer.cut(self._offset - count, self._offset)
