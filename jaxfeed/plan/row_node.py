"""Runs a `RowOp`: on the rows of a Dataset, or on the windows of a Stream."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.plan.adapters import OperationNode
from jaxfeed.plan.contracts.block_op import Windowing
from jaxfeed.plan.contracts.operation import options_of
from jaxfeed.plan.contracts.row_op import RowOp
from jaxfeed.plan.node import ItemShapes, Node, Unary, each_row, function_of, rewritten
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams.tables import Deferred, Table
from jaxfeed.plan.streams.window import Output, Window
from jaxfeed.plan.streams.window_node import WindowNode, WindowRows, one_row
from jaxfeed.plan.traits import Traits
from jaxfeed.rows import collate
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime import spans


def row_node(
    parent: Node, kind: Callable[..., RowOp], *options: Any, skips: tuple[type[Exception], ...] = ()
) -> Node:
    """Returns the node of `kind(input, *options)`. It leaves out rows that raise one of `skips`."""
    if skips:
        return _Skipping(parent, skips=skips, op=kind(WindowRows(parent), *options))
    if parent.random_access:
        return RowNode(parent, op=kind(parent, *options))
    return RowStage(parent, op=kind(WindowRows(parent), *options))


@dataclasses.dataclass(frozen=True, eq=False)
class _RunsRowOp(OperationNode):
    """What the two nodes share."""

    op: RowOp = dataclasses.field(kw_only=True)
    skips: tuple[type[Exception], ...] = dataclasses.field(default=(), kw_only=True)

    @lazy
    def own_traits(self) -> Traits:
        function = function_of(self)
        return Traits(
            random_stages=int(getattr(function, "seed", None) is not None),
            schema_must_wait=self.parents[0].traits.may_block,
            runs_users_code=True,
            reshapes=bool(self.skips),
            labels=self.op.labels_given(),
            has_python_rows=self.random_access and self.op.has_python_rows,
        )

    @lazy
    def schema(self) -> Schema:
        return self.op.schema()

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.op.item_shapes(start, stop)

    def knows_lengths(self, column: int) -> bool:
        return self.op.knows_lengths(column)

    def with_parents(self, parents: Sequence[Node]) -> Node:
        return self.with_skips(parents[0], self.skips)

    def with_skips(self, parent: Node, skips: tuple[type[Exception], ...]) -> Node:
        """Returns the same operation on another input, and with another `on_error`."""
        return row_node(
            parent, functools.partial(type(self.op), **options_of(self.op)), skips=skips
        )

    def prepare_for_workers(self) -> None:
        super().prepare_for_workers()
        self.op.prepare_for_workers()

    def _seeded(self, request: Request, identities: Array) -> Request:
        return request.replace(seeds=(self.traits.random_stages, identities))


@dataclasses.dataclass(frozen=True, eq=False)
class RowNode(_RunsRowOp, Unary):
    """A `RowOp` on a Dataset."""

    def produce(self, request: Request) -> list[Column]:
        return self.op.produce(self._seeded(request, request.index))

    def for_lanes(self, lanes: int) -> Node:
        return rewritten(self, lambda each: each.for_lanes(lanes))

    def in_order(self, change: Callable[[Node], Node]) -> Node:
        return rewritten(self, change)


@dataclasses.dataclass(frozen=True, eq=False)
class RowStage(_RunsRowOp, WindowNode):
    """A `RowOp` on a Stream. Its input is the window that each request names."""

    windowing = Windowing(rows_per_item=one_row, is_row_wise=True, merges=True)
    needs_values, computes_rows = False, True

    def run(self, request: Request, window: Window) -> Output:
        if window.defers:
            read = functools.partial(self._read, request)
            return Output(Deferred.of(read, len(request), window.items), None)
        return Output(Table(self._read(None, request)), None)

    def _read(self, rows: Request | None, request: Request) -> list[Column]:
        asked = request if rows is None else request.with_rows_of(rows, request.index)
        asked = self._seeded(asked, asked.window.identities[asked.index])
        return spans.timed(self.label, None if asked.lengths else list, self.op.produce, asked)


@dataclasses.dataclass(frozen=True, eq=False)
class _Skipping(_RunsRowOp, WindowNode):
    """A `RowOp` that leaves out the rows for which it raises one of `skips`."""

    windowing = Windowing(is_row_wise=True, merges=True)
    computes_rows = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.op.name} or skip"

    def knows_lengths(self, column: int) -> bool:
        return True

    def apply(self, request: Request, window: Window) -> Output:
        result_of = self.op.results(self._seeded(request, window.identities), window.columns)
        collator = collate.Collator(self.schema, len(request), request.allocate)
        keep, what = np.ones(len(request), bool), str(function_of(self) or self.name)

        def visit(row: int) -> None:
            try:
                result = result_of(row)
            except self.skips as error:
                keep[row] = False
                if request.context.is_first_time(self):
                    origin = self.rows.origin(request.select(np.array([row])))
                    message = "%s leaves out %s, and will count any others in stats(): %s"
                    logging.getLogger("jaxfeed").warning(message, what, origin, error)
            except Exception as error:
                error.add_note(f"jaxfeed: to skip this too, pass on_error={type(error).__name__}.")
                raise
            else:
                collator.add(result)

        each_row(self.rows, request, what, visit)
        request.count("bad_records", ~keep)
        return Output(Table(collator.columns()), np.flatnonzero(keep))
