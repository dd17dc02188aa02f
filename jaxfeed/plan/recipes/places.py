"""Reads positions: where a window lies in its input, and which position belongs to which parent."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.ops.concatenate import Concatenate
from jaxfeed.ops.mix import MixPosition
from jaxfeed.ops.slice import SlicePosition
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes.settings import grouping_of
from jaxfeed.plan.streams.chain import Chain
from jaxfeed.plan.streams.cursor import Position
from jaxfeed.plan.streams.in_turn import InterleavePosition, SequencePosition
from jaxfeed.plan.streams.window_node import InOrder, WindowNode
from jaxfeed.plan.streams.windows import WindowPosition, usual_size


class Place(NamedTuple):
    """Where the cursor of a chain stands in the chain's input.

    Attributes:
        first_row: The rows before the window.
        size: The rows in the window, or at most so many.
        used: How many of them have been used. It is `None` if the window is open and any of its
            rows may lie in any of its items, as after a shuffle or a pack.
    """

    chain: Chain
    position: WindowPosition
    first_row: int
    size: int
    used: int | None

    @classmethod
    def of(cls, node: Node, position: WindowPosition | None, lane: Lane | None) -> "Place":
        """`node` is the last stage of the chain, or a Dataset."""
        chain = node.chain if isinstance(node, WindowNode) else Chain(node)
        position, size = position or WindowPosition(0, 0, None), usual_size(chain, lane)
        first_row = position.window * size if position.first_row is None else position.first_row
        if chain.base.random_access and lane is None:
            first_row = min(first_row, chain.base.length)
        per_item = rows_per_item(chain, position.window)
        used = position.offset and per_item and position.offset * per_item
        return cls(chain, position, first_row, position.size or size, used)

    @property
    def rows_read(self) -> int:
        """How many rows of the input the items so far depend on."""
        return self.first_row + (self.size if self.used is None else self.used)


def rows_per_item(chain: Chain, window: int) -> int | None:
    """Returns how many consecutive rows make one item of the chain, if that is how it works."""
    rows = 1
    for stage in chain.stages:
        if grouping := grouping_of(stage):
            rows *= grouping.size_at(window)
        elif not stage.one_to_one:
            return None
    return rows


def base_of(node: Node, chain: Chain) -> Node:
    """Returns the node that lies as far before `node` as a chain's base lies before its end."""
    for _ in chain.stages:
        node = node.parents[0]
    return node


def with_inputs(node: Node, position: Any, change: Callable[[int, Position], Position]) -> Position:
    """Applies `change(parent, its position)` within the position of a join, slice or repeat."""
    match position:
        case SequencePosition(number, within):
            parent = number if isinstance(node, Concatenate) else 0
            return position._replace(within=change(parent, within))
        case SlicePosition(_, inner):
            return position._replace(parent=change(0, inner))
        case MixPosition(parts=parts):
            return position._replace(parts=[change(*each) for each in enumerate(parts)])
        case InterleavePosition(slots=slots):
            return position._replace(slots=[slot and (slot[0], change(*slot)) for slot in slots])
        case list():
            return [change(*each) for each in enumerate(position)]
    assert isinstance(node, InOrder)
    return change(0, position)


def at_row(rows: int) -> WindowPosition | None:
    """Returns the position of a cursor that has read so many rows of a Dataset."""
    return WindowPosition(0, 0, None, rows) if rows else None
