"""The base of stream nodes that work on windows of rows, and the rule by which they fuse."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.block_op import Windowing
from jaxfeed.plan.node import ItemShapes, Node
from jaxfeed.plan.request import Request
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.chain import Chain
from jaxfeed.plan.streams.cursor import Cursor, StreamNode, Tally, Traversal
from jaxfeed.plan.streams.positions import WindowPosition, parse_position
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.window import Output, Window
from jaxfeed.plan.streams.windows import WindowCursor, gather, open_cursor
from jaxfeed.plan.traits import Traits
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Schema
from jaxfeed.runtime import lifetime, spans
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Threads

DEFAULT_WINDOW = 4096  # it decides the output of shuffle and pack: never change it


@dataclasses.dataclass(frozen=True, eq=False)
class WindowNode(StreamNode):
    """Computes a window's output from that window's rows alone. It is one stage of a `Chain`.

    Attributes:
        needs_values: Its input must be read first, even in a traversal that defers reading.
        computes_rows: Its work is done row by row, and so is worth a worker process.
    """

    parent: Node

    windowing = Windowing()
    needs_values, computes_rows = True, False

    @property
    def one_to_one(self) -> bool:
        return self.windowing.rows_per_item is one_row

    @property
    def keeps_rows(self) -> bool:
        """Whether it gives a row for each, perhaps in another order."""
        return self.one_to_one or (self.windowing.merges and not self.windowing.is_row_wise)

    @property
    def parents(self) -> Sequence[Node]:
        return (self.parent,)

    @lazy
    def rows(self) -> WindowRows:
        return WindowRows(self.parent)

    def apply(self, request: Request, window: Window) -> Output:
        """Computes the output. `request` asks `self.rows` for all of the window's rows."""
        raise NotImplementedError

    def run(self, request: Request, window: Window) -> Output:
        """Calls `apply`, and times it."""
        return spans.timed(self.label, _columns_made, self.apply, request, window)

    @lazy
    def chain(self) -> Chain:
        """The chain that ends here. It extends the parent's if both can use the same windows."""
        size, earlier = self.windowing.size, chain_of(self.parent)
        if (
            earlier
            and earlier.stages
            and not (earlier.stages[-1].windowing.ends_chain or self.windowing.rule)
        ):
            agreed = size is None or (earlier.size in (None, size) and not earlier.rule)
            if agreed and (not self.own_traits.batch_axes or earlier.is_one_to_one):
                return Chain(earlier.base, (*earlier.stages, self), size or earlier.size)
        return Chain(self.parent, (self,), size)

    def prepare_for_workers(self) -> None:
        _ = self.schema, self.chain, self.rows.schema, self.needs_values

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        return WindowCursor(self.chain, traversal, position)

    @lazy
    def length(self) -> Any:
        length = self.parent.length
        return length if self.one_to_one or length in (0, ENDLESS) else None

    def parse_position(self, stored: Any) -> WindowPosition:
        position = WindowPosition(*stored)
        return position._replace(input=parse_position(self.chain.base, position.input))


def _columns_made(output: Output) -> list[Column]:
    return output.items.columns if isinstance(output.items, Table) else []


def one_row(window: int) -> int:
    """The `rows_per_item` of a stage that gives one row for each."""
    return 1


def chain_of(node: Node) -> Chain | None:
    """Returns the chain whose cursor reads a node, unless it has a cursor of its own."""
    if node.random_access:
        return Chain(node)
    return node.chain if isinstance(node, WindowNode) else None


@dataclasses.dataclass(frozen=True, eq=False)
class WindowRows(Node):
    """Presents the current window as a random-access node, so that streams reuse Datasets' code.

    The rows come from `request.window`. Their schema and other properties are those of `source`.
    """

    name = "window"
    source: Node

    @lazy
    def traits(self) -> Traits:
        return Traits().after([self.source.traits])

    @lazy
    def schema(self) -> Schema:
        return self.source.schema

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.source.item_shapes(start, stop)

    def read(self, request: Request) -> list[Column]:
        """Not timed: the time counts as that of the node which asks."""
        window: Window = request.window
        if request.index is window.all_rows and isinstance(window.items, Table):
            return request.answer(window.columns)
        return window.items.read(request)

    def compute(self, request: Request) -> list[Column]:
        return self.read(request)  # unread rows are sent to a worker process by their own stage

    @lazy
    def length(self) -> Any:
        return self.source.length

    def knows_lengths(self, column: int) -> bool:
        return self.source.knows_lengths(column)

    @property
    def can_share(self) -> bool:
        return self.source.can_share

    def origin(self, request: Request) -> str:
        window: Window = request.window
        return window.describe(int(request.index[0]), request.context)

    def first_items(self, context: Context, most: int, count: int) -> Iterator[Request]:
        run = Run(Threads(0), self.source)
        traversal = Traversal(run, Tally(), sampling=True, defers=not self.source.traits.is_live)
        try:
            cursor = open_cursor(self.source, traversal, None)
            for start in range(0, most, count):
                taken: list[Items] = []
                if not gather(cursor, count, taken):
                    return
                yield Window.of(self.source, tables.joined(taken, np.empty), start).request(context)
        finally:
            run.close(lifetime.deadline())
