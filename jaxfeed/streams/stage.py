"""The base of stages that work on fixed windows of rows, and the rule by which they fuse."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfeed.context import Context
from jaxfeed.execution import lifetime
from jaxfeed.execution.executors import Threads
from jaxfeed.execution.run import Run
from jaxfeed.lazy import lazy
from jaxfeed.metering import spans
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.plan.stage import ItemShapes, Stage
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.streams import tables
from jaxfeed.streams.chain import Chain, Output, Window, describe_row
from jaxfeed.streams.cursor import Cursor, StreamNode, Tally, Traversal
from jaxfeed.streams.tables import Items, Table
from jaxfeed.streams.windows import WindowCursor

DEFAULT_WINDOW = 4096  # it decides the output of shuffle and pack: never change it


def _made(output: Output) -> list[Column]:
    return output.items.columns if isinstance(output.items, Table) else []


def open_cursor(stage: Stage, within: Traversal, position: Any) -> Cursor:
    """Returns a cursor on a stream, or on a random-access node."""
    if isinstance(stage, StreamNode):
        return stage.open(within, position)
    return WindowCursor(Chain(stage), within, position)


@dataclasses.dataclass(frozen=True, eq=False)
class WindowStage(StreamNode):
    """Computes a window's output from that window's rows alone.

    Attributes:
        one_to_one: Each input row gives one output row.
        repeats_rows: Several output rows may come from one input row.
        is_row_wise: The output for a window's first rows is the start of the window's output.
        needs_whole_windows: Every window but the last must bring exactly `window_rows` rows.
        is_cheap: It only makes views, so it is not worth a thread.
        calls_function: It runs a user's code.
        borrows: It copies its input at once, which may therefore be a `Request`'s borrowed rows.
    """

    parent: Stage

    one_to_one = repeats_rows = needs_whole_windows = is_cheap = False
    calls_function = borrows = False
    is_row_wise = is_portable = True

    @property
    def parents(self) -> Sequence[Stage]:
        return (self.parent,)

    @property
    def window_rows(self) -> int | None:
        """The size of window that the stage needs, or `None` if any will do."""
        return None

    @property
    def needs_values(self) -> bool:
        """Whether `apply` must be given rows that have been read, even in a pass that defers."""
        return True

    def knows_lengths(self, column: int) -> bool:
        return self.needs_values or self.parent.knows_lengths(column)

    def apply(self, request: Request, window: Window) -> Output:
        """Computes the output. `request` asks `self.inlet` for all of the window's rows."""
        raise NotImplementedError

    def run(self, request: Request, window: Window) -> Output:
        return spans.timed(self.label, _made, self.apply, request, window)

    @lazy
    def inlet(self) -> WindowRows:
        return WindowRows(self.parent)

    @lazy
    def chain(self) -> Chain:
        """This stage, after the earlier ones that can share its grid of windows."""
        size = self.window_rows
        if isinstance(self.parent, WindowStage):
            earlier = self.parent.chain
            agreed = size is None or earlier.size in (None, size)
            if agreed and (not self.needs_whole_windows or earlier.is_one_to_one):
                return Chain(earlier.base, (*earlier.stages, self), size or earlier.size)
        return Chain(self.parent, (self,), size)

    def prepare_for_workers(self) -> None:
        _ = self.schema, self.chain, self.inlet.schema, self.needs_values

    def open(self, within: Traversal, position: Any) -> Cursor:
        return WindowCursor(self.chain, within, position)

    def find_length(self) -> Any:
        length = self.parent.length
        return length if self.one_to_one or length in (0, ENDLESS) else None


@dataclasses.dataclass(frozen=True, eq=False)
class WindowRows(Node):
    """Shows a window's rows as a node, so that streams run the same code as Datasets do."""

    name = "window"
    source: Stage

    @lazy
    def random_stages(self) -> int:
        return self.source.random_stages

    @lazy
    def batch_axes(self) -> int:
        return self.source.batch_axes

    def find_schema(self) -> Schema:
        return self.source.schema

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.source.item_shapes(start, stop)

    def read(self, request: Request) -> list[Column]:
        """Its time is that of the stage which asks."""
        window: Window = request.given
        if request.index is window.everything and isinstance(window.items, Table):
            return request.answer(window.columns)
        return window.items.read(request)

    def knows_lengths(self, column: int) -> bool:
        return self.source.knows_lengths(column)

    @property
    def can_share(self) -> bool:
        return self.source.can_share

    def identities(self, request: Request) -> Array:
        identities: Array = request.given.identities[request.index]
        return identities

    def origin(self, request: Request) -> str:
        window: Window = request.given
        return window.describe(int(window.origins[request.index[0]]))

    def first_items(self, context: Context, most: int, count: int) -> Iterator[Request]:
        run = Run(Threads(0), self.source)
        within = Traversal(run, Tally(), sampling=True, defers=not self.source.is_live)
        try:
            cursor = open_cursor(self.source, within, None)
            for start in range(0, most, count):
                taken: list[Items] = []
                while (left := count - sum(map(len, taken))) and (ready := cursor.ready(left)):
                    taken.append(cursor.take(min(ready, left)))
                if not taken:
                    return
                found = tables.joined(taken, np.empty)
                rows = np.arange(start, start + len(found))
                yield Window(
                    found,
                    rows,
                    rows,
                    functools.partial(describe_row, self.source, Request.of(range(most))),
                ).request(context)
        finally:
            run.close(lifetime.deadline())
