"""`batch`, `padded_batch` and `stack`: groups of consecutive items."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.options import Padding
from jaxfeed.contracts.block_op import BatchOp, BatchRows, Block, Input, ItemShapes
from jaxfeed.contracts.operation import Fingerprint
from jaxfeed.lazy import lazy
from jaxfeed.plan import forming, measuring
from jaxfeed.plan.adapters import OperationNode
from jaxfeed.plan.gathering import Gatherer
from jaxfeed.plan.node import Node, Unary
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.streams.block_node import BlockNode
from jaxfeed.streams.windows import FALLBACK_WINDOW

_STACK_ADVICE = (
    'stack needs batches of one shape: use remainder="drop" or "pad", and a fixed pad_to.'
)


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The arguments of a batching operation, and what follows from them alone.

    In its methods, `rows` is the number of rows to group: an int, `ENDLESS`, or `None` if unknown.
    """

    size: int
    remainder: str
    padding: Padding | None = None

    def tail(self, rows: Any) -> Any:
        """Returns the rows past the last whole batch, or `None` if that is unknown."""
        return 0 if rows == ENDLESS or self.size == 1 else rows and rows % self.size

    def count(self, rows: Any) -> Any:
        """Returns the number of batches."""
        if rows in (None, ENDLESS):
            return rows
        return rows // self.size + (self.tail(rows) > 0 and self.remainder != "drop")

    def batch_sizes(self, rows: Any, start: int, stop: int) -> list[int | None]:
        """Returns the distinct sizes of batches `start` to `stop`. `None` is any size."""
        if rows is None:
            return [self.size] + [None] * (self.remainder == "keep" and self.size > 1)
        count, tail = self.count(rows), self.tail(rows)
        stop = min(stop, count)
        short = tail > 0 and self.remainder == "keep" and stop == count
        return [self.size] * (start < stop - short) + [tail] * (short and start < stop)

    def layout(self, sizes: Array) -> BatchLayout:
        """Returns the layout of batches with `sizes` real rows each."""
        padded = np.full_like(sizes, self.size) if self.remainder == "pad" else sizes
        return BatchLayout(sizes, padded)


@dataclasses.dataclass(frozen=True, eq=False)
class Batch(BatchOp):
    """Groups consecutive items. `IndexedBatches` runs it on a Dataset, `BlockNode` on a Stream."""

    name = "batch"
    is_row_wise = True

    grouping: Grouping

    @lazy
    def builder(self) -> BatchBuilder:
        rows, valid = self.input, self.grouping.remainder == "pad"
        if not rows.batch_axes:
            return BatchBuilder(rows.schema, self.grouping.padding, rows.first_shapes, valid)
        # If the batches have a `valid` already, the zeros of a filler batch make it false.
        valid = valid and "valid" not in rows.schema.structure.keys
        return BatchBuilder(rows.schema, None, rows.first_shapes, valid, _STACK_ADVICE)

    def window_size(self) -> int:
        size, one_at_a_time = self.grouping.size, self.input.is_live or self.input.batch_axes
        return size if one_at_a_time else size * max(FALLBACK_WINDOW // size, 1)

    def length(self) -> Any:
        return self.grouping.count(self.input.length)

    def schema(self) -> Schema:
        all_full = self.grouping.remainder != "keep" or self.input.length == ENDLESS
        return self.builder.schema(self.grouping.size if all_full else None)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.builder.item_shapes(self.grouping.batch_sizes(self.input.length, start, stop))

    def makes_views(self) -> bool:
        return self.grouping.padding is None

    def needs_values(self) -> bool:
        return not measuring.can_share(self.builder, self.input)

    def apply(self, block: Block) -> BatchRows:
        size, count = self.grouping.size, len(block)
        if self._remainder(block) == "drop":
            count -= count % size
        return BatchRows(self.grouping.layout(np.minimum(count - np.arange(0, count, size), size)))

    def _remainder(self, block: Block) -> str:
        """Returns what to do with the rows past the last full batch, counting any that are lost."""
        are_lost = self.input.is_live if block.is_cut_short else self.grouping.remainder == "drop"
        if are_lost and (tail := len(block) % self.grouping.size):
            block.count(_dropped(self.input), np.arange(len(block) - tail, len(block)))
        return "drop" if block.is_cut_short else self.grouping.remainder

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(structure=self.grouping.remainder, lengths=self.grouping.size)


def _dropped(items: Input) -> str:
    """Returns the name in `stats()` of a dropped remainder of these items."""
    return "dropped_batches" if items.batch_axes else "dropped_rows"


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedBatches(OperationNode, Unary):
    """Gives random access to the batches of a Dataset. All those of a request are read at once."""

    op: Batch = dataclasses.field(kw_only=True)

    @lazy
    def length(self) -> Any:
        return self.op.length()

    @lazy
    def schema(self) -> Schema:
        return self.op.schema()

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.op.item_shapes(start, stop)

    @property
    def can_share(self) -> bool:
        return not self.op.needs_values()

    @lazy
    def batch_axes(self) -> int:
        return self.parent.batch_axes + 1

    def with_parents(self, parents: Sequence[Node]) -> Node:
        if parents[0].random_access:
            return IndexedBatches(parents[0], op=Batch(parents[0], self.op.grouping))
        return BlockNode.of(parents[0], Batch, self.op.grouping)

    @lazy
    def _tail(self) -> int:
        return int(self.op.grouping.tail(self.parent.length))

    @lazy
    def _can_gather(self) -> bool:
        plain = self.op.grouping.padding is None and self.op.grouping.remainder != "pad"
        return plain and self.parent.has_lookups

    def _gatherer(self) -> Gatherer:
        size = self.op.grouping.size
        # The last batch is left to the usual path if there is a remainder to keep or to count.
        count = min(self.length - (self._tail > 0), INDEX_LIMIT // size)
        return Gatherer(size, int(count), lambda asked: self.parent.lookups(self.upstream(asked)))

    def _rows(self, request: Request, index: Array, spread: Callable[[Array], Array]) -> Request:
        """Requests the rows at `index`. `spread` repeats a value of each batch for its rows."""
        size = self.op.grouping.size
        if ((last := int(request.index.max())) + 1) * size > INDEX_LIMIT:
            raise IndexError(f"Batch {last} lies past row 2**63, the last that can be read.")
        bound = request.rows_read_bound
        return request.replace(
            index=index,
            order_epoch=spread(request.order_epoch),
            random_epoch=spread(request.random_epoch),
            step=spread(request.step),
            columns=None,
            lengths=False,
            borrows=False,
            rows_read_bound=None if bound is None else bound * size,
        )

    def upstream(self, request: Request) -> Request:
        size, numbers = self.op.grouping.size, request.index.tolist()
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
        if self._can_gather and not request.shares:
            gatherer = request.context.resource((Gatherer, self), self._gatherer)
            if copied := gatherer.batches(request):
                return request.answer(copied)
        sizes = np.full(len(request), self.op.grouping.size)
        if self._tail:
            last = request.index == self.length - 1
            if self.op.grouping.remainder == "drop":
                request.report.count(_dropped(self.parent), request.step[last], self._tail)
            else:
                sizes[last] = self._tail
        builder, layout = self.op.builder, self.op.grouping.layout(sizes)
        if request.shares is not None:

            def locate(batches: Array, rows: Array) -> Request:
                index = request.index[batches] * self.op.grouping.size + rows
                return self._rows(request, index, lambda per_batch: per_batch[batches])

            unread = forming.UnreadBatches(builder, self.parent, layout, locate, self.name)
            return unread.read(request)
        rows = self.upstream(request)
        inputs = self.parent.read(rows.as_input().replace(borrows=True) if builder.pads else rows)
        batches = forming.build_batches(builder, self.parent, rows, inputs, layout, self.name)
        return request.answer(batches)

    def origin(self, request: Request) -> str:
        first = self.parent.origin(self.upstream(request).select(slice(1)))
        return f"batch {request.index[0]}, which starts with {first}"

    def left_out(self) -> collections.Counter[str]:
        unread = self._tail if self.length == 0 else 0
        return super().left_out() + collections.Counter({_dropped(self.parent): unread})

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [rows_read * self.op.grouping.size]
