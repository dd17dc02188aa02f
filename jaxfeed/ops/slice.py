"""Slices, `take` and `skip`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import SCATTERED
from jaxfeed.plan.contracts.operation import Fingerprint, Setting
from jaxfeed.plan.node import ItemShapes, Node, Unary
from jaxfeed.plan.recipes import refusals
from jaxfeed.plan.recipes.places import Visit
from jaxfeed.plan.recipes.refusals import Reading
from jaxfeed.plan.relay import HybridNode, refuse_lanes
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams.cursor import Cursor, Position, Traversal
from jaxfeed.plan.streams.tables import Items
from jaxfeed.plan.streams.windows import open_cursor
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT


class SlicePosition(NamedTuple):
    """`passed` counts the items taken from the parent, including those that were skipped."""

    passed: int
    parent: Position


@dataclasses.dataclass(frozen=True, eq=False)
class Slice(HybridNode, Unary):
    """Items `start`, `start + stride`, ... of the parent's first epoch, up to `stop`.

    The bounds are kept as the user gave them, so that they identify the plan whatever its length.
    A missing `stop` is `ENDLESS`. A stream has no stride and no negative bounds.
    """

    name, resets_order = "slice", True

    start: Any
    stop: Any
    stride: int = dataclasses.field(default=1, kw_only=True)

    @classmethod
    def of(cls, parent: Node, bounds: slice) -> Slice:
        start, stop, stride = (
            None if bound is None else arguments.integer("A slice's bound", bound)
            for bound in (bounds.start, bounds.stop, bounds.step)
        )
        if stride == 0:
            raise SpecError("A slice's step cannot be 0.")
        if parent.length == ENDLESS and min(start or 0, stop or 0, stride or 0) < 0:
            raise SpecError(
                f"The slice [{start}:{stop}:{stride}] counts from the end of an endless plan. "
                "Slice before repeat()."
            )
        return cls(parent, start, ENDLESS if stop is None else stop, stride=stride or 1)

    @lazy
    def _bounds(self) -> slice:
        return slice(self.start, None if self.stop == ENDLESS else self.stop, self.stride)

    def _first(self) -> int:
        if self.parent.length in (ENDLESS, None):
            return self.start or 0
        return range(self.parent.length)[self._bounds].start

    @lazy
    def length(self) -> Any:
        size = self.parent.length if self.stop or self.random_access else 0
        if size is None or size == self.stop == ENDLESS:
            return size
        chosen = range(self.stop if size == ENDLESS else size)[self._bounds]
        return max(0, -((chosen.start - chosen.stop) // chosen.step))  # `len` stops at 2**63

    @property
    def can_share(self) -> bool:
        return self.parent.can_share

    def _span(self, start: int, stop: int) -> tuple[int, int]:
        """Returns the range of the parent that items `start` to `stop` lie in."""
        ends = [self._first() + self.stride * at for at in (start, min(stop, self.length) - 1)]
        return min(ends), max(ends) + 1

    def upstream(self, request: Request) -> Request:
        first = self._first()
        if first + self.stride * int(request.index.max()) >= INDEX_LIMIT or first >= INDEX_LIMIT:
            raise IndexError(f"A slice from {first} reaches past row 2**63, which cannot be read.")
        bound = request.rows_read_bound
        stop = self.length if bound is None else min(self.length, bound)
        return request.replace(
            index=request.index * self.stride + first,
            order_epoch=np.zeros_like(request.order_epoch),
            rows_read_bound=None if stop == ENDLESS else self._span(0, stop)[1],
            locality=request.locality if abs(self.stride) == 1 else SCATTERED,
        )

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        if not self.random_access:
            return self.parent.item_shapes(self.start + start, min(self.start + stop, self.stop))
        return self.parent.item_shapes(*self._span(start, stop)) if start < self.length else []

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return Fingerprint(lengths=[self.start or 0, self._bounds.stop, self.stride])

    def parent_rows_read(self, rows_read: int) -> list[int]:
        from_end = min(self.start or 0, self.stride) < 0
        return [ENDLESS if from_end else (self.start or 0) + rows_read * self.stride]

    @property
    def setting(self) -> Setting:  # type: ignore[override]
        fixed = Fingerprint(lengths=[self.start or 0, self.stride])
        return Setting.of_count("take's count", "stop", self.stop, fixed)

    def for_lanes(self, lanes: int) -> Node:
        return refuse_lanes(self, lanes, "take or skip", "Call it on the batches, or on a Dataset")

    def in_order(self, change: Callable[[Node], Node]) -> Node:
        if self.stride != 1 or min(self.start or 0, self.stop) < 0:
            return self
        node = super().in_order(change)
        return node.with_options(start=0) if self.start is None and not node.random_access else node

    def position_of(self, stored: Any) -> SlicePosition:
        return SlicePosition(*stored)

    def with_inputs(self, position: SlicePosition, lane: Lane | None, visit: Visit) -> Position:
        return position._replace(parent=visit(0, position.parent, lane))

    def position_after(self, rows: int, inner: Callable[[int, int], Position]) -> Position:
        return SlicePosition(passed := (self.start or 0) + rows, inner(0, passed))

    def check_change(self, new: Slice, position: Any, reading: Reading) -> None:
        reading = reading.replace(order_epoch=0, has_one_order=reading.is_repeated)
        reached = min((position.passed if position else 0) + reading.ahead, self.stop)
        if self.stop != new.stop and (reading.is_past or reached > new.stop):
            raise refusals.passed(self, reading.where)
        super().check_change(new, position, reading)

    def check_rows(self, new: Slice, rows: int, where: str) -> None:
        super().check_rows(new, rows, where)
        if (
            self.stop != new.stop and min(self.start or 0, self.stride) < 0
        ):  # it counts from the end
            raise refusals.passed(self, where)

    def open(self, traversal: Traversal, position: SlicePosition | None) -> Cursor:
        passed, inner = position or (0, None)
        parent = open_cursor(self.parent, traversal.replace(order_epoch=0), inner)
        return _SliceCursor(self, parent, passed, position)


class _SliceCursor(Cursor):
    """Takes the items before the slice's start from the parent too, and throws them away."""

    def __init__(self, bounds: Slice, parent: Cursor, passed: int, position: Any) -> None:
        self._bounds, self._parent, self._passed, self.position = bounds, parent, passed, position

    def ready(self, wanted: int) -> int:
        while (early := self._bounds.start - self._passed) > 0:
            if not (ready := self._parent.ready(early)):
                return 0
            self._passed += len(self._parent.take(min(ready, early)))
        left = max(self._bounds.stop - self._passed, 0)
        return left and min(self._parent.ready(min(wanted, left)), left)

    def take(self, count: int) -> Items:
        table = self._parent.take(count)
        self._passed += count
        self.position = SlicePosition(self._passed, self._parent.position)
        return table

    def laps(self) -> int:
        return self._parent.laps() if self._bounds.stop == ENDLESS else 0

    def close(self) -> None:
        self._parent.close()
