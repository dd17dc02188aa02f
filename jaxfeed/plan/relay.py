"""The bases of the nodes whose cursors hand on the rows of their parents' cursors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Node, Unary, rewritten
from jaxfeed.plan.recipes import carrying, refusals, taken
from jaxfeed.plan.recipes.places import IN_ORDER, Visit
from jaxfeed.plan.recipes.refusals import Reading
from jaxfeed.plan.recipes.taken import Counts
from jaxfeed.plan.streams.cursor import Cursor, Position, StreamNode, Traversal
from jaxfeed.plan.streams.positions import parse_position
from jaxfeed.plan.streams.windows import open_cursor


class Relay(StreamNode):
    """A stream whose position holds those of its parents.

    `with_inputs` says where they lie. With it, a position is parsed, checked, carried over to
    another recipe and counted. A node overrides one of those only if it has more to say.
    """

    numbers_epochs = False  # each of its passes over its input is an epoch
    resets_order = False  # it reads its input in the order of epoch 0, in every epoch

    def position_of(self, stored: Any) -> Position:
        """Returns this node's own part of a stored position. Its inputs' stay as they are."""
        return stored

    def with_inputs(self, position: Any, lane: Lane | None, visit: Visit) -> Position:
        """Replaces each input's position with `visit(number of the parent, position, lane)`."""
        return visit(0, position, lane)

    def parse_position(self, stored: Any) -> Position:
        return self.with_inputs(
            self.position_of(stored), None, lambda n, at, _: parse_position(self.parents[n], at)
        )

    def check_change(self, new: Any, position: Any, reading: Reading) -> None:
        """Raises a `StateError` unless `carry` would be exact."""

        def check(number: int, at: Position, lane: Lane | None) -> None:
            refusals.check(
                self.parents[number], new.parents[number], at, reading.replace(lane=lane)
            )

        if position is not None:
            self.with_inputs(position, reading.lane, check)
        for number in range(len(self.parents) if position is None else 0):
            check(number, None, reading.lane)

    def carry(self, new: Any, position: Any, lane: Lane | None, step: int) -> Position:
        """Returns the position from which `new` gives the rows that this node has not."""

        def carry(number: int, at: Position, lane: Lane | None) -> Position:
            return carrying.carried(self.parents[number], new.parents[number], at, lane, step)

        return self.with_inputs(position, lane, carry)

    def epoch_at(self, position: Any, outer: int) -> int:
        """Returns the epoch that its parents are in, given its own."""
        return outer

    def passes(self, position: Any, inner: float, whole: float) -> float:
        """Returns its passes over its sources, given its inputs': so far, and from start to end."""
        return inner

    def whole_passes(self, whole: float) -> float:
        """Returns its passes from start to end, given its inputs'."""
        return whole

    def rows_in_lanes(self, position: Any) -> int:
        """Returns the rows that an open window holds of each of its lanes, past their positions."""
        return 0

    def ahead_by_part(self, position: Any, lane: Lane | None, ahead: float) -> Sequence[float]:
        """Returns how many rows each parent gives, past its position, to `ahead` more items."""
        return [ahead] * len(self.parents)

    def rows_taken(self, position: Any, lane: Lane | None, ahead: int, held: Any) -> Counts:
        """See `taken.rows_taken`."""
        if position is None:
            return taken.rows_taken(self.parents[0], None, lane, ahead)
        counts = Counts(getattr(position, "taken", None))

        def add(number: int, at: Position, own: Lane | None) -> None:
            if own is lane:
                counts.update(taken.rows_taken(self.parents[number], at, lane, ahead, held))
            elif own is not None and (held is None or own in held):
                rows = self.rows_in_lanes(position)
                counts.update(taken.rows_taken(self.parents[number], at, own, rows))

        self.with_inputs(position, lane, add)
        return counts


class HybridNode(Relay):
    """A node that has random access if all its parents have, and otherwise opens a cursor."""

    @lazy
    def random_access(self) -> bool:
        return all(parent.random_access for parent in self.parents)

    def for_lanes(self, lanes: int) -> Node:
        """A mix runs in each lane, and so must all that follows it."""
        return rewritten(self, lambda each: each.for_lanes(lanes))

    def in_order(self, change: Callable[[Node], Node]) -> Node:
        return rewritten(self, change)

    def position_after(self, rows: int, inner: Callable[[int, int], Position]) -> Position:
        """For a Dataset: returns the position that its stream form has after so many rows.

        `inner(number, rows)` returns the same for a parent.
        """
        raise NotImplementedError

    def check_rows(self, new: Any, rows: int, where: str) -> None:
        """For a Dataset: raises a `StateError` unless `new` begins with the same `rows` items."""
        refusals.check_parents(self, new, rows, where)


@dataclasses.dataclass(frozen=True, eq=False)
class InOrder(Unary, Relay):
    """A Dataset as a stream, for a stage that must take its rows a few at a time."""

    name = IN_ORDER

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        return open_cursor(self.parent, traversal, position)


def refuse_lanes(node: Node, lanes: int, what: str, cure: str) -> Node:
    """The `for_lanes` of a node whose meaning lanes would change, unless it is a Dataset."""
    if not node.random_access:
        raise SpecError(
            f"lanes={lanes} cannot follow the {what} of a Stream, since each lane would apply it "
            f"to its own rows. {cure}; to turn a Stream into one, save it and jf.load it."
        )
    return node
