"""The base of stream nodes that work on windows of rows, and the rule by which they fuse."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.block_op import ItemShapes
from jaxfeed.plan.node import Node, Unary
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.chain import Chain, Output, Window
from jaxfeed.plan.streams.cursor import Cursor, Position, StreamNode, Tally, Traversal
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.windows import (
    WindowCursor,
    WindowPosition,
    gather,
    open_cursor,
    parse_position,
)
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime import lifetime, spans
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Threads
from jaxfeed.runtime.run import Run

DEFAULT_WINDOW = 4096  # it decides the output of shuffle and pack: never change it


@dataclasses.dataclass(frozen=True, eq=False)
class WindowNode(StreamNode):
    """Computes a window's output from that window's rows alone. It is one stage of a `Chain`.

    Attributes:
        window_size: The rows that it needs in a window, or `None` if any number will do.
        window_schedule: Gives the size of each window by its number, if they differ.
        rows_wanted: A `WindowRule` that ends each window, or `None`. `window_size` still limits it.
        ends_chain: Later stages do not share its windows.
        one_to_one: Each input row gives one output row.
        needs_values: Its input must be read first, even in a traversal that defers reading.
        needs_whole_windows: Every window but the last must bring exactly `window_size` rows.
        is_row_wise: The output for a window's first rows is the start of the window's output.
        merges_windows: It can take several full windows at once.
        is_cheap: It only makes views, so it is not worth a thread.
        calls_function: It runs a user's code.
        borrows: It copies its input at once, so that input may point into a source.
    """

    parent: Node

    window_size = cast("int | None", None)
    rows_wanted = cast(Any, None)
    ends_chain = merges_windows = False
    one_to_one = needs_whole_windows = is_row_wise = is_cheap = calls_function = borrows = False
    needs_values = pickles_when_live = True
    window_schedule = cast(Any, None)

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
        size = self.window_size
        if isinstance(self.parent, WindowNode) and not (self.parent.ends_chain or self.rows_wanted):
            earlier = self.parent.chain
            is_even = earlier.stages[0].rows_wanted is None
            agreed = size is None or (earlier.size in (None, size) and is_even)
            if agreed and (not self.needs_whole_windows or earlier.is_one_to_one):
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


@dataclasses.dataclass(frozen=True, eq=False)
class WindowRows(Node):
    """Presents the current window as a random-access node, so that streams reuse Datasets' code.

    The rows come from `request.window`. Their schema and other properties are those of `source`.
    """

    name = "window"
    pickles_when_live = True
    source: Node

    @lazy
    def random_stages(self) -> int:
        return self.source.random_stages

    @lazy
    def batch_axes(self) -> int:
        return self.source.batch_axes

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
    def runs_users_code(self) -> bool:
        return self.source.runs_users_code

    @lazy
    def length(self) -> Any:
        return self.source.length

    @lazy
    def is_live(self) -> bool:
        return self.source.is_live

    def knows_lengths(self, column: int) -> bool:
        return self.source.knows_lengths(column)

    @lazy
    def has_named_mix(self) -> bool:
        return self.source.has_named_mix

    @lazy
    def has_shards(self) -> bool:
        return self.source.has_shards

    @lazy
    def ends_by_lane(self) -> bool:
        return self.source.ends_by_lane

    @property
    def can_share(self) -> bool:
        return self.source.can_share

    def identities(self, request: Request) -> Array:
        identities: Array = request.window.identities[request.index]
        return identities

    def origin(self, request: Request) -> str:
        window: Window = request.window
        return window.describe(int(request.index[0]), request.context)

    def first_items(self, context: Context, most: int, count: int) -> Iterator[Request]:
        run = Run(Threads(0), self.source)
        traversal = Traversal(run, Tally(), sampling=True, defers=not self.source.is_live)
        try:
            cursor = open_cursor(self.source, traversal, None)
            for start in range(0, most, count):
                taken: list[Items] = []
                if not gather(cursor, count, taken):
                    return
                yield Window.of(self.source, tables.joined(taken, np.empty), start).request(context)
        finally:
            run.close(lifetime.deadline())


@dataclasses.dataclass(frozen=True, eq=False)
class InOrder(Unary, StreamNode):
    """A Dataset as a stream, for a stage that must take its rows a few at a time."""

    name = "in order"

    def parse_position(self, stored: Any) -> Position:
        return parse_position(self.parent, stored)

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        return open_cursor(self.parent, traversal, position)
