"""Streams that read several parts at once. They give the rows that the Dataset joins would."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfeed.algorithms import mixing
from jaxfeed.errors import ClosedError, DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan import joins
from jaxfeed.rows import tree
from jaxfeed.rows.indices import ENDLESS, groups
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.streams import tables
from jaxfeed.streams.cursor import Cursor, Traversal
from jaxfeed.streams.sequence import Join
from jaxfeed.streams.stage import open_cursor
from jaxfeed.streams.tables import Items

_TURNS_AT_ONCE = 1024


def _ready_in_turn(turns: Array, parts: Sequence[Cursor | None]) -> int:
    """Returns how many rows are at hand, if each comes from the part that `turns` names."""
    count = len(turns)
    for number, places in groups(turns):
        if places[0] < count and (held := _ready_early(parts[number], len(places))) < len(places):
            count = min(count, int(places[held]))
    return count


def _ready_early(cursor: Cursor | None, wanted: int) -> int:
    """Asks a part whose turn has not come. If it fails, it will fail again when it is due."""
    try:
        return 0 if cursor is None else cursor.ready(wanted)
    except ClosedError:
        raise
    except Exception:
        return 0


def _take_in_turn(turns: Array, parts: Sequence[Cursor | None], within: Traversal) -> Items:
    taken, places = [], []
    for number, rows in groups(turns):
        part = parts[number]
        assert part is not None
        taken.append(part.take(len(rows)))
        places.append(rows)
    return tables.scattered(taken, places, within.run.destination.empty)


@dataclasses.dataclass(frozen=True, eq=False)
class Mix(Join):
    name = "mix"
    schedule: mixing.Schedule

    has_mix = has_schedule = True

    def find_length(self) -> Any:
        lengths = [part.length for part in self.parts]
        if None not in lengths:
            return mixing.Timeline(self.schedule, lengths).length
        last = zip(lengths, self.schedule.phases[-1][1], strict=True)
        goes_on = self.schedule.on_exhausted == "continue"
        return ENDLESS if goes_on and any(n == ENDLESS and quota for n, quota in last) else None

    def open(self, within: Traversal, position: Any) -> Cursor:
        return _MixCursor(self, within, position)

    def facts(self, reach: int) -> dict[str, Any]:
        return self.schedule.facts(reach)


class _MixCursor(Cursor):
    """Takes every part for endless until it ends, and then lays the timeline out again."""

    def __init__(self, mix: Mix, within: Traversal, position: Any) -> None:
        self._schedule, self._within, self.position = mix.schedule, within, position
        self._row: int
        self._row, ended, inner = position or (0, (), [None] * len(mix.parts))
        lengths = enumerate(part.length for part in mix.parts)
        self._unread = {part: n for part, n in lengths if n not in (None, ENDLESS)}  # to count once
        self._ended = tuple(map(tuple, ended))  # pairs of a part and its length
        self._parts = [open_cursor(p, within, at) for p, at in zip(mix.parts, inner, strict=True)]
        self._lay_out()

    def _lay_out(self) -> None:
        lengths = dict.fromkeys(range(len(self._parts)), ENDLESS) | dict(self._ended)
        self._timeline = mixing.Timeline(self._schedule, list(lengths.values()))
        self._turns = self._ranks = np.empty(0, np.int64)

    def ready(self, wanted: int) -> int:
        while self._row < self._timeline.length:
            if not len(self._turns):
                stop = min(self._row + _TURNS_AT_ONCE, self._timeline.length)
                self._turns, self._ranks = self._timeline.locate(np.arange(self._row, stop))
            turns, first = self._turns[:wanted], int(self._turns[0])
            if self._parts[first].ready(int((turns == first).sum())):
                return _ready_in_turn(turns, self._parts)
            self._ended += ((first, int(self._ranks[0])),)
            self._lay_out()
        unread, self._unread = self._unread, {}
        used = self._timeline.counts(self._row) if unread else []
        self._within.tally.counts.update(unmixed_rows=sum(n - used[p] for p, n in unread.items()))
        return 0

    def take(self, count: int) -> Items:
        table = _take_in_turn(self._turns[:count], self._parts, self._within)
        self._row += count
        self._turns, self._ranks = self._turns[count:], self._ranks[count:]
        self.position = (self._row, self._ended, [part.position for part in self._parts])
        self._within.tally.reach = max(self._within.tally.reach, self._row)
        return table

    def laps(self) -> int:
        last_start, quotas = self._schedule.phases[-1]
        read = [n for n, quota in enumerate(quotas) if quota and n not in dict(self._ended)]
        return min((self._parts[n].laps() for n in read), default=0) * (self._row >= last_start)

    def close(self) -> None:
        for part in self._parts:
            part.close()


@dataclasses.dataclass(frozen=True, eq=False)
class Zip(Join):
    name = "zip"
    structure: tree.Structure

    def find_schema(self) -> Schema:
        return joins.zipped_schema(self.structure, self.parts)

    def find_length(self) -> Any:
        return joins.zipped_length(self.structure, [part.length for part in self.parts])

    @lazy
    def owners(self) -> list[tuple[int, int]]:
        return joins.owners(self.parts)

    def knows_lengths(self, column: int) -> bool:
        part, own = self.owners[column]
        return self.parts[part].knows_lengths(own)

    def open(self, within: Traversal, position: Any) -> Cursor:
        return _ZipCursor(self, within, position)

    def facts(self, reach: int) -> dict[str, Any]:
        return {"structure": self.structure.paths()}


class _ZipCursor(Cursor):
    def __init__(self, node: Zip, within: Traversal, position: Any) -> None:
        self._node, self.position = node, position
        pairs = zip(node.parts, position or [None] * len(node.parts), strict=True)
        self._parts = [open_cursor(part, within, inner) for part, inner in pairs]

    def ready(self, wanted: int) -> int:
        counts = [part.ready(wanted) for part in self._parts]
        if 0 in counts:
            paths = self._node.structure.paths()
            for path, part, count in zip(paths, self._node.parts, counts, strict=True):
                if count and part.length != ENDLESS and not (part.is_live and part.length is None):
                    raise DataError(
                        f"zip: parts{paths[counts.index(0)]} has ended, but parts{path} has more "
                        "rows. Cut the longer with take(n), or repeat() the shorter."
                    )
        return min(counts)

    def take(self, count: int) -> Items:
        found = [part.take(count) for part in self._parts]
        self.position = [part.position for part in self._parts]
        node = self._node
        return tables.zipped(found, lambda: node.owners)

    def laps(self) -> int:
        return min(part.laps() for part in self._parts)

    def close(self) -> None:
        for part in self._parts:
            part.close()


@dataclasses.dataclass(frozen=True, eq=False)
class Interleave(Join):
    name = "interleave"
    cycle_length: int
    block_length: int

    def open(self, within: Traversal, position: Any) -> Cursor:
        return _InterleaveCursor(self, within, position)

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": [self.cycle_length, self.block_length]}


class _InterleaveCursor(Cursor):
    """Visits the slots in turn, as `interleaving.Rounds` describes."""

    _opened: int  # parts so far
    _turn: int  # the slot
    _drawn: int  # rows in this turn

    def __init__(self, node: Interleave, within: Traversal, position: Any) -> None:
        self._node, self._within, self.position = node, within, position
        vacant = [None] * min(node.cycle_length, len(node.parts))
        self._opened, self._turn, self._drawn, slots = position or (0, 0, 0, vacant)
        self._slots = [slot and self._open(*slot) for slot in slots]

    def _open(self, number: int, position: Any) -> tuple[int, Cursor]:
        return number, open_cursor(self._node.parts[number], self._within, position)

    def ready(self, wanted: int) -> int:
        while True:
            slot = self._slots[self._turn]
            if slot is None and self._opened < len(self._node.parts):
                slot = self._slots[self._turn] = self._open(self._opened, None)
                self._opened += 1
            if slot is not None:
                if slot[1].ready(min(wanted, self._node.block_length - self._drawn)):
                    return self._plan(wanted)
                slot[1].close()
                self._slots[self._turn] = None
            elif not any(self._slots):
                return 0
            self._turn, self._drawn = (self._turn + 1) % len(self._slots), 0

    def _plan(self, wanted: int) -> int:
        """Finds the slot of each coming row, up to the first turn that would open or end a part."""
        block, count = self._node.block_length, len(self._slots)
        waiting = self._opened < len(self._node.parts)
        cycle = [(self._turn + step) % count for step in range(count)]
        cycle = [number for number in cycle if waiting or self._slots[number]]
        draws = np.arange(self._drawn, self._drawn + min(wanted, _TURNS_AT_ONCE))
        self._turns = np.array(cycle)[draws // block % len(cycle)]
        return _ready_in_turn(self._turns, self._cursors())

    def _cursors(self) -> list[Cursor | None]:
        return [slot and slot[1] for slot in self._slots]

    def take(self, count: int) -> Items:
        table = _take_in_turn(self._turns[:count], self._cursors(), self._within)
        self._drawn = (self._drawn + count) % self._node.block_length
        self._turn = (int(self._turns[count - 1]) + (self._drawn == 0)) % len(self._slots)
        slots = [slot and (slot[0], slot[1].position) for slot in self._slots]
        self.position = (self._opened, self._turn, self._drawn, slots)
        return table

    def laps(self) -> int:
        return min((slot[1].laps() for slot in self._slots if slot), default=0)

    def close(self) -> None:
        for slot in filter(None, self._slots):
            slot[1].close()
