"""`interleave`: a few parts at a time take turns, as in tf.data."""

import dataclasses
from typing import Any

from jaxfeed.algorithms import interleaving
from jaxfeed.algorithms.lanes import Lane
from jaxfeed.lazy import lazy
from jaxfeed.ops.join import RowJoin
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes.places import Visit
from jaxfeed.plan.streams.cursor import Cursor, Position, Traversal
from jaxfeed.plan.streams.in_turn import (
    InterleaveCursor,
    InterleavePosition,
)
from jaxfeed.plan.streams.windows import open_cursor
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

    # The parts of a Dataset take their turns by their lengths, so they must stay Datasets.
    for_lanes, in_order, counts_parts = Node.for_lanes, Node.in_order, False

    def position_of(self, stored: Any) -> InterleavePosition:
        return InterleavePosition(*stored)

    def with_inputs(
        self, position: InterleavePosition, lane: Lane | None, visit: Visit
    ) -> Position:
        slots = [slot and (slot[0], visit(slot[0], slot[1], lane)) for slot in position.slots]
        return position._replace(slots=slots)

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        def open_part(number: int, inner: Any) -> Cursor:
            return open_cursor(self.parts[number], traversal, inner)

        lengths = self.cycle_length, self.block_length
        return InterleaveCursor(len(self.parts), open_part, lengths, traversal, position)
