"""Reads the position of a chain: where its window lies in its input."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.plan.contracts.row_op import RowOp
from jaxfeed.plan.node import Node, function_of
from jaxfeed.plan.streams.chain import Chain
from jaxfeed.plan.streams.cursor import Position
from jaxfeed.plan.streams.positions import WindowPosition
from jaxfeed.plan.streams.window_node import chain_of
from jaxfeed.plan.streams.windows import usual_size

IN_ORDER = "in order"  # the name of `InOrder`
Visit: TypeAlias = Callable[[int, Position, Lane | None], Position]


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
        chain = cast(Chain, chain_of(node))
        position, size = position or WindowPosition(0, 0, None), usual_size(chain, lane)
        first_row = position.window * size if position.first_row is None else position.first_row
        if chain.base.random_access and lane is None:
            first_row = min(first_row, chain.base.length)
        per_item = chain.rows_per_item(position.window)
        used = position.offset and per_item and position.offset * per_item
        return cls(chain, position, first_row, position.size or size, used)

    @property
    def rows_read(self) -> int:
        """How many rows of the input the items so far depend on."""
        return self.first_row + (self.size if self.used is None else self.used)


def base_of(node: Node, chain: Chain) -> Node:
    """Returns the node that lies as far before `node` as a chain's base lies before its end."""
    for _ in chain.stages:
        node = node.parents[0]
    return node


def at_row(rows: int) -> WindowPosition | None:
    """Returns the position of a cursor that has read so many rows of a Dataset."""
    return WindowPosition(0, 0, None, rows) if rows else None


def kept(old: Node, new: Node) -> Node:
    """Returns what stands for `old` in the new plan, below any stages that were added after it."""
    while (function := function_of(new)) and function is not function_of(old):
        new = new.parents[0]
    return new


def unwrapped(old: Node, new: Node) -> Node:
    """Returns `old` without a stage that only made a Stream of it, if an added one now does so."""
    return old.parents[0] if old.name == IN_ORDER != kept(old, new).name else old


def counterparts(chain: Chain, new: Node) -> list[Node]:
    """Returns what stands for each stage of an earlier chain, whose end `new` stands for."""
    found: list[Node] = []
    for was in reversed(chain.stages):
        found.insert(0, kept(was, found[0].parents[0] if found else new))
    return found


def chains_down_to(first: Node, new: Node) -> list[Chain]:
    """Returns the chain that ends with `new`, and those before it up to the one with `first`."""
    chain = cast(Chain, chain_of(new))
    return [chain] if first in chain.stages else [chain, *chains_down_to(first, chain.base)]


def is_function(node: Node) -> bool:
    """Whether a stage runs a user's function, or a built-in one, on each row."""
    return bool(function_of(node)) or isinstance(node.op, RowOp)


def below_functions(node: Node) -> Node:
    while is_function(node):
        node = node.parents[0]
    return node
