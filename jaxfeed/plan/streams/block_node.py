"""Runs a `BlockOp`, and builds the output that it describes: at once, or when it is read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.packing import Layout, Packer
from jaxfeed.lazy import lazy
from jaxfeed.plan import forming, measuring
from jaxfeed.plan.adapters import OperationNode
from jaxfeed.plan.contracts.block_op import (
    BatchOp,
    BatchRows,
    BlockOp,
    Expand,
    Keep,
    PackRows,
    Windowing,
)
from jaxfeed.plan.contracts.operation import Setting
from jaxfeed.plan.node import ItemShapes, Node, blaming, each_row, function_of
from jaxfeed.plan.relay import InOrder
from jaxfeed.plan.request import Request
from jaxfeed.plan.routing import Read
from jaxfeed.plan.streams.tables import Deferred, Items, Table
from jaxfeed.plan.streams.window import Output, Window
from jaxfeed.plan.streams.window_node import WindowNode, WindowRows
from jaxfeed.plan.traits import Traits
from jaxfeed.rows import as_given, columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime import spans


@dataclasses.dataclass(frozen=True, eq=False)
class BlockNode(OperationNode, WindowNode):
    """The node of a `BlockOp`. It builds the output that the operation describes for each window.

    When hosts share the work, packing and batching are deferred, so that each reads only its rows.
    """

    op: BlockOp = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, parent: Node, kind: type[BlockOp], *options: Any, **named: Any) -> BlockNode:
        return cls(parent, op=kind(WindowRows(parent), *options, **named))

    def with_parents(self, parents: Sequence[Node]) -> BlockNode:
        return BlockNode(parents[0], op=dataclasses.replace(self.op, input=WindowRows(parents[0])))

    @lazy
    def windowing(self) -> Windowing:
        return self.op.windowing()

    @lazy
    def computes_rows(self) -> bool:
        return function_of(self) is not None

    @lazy
    def own_traits(self) -> Traits:
        axes = int(isinstance(self.op, BatchOp))
        return Traits(axes, runs_users_code=self.computes_rows, reshapes=self.op.reshapes)

    @property
    def setting(self) -> Setting | None:  # type: ignore[override]
        return (setting := self.op.setting()) and setting._replace(window=self.windowing.size)

    def for_lanes(self, lanes: int) -> Node:
        node = cast(BlockNode, super().for_lanes(lanes))
        node = node.with_options(**options) if (options := node.op.for_lanes(lanes)) else node
        if node.windowing.rule and node.parent.random_access:  # it takes a few rows at a time
            return node.with_parents([InOrder(node.parent)])
        return node

    def in_order(self, change: Callable[[Node], Node]) -> Node:
        node = cast(BlockNode, super().in_order(change))
        return node.with_options(**options) if (options := node.op.once_changed()) else node

    @lazy
    def length(self) -> Any:
        return self.op.length()

    @lazy
    def schema(self) -> Schema:
        return self.op.schema()

    @lazy
    def needs_values(self) -> bool:
        return self.op.needs_values()

    @property
    def can_share(self) -> bool:
        return bool(self.own_traits.batch_axes) and not self.needs_values

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        if self.own_traits.batch_axes:
            return cast(BatchOp, self.op).item_shapes(start, stop)
        return super().item_shapes(start, stop)

    def knows_lengths(self, column: int) -> bool:
        if self.needs_values or measuring.length_in(self.schema, column) is not None:
            return True
        return not self.traits.batch_axes and self.parent.knows_lengths(column)

    def apply(self, request: Request, window: Window) -> Output:
        with blaming(self.rows, request, str(function_of(self) or self.name)):
            match result := self.op.apply(_Block(self, request, window)):
                case Keep(rows):
                    return self._keep(request, window, rows)
                case Expand(made, sources):
                    self._check_rows(sources, len(request))
                    if list(map(len, made)) != [len(sources)] * len(self.schema.fields):
                        raise TypeError(f"{self.name} must give each field a row for each source.")
                    return Output(Table(made), sources, splits_rows=True)
                case PackRows(packer, layout):
                    return self._pack(request, window, packer, layout)
                case BatchRows(batches, shapes) if self.own_traits.batch_axes:
                    return self._batch(
                        request, window, cast(BatchOp, self.op).builder, batches, shapes
                    )
        raise TypeError(f"{self.name} returned {result!r}. Return one of BlockOp.apply's types.")

    def _check_rows(self, rows: Array, count: int) -> None:
        """Checks the operation's answer, because the copies that follow do not check bounds."""
        if rows.dtype != np.int64 or rows.view(np.uint64).max(initial=0) >= count:
            raise TypeError(f"{self.name} named the rows {rows!r}. Give int64s below {count}.")

    def _keep(self, request: Request, window: Window, rows: Array) -> Output:
        self._check_rows(rows, len(request))
        is_rising = self.computes_rows and (rows[:-1] < rows[1:]).all()
        if not is_rising and np.bincount(rows).max(initial=0) > 1:
            raise TypeError(f"{self.name} kept a row twice. To repeat rows, return Expand.")
        if not self.computes_rows and np.array_equal(rows, window.all_rows):
            return Output(window.items, None)
        kept = window.items.picked(rows, request.allocate)
        if window.runs and 0 < 2 * len(rows) < len(request):  # or it would hold mostly waste
            kept = kept.table(request.select(rows))
        return Output(kept, rows)

    def _pack(self, examples: Request, window: Window, packer: Packer, layout: Layout) -> Output:
        """If it may, it writes each row only when that is read. Packed rows are much larger."""
        held = window.items.columns if isinstance(window.items, Table) else []
        rows = packer.writer(held, layout) if held else None

        def read(request: Request) -> list[Column]:
            if request.lengths:
                wanted = request.wanted(len(self.schema.fields))
                return [np.full(len(request), measuring.length_in(self.schema, n)) for n in wanted]
            if rows is not None:
                return request.answer(rows.read(request.index, request.allocate))
            part, needed, first_rows = layout.of_rows(request.index)  # just these examples are read
            asked = request.select(first_rows).with_rows_of(examples, needed).as_input()
            with blaming(self.rows, asked, self.name):
                own = packer.writer(self.rows.read(asked.replace(borrows=True)), part)
            return request.answer(own.read(np.arange(part.rows), request.allocate))

        timed = functools.partial(self._timed, read)
        packed: Items = Deferred.of(
            timed, layout.rows, window.items, packed=rows and (rows, self.label)
        )
        if rows and not (window.defers or window.may_end_unread):
            packed = Table(rows.read(np.arange(layout.rows), examples.allocate))
        return Output(packed, layout.first_examples, None, layout.examples_of, splits_rows=True)

    def _batch(
        self, rows: Request, window: Window, builder: BatchBuilder, layout: BatchLayout, shapes: Any
    ) -> Output:
        def read(request: Request) -> list[Column]:
            """Builds the requested share of the requested batches."""
            chosen = request.index

            def locate(batches: Array, offsets: Array) -> Request:
                places = layout.edges[chosen[batches]] + offsets
                places = places if layout.order is None else layout.order[places]
                return request.select(batches).with_rows_of(rows, places)

            widths = None if layout.widths is None else layout.widths[chosen]
            part = BatchLayout(layout.sizes[chosen], layout.batch_sizes[chosen], None, widths)
            return forming.UnreadBatches(builder, self.rows, part, locate, self.name).read(request)

        if not len(layout.sizes):
            return Output(Table([]), np.empty(0, np.int64))
        firsts = layout.ordered(window.all_rows)[layout.edges[:-1]]
        if window.defers and self.can_share:
            if shapes is not None:  # every host then meets the error, at the same step
                builder.overlong(shapes, refuse=True)
            timed = functools.partial(self._timed, read)
            return Output(
                Deferred.of(timed, len(firsts), window.items), firsts, None, layout.rows_of
            )
        inputs = window.columns
        if shapes is None:
            inputs = [columns.cut(column, 0, int(layout.edges[-1])) for column in inputs]
        batches, truncated = builder.build(inputs, layout, rows.allocate, shapes)
        rows.count("truncated_rows", truncated)
        return Output(Table(batches), firsts, None, layout.rows_of)

    def _timed(self, read: Read, request: Request) -> list[Column]:
        return spans.timed(self.label, None if request.lengths else list, read, request)


class _Block:
    """Shows a window to an operation, as the `Block` protocol describes."""

    def __init__(self, node: BlockNode, request: Request, window: Window) -> None:
        self._node, self._request, self._window = node, request, window
        self.is_cut_short, self.number = window.is_cut_short, window.numbers[0]
        self.count, self.check_open = request.count, request.context.check_open

    def __len__(self) -> int:
        return len(self._request)

    def each_row(self, visit: Callable[[int, Any], object], copies: bool = False) -> None:
        node = self._node
        if not node.needs_values:
            raise TypeError(f"{node.name} reads its rows, so its needs_values() must be true.")
        rows_of = as_given.copied_rows if copies else as_given.rows_of
        rows = iter(rows_of(node.parent.schema, self._window.columns))
        what = str(function_of(node) or node.name)
        each_row(node.rows, self._request, what, lambda number: visit(number, next(rows)))

    def runs(self) -> list[tuple[Array, list[Column]]]:
        runs = self._window.runs or self._window.items.runs()
        return [(rows, table.columns) for rows, table in runs]

    def is_first_time(self) -> bool:
        return not self._window.is_sample and self._request.context.is_first_time(self._node.name)

    def lengths(self) -> Array:
        fields = range(len(self._node.parent.schema.fields))
        lengths = np.stack(measuring.lengths(self._node.rows, self._request, fields), axis=1)
        self._window.note_sizes([lengths])
        return lengths

    def shapes(self, builder: BatchBuilder, fields: Sequence[int]) -> list[Array | None]:
        if isinstance(self._window.items, Table):
            shapes = builder.measure(self._window.columns)
        else:
            shapes = measuring.shapes(builder, self._node.rows, self._request, fields)
        if not self._node.windowing.merges:  # or it would depend on how many windows are merged
            self._window.note_sizes(cast(Array, shapes[number]) for number in fields)
        return shapes

    def noise(self, seed: int) -> Array:
        window, key = self._window, randomness.key(self._node.name, seed)
        keys = randomness.fold(
            randomness.fold(key, np.array(window.epochs[:1])), np.array(window.numbers)
        )
        return randomness.fold(keys[:, None], np.arange(len(self) // len(keys)))
