"""Streams that read their parts one after another, or read part of one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jaxfeed.plan import joins, ranges
from jaxfeed.plan.stage import ItemShapes, Stage
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Schema
from jaxfeed.streams.cursor import Cursor, StreamNode, Traversal
from jaxfeed.streams.stage import open_cursor
from jaxfeed.streams.tables import Items


def total(lengths: Sequence[Any]) -> Any:
    return ENDLESS if ENDLESS in lengths else None if None in lengths else sum(lengths)


class _InTurn(Cursor):
    """Reads `count` cursors in turn, opening each only when the one before has ended."""

    def __init__(
        self, count: int, open_part: Callable[[int, Any], Cursor], position: Any, refuse_empty: bool
    ) -> None:
        self._count, self._open_part, self.position = count, open_part, position
        self._refuse_empty = refuse_empty
        self._number: int
        self._number, inner = position or (0, None)
        self._part = open_part(self._number, inner) if count else None

    def ready(self, wanted: int) -> int:
        while self._part is not None:
            if ready := self._part.ready(wanted):
                return ready
            if self._refuse_empty and self._part.position is None:
                raise ranges.empty_pass()
            self._part.close()
            self._number += 1
            self._part = self._open_part(self._number, None) if self._number < self._count else None
        return 0

    def take(self, count: int) -> Items:
        assert self._part is not None
        table = self._part.take(count)
        self.position = (self._number, self._part.position)
        return table

    def laps(self) -> int:
        passes = self._number if self._count == ENDLESS else 0
        return passes + (self._part.laps() if self._part else 0)

    def close(self) -> None:
        if self._part is not None:
            self._part.close()


@dataclasses.dataclass(frozen=True, eq=False)
class Join(StreamNode):
    parts: tuple[Stage, ...]

    @property
    def parents(self) -> Sequence[Stage]:
        return self.parts

    def find_schema(self) -> Schema:
        return joins.common_schema(self.parts, self.name)

    def find_length(self) -> Any:
        return total([part.length for part in self.parts])


class Concatenate(Join):
    name = "concatenate"

    @classmethod
    def of(cls, parts: Sequence[Stage]) -> Concatenate:
        nested = (part.parts if isinstance(part, cls) else (part,) for part in parts)
        return cls(tuple(itertools.chain.from_iterable(nested)))

    def open(self, within: Traversal, position: Any) -> Cursor:
        def open_part(number: int, inner: Any) -> Cursor:
            return open_cursor(self.parts[number], within, inner)

        return _InTurn(len(self.parts), open_part, position, refuse_empty=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Unary(StreamNode):
    parent: StreamNode

    @property
    def parents(self) -> Sequence[Stage]:
        return (self.parent,)

    @property
    def can_share(self) -> bool:
        return self.parent.can_share

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.parent.item_shapes(0, ENDLESS)


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat(Unary):
    name = "repeat"
    count: int

    def find_length(self) -> Any:
        length = self.parent.length
        if self.count == ENDLESS or self.count == 0:
            return self.count
        return None if length is None else length * self.count

    def open(self, within: Traversal, position: Any) -> Cursor:
        endless = self.count == ENDLESS
        stride = ranges.ENDLESS_PASSES if endless else self.count

        def open_pass(number: int, inner: Any) -> Cursor:
            order, random = (
                (epoch * stride + number) % 2**63
                for epoch in (within.order_epoch, within.random_epoch)
            )
            return self.parent.open(within.replace(order_epoch=order, random_epoch=random), inner)

        return _InTurn(self.count, open_pass, position, refuse_empty=endless)

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": [None if self.count == ENDLESS else self.count]}


@dataclasses.dataclass(frozen=True, eq=False)
class Slice(Unary):
    """Items `start` to `stop` of the parent's first epoch. Earlier ones are computed too."""

    name = "slice"
    start: int
    stop: int

    def find_length(self) -> Any:
        length = self.parent.length if self.stop else 0
        return None if length is None else max(min(length, self.stop) - self.start, 0)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.parent.item_shapes(self.start + start, min(self.start + stop, self.stop))

    def open(self, within: Traversal, position: Any) -> Cursor:
        passed, inner = position or (0, None)
        parent = self.parent.open(within.replace(order_epoch=0), inner)
        return _SliceCursor(self, parent, passed, position)

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": [self.start, None if self.stop == ENDLESS else self.stop, 1]}


class _SliceCursor(Cursor):
    def __init__(self, bounds: Slice, parent: Cursor, passed: int, position: Any) -> None:
        self._bounds, self._parent, self._passed, self.position = bounds, parent, passed, position

    def ready(self, wanted: int) -> int:
        while (early := self._bounds.start - self._passed) > 0:
            if not (ready := self._parent.ready(early)):
                return 0
            self._passed += len(self._parent.take(min(ready, early)))
        left = self._bounds.stop - self._passed
        return left and min(self._parent.ready(min(wanted, left)), left)

    def take(self, count: int) -> Items:
        table = self._parent.take(count)
        self._passed += count
        self.position = (self._passed, self._parent.position)
        return table

    def laps(self) -> int:
        return self._parent.laps() if self._bounds.stop == ENDLESS else 0

    def close(self) -> None:
        self._parent.close()
