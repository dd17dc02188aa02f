"""The cursor on one shard, which unpacks and decodes ahead on the run's background threads."""

from __future__ import annotations

import collections
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfeed.algorithms.lanes import RowShare
from jaxfeed.errors import ClosedError
from jaxfeed.plan.contracts.shard_source import ShardBlock
from jaxfeed.plan.streams.cursor import Cursor, Traversal
from jaxfeed.plan.streams.shared_scans import SharedScans
from jaxfeed.plan.streams.tables import Table
from jaxfeed.rows.indices import up_to
from jaxfeed.runtime import spans
from jaxfeed.runtime.jobs import Job
from jaxfeed.runtime.totals import Sampler
from jaxfeed.storage import read_ahead

if TYPE_CHECKING:
    from jaxfeed.plan.streams.shard_node import ShardNode

_ROWS_AT_ONCE = 4096
_FEW_SHARERS = 2  # if more lanes than this read each shard, one scan serves those on this host
_READER_BYTES = 1 << 20  # about what the buffers of a reader and its decompressor hold


class ShardPosition(NamedTuple):
    """Where a shard's scan resumes, the records before that, and the rows taken from there on."""

    resume_at: Any
    rows_before: int
    offset: int


class _Piece(NamedTuple):
    """A lane's rows of one block, with the position before them."""

    table: Table
    start: ShardPosition
    counts: Mapping[str, int]
    error: Exception | None


def _pieces(
    node: ShardNode, shard: int, share: RowShare, start: ShardPosition, traversal: Traversal
) -> Iterator[_Piece]:
    resume_at, before, _ = start
    if shard in node.excluded:
        return
    # Runs from state of version 2 share out a shard's sound records, and not all its records.
    is_by_sound = traversal.whole_shards and share.fraction < 1 and node.op.skips
    try:
        for block in _blocks(node, shard, share, start, traversal):
            block = block._replace(stands_for=None, kept=None) if is_by_sound else block
            table, counts = Table(block.columns), block.counts
            rows = up_to(len(table)) if block.kept is None else block.kept
            if share.fraction < 1:
                own = np.isin(rows, share.rows(before, block.records), kind="table")
                if not own.all():
                    table, rows = table.picked(np.flatnonzero(own), np.empty), rows[own]
                if block.kept is None or node.op.skips:  # the counts are of all lanes' rows
                    counts = counts if share.is_first else {}
            if node.place_columns and len(rows):
                table = Table(node.with_place_columns(table.columns, shard, rows + before))
            table.places = places = np.empty((len(rows), 3), np.int64)
            places[:, 0], places[:, 1], places[:, 2] = node.key, shard, rows + before
            yield _Piece(table, ShardPosition(resume_at, before, 0), counts, block.error)
            if block.error is not None:
                return
            resume_at, before = block.resume_at, before + block.records
    except ClosedError:
        raise
    except Exception as error:
        error.add_note(f"jaxfeed: in {node.name}, at {node.op.describe(shard, before)}.")
        yield _Piece(Table([]), ShardPosition(resume_at, before, 0), {}, error)


def _blocks(
    node: ShardNode, shard: int, share: RowShare, start: ShardPosition, traversal: Traversal
) -> Iterator[ShardBlock]:
    context, (resume_at, before, _) = traversal.run.context, start
    if share.fraction == 1:
        is_alone = node.seed is None and traversal.lane is None and not traversal.sampling
        return (node.alone if is_alone else node.op).scan(shard, resume_at, context)
    if traversal.lane and traversal.lane.lanes > _FEW_SHARERS * node.op.shard_count():
        shared = context.resource(SharedScans, SharedScans, lasting=True)
        return shared.scan(node.op, shard, resume_at, before, context)
    return node.op.scan_share(shard, resume_at, context, share, before)


def _next_pieces(
    pieces: Iterator[_Piece], most_bytes: int, most_rows: float = _ROWS_AT_ONCE
) -> list[_Piece | None]:
    """Returns enough pieces to be worth a hand-off between threads. `None` marks the end."""
    found: list[_Piece | None] = []
    nbytes = rows = 0
    while nbytes <= most_bytes and rows < most_rows:
        found.append(piece := next(pieces, None))
        if piece is None:
            break
        nbytes, rows = nbytes + piece.table.nbytes(), rows + len(piece.table)
    spans.note(rows=rows, nbytes=nbytes)
    return found


class OpenShard(Cursor):
    """Hands out one run of pieces while the next is read, if the memory budget has room for that.

    Args:
        read: Calls a function with its arguments, and meters the call.
    """

    def __init__(
        self,
        node: ShardNode,
        shard: int,
        share: RowShare,
        traversal: Traversal,
        position: ShardPosition | None,
        read: Callable[..., Any],
    ) -> None:
        self._tally, self._run, self.position = traversal.tally, traversal.run, position
        start = position or ShardPosition(None, 0, 0)
        self._read = functools.partial(read, _pieces(node, shard, share, start, traversal))
        self._is_sampling, self._is_early = traversal.sampling, node.reads_ahead(traversal)
        self._waiting: collections.deque[_Piece | None] = collections.deque()
        self._piece: _Piece | None = _Piece(Table([]), start, {}, None)
        self._offset, self.counts = start.offset, collections.Counter[str]()
        self._threads = self._run.readers if node.op.is_local(shard) else self._run.downloads
        self._held_bytes = 0
        self._job: Job[list[_Piece | None]] | None = self._start(is_early=True)

    def _start(self, is_early: bool) -> Job[list[_Piece | None]]:
        context = self._run.context
        size = 0 if self._is_sampling else read_ahead.bytes_at_once(context, self)
        job, self._is_started = (
            Job(functools.partial(self._read, size)),
            is_early and self._is_early,
        )
        if self._is_started:
            self._threads.start(job)
        return job

    def hurry(self, nbytes: int) -> None:
        """Reads up to `nbytes` more of a shard that is not yet due, beside the one that is."""
        first, read, context = self._job, self._read, self._run.context
        if first is None or self._held_bytes:
            return

        def further() -> list[_Piece | None]:
            first.run()
            found = first.result(context)
            return found if found[-1] is None else found + read(nbytes, math.inf)

        self._job = Job(further)
        self._threads.start(self._job)
        self._hold(nbytes)

    def ready(self, wanted: int) -> int:
        while self._piece is not None and self._offset >= len(self._piece.table):
            if self._piece.error is not None:
                raise self._piece.error
            if not self._waiting:
                self._collect()
            self._offset -= len(self._piece.table)
            self._piece = self._waiting.popleft()
            if self._piece and not self._offset:  # or the run that saved the position counted it
                self.counts += self._piece.counts
        return 0 if self._piece is None else len(self._piece.table) - self._offset

    def _collect(self) -> None:
        job, pool = self._job, self._run.pool
        if job is None:  # a generator that has raised would seem to have ended
            raise ClosedError("Reading the shard was interrupted.")
        began = time.perf_counter()
        if not self._is_early:
            job.run()
        elif not self._is_started:
            self._threads.start(job)
            self._is_started = True
        job.wait(self._run.context)  # after Ctrl-C, it can be waited for again
        self._job = None
        self._waiting += job.result(self._run.context)
        self._run.totals.waited_for_shards += time.perf_counter() - began
        nbytes = sum(piece.table.nbytes() for piece in self._waiting if piece)
        if has_more := self._waiting[-1] is not None:
            self._job = self._start(is_early=pool.spare_bytes() + self._held_bytes > 2 * nbytes)
        self._hold(nbytes + has_more * (nbytes * self._is_started + _READER_BYTES))

    def _hold(self, nbytes: int) -> None:
        self._run.pool.hold(nbytes - self._held_bytes)
        self._held_bytes = nbytes

    @property
    def has_rows(self) -> bool:
        """Whether rows are ready now."""
        return self._piece is not None and self._offset < len(self._piece.table)

    @property
    def is_read_to_end(self) -> bool:
        return self._job is None

    def place(self) -> tuple[Table, ShardPosition]:
        """Returns the table that holds the ready rows, and the position before them."""
        assert self._piece is not None
        return self._piece.table, self._piece.start._replace(offset=self._offset)

    def advance(self, count: int) -> None:
        """Moves past some of the ready rows, which the caller has taken from `place`."""
        self._offset += count
        self.position = self.place()[1]
        self._pass_on_counts()

    def _pass_on_counts(self) -> None:
        if self.counts:
            self._tally.counts += self.counts
            self.counts.clear()

    def close(self) -> None:
        if self._piece is None:  # they follow the last row
            self._pass_on_counts()
        if self._job is not None:
            self._job.cancel()
        self._hold(0)


def metered_reading(node: ShardNode, traversal: Traversal) -> Callable[..., Any]:
    """Returns the `read` argument for the shards of one pass."""
    return Sampler(traversal.run.totals).stage(node.label, _next_pieces)
