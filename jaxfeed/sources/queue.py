"""A queue as the start of a plan."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxfeed.algorithms.batching import BatchBuilder, RowError
from jaxfeed.errors import ExhaustedError
from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Unary
from jaxfeed.plan.streams.cursor import Cursor, StreamNode, Traversal
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.windows import open_cursor
from jaxfeed.plan.traits import Traits
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema
from jaxfeed.runtime.context import Context
from jaxfeed.sources.live import Live
from jaxfeed.sources.queue_buffer import Buffer


def as_columns(rows: list[Any]) -> list[Column]:
    return [columns.from_rows(list(column)) for column in zip(*rows, strict=True)]


@dataclasses.dataclass(frozen=True, eq=False)
class Rows(Live):
    """The queue's rows. Those that `builder` would refuse are left in the queue."""

    name = "the queue"
    buffer: Buffer
    builder: BatchBuilder
    described: Schema

    own_traits = Traits(is_live=True, may_block=True)

    @lazy
    def schema(self) -> Schema:
        return self.described

    def connect(self) -> Rows:
        return self

    def pull(self, wanted: int, context: Context) -> Table:
        try:
            return self.buffer.read(wanted, self._checked, None, fewer=True, context=context)
        except ExhaustedError:
            return Table([])

    def _checked(self, rows: list[Any]) -> Table:
        found = as_columns(rows)
        try:
            if self.builder.padding.overlong != "drop" and self.builder.limited:
                self.builder.overlong(self.builder.measure(found), refuse=True)
        except RowError as wrapper:
            wrapper.error.add_note(f"jaxfeed: it is still in the queue, behind {wrapper.row} rows.")
            raise wrapper.error from None
        return Table(found)


@dataclasses.dataclass(frozen=True, eq=False)
class ThenError(StreamNode, Unary):
    """Raises the error that the queue was closed with, after the last batch however short."""

    name = "drain"
    buffer: Buffer

    @property
    def can_share(self) -> bool:
        return self.parent.can_share

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        return _ThenErrorCursor(open_cursor(self.parent, traversal, None), self.buffer)


class _ThenErrorCursor(Cursor):
    def __init__(self, batches: Cursor, buffer: Buffer) -> None:
        self._batches, self._buffer = batches, buffer

    def ready(self, wanted: int) -> int:
        ready = self._batches.ready(wanted)
        if not ready and self._buffer.error is not None:
            raise self._buffer.error
        return ready

    def take(self, count: int) -> Items:
        self.position = 0
        return self._batches.take(count)

    def close(self) -> None:
        self._batches.close()
