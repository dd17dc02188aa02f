"""`mix`: parts interleaved in exact proportions. `algorithms/mixing.py` decides the turns."""

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import mixing
from jaxfeed.contracts.operation import Fingerprint
from jaxfeed.lazy import lazy
from jaxfeed.ops.join import RowJoin
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array
from jaxfeed.streams.cursor import Cursor, Position, Traversal
from jaxfeed.streams.in_turn import TURNS_AT_ONCE, ready_in_turn, take_in_turn
from jaxfeed.streams.tables import Items
from jaxfeed.streams.windows import open_cursor, parse_position


class MixPosition(NamedTuple):
    """The rows taken so far, each ended part with its length, and every part's position."""

    rows: int
    ended: tuple[tuple[int, int], ...]
    parts: list[Position]


@dataclasses.dataclass(frozen=True, eq=False)
class Mix(RowJoin):
    """Takes each row from the part whose turn it is.

    Attributes:
        in_order: It is a stream even if its parts are Datasets, so each has a position of its own.
    """

    name = "mix"
    has_mix = True

    schedule: mixing.Schedule
    in_order: bool = dataclasses.field(default=False, kw_only=True)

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
        return Fingerprint(**self.schedule.fingerprint_parts(rows_read))

    def left_out(self) -> collections.Counter[str]:
        if not self.random_access:  # the cursor counts them when the mix ends
            return super().left_out()
        used = zip(self.parts, self._timeline.counts(self.length), strict=True)
        unused = sum(part.length - n for part, n in used if ENDLESS not in (part.length, n))
        return super().left_out() + collections.Counter(unmixed_rows=unused)

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return self._timeline.counts(rows_read)

    def parse_position(self, stored: Any) -> MixPosition:
        rows, ended, parts = stored
        parts = list(map(parse_position, self.parts, parts))
        return MixPosition(rows, tuple(map(tuple, ended)), parts)

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        return _MixCursor(self, traversal, position)


class _MixCursor(Cursor):
    """Assumes that each part is endless. When one ends, it works out the turns again."""

    def __init__(self, mix: Mix, traversal: Traversal, position: Any) -> None:
        self._schedule, self._traversal, self.position = mix.schedule, traversal, position
        lengths = [part.length for part in mix.parts]
        if (lane := traversal.lane) is not None:  # or all lanes would read the same part at once
            self._schedule = dataclasses.replace(
                mix.schedule, seed=lane.distinct(mix.schedule.seed)
            )
            epoch = traversal.random_epoch
            lengths = [lane.length(p.length, epoch) if p.random_access else None for p in mix.parts]
        self._row: int
        self._ended: tuple[tuple[int, int], ...]
        self._row, self._ended, inner = position or (0, (), [None] * len(mix.parts))
        self._unread = {
            part: n for part, n in enumerate(lengths) if n not in (None, ENDLESS)
        }  # to count once
        self._parts = [
            open_cursor(p, traversal, at) for p, at in zip(mix.parts, inner, strict=True)
        ]
        known = dict.fromkeys(range(len(self._parts)), ENDLESS) | dict(self._ended)
        self._timeline = mixing.Timeline(self._schedule, list(known.values()))
        self._turns = self._ranks = np.empty(0, np.int64)

    def ready(self, wanted: int) -> int:
        while self._row < self._timeline.length:
            if not len(self._turns):
                stop = min(self._row + TURNS_AT_ONCE, self._timeline.length)
                self._turns, self._ranks = self._timeline.locate(np.arange(self._row, stop))
            turns, first = self._turns[:wanted], int(self._turns[0])
            if self._parts[first].ready(int((turns == first).sum())):
                return ready_in_turn(turns, self._parts)
            self._ended += ((first, int(self._ranks[0])),)
            self._timeline = self._timeline.with_length(*self._ended[-1], self._row)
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
        self.position = MixPosition(self._row, self._ended, [part.position for part in self._parts])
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
