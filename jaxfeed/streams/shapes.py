"""Window stages that give rows their shapes: batches, buckets and packed rows."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxfeed.algorithms import options, randomness
from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.buckets import Buckets
from jaxfeed.algorithms.options import Padding
from jaxfeed.algorithms.packing import Layout, Packer
from jaxfeed.lazy import lazy
from jaxfeed.metering import spans
from jaxfeed.plan import batch, forming, measuring
from jaxfeed.plan.batch import Grouping
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.plan.stage import ItemShapes
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.streams import transforms
from jaxfeed.streams.chain import Output, Window
from jaxfeed.streams.stage import WindowStage
from jaxfeed.streams.tables import Deferred, Read, Table
from jaxfeed.streams.windows import FREE_WINDOW

_NOTHING = Output(Table([]), np.empty(0, np.int64))


def _timed(stage: WindowStage, read: Read) -> Read:
    return lambda request: spans.timed(
        stage.label, None if request.lengths else list, read, request
    )


def _measured(
    builder: BatchBuilder, rows: Node, request: Request, window: Window, numbers: list[int]
) -> list[Array | None]:
    """Returns the shapes of the window's rows: at least those of the numbered fields."""
    if isinstance(window.items, Table):
        return builder.measure(window.columns)
    return measuring.shapes(builder, rows, request, numbers)


@dataclasses.dataclass(frozen=True, eq=False)
class DropOverlong(WindowStage):
    """Leaves out the rows that padding could not fit."""

    name = "drop overlong"
    padding: Padding

    @lazy
    def _builder(self) -> BatchBuilder:
        return BatchBuilder(self.schema, self.padding, self.inlet.first_shapes)

    @property
    def needs_values(self) -> bool:
        return not measuring.has_shapes(self._builder, self.parent, self._builder.limited)

    def apply(self, request: Request, window: Window) -> Output:
        builder = self._builder
        with forming.blaming(self.inlet, request, "padding"):
            measured = _measured(builder, self.inlet, request, window, builder.limited)
            dropped = builder.overlong(measured, refuse=False)
        if not dropped.size:
            return Output(window.items, None)
        request.report.count("dropped_rows", request.step[dropped])
        return transforms.selected(request, window, np.delete(window.everything, dropped))

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": options.canonical([self.padding.pad_to, self.padding.widths])}


@dataclasses.dataclass(frozen=True, eq=False)
class _Batching(WindowStage):
    grouping: Grouping

    needs_whole_windows = True

    @lazy
    def builder(self) -> BatchBuilder:
        return self.grouping.builder(self.inlet)

    @lazy
    def batch_axes(self) -> int:
        return self.parent.batch_axes + 1

    @lazy
    def can_share(self) -> bool:
        return forming.can_share(self.builder, self.parent)

    @property
    def needs_values(self) -> bool:
        return not self.can_share

    def _deferred(self, rows: Request, window: Window, layout: BatchLayout) -> Deferred:
        """Returns the batches that `cuts` makes of the window, to be formed when they are read."""

        def read(request: Request) -> list[Column]:
            chosen = request.index

            def locate(batches: Array, within: Array) -> Request:
                places = layout.edges[chosen[batches]] + within
                places = places if layout.order is None else layout.order[places]
                return request.select(batches).with_rows_of(rows, places)

            widths = None if layout.widths is None else layout.widths[chosen]
            own = BatchLayout(layout.sizes[chosen], layout.batch_sizes[chosen], None, widths)
            return forming.Planned(self.builder, self.inlet, own, locate, self.name).read(request)

        return Deferred.of(_timed(self, read), len(layout.sizes), window.items)

    def _remainder(self, request: Request, window: Window) -> str:
        """Returns the fate of the rows past the last whole batch, counting those that are lost."""
        lost = self.is_live if window.is_cut_short else self.grouping.remainder == "drop"
        if lost and (tail := len(request) % self.grouping.size):
            request.report.count(batch.dropped(self.parent), request.step[-tail:])
        return "drop" if window.is_cut_short else self.grouping.remainder


class Batch(_Batching):
    name = "batch"

    @property
    def is_cheap(self) -> bool:  # type: ignore[override]
        return self.grouping.padding is None

    @property
    def window_rows(self) -> int:
        size, alone = self.grouping.size, self.is_live or self.parent.batch_axes
        return size if alone else size * max(FREE_WINDOW // size, 1)

    def find_length(self) -> Any:
        return self.grouping.count(self.parent.length)

    def find_schema(self) -> Schema:
        return self.grouping.schema(self.builder, self.parent.length)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.builder.item_shapes(self.grouping.batch_sizes(self.parent.length, start, stop))

    def apply(self, request: Request, window: Window) -> Output:
        size, count = self.grouping.size, len(request)
        if self._remainder(request, window) == "drop":
            count -= count % size
        if count == 0:
            return _NOTHING
        starts = np.arange(0, count, size)
        layout = self.grouping.cuts(np.minimum(count - starts, size))
        if window.defers and self.can_share:
            return Output(self._deferred(request, window, layout), starts, None, layout.rows_of)
        found = [columns.cut(column, 0, count) for column in window.columns]
        batches = forming.formed(self.builder, self.inlet, request, found, layout, self.name)
        return Output(Table(batches), starts, None, layout.rows_of)

    def facts(self, reach: int) -> dict[str, Any]:
        return self.grouping.facts()


@dataclasses.dataclass(frozen=True, eq=False)
class Bucket(_Batching):
    """`grouping` has the smallest batch's size, which a window is a multiple of."""

    name = "bucket"
    buckets: Buckets
    seed: int
    window: int

    is_row_wise, borrows = False, True

    @property
    def window_rows(self) -> int:
        return self.window

    @property
    def _one_height(self) -> bool:
        return len(set(self.buckets.batch_sizes)) == 1

    def find_length(self) -> Any:
        return (
            self.grouping.count(self.parent.length) if self._one_height else super().find_length()
        )

    def find_schema(self) -> Schema:
        if self._one_height:
            return self.grouping.schema(self.builder, self.parent.length)
        return self.builder.schema(None)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        pairs = zip(self.buckets.batch_sizes, self.buckets.widths, strict=True)
        forms = [self.builder.shapes_of(*pair) for pair in pairs]
        tail = self.grouping.tail(self.parent.length)
        if self.grouping.remainder == "keep" and tail != 0 and stop >= (self.length or 0):
            forms += self.builder.item_shapes([tail])
        return forms

    def apply(self, request: Request, window: Window) -> Output:
        builder, noise = self.builder, window.noise(randomness.key(self.name, self.seed))
        with forming.blaming(self.inlet, request, self.name):
            measured = _measured(builder, self.inlet, request, window, builder.sized_by_batch)
            layout = self.buckets.cut(
                builder.bucket_lengths(measured), noise, self._remainder(request, window)
            )
            if not len(layout.sizes):
                return _NOTHING
            firsts = layout.ordered(window.everything)[layout.edges[:-1]]
            if window.defers and self.can_share:
                builder.overlong(measured, refuse=builder.padding.overlong != "truncate")
                return Output(self._deferred(request, window, layout), firsts, None, layout.rows_of)
            batches, truncated = builder.build(window.columns, layout, request.allocate, measured)
        request.report.count("truncated_rows", request.step[truncated])
        return Output(Table(batches), firsts, None, layout.rows_of)

    def facts(self, reach: int) -> dict[str, Any]:
        by = options.canonical(self.grouping.padding and self.grouping.padding.by)
        return {
            "structure": [self.grouping.remainder, by],
            "seeds": self.seed,
            "lengths": [self.buckets.widths, self.buckets.batch_sizes, self.window],
        }


@dataclasses.dataclass(frozen=True, eq=False)
class Pack(WindowStage):
    name = "pack"
    row_length: Any
    split: bool
    fill: Any
    overlong: str
    window: int

    repeats_rows = borrows = True
    is_row_wise = False

    @property
    def window_rows(self) -> int:
        return self.window

    @lazy
    def _packer(self) -> Packer:
        given = self.row_length, self.split, self.fill, self.overlong
        return Packer(self.parent.schema, *given, self.inlet.first_shapes)

    def find_schema(self) -> Schema:
        return self._packer.schema

    @property
    def needs_values(self) -> bool:
        return not measuring.has_lengths(self.parent, range(len(self.parent.schema.fields)))

    def knows_lengths(self, column: int) -> bool:
        return True

    def apply(self, request: Request, window: Window) -> Output:
        packer = self._packer
        with forming.blaming(self.inlet, request, self.name):
            sizes = measuring.lengths(self.inlet, request, range(len(packer.capacity)))
            layout, left_out = packer.plan(np.stack(sizes, axis=1))
            packed = (
                Deferred.of(
                    _timed(self, functools.partial(self._read, request, layout)),
                    layout.rows,
                    window.items,
                )
                if window.defers
                else Table(packer.write(window.columns, layout, request.allocate))
            )
        for name, examples in left_out.items():
            request.report.count(name, request.step[examples])
        return Output(packed, layout.first_examples, None, layout.examples_of)

    def _read(self, examples: Request, layout: Layout, request: Request) -> list[Column]:
        """Reads just the examples that lie in the requested rows, and packs them."""
        if request.lengths:
            wanted = request.wanted(len(self.schema.fields))
            return [np.full(len(request), measuring.declared_length(self, n)) for n in wanted]
        own, needed, first_rows = layout.of_rows(request.index)
        asked = request.select(first_rows).with_rows_of(examples, needed).as_input()
        with forming.blaming(self.inlet, asked, self.name):
            return request.answer(self._packer.write(self.inlet.read(asked), own, request.allocate))

    def facts(self, reach: int) -> dict[str, Any]:
        return {
            "structure": [self.split, self.overlong],
            "lengths": [options.canonical(self.row_length), self.window],
        }

    def cache_key(self) -> Any:
        return options.canonical(self.fill)
