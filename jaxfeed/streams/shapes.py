"""Window stages that give rows their shapes: batches, buckets and packed rows."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxfeed.plan import batch, randomness
from jaxfeed.plan.batch import Grouping
from jaxfeed.plan.lazy import lazy
from jaxfeed.plan.request import Request
from jaxfeed.plan.stage import Form
from jaxfeed.rows import columns
from jaxfeed.rows.spec import Schema
from jaxfeed.shaping import options
from jaxfeed.shaping.buckets import Buckets
from jaxfeed.shaping.former import Former
from jaxfeed.shaping.options import Padding
from jaxfeed.shaping.packing import Packer
from jaxfeed.streams import transforms
from jaxfeed.streams.chain import Output, Window
from jaxfeed.streams.stage import WindowStage
from jaxfeed.streams.windows import FREE_WINDOW

_NOTHING = Output([], np.empty(0, np.int64))


@dataclasses.dataclass(frozen=True, eq=False)
class DropOverlong(WindowStage):
    """Leaves out the rows that padding could not fit."""

    name = "drop overlong"
    padding: Padding

    @lazy
    def _former(self) -> Former:
        return Former(self.schema, self.padding, self.inlet.first_shapes)

    def apply(self, request: Request, window: Window) -> Output:
        with batch.blaming(self.inlet, request, "padding"):
            dropped = self._former.overlong(self._former.measure(window.columns), refuse=False)
        if not dropped.size:
            return Output(window.columns, None)
        request.report.count("dropped_rows", request.step[dropped])
        return transforms.selected(request, window, np.delete(window.everything, dropped))

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": options.canonical([self.padding.pad_to, self.padding.widths])}


@dataclasses.dataclass(frozen=True, eq=False)
class _Batching(WindowStage):
    grouping: Grouping

    needs_whole_windows = True

    @lazy
    def former(self) -> Former:
        return self.grouping.former(self.inlet)

    @lazy
    def batch_axes(self) -> int:
        return self.parent.batch_axes + 1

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
        return self.grouping.schema(self.former, self.parent.length)

    def forms(self, start: int, stop: int) -> list[Form]:
        return self.former.forms(self.grouping.heights(self.parent.length, start, stop))

    def apply(self, request: Request, window: Window) -> Output:
        size, count = self.grouping.size, len(request)
        if self._remainder(request, window) == "drop":
            count -= count % size
        if count == 0:
            return _NOTHING
        starts = np.arange(0, count, size)
        cuts = self.grouping.cuts(np.minimum(count - starts, size))
        found = [columns.cut(column, 0, count) for column in window.columns]
        return Output(
            batch.formed(self.former, self.inlet, request, found, cuts, self.name), starts
        )

    def facts(self, reach: int) -> dict[str, Any]:
        return self.grouping.facts()


@dataclasses.dataclass(frozen=True, eq=False)
class Bucket(_Batching):
    """`grouping` has the smallest batch's size, which a window is a multiple of."""

    name = "bucket"
    buckets: Buckets
    seed: int
    window: int

    is_row_wise = False

    @property
    def window_rows(self) -> int:
        return self.window

    @property
    def _one_height(self) -> bool:
        return len(set(self.buckets.heights)) == 1

    def find_length(self) -> Any:
        return (
            self.grouping.count(self.parent.length) if self._one_height else super().find_length()
        )

    def find_schema(self) -> Schema:
        if self._one_height:
            return self.grouping.schema(self.former, self.parent.length)
        return self.former.schema(None)

    def forms(self, start: int, stop: int) -> list[Form]:
        pairs = zip(self.buckets.heights, self.buckets.widths, strict=True)
        forms = [self.former.form_of(*pair) for pair in pairs]
        tail = self.grouping.tail(self.parent.length)
        if self.grouping.remainder == "keep" and tail != 0 and stop >= (self.length or 0):
            forms += self.former.forms([tail])
        return forms

    def apply(self, request: Request, window: Window) -> Output:
        former, noise = self.former, window.noise(randomness.key(self.name, self.seed))
        with batch.blaming(self.inlet, request, self.name):
            measured = former.measure(window.columns)
            cuts = self.buckets.cut(
                former.bucket_lengths(measured), noise, self._remainder(request, window)
            )
            if not len(cuts.sizes):
                return _NOTHING
            batches, truncated = former.form(window.columns, cuts, request.allocate, measured)
        request.report.count("truncated_rows", request.step[truncated])
        return Output(batches, cuts.ordered(window.everything)[cuts.edges[:-1]])

    def facts(self, reach: int) -> dict[str, Any]:
        by = options.canonical(self.grouping.padding and self.grouping.padding.by)
        return {
            "structure": [self.grouping.remainder, by],
            "seeds": self.seed,
            "lengths": [self.buckets.widths, self.buckets.heights, self.window],
        }


@dataclasses.dataclass(frozen=True, eq=False)
class Pack(WindowStage):
    name = "pack"
    row_length: Any
    split: bool
    fill: Any
    overlong: str
    window: int

    repeats_rows = True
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

    def apply(self, request: Request, window: Window) -> Output:
        with batch.blaming(self.inlet, request, self.name):
            packed, first_examples, left_out = self._packer.pack(window.columns, request.allocate)
        for name, examples in left_out.items():
            request.report.count(name, request.step[examples])
        return Output(packed, first_examples)

    def facts(self, reach: int) -> dict[str, Any]:
        return {
            "structure": [self.split, self.overlong],
            "lengths": [options.canonical(self.row_length), self.window],
        }

    def cache_facts(self) -> Any:
        return options.canonical(self.fill)
