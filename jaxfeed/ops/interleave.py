"""`interleave`: a few parts at a time take turns, as in tf.data."""

import dataclasses
from typing import Any

from jaxfeed.algorithms import interleaving
from jaxfeed.lazy import lazy
from jaxfeed.ops.join import RowJoin
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.streams.cursor import Cursor, Traversal
from jaxfeed.plan.streams.in_turn import (
    InterleaveCursor,
    InterleavePosition,
)
from jaxfeed.plan.streams.windows import open_cursor, parse_position
from jaxfeed.rows.spec import Array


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
        def open_part(number: int, inner: Any) -> Cursor:
            return open_cursor(self.parts[number], traversal, inner)

        lengths = self.cycle_length, self.block_length
        return InterleaveCursor(len(self.parts), open_part, lengths, traversal, position)
