"""Nodes that cut or repeat their parent."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import DataError, SpecError
from jaxfeed.plan.node import Node, Unary
from jaxfeed.plan.request import SCATTERED, Request
from jaxfeed.plan.stage import ItemShapes
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT

# The epochs set aside for an endless repeat within each epoch of an outer one, if nothing says how
# far it is read.
ENDLESS_PASSES = 1 << 20


class _Range(Unary):
    @property
    def can_share(self) -> bool:
        return self.parent.can_share


@dataclasses.dataclass(frozen=True, eq=False)
class Slice(_Range):
    """Items `start`, `start + stride`, ... of the parent's first epoch, up to `stop`.

    The bounds are kept as the user gave them, so that they identify the plan whatever its length.
    """

    name = "slice"
    start: int | None = None
    stop: int | None = None
    stride: int = 1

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
        return cls(parent, start, stop, stride or 1)

    def _first(self) -> int:
        if self.parent.length == ENDLESS:
            return self.start or 0
        return range(self.parent.length)[self.start : self.stop : self.stride].start

    def find_length(self) -> Any:
        size = self.parent.length
        if size == ENDLESS:
            if self.stop is None:
                return size
            size = self.stop
        chosen = range(size)[self.start : self.stop : self.stride]
        return max(0, -((chosen.start - chosen.stop) // chosen.step))

    def _span(self, start: int, stop: int) -> tuple[int, int]:
        """Returns the range of the parent that items `start` to `stop` lie in."""
        ends = [self._first() + self.stride * at for at in (start, min(stop, self.length) - 1)]
        return min(ends), max(ends) + 1

    def upstream(self, request: Request) -> Request:
        first = self._first()
        if first + self.stride * int(request.index.max()) >= INDEX_LIMIT or first >= INDEX_LIMIT:
            raise IndexError(f"A slice from {first} reaches past row 2**63, which cannot be read.")
        stop = self.length if request.reach is None else min(self.length, request.reach)
        return request.replace(
            index=request.index * self.stride + first,
            order_epoch=np.zeros_like(request.order_epoch),
            reach=None if stop == ENDLESS else self._span(0, stop)[1],
            locality=request.locality if abs(self.stride) == 1 else SCATTERED,
        )

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.parent.item_shapes(*self._span(start, stop)) if start < self.length else []

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": [self.start or 0, self.stop, self.stride]}

    def parent_rows_read(self, reach: int) -> list[int]:
        from_end = min(self.start or 0, self.stride) < 0
        return [ENDLESS if from_end else (self.start or 0) + reach * self.stride]


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat(_Range):
    """`count` passes over a finite parent, each in an epoch of its own."""

    name = "repeat"
    count: int

    @classmethod
    def of(cls, parent: Node, count: int) -> Node:
        if parent.length == ENDLESS:
            return parent if count else Slice(parent, stop=0)
        if parent.length == 0 and count == ENDLESS:
            raise empty_pass()
        return cls(parent, count)

    def find_length(self) -> Any:
        return self.parent.length * self.count

    def upstream(self, request: Request) -> Request:
        size = self.parent.length
        if size >= INDEX_LIMIT:
            passes, index = np.zeros_like(request.index), request.index
        else:
            passes, index = np.divmod(request.index, size)
        count = self.count
        if count == ENDLESS:
            count = ENDLESS_PASSES if request.reach is None else -(-request.reach // size)
        # Numbering on from the outer epoch keeps every pass of nested repeats distinct.
        count %= INDEX_LIMIT
        return request.replace(
            index=index,
            order_epoch=request.order_epoch * count + passes,
            random_epoch=request.random_epoch * count + passes,
            reach=None,
        )

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        size, stop = self.parent.length, min(stop, self.length)
        if start >= stop:
            return []
        if stop - start >= size:
            return self.parent.item_shapes(0, size)
        first, last = start % size, (stop - 1) % size
        if first <= last:
            return self.parent.item_shapes(first, last + 1)
        return list(
            dict.fromkeys(
                self.parent.item_shapes(0, last + 1) + self.parent.item_shapes(first, size)
            )
        )

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": [None if self.count == ENDLESS else self.count]}


def empty_pass() -> DataError:
    return DataError(
        "repeat() was given a pass with no rows, so it would never yield any. Check the source, "
        'slices and filters before it, and for a batch with remainder="drop" that is too large.'
    )
