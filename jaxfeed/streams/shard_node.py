"""Runs a `ShardSource` as the node that a Stream starts from."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxfeed.contracts.shard_source import ShardBlock, ShardSource
from jaxfeed.lazy import lazy
from jaxfeed.plan.adapters import OperationNode
from jaxfeed.rows.spec import Schema
from jaxfeed.streams.cursor import Cursor, StreamNode, Traversal
from jaxfeed.streams.tables import Table


class ShardPosition(NamedTuple):
    """A shard, where its scan resumes, and how many rows from there on have been taken."""

    shard: int
    resume_at: Any
    offset: int


@dataclasses.dataclass(frozen=True, eq=False)
class ShardNode(OperationNode, StreamNode):
    """Reads the shards in order, each from its front to its back."""

    op: ShardSource

    length = None

    @lazy
    def schema(self) -> Schema:
        return self.op.schema

    def knows_lengths(self, column: int) -> bool:
        return True  # the rows are always at hand

    def parse_position(self, stored: Any) -> ShardPosition:
        return ShardPosition(*stored)

    def open(self, traversal: Traversal, position: ShardPosition | None) -> Cursor:
        return _ShardCursor(self.op, traversal, position)


class _ShardCursor(Cursor):
    """Holds one block of one shard at a time."""

    def __init__(
        self, source: ShardSource, traversal: Traversal, position: ShardPosition | None
    ) -> None:
        self._source, self._traversal, self.position = source, traversal, position
        self._shard, self._block_start, self._offset = position or ShardPosition(0, None, 0)
        self._blocks: Iterator[ShardBlock] | None = None
        self._table, self._block_end = Table([]), self._block_start
        self._error: BaseException | None = None

    def ready(self, wanted: int) -> int:
        context = self._traversal.run.context
        while self._offset >= len(self._table):
            if self._shard == self._source.shard_count():
                return 0
            if self._error is not None:
                raise self._error
            self._blocks = self._blocks or self._source.scan(self._shard, self._block_end, context)
            try:
                block = next(self._blocks, None)
            except BaseException as error:  # a generator that has raised would seem to have ended
                self._error = error
                raise
            self._offset -= len(self._table)
            if block is None:
                self._shard += 1
                self._blocks, self._block_end, self._table = None, None, Table([])
                continue
            self._table = Table(block.columns)
            self._block_start, self._block_end = self._block_end, block.resume_at
            if not self._offset:  # otherwise the run that saved the position has counted them
                self._traversal.tally.counts.update(block.counts)
        return len(self._table) - self._offset

    def take(self, count: int) -> Table:
        self._offset += count
        self.position = ShardPosition(self._shard, self._block_start, self._offset)
        return self._table.cut(self._offset - count, self._offset)

    def close(self) -> None:
        self._blocks = None
