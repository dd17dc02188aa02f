"""`batch`, `padded_batch` and `stack`: groups of consecutive items."""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.options import Padding
from jaxfeed.lazy import lazy
from jaxfeed.ops.gathering import Gatherer, are_stored_arrays
from jaxfeed.plan import forming, measuring, sampling
from jaxfeed.plan.adapters import OperationNode
from jaxfeed.plan.contracts.block_op import BatchOp, BatchRows, Block, Windowing
from jaxfeed.plan.contracts.operation import Fingerprint, Setting
from jaxfeed.plan.node import ItemShapes, Node, Unary
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams.block_node import BlockNode
from jaxfeed.plan.streams.windows import FALLBACK_WINDOW
from jaxfeed.plan.traits import Traits
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Array, Schema

_STACK_ADVICE = (
    'stack needs batches of one shape: use remainder="drop" or "pad", and a fixed pad_to.'
)


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The arguments of a batching operation, and what follows from them alone.

    In its methods, `rows` is the number of rows to group: an int, `ENDLESS`, or `None` if unknown.

    Attributes:
        later: For a schedule, each later start step and the size from it on.
    """

    size: int
    remainder: str
    padding: Padding | None = None
    later: tuple[tuple[int, int], ...] = dataclasses.field(default=(), kw_only=True)

    @lazy
    def phases(self) -> list[tuple[int, int, int]]:
        """For each size in turn: its first step, the size, and the rows before that step."""
        phases = [(0, self.size, 0)]
        for step, size in self.later:
            earlier_step, earlier_size, rows = phases[-1]
            phases.append((step, size, rows + (step - earlier_step) * earlier_size))
        return phases

    @property
    def sizes(self) -> Any:
        """The size, or the schedule, as JSON."""
        return [[step, size] for step, size, _ in self.phases] if self.later else self.size

    @property
    def constant_size(self) -> int | None:
        return None if self.later else self.size

    def size_at(self, step: int) -> int:
        return self._phase(step, 0)[1]

    def with_sizes(self, sizes: Any) -> "Grouping":
        """Returns the grouping that has other `sizes`."""
        (_, size), *later = sizes if isinstance(sizes, list) else [(0, sizes)]
        return dataclasses.replace(self, size=size, later=tuple((step, n) for step, n in later))

    def rows_before(self, step: int) -> int:
        first_step, size, rows = self._phase(step, 0)
        return rows + (step - first_step) * size

    def _phase(self, value: int, entry: int) -> tuple[int, int, int]:
        return self.phases[bisect.bisect(self.phases, value, key=lambda each: each[entry]) - 1]

    def _whole_batches(self, rows: int) -> tuple[int, int]:
        """Returns the number of whole batches, and the rows past them."""
        first_step, size, before = self._phase(rows, 2)
        count, tail = divmod(rows - before, size)
        return first_step + count, tail

    def tail(self, rows: Any) -> Any:
        """Returns the rows past the last whole batch, or `None` if that is unknown."""
        if rows == ENDLESS or self.constant_size == 1:
            return 0
        return rows and self._whole_batches(rows)[1]

    def count(self, rows: Any) -> Any:
        """Returns the number of batches."""
        if rows in (None, ENDLESS):
            return rows
        count, tail = self._whole_batches(rows)
        return count + (tail > 0 and self.remainder != "drop")

    def batch_sizes(self, rows: Any, start: int, stop: int) -> list[int | None]:
        """Returns the distinct sizes of batches `start` to `stop`. `None` is any size."""
        if rows is None:
            return [
                *self._sizes(0, ENDLESS),
                *[None] * (self.remainder == "keep" and self.tail(rows) is None),
            ]
        count, tail = self.count(rows), self.tail(rows)
        stop = min(stop, count)
        short = tail > 0 and self.remainder == "keep" and stop == count
        sizes = self._sizes(start, stop - short) + [tail] * (short and start < stop)
        return list(dict.fromkeys(sizes))

    def _sizes(self, start: int, stop: int) -> list[int | None]:
        later = [size for step, size in self.later if start < step < stop]
        return list(dict.fromkeys([self.size_at(start), *later])) if start < stop else []

    def layout(self, sizes: Array, full_sizes: Array | int) -> BatchLayout:
        """Returns the layout of batches with `sizes` real rows each."""
        return BatchLayout(
            sizes, np.full_like(sizes, full_sizes) if self.remainder == "pad" else sizes
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Batch(BatchOp):
    """Groups consecutive items. `IndexedBatches` runs it on a Dataset, `BlockNode` on a Stream.

    Attributes:
        is_shifted: The recipe has changed, so the input's length does not tell where batches end.
        earlier_window: In a plan that is rebuilt from saved state, the rows that its windows had.
    """

    name, reshapes = "batch", False

    grouping: Grouping
    is_shifted: bool = dataclasses.field(default=False, kw_only=True)
    earlier_window: int | None = dataclasses.field(default=None, kw_only=True)

    @property
    def _rows(self) -> Any:
        return None if self.is_shifted and self.input.length != ENDLESS else self.input.length

    @lazy
    def builder(self) -> BatchBuilder:
        rows, valid = self.input, self.grouping.remainder == "pad"
        if not rows.traits.batch_axes:
            return BatchBuilder(
                rows.schema,
                self.grouping.padding,
                functools.partial(sampling.first_shapes, rows),
                valid,
            )
        # If the batches have a `valid` already, the zeros of a filler batch make it false.
        valid = valid and "valid" not in rows.schema.structure.keys
        return BatchBuilder(
            rows.schema, None, functools.partial(sampling.first_shapes, rows), valid, _STACK_ADVICE
        )

    def windowing(self) -> Windowing:
        # A window of one batch is never left open, so it holds no rows of a part that is dropped.
        rows, size, size_at = self.input.traits, self.grouping.size, self.grouping.size_at
        if not (rows.is_live or rows.batch_axes or rows.has_named_mix or self.grouping.later):
            size *= max(FALLBACK_WINDOW // size, 1)
        return Windowing(
            self.earlier_window or size,
            size_at if self.grouping.later else None,
            rows_per_item=size_at,
            is_row_wise=True,
            merges=True,
            makes_views=self.grouping.padding is None,
        )

    def setting(self) -> Setting:
        def options(stored: Any) -> dict[str, Any]:
            return {"grouping": self.grouping.with_sizes(stored[0]), "earlier_window": stored[1]}

        fixed = self.fingerprint()._replace(lengths=None)
        return Setting("batch_size", "the batch size", self.grouping.sizes, fixed, options)

    def once_changed(self) -> dict[str, Any]:
        return {} if self.input.length in (None, ENDLESS) else {"is_shifted": True}

    @classmethod
    def of(cls, rows: Node, grouping: Grouping) -> Node:
        if rows.random_access:
            return IndexedBatches(rows, op=cls(rows, grouping))
        return BlockNode.of(rows, cls, grouping)

    def length(self) -> Any:
        return self.grouping.count(self._rows)

    def schema(self) -> Schema:
        all_full = self.grouping.remainder != "keep" or self.input.length == ENDLESS
        return self.builder.schema(self.grouping.constant_size if all_full else None)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.builder.item_shapes(self.grouping.batch_sizes(self._rows, start, stop))

    def needs_values(self) -> bool:
        return not measuring.can_share(self.builder, self.input)

    def apply(self, block: Block) -> BatchRows:
        size, count = self.grouping.size_at(block.number), len(block)
        if self._remainder(block) == "drop":
            count -= count % size
        sizes = np.minimum(count - np.arange(0, count, size), size)
        return BatchRows(self.grouping.layout(sizes, size))

    def _remainder(self, block: Block) -> str:
        """Returns what to do with the rows past the last full batch, counting any that are lost."""
        are_lost = (
            self.input.traits.is_live if block.is_cut_short else self.grouping.remainder == "drop"
        )
        if are_lost and (tail := len(block) % self.grouping.size_at(block.number)):
            block.count(_dropped(self.input), np.arange(len(block) - tail, len(block)))
        return "drop" if block.is_cut_short else self.grouping.remainder

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(structure=self.grouping.remainder, lengths=self.grouping.sizes)


def _dropped(items: Node) -> str:
    """Returns the name in `stats()` of a dropped remainder of these items."""
    return "dropped_batches" if items.traits.batch_axes else "dropped_rows"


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

    own_traits = Traits(batch_axes=1)

    @lazy
    def _has_arrays(self) -> bool:
        plain = self.op.grouping.padding is None and self.op.grouping.remainder != "pad"
        return plain and not self.op.grouping.later and are_stored_arrays(self.parent)

    def in_order(self, change: Callable[[Node], Node]) -> Node:
        rows = change(self.parent)
        is_shifted = rows.random_access or rows.length not in (None, ENDLESS)
        return BlockNode.of(rows, Batch, self.op.grouping, is_shifted=is_shifted)

    def with_parents(self, parents: Sequence[Node]) -> Node:
        return Batch.of(parents[0], self.op.grouping)

    @lazy
    def _tail(self) -> int:
        return int(self.op.grouping.tail(self.parent.length))

    def _rows(self, request: Request, index: Array, spread: Callable[[Array], Array]) -> Request:
        """Requests the rows at `index`. `spread` repeats a value of each batch for its rows."""
        rows_before = self.op.grouping.rows_before
        if rows_before((last := int(request.index.max())) + 1) > INDEX_LIMIT:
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
            rows_read_bound=None if bound is None else rows_before(bound),
        )

    def _starts_and_sizes(self, steps: Array) -> tuple[Array, Array]:
        """Returns the first row and the full size of each batch."""
        grouping = self.op.grouping
        if not grouping.later:
            return steps * grouping.size, np.full(len(steps), grouping.size)
        first_steps, sizes, before = np.array(grouping.phases).T
        phase = first_steps.searchsorted(steps, "right") - 1
        return before[phase] + (steps - first_steps[phase]) * sizes[phase], sizes[phase]

    def upstream(self, request: Request) -> Request:
        if self.op.grouping.later:
            starts, sizes = self._starts_and_sizes(request.index)
            index = np.arange(sizes.sum()) + (starts - sizes.cumsum() + sizes).repeat(sizes)
            rows = self._rows(request, index, lambda per_batch: per_batch.repeat(sizes))
            return rows.select(index < self.parent.length)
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
        if self._has_arrays and not request.shares:
            # The last batch is left to the usual path if there is a remainder to keep or to count.
            size, count = self.op.grouping.size, self.length - (self._tail > 0)
            gatherer = request.context.resource(
                (Gatherer, self), lambda: Gatherer(self, size, count)
            )
            if copied := gatherer.batches(request):
                return request.answer(copied)
        starts, full_sizes = self._starts_and_sizes(request.index)
        sizes = full_sizes.copy()
        if self._tail:
            last = request.index == self.length - 1
            if self.op.grouping.remainder == "drop":
                request.report.count(_dropped(self.parent), request.step[last], self._tail)
            else:
                sizes[last] = self._tail
        builder, layout = self.op.builder, self.op.grouping.layout(sizes, full_sizes)
        if request.shares is not None:

            def locate(batches: Array, rows: Array) -> Request:
                index = starts[batches] + rows
                return self._rows(request, index, lambda per_batch: per_batch[batches])

            unread = forming.UnreadBatches(builder, self.parent, layout, locate, self.name)
            return unread.read(request)
        rows = self.upstream(request)
        asked = rows.as_input().replace(borrows=True) if builder.pads else rows
        is_short = len(request) > 1  # or the job would not have been given several batches
        inputs = (
            self.parent.compute(asked) if is_short else forming.read_rows_of(self.parent, asked)
        )
        batches = forming.build_batches(builder, self.parent, rows, inputs, layout, self.name)
        return request.answer(batches)

    def compute(self, request: Request) -> list[Column]:
        """A batch that is a whole job stays here, so that several processes can share its rows."""
        is_shared = len(request) == 1 and self.parent.traits.runs_users_code
        return self.read(request) if is_shared else super().compute(request)

    def origin(self, request: Request) -> str:
        first = self.parent.origin(self.upstream(request).select(slice(1)))
        return f"batch {request.index[0]}, which starts with {first}"

    def left_out(self) -> collections.Counter[str]:
        unread = self._tail if self.length == 0 else 0
        return super().left_out() + collections.Counter({_dropped(self.parent): unread})

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [self.op.grouping.rows_before(rows_read)]
