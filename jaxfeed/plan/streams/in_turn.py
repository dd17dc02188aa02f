"""What the cursors over several inputs share: reading them one after another, or in turns."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import ClosedError, DataError
from jaxfeed.plan.node import Node
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Cursor, Position, Traversal
from jaxfeed.plan.streams.tables import Items
from jaxfeed.rows.indices import ENDLESS, groups
from jaxfeed.rows.spec import Array

TURNS_AT_ONCE = 1024


class SequencePosition(NamedTuple):
    """The number of the part or the epoch that is being read, and the position within it.

    Attributes:
        taken: The rows that the named parts of mixes gave in the earlier ones, for `stats()`.
    """

    number: int
    within: Position
    taken: dict[str, int] | None = None


class SequenceCursor(Cursor):
    """Reads `count` cursors one after another, opening each only when the one before has ended.

    Args:
        node: It reads its parents in turn, or its one parent many times.
        most_empty: Raise if more cursors than this in a row have no items, since an endless
            `repeat` would then hang.
    """

    def __init__(
        self,
        node: Node,
        count: int,
        open_part: Callable[[int, Any], Cursor],
        traversal: Traversal,
        position: Any,
        most_empty: float = ENDLESS,
    ) -> None:
        self._count, self._open_part, self.position = count, open_part, position
        self._most_empty, self._empty = most_empty, 0
        self._number: int
        self._taken: dict[str, int] | None
        self._number, inner, self._taken = position or SequencePosition(0, None)
        self._parents, self._traversal = node.parents, traversal
        self._part = open_part(self._number, inner) if self._number < count else None

    def expect(self, wanted: int) -> None:
        if self._part is not None:
            self._part.expect(wanted)

    def ready(self, wanted: int) -> int:
        while self._part is not None:
            if ready := self._part.ready(wanted):
                return ready
            self._empty = self._empty + 1 if self._part.position is None else 0
            if self._empty > self._most_empty:
                raise empty_pass()
            self._part.close()
            parent = self._parents[min(self._number, len(self._parents) - 1)]
            if taken := self._traversal.rows_taken(parent, self._part.position):
                self._taken = dict(collections.Counter(self._taken) + collections.Counter(taken))
            self._number += 1
            self._part = self._open_part(self._number, None) if self._number < self._count else None
        return 0

    def trail(self) -> Callable[[int], Position] | None:
        assert self._part is not None
        number, taken, within = self._number, self._taken, self._part.trail()
        return within and (lambda count: SequencePosition(number, within(count), taken))

    def take(self, count: int) -> Items:
        assert self._part is not None
        table = self._part.take(count)
        self.position = SequencePosition(self._number, self._part.position, self._taken)
        return table

    def laps(self) -> int:
        passes = self._number if self._count == ENDLESS else 0
        return passes + (self._part.laps() if self._part else 0)

    def close(self) -> None:
        if self._part is not None:
            self._part.close()


def empty_pass() -> DataError:
    return DataError(
        "repeat() was given a pass with no rows, so it would never yield any. Check the source, "
        'slices and filters before it, and for a batch with remainder="drop" that is too large.'
    )


def sequence_inputs(
    node: Node, position: SequencePosition, lane: Lane | None, visit: Any
) -> Position:
    """The `with_inputs` of a node that reads its parents in turn, or its one parent many times."""
    parent = min(position.number, len(node.parents) - 1)
    return position._replace(within=visit(parent, position.within, lane))


def ready_in_turn(turns: Array, parts: Sequence[Cursor | None]) -> int:
    """Returns how many rows are at hand, if each comes from the part that `turns` names."""
    count = len(turns)
    for number, places in groups(turns):
        if places[0] < count and (ready := ready_early(parts[number], len(places))) < len(places):
            count = min(count, int(places[ready]))
    return count


def ready_early(cursor: Cursor | None, wanted: int) -> int:
    """Asks a part whose turn has not come. If it fails, it will fail again when it is due."""
    try:
        return 0 if cursor is None else cursor.ready(wanted)
    except ClosedError:
        raise
    except Exception:
        return 0


def take_in_turn(turns: Array, parts: Sequence[Cursor | None], traversal: Traversal) -> Items:
    """Takes a row for each entry of `turns`, from the part that it names."""
    taken, places = [], []
    for number, rows in groups(turns):
        part = parts[number]
        assert part is not None
        taken.append(part.take(len(rows)))
        places.append(rows)
    return tables.scattered(taken, places, traversal.run.destination.empty)


class InterleavePosition(NamedTuple):
    """Where an interleave stands.

    Attributes:
        opened: How many parts have been opened.
        turn: The slot whose turn it is.
        drawn: How many rows that slot has given in this turn.
        slots: For each slot that is in use, the number of its part and that part's position.
    """

    opened: int
    turn: int
    drawn: int
    slots: list[tuple[int, Position] | None]


class InterleaveCursor(Cursor):
    """Visits the slots in turn, as `interleaving.Rounds` describes.

    Args:
        count: The number of parts.
        lengths: How many parts are open at a time, and how many rows each gives in its turn.
    """

    _opened: int
    _turn: int
    _drawn: int

    def __init__(
        self,
        count: int,
        open_part: Callable[[int, Any], Cursor],
        lengths: tuple[int, int],
        traversal: Traversal,
        position: Any,
    ) -> None:
        self._count, self._open_part, (cycle_length, self._block_length) = count, open_part, lengths
        self._traversal, self.position = traversal, position
        vacant = [None] * min(cycle_length, count)
        self._opened, self._turn, self._drawn, slots = position or (0, 0, 0, vacant)
        self._slots = [slot and self._open(*slot) for slot in slots]

    def _open(self, number: int, position: Any) -> tuple[int, Cursor]:
        return number, self._open_part(number, position)

    def ready(self, wanted: int) -> int:
        while True:
            slot = self._slots[self._turn]
            if slot is None and self._opened < self._count:
                slot = self._slots[self._turn] = self._open(self._opened, None)
                self._opened += 1
            if slot is not None:
                if len(self._slots) == 1 and (ready := slot[1].ready(wanted)):
                    return ready
                if slot[1].ready(min(wanted, self._block_length - self._drawn)):
                    return self._plan(wanted)
                slot[1].close()
                self._slots[self._turn] = None
            elif not any(self._slots):
                return 0
            self._turn, self._drawn = (self._turn + 1) % len(self._slots), 0

    def _cycle(self) -> list[int]:
        """Returns the slots that are in use or will be, from the one whose turn it is."""
        count, waiting = len(self._slots), self._opened < self._count
        cycle = ((self._turn + step) % count for step in range(count))
        return [number for number in cycle if waiting or self._slots[number]]

    def _plan(self, wanted: int) -> int:
        """Finds the slot of each coming row, up to the first turn that would open or end a part."""
        cycle, draws = (
            self._cycle(),
            np.arange(self._drawn, self._drawn + min(wanted, TURNS_AT_ONCE)),
        )
        self._turns = np.array(cycle)[draws // self._block_length % len(cycle)]
        return ready_in_turn(self._turns, self._cursors())

    def _cursors(self) -> list[Cursor | None]:
        return [slot and slot[1] for slot in self._slots]

    def take(self, count: int) -> Items:
        self._drawn = (self._drawn + count) % self._block_length
        if len(self._slots) == 1 and (only := self._slots[0]):
            table = only[1].take(count)
        else:
            table = take_in_turn(self._turns[:count], self._cursors(), self._traversal)
            self._turn = (int(self._turns[count - 1]) + (self._drawn == 0)) % len(self._slots)
        slots = [slot and (slot[0], slot[1].position) for slot in self._slots]
        self.position = InterleavePosition(self._opened, self._turn, self._drawn, slots)
        return table

    def laps(self) -> int:
        return min((slot[1].laps() for slot in self._slots if slot), default=0)

    def close(self) -> None:
        for slot in filter(None, self._slots):
            slot[1].close()
