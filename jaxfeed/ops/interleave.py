"""`interleave`: a few parts at a time take turns, as in tf.data."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import interleaving
from jaxfeed.contracts.operation import Fingerprint
from jaxfeed.lazy import lazy
from jaxfeed.ops.join import RowJoin
from jaxfeed.rows.spec import Array
from jaxfeed.streams.cursor import Cursor, Position, Traversal
from jaxfeed.streams.in_turn import TURNS_AT_ONCE, ready_in_turn, take_in_turn
from jaxfeed.streams.tables import Items
from jaxfeed.streams.windows import open_cursor, parse_position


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


@dataclasses.dataclass(frozen=True, eq=False)
class Interleave(RowJoin):
    """Keeps `cycle_length` parts open in slots, and takes `block_length` rows from each in turn."""

    name = "interleave"
    cycle_length: int
    block_length: int

    @lazy
    def _rounds(self) -> interleaving.Rounds:
        lengths = [part.length for part in self.parts]
        return interleaving.Rounds(lengths, self.cycle_length, self.block_length)

    def locate(self, index: Array) -> tuple[Array, Array]:
        return self._rounds.locate(index)

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return Fingerprint(lengths=[self.cycle_length, self.block_length])

    def parse_position(self, stored: Any) -> InterleavePosition:
        opened, turn, drawn, slots = stored
        slots = [slot and (slot[0], parse_position(self.parts[slot[0]], slot[1])) for slot in slots]
        return InterleavePosition(opened, turn, drawn, slots)

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        return _InterleaveCursor(self, traversal, position)


class _InterleaveCursor(Cursor):
    """Visits the slots in turn, as `interleaving.Rounds` describes."""

    _opened: int
    _turn: int
    _drawn: int

    def __init__(self, node: Interleave, traversal: Traversal, position: Any) -> None:
        self._node, self._traversal, self.position = node, traversal, position
        vacant = [None] * min(node.cycle_length, len(node.parts))
        self._opened, self._turn, self._drawn, slots = position or (0, 0, 0, vacant)
        self._slots = [slot and self._open(*slot) for slot in slots]

    def _open(self, number: int, position: Any) -> tuple[int, Cursor]:
        return number, open_cursor(self._node.parts[number], self._traversal, position)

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
        draws = np.arange(self._drawn, self._drawn + min(wanted, TURNS_AT_ONCE))
        self._turns = np.array(cycle)[draws // block % len(cycle)]
        return ready_in_turn(self._turns, self._cursors())

    def _cursors(self) -> list[Cursor | None]:
        return [slot and slot[1] for slot in self._slots]

    def take(self, count: int) -> Items:
        table = take_in_turn(self._turns[:count], self._cursors(), self._traversal)
        self._drawn = (self._drawn + count) % self._node.block_length
        self._turn = (int(self._turns[count - 1]) + (self._drawn == 0)) % len(self._slots)
        slots = [slot and (slot[0], slot[1].position) for slot in self._slots]
        self.position = InterleavePosition(self._opened, self._turn, self._drawn, slots)
        return table

    def laps(self) -> int:
        return min((slot[1].laps() for slot in self._slots if slot), default=0)

    def close(self) -> None:
        for slot in filter(None, self._slots):
            slot[1].close()
