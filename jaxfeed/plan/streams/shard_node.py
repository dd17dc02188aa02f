"""Runs a `ShardSource` as the node that a Stream starts from."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.algorithms.lanes import Lane, RowShare, ShardShare, stretch_starts
from jaxfeed.lazy import lazy
from jaxfeed.plan import place_columns
from jaxfeed.plan.adapters import OperationNode
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.shard_source import ShardSource
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams.cursor import Cursor, StreamNode, Traversal
from jaxfeed.plan.streams.in_turn import InterleaveCursor, InterleavePosition, ready_early
from jaxfeed.plan.streams.open_shard import OpenShard, ShardPosition, metered_reading
from jaxfeed.plan.streams.tables import Deferred, Items, Table
from jaxfeed.plan.traits import Traits
from jaxfeed.rows import ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import INDEX_LIMIT, up_to
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime import cores
from jaxfeed.storage import read_ahead

_MOST_ROWS = 1 << 16  # in one take
_OPEN_SHARDS = 8  # that a shuffle draws on by default, over all lanes. It decides the order.
_MOST_AHEAD, _BYTES_PER_SHARD = 16, 1 << 23  # shards that are opened before they are due
_AWAITED_SHARE, _HURRIED_BYTES = 0.25, 1 << 24


@dataclasses.dataclass(frozen=True, eq=False)
class ShardNode(OperationNode, StreamNode):
    """Reads each shard from its front to its back.

    Attributes:
        seed: If set, the shards are permuted in each epoch, and several take turns at giving a row.
        open_shards: How many take turns, if not the default.
        excluded: The shards that give no rows. They keep their places in the order.
        joins: If shards were added during the run, each earlier list of them, with the first epoch
            that no longer reads it. In a plan that is rebuilt from saved state, the last list may
            be read without end.
        place_columns: Those of `plan/place_columns.py` that the rows get.
    """

    op: ShardSource = dataclasses.field(kw_only=True)
    seed: int | None = None
    open_shards: int | None = None
    excluded: frozenset[int] = frozenset()
    joins: tuple[tuple[Any, tuple[int, ...]], ...] = ()
    place_columns: tuple[str, ...] = ()
    length = None

    @lazy
    def schema(self) -> Schema:
        return place_columns.extended(self.op.schema, self.place_columns)

    def with_place_columns(self, own: list[Column], shard: int, rows: Array) -> list[Column]:
        paths = functools.partial(np.full, len(rows), self.op.name_of(shard), object)
        return place_columns.merged(self.schema, own, paths, rows + self.op.first_record(shard))

    @lazy
    def own_traits(self) -> Traits:
        return Traits(has_shards=True, runs_users_code=self.op.runs_users_code)

    @lazy
    def key(self) -> int:
        """Tells this node's rows from those of other shards, in any process. See `Table.places`."""
        return zlib.crc32(self.op.describe(0, 0).encode(errors="replace"), self.op.shard_count())

    @lazy
    def rows_per_size(self) -> float | None:
        try:
            return self.op.rows_per_size()
        except Exception:  # it is raised when its row is due
            return None

    @lazy
    def alone(self) -> ShardSource:
        return self.op.alone()

    def listed(self, epoch: int) -> Sequence[int]:
        """Returns the shards that there are in an epoch."""
        every = range(self.op.shard_count())
        return next((shards for until, shards in self.joins if epoch < until), every)

    def stretches(self, epoch: int, lanes: int) -> tuple[Array, list[int]]:
        """Returns the edges of an epoch's shards, laid end to end, and where each lane starts."""
        order = self.shards_at(np.arange(len(self.listed(epoch))), epoch)
        edges = ragged.offsets_of(np.maximum(self.op.sizes(), 1)[order])
        return edges, stretch_starts(edges, lanes)

    def share_of(
        self, lane: Lane, epochs: tuple[int, int], whole_shards: bool, stretches: Callable[..., Any]
    ) -> ShardShare:
        """Returns the shards that a lane reads in an epoch. `stretches` caches that method."""
        order_epoch, random_epoch = epochs
        if whole_shards or lane.lanes == 1:
            return lane.whole_shards(len(self.listed(order_epoch)), random_epoch)
        edges, starts = stretches(order_epoch, lane.lanes)
        return lane.stretch(edges, starts, random_epoch)

    def shards_at(self, places: Array, epoch: int) -> Array:
        """Returns the shards at some places in an epoch's order."""
        listed = self.listed(epoch)
        if self.seed is not None:
            key = randomness.fold(randomness.key("shards", self.seed), np.array([epoch]))
            places = randomness.permute(places, len(listed), key)
        return (
            places if isinstance(listed, range) else np.array([listed[n] for n in places.tolist()])
        )

    def knows_lengths(self, column: int) -> bool:
        return True  # the rows are always at hand

    def fingerprint(self, rows_read: int) -> Fingerprint:
        own = self.fingerprint_of(listed := self.listed(INDEX_LIMIT))
        if (
            excluded := [place for place, shard in enumerate(listed) if shard in self.excluded]
            if self.excluded
            else ()
        ):
            own = own._replace(files=[own.files, excluded])
        return own._replace(seeds=self.seed, lengths=self.open_shards)

    def fingerprint_of(self, shards: Sequence[int]) -> Fingerprint:
        """Returns the fingerprint that the source would have with only some of its shards."""
        is_all = len(shards) == self.op.shard_count()
        return self._fingerprint if is_all else self.op.subset(shards).fingerprint()

    def value_key(self, is_portable: bool) -> Any:
        own = super().value_key(is_portable)
        return [own, self.place_columns] if self.place_columns else own

    def prepare_for_workers(self) -> None:
        _ = self.schema, self.key

    def reads_ahead(self, traversal: Traversal) -> bool:
        """Whether other threads may read: not a user's function, if the executor has only one."""
        is_alone = self.traits.runs_users_code and traversal.run.threads in (0, 1)
        return not (traversal.sampling or is_alone)

    def parse_position(self, stored: Any) -> InterleavePosition:
        opened, turn, drawn, slots = stored
        slots = [slot and (slot[0], slot[1] and ShardPosition(*slot[1])) for slot in slots]
        return InterleavePosition(opened, turn, drawn, slots)

    def open(self, traversal: Traversal, position: InterleavePosition | None) -> Cursor:
        return _ShardsCursor(_Opener(self, traversal), traversal, position)


class _Opener:
    """Opens the shards of one lane in one epoch, and a few more than have been asked for."""

    def __init__(self, node: ShardNode, traversal: Traversal) -> None:
        self.node, self._traversal = node, traversal
        lane = traversal.lane or Lane(0, 1)
        cut = traversal.run.context.resource(node, lambda: functools.lru_cache(4)(node.stretches))
        epochs = traversal.order_epoch, traversal.random_epoch
        self._share = node.share_of(lane, epochs, traversal.whole_shards, cut)
        self.count, self.at_once = len(self._share.places), 1
        if node.seed is not None:
            self.at_once = node.open_shards or max(_OPEN_SHARDS // lane.lanes, 1)
        self._read = metered_reading(node, traversal)
        self._ahead: dict[int, OpenShard] = {}
        self._opened, self._clocks = 0, (0.0, 0.0)

    def open(self, number: int, position: ShardPosition | None) -> Cursor:
        cursor = self._ahead.pop(number, None) or self._new(number, position)
        self._opened += 1
        if position is None:
            # Only once shards have been seen to end is it worth fetching far ahead.
            room = read_ahead.share_of_budget(self._traversal.run.context) // _BYTES_PER_SHARD
            ended = self._opened - self.at_once
            ahead = 0 if self.node.op.is_local(0) else min(2 * ended + 1, room, _MOST_AHEAD)
            self.open_ahead(number + 1, max(ahead, self.at_once - self._opened))
            if self.at_once == 1 and self._was_awaited():
                self._hurry(number + 1)
        return cursor

    def _was_awaited(self) -> bool:
        """Whether the plan has spent much of its time waiting for shards since the last call."""
        now = time.perf_counter(), self._traversal.run.totals.waited_for_shards
        before, self._clocks = self._clocks, now
        return now[1] - before[1] > _AWAITED_SHARE * (now[0] - before[0])

    def _hurry(self, first: int) -> None:
        """One shard is decoded by one thread, so the other cores start on the next ones."""
        count = min(cores.usable(), _MOST_AHEAD)
        self.open_ahead(first, count)
        for number in self._ahead.keys() & range(first, first + count):
            room = self._traversal.run.pool.spare_bytes() - self._traversal.run.pool.memory * 3 // 4
            if room >= _HURRIED_BYTES:
                self._ahead[number].hurry(_HURRIED_BYTES)

    def open_ahead(self, first: int, count: int) -> None:
        if self.node.reads_ahead(self._traversal):
            for number in range(first, min(first + count, self.count)):
                if number not in self._ahead:
                    self._ahead[number] = self._new(number, None)

    def _new(self, number: int, position: ShardPosition | None) -> OpenShard:
        node, place = self.node, self._share.places[number]
        shard = int(node.shards_at(np.array([place]), self._traversal.order_epoch)[0])
        rows = self._share.partial.get(place, RowShare())
        return OpenShard(node, shard, rows, self._traversal, position, self._read)

    def close(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].close()


class _ShardsCursor(InterleaveCursor):
    """The open shards give a row each in turn, and one that ends gives its place to the next."""

    _slots: list[Any]

    def __init__(self, opener: _Opener, traversal: Traversal, position: Any) -> None:
        self._opener, self._node = opener, opener.node
        super().__init__(opener.count, opener.open, (opener.at_once, 1), traversal, position)
        if position is None and traversal.lane is not None:  # so that lanes start side by side
            opener.open_ahead(0, opener.at_once)

    def _plan(self, wanted: int) -> int:
        """Stops at the first turn that would open or end a shard, or that brings counts."""
        cycle = self._cycle()
        ready = _MOST_ROWS
        for place, slot in enumerate(map(self._slots.__getitem__, cycle)):
            if place < min(wanted, ready):
                rows = ready_early(slot and slot[1], 1)
                ready = min(
                    ready, place + len(cycle) * (0 if place and rows and slot[1].counts else rows)
                )
            else:
                return min(ready, place)
        return ready

    def _shards(self, count: int) -> list[tuple[int, Table, ShardPosition]]:
        """Returns the slots that give the next rows, in turn, each with its table and position."""
        cycle = itertools.takewhile(
            lambda n: self._slots[n] and self._slots[n][1].has_rows, self._cycle()[:count]
        )
        shards: list[Any] = [(number, *self._slots[number][1].place()) for number in cycle]
        return shards

    def trail(self) -> Callable[[int], InterleavePosition]:
        starts = [(number, start) for number, _, start in self._shards(len(self._slots))]
        opened, before = (
            self._opened,
            [slot and (slot[0], slot[1].position) for slot in self._slots],
        )

        def position(count: int) -> InterleavePosition:
            slots = list(before)
            for place, (number, start) in enumerate(starts[:count]):
                offset = start.offset + len(range(place, count, len(starts)))
                slots[number] = slots[number][0], ShardPosition(*start[:2], offset)
            turn = (starts[(count - 1) % len(starts)][0] + 1) % len(slots)
            return InterleavePosition(opened, turn, 0, slots)

        return position

    def take(self, count: int) -> Items:
        traversal, self.position = self._traversal, self.trail()(count)
        shards, self._turn = self._shards(count), self.position.turn
        for place, (number, _, _) in enumerate(shards):
            self._slots[number][1].advance(len(range(place, count, len(shards))))
        ending = sum(slot[1].is_read_to_end for slot in self._slots if slot)
        self._opener.open_ahead(self._opened, ending)
        rounds = up_to(-(count // -len(shards)))
        index = np.empty((len(rounds), len(shards)), np.int64)
        which = np.empty_like(index)
        for place, (_, _, start) in enumerate(shards):
            which[:, place], index[:, place] = place, rounds + start.offset
        held = [table for _, table, _ in shards]
        items: Items = Deferred(held, which.ravel()[:count], index.ravel()[:count])
        if not (traversal.defers or traversal.takes_references):
            items = items.table(Request.of(np.arange(count), traversal.run.context))
        return traversal.trace.shards(self._node, items) if traversal.trace else items

    def close(self) -> None:
        super().close()
        self._opener.close()
