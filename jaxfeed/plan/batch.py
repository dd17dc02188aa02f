"""The node whose items are batches of its parent's items."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.options import Padding
from jaxfeed.lazy import lazy
from jaxfeed.plan import forming
from jaxfeed.plan.gathering import Gatherer
from jaxfeed.plan.node import Node, Unary
from jaxfeed.plan.request import Request
from jaxfeed.plan.stage import ItemShapes, Stage
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Array, Schema

_STACK_CURE = 'stack needs batches of one shape: use remainder="drop" or "pad", and a fixed pad_to.'


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The arguments of `batch`, `padded_batch` and `stack`, and what follows from them alone.

    In its methods, `rows` is the number of rows to group: an int, `ENDLESS`, or `None`.
    """

    size: int
    remainder: str
    padding: Padding | None = None

    def builder(self, rows: Node) -> BatchBuilder:
        valid = self.remainder == "pad"
        if not rows.batch_axes:
            return BatchBuilder(rows.schema, self.padding, rows.first_shapes, valid)
        valid = valid and "valid" not in rows.schema.structure.keys  # zero rows then say so already
        return BatchBuilder(rows.schema, None, rows.first_shapes, valid, _STACK_CURE)

    def tail(self, rows: Any) -> Any:
        """Returns the rows past the last whole batch, or `None` if that is unknown."""
        return 0 if rows == ENDLESS or self.size == 1 else rows and rows % self.size

    def count(self, rows: Any) -> Any:
        if rows in (None, ENDLESS):
            return rows
        return rows // self.size + (self.tail(rows) > 0 and self.remainder != "drop")

    def schema(self, builder: BatchBuilder, rows: Any) -> Schema:
        whole = self.remainder != "keep" or rows == ENDLESS
        return builder.schema(self.size if whole else None)

    def batch_sizes(self, rows: Any, start: int, stop: int) -> list[int | None]:
        """Returns the sizes that batches `start` to `stop` have."""
        if rows is None:
            return [self.size] + [None] * (self.remainder == "keep" and self.size > 1)
        count, tail = self.count(rows), self.tail(rows)
        stop = min(stop, count)
        short = tail > 0 and self.remainder == "keep" and stop == count
        return [self.size] * (start < stop - short) + [tail] * (short and start < stop)

    def cuts(self, sizes: Array) -> BatchLayout:
        return BatchLayout(
            sizes, np.full_like(sizes, self.size) if self.remainder == "pad" else sizes
        )

    def facts(self) -> dict[str, Any]:
        return {"structure": self.remainder, "lengths": self.size}


def dropped(items: Stage) -> str:
    """Returns the name under which a remainder of these items is counted."""
    return "dropped_batches" if items.batch_axes else "dropped_rows"


@dataclasses.dataclass(frozen=True, eq=False)
class Batch(Unary):
    """Groups consecutive rows. All the batches of a request are gathered in one read."""

    name = "batch"
    grouping: Grouping

    @lazy
    def _builder(self) -> BatchBuilder:
        return self.grouping.builder(self.parent)

    @lazy
    def _tail(self) -> int:
        return int(self.grouping.tail(self.parent.length))

    @lazy
    def _is_plain(self) -> bool:
        plain = self.grouping.padding is None and self.grouping.remainder != "pad"
        return plain and self.parent.has_lookups

    def _gatherer(self) -> Gatherer:
        size = self.grouping.size
        count = min(self.length - (self._tail > 0), INDEX_LIMIT // size)  # with no tail to count
        return Gatherer(size, int(count), lambda asked: self.parent.lookups(self.upstream(asked)))

    @lazy
    def batch_axes(self) -> int:
        return self.parent.batch_axes + 1

    def find_length(self) -> Any:
        return self.grouping.count(self.parent.length)

    def find_schema(self) -> Schema:
        return self.grouping.schema(self._builder, self.parent.length)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self._builder.item_shapes(self.grouping.batch_sizes(self.parent.length, start, stop))

    @property
    def can_share(self) -> bool:
        return forming.can_share(self._builder, self.parent)

    def _rows(self, request: Request, index: Array, spread: Callable[[Array], Array]) -> Request:
        """Returns the request for the rows at `index`. `spread` gives rows their batch's entry."""
        size = self.grouping.size
        if ((last := int(request.index.max())) + 1) * size > INDEX_LIMIT:
            raise IndexError(f"Batch {last} lies past row 2**63, the last that can be read.")
        return request.replace(
            index=index,
            order_epoch=spread(request.order_epoch),
            random_epoch=spread(request.random_epoch),
            step=spread(request.step),
            columns=None,
            lengths=False,
            borrows=False,
            reach=None if request.reach is None else request.reach * size,
        )

    def upstream(self, request: Request) -> Request:
        size, numbers = self.grouping.size, request.index.tolist()
        first, last = numbers[0], max(numbers)
        if numbers == list(range(first, first + len(numbers))) and last < INDEX_LIMIT // size:
            index = np.arange(first * size, (last + 1) * size, dtype=np.int64)
        else:
            index = (request.index[:, None] * size + np.arange(size)).ravel()
        rows = self._rows(request, index, lambda per_batch: per_batch.repeat(size))
        if self._tail and last == self.parent.length // size:
            return rows.select(index < self.parent.length)
        return rows

    def produce(self, request: Request) -> list[Column]:
        if self._is_plain and not request.shares:
            gatherer = request.context.resource((Gatherer, self), self._gatherer)
            if copied := gatherer.batches(request):
                return request.answer(copied)
        sizes = np.full(len(request), self.grouping.size)
        if self._tail:
            last = request.index == self.length - 1
            if self.grouping.remainder == "drop":
                request.report.count(dropped(self.parent), request.step[last], self._tail)
            else:
                sizes[last] = self._tail
        builder, layout = self._builder, self.grouping.cuts(sizes)
        if request.shares is not None:

            def locate(batches: Array, rows: Array) -> Request:
                index = request.index[batches] * self.grouping.size + rows
                return self._rows(request, index, lambda per_batch: per_batch[batches])

            return forming.Planned(builder, self.parent, layout, locate, self.name).read(request)
        rows = self.upstream(request)
        found = self.parent.read(rows.as_input().replace(borrows=True) if builder.pads else rows)
        return request.answer(forming.formed(builder, self.parent, rows, found, layout, self.name))

    def origin(self, request: Request) -> str:
        first = self.parent.origin(self.upstream(request).select(slice(1)))
        return f"batch {request.index[0]}, which starts with {first}"

    def left_out(self) -> collections.Counter[str]:
        unread = self._tail if self.length == 0 else 0
        return super().left_out() + collections.Counter({dropped(self.parent): unread})

    def facts(self, reach: int) -> dict[str, Any]:
        return self.grouping.facts()

    def parent_rows_read(self, reach: int) -> list[int]:
        return [reach * self.grouping.size]
