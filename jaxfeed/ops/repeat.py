"""`repeat`, the one operation that numbers the epochs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.ops.slice import Slice
from jaxfeed.plan.contracts.operation import Fingerprint, Setting
from jaxfeed.plan.node import ItemShapes, Node, Unary
from jaxfeed.plan.recipes import refusals, taken
from jaxfeed.plan.recipes.refusals import Reading
from jaxfeed.plan.recipes.taken import Counts
from jaxfeed.plan.relay import HybridNode
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams.cursor import Cursor, Position, Traversal
from jaxfeed.plan.streams.in_turn import (
    SequenceCursor,
    SequencePosition,
    empty_pass,
    sequence_inputs,
)
from jaxfeed.plan.streams.windows import open_cursor
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT

# How many epoch numbers an endless repeat reserves in each epoch of an outer repeat, unless
# `rows_read_bound` says how far it is read.
_ENDLESS_PASSES = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat(HybridNode, Unary):
    """`count` passes over the parent, each in an epoch of its own."""

    name, numbers_epochs = "repeat", True

    count: int

    @classmethod
    def of(cls, parent: Node, count: int) -> Node:
        if parent.random_access and parent.length == ENDLESS:
            return parent if count else Slice(parent, None, 0)
        if parent.random_access and parent.length == 0 and count == ENDLESS:
            raise empty_pass()
        return cls(parent, count)

    @lazy
    def length(self) -> Any:
        if self.count in (0, ENDLESS):
            return self.count
        return None if self.parent.length is None else self.parent.length * self.count

    @property
    def can_share(self) -> bool:
        return self.parent.can_share and not self.parent.traits.ends_by_lane

    def upstream(self, request: Request) -> Request:
        size = self.parent.length
        if size >= INDEX_LIMIT:
            passes, index = np.zeros_like(request.index), request.index
        else:
            passes, index = np.divmod(request.index, size)
        count, bound = self.count, request.rows_read_bound
        if count == ENDLESS:
            count = _ENDLESS_PASSES if bound is None else -(-bound // size)
        # Numbering on from the outer epoch keeps every pass of nested repeats distinct.
        count %= INDEX_LIMIT
        return request.replace(
            index=index,
            order_epoch=request.order_epoch * count + passes,
            random_epoch=request.random_epoch * count + passes,
            rows_read_bound=None,
        )

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        if not self.random_access:
            return self.parent.item_shapes(0, ENDLESS)
        size, stop = self.parent.length, min(stop, self.length)
        if start >= stop:
            return []
        if stop - start >= size:
            return self.parent.item_shapes(0, size)
        first, last = start % size, (stop - 1) % size
        if first <= last:
            return self.parent.item_shapes(first, last + 1)
        shapes = self.parent.item_shapes(0, last + 1) + self.parent.item_shapes(first, size)
        return list(dict.fromkeys(shapes))

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return Fingerprint(lengths=[None if self.count == ENDLESS else self.count])

    @property
    def setting(self) -> Setting:  # type: ignore[override]
        return Setting.of_count("repeat's count", "count", self.count, Fingerprint())

    @property
    def pass_length(self) -> Any:
        """For `stats()`, the rows that make an epoch."""
        return self.parent.length

    def position_of(self, stored: Any) -> SequencePosition:
        return SequencePosition(*stored)

    with_inputs = sequence_inputs

    def position_after(self, rows: int, inner: Callable[[int, int], Position]) -> Position:
        number = (rows - 1) // self.parent.length
        before = taken.in_dataset(self, number * self.parent.length)
        return SequencePosition(
            number, inner(0, rows - number * self.parent.length), dict(before) or None
        )

    def rows_given(self, rows: int) -> Counts:
        passes, rest = divmod(rows, self.parent.length)
        whole = taken.in_dataset(self.parent, self.parent.length)
        return Counts({path: n * passes for path, n in whole.items()}) + taken.in_dataset(
            self.parent, rest
        )

    def check_change(self, new: "Repeat", position: Any, reading: Reading) -> None:
        number = position.number if position else 0
        if self.count != new.count and (reading.is_past or number >= new.count):
            raise refusals.passed(self, reading.where)
        reading = reading.replace(
            is_past=reading.is_past or number > 0,
            epoch=self.epoch_at(position, reading.epoch),
            order_epoch=self.epoch_at(position, reading.order_epoch),
            is_repeated=True,
            has_one_order=False,
        )
        if self.parent.length != ENDLESS:  # an open window may reach into the next pass
            refusals.check(self.parent, new.parent, None, reading)
        super().check_change(new, position, reading)

    def epoch_at(self, position: Any, outer: int) -> int:
        stride = _ENDLESS_PASSES if self.count == ENDLESS else self.count
        return int(outer * stride + (position.number if position else 0)) % 2**63

    def passes(self, position: Any, inner: float, whole: float) -> float:
        return float(position.number * whole + inner) if position and position.number else inner

    def whole_passes(self, whole: float) -> float:
        return whole * self.count

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        endless = self.count == ENDLESS

        def open_pass(number: int, inner: Any) -> Cursor:
            epochs, at = (
                (traversal.order_epoch, traversal.random_epoch),
                SequencePosition(number, None),
            )
            order, random = (self.epoch_at(at, epoch) for epoch in epochs)
            this_pass = traversal.replace(order_epoch=order, random_epoch=random)
            return open_cursor(self.parent, this_pass, inner)

        most_empty = traversal.most_empty_passes if endless else ENDLESS
        return SequenceCursor(self, self.count, open_pass, traversal, position, most_empty)
