"""Computes one window, or several, through a run of fused stages."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfeed.errors import WorkerError
from jaxfeed.lazy import lazy
from jaxfeed.plan import routing
from jaxfeed.plan.contracts.block_op import WindowRule
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.plan.node import Node, function_of, stages_of
from jaxfeed.plan.request import Report, Request
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Traversal
from jaxfeed.plan.streams.tables import Deferred, Items, Table
from jaxfeed.plan.streams.window import Output, Window, after
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import up_to

if TYPE_CHECKING:
    from jaxfeed.plan.streams.window_node import WindowNode


class Span(NamedTuple):
    """The input of one job: a window, or several that are full.

    Attributes:
        number: That of the first window.
        rows: The windows' positions in the chain's `base`.
        size: The rows in each.
        items: Those rows, or `None` if `base` has random access.
    """

    number: int
    rows: range
    size: int
    items: Items | None = None


class Computed(NamedTuple):
    """A span's output up to its first error, which came from its first `good` rows."""

    window: Window | None
    report: Report
    good: int
    error: Exception | None = None


@dataclasses.dataclass(frozen=True)
class Chain:
    """Stages that run one after another on each window of `base`.

    Attributes:
        size: The rows of `base` in a window, or `None` if any number will do.
    """

    base: Node
    stages: tuple[WindowNode, ...] = ()
    size: int | None = None

    @property
    def is_one_to_one(self) -> bool:
        return all(stage.one_to_one for stage in self.stages)

    @lazy
    def rule(self) -> WindowRule | None:
        return self.stages[0].windowing.rule if self.stages else None

    @lazy
    def schedule(self) -> Callable[[int], int] | None:
        return next(filter(None, (stage.windowing.schedule for stage in self.stages)), None)

    @lazy
    def is_row_wise(self) -> bool:
        return all(stage.windowing.is_row_wise for stage in self.stages)

    @lazy
    def reshapes(self) -> bool:
        """Whether the rows' values decide what a window holds, here or in an earlier chain."""
        traits = (self.stages[-1] if self.stages else self.base).traits
        return traits.reshapes and not traits.is_live

    @lazy
    def merges_windows(self) -> bool:
        """Whether several full windows can be computed as one."""
        are_even = (self.is_row_wise or len(self.stages) == 1) and not (self.rule or self.schedule)
        # A worker marks positions as far apart as it is first asked for rows.
        before = () if self.base.random_access else stages_of(self.base)
        is_local = not any(stage.traits.is_remote_stream for stage in before)
        return are_even and is_local and all(stage.windowing.merges for stage in self.stages)

    def rows_per_item(self, window: int) -> int | None:
        """Returns how many consecutive rows make one item, if that is how the chain works."""
        rules = [stage.windowing.rows_per_item for stage in self.stages]
        return math.prod(rule(window) for rule in rules if rule) if all(rules) else None

    @lazy
    def needs_values(self) -> bool:
        return any(stage.needs_values for stage in self.stages)

    @lazy
    def reads_runs(self) -> bool:
        return len(self.stages) == 1 and self.stages[0].windowing.reads_runs

    @lazy
    def may_write(self) -> bool:
        """Whether a user's code could change the input, which `compute` reuses after an error."""
        functions = (function_of(s) for s in self.stages if not s.windowing.only_looks)
        return any(each and not isinstance(each.call, RowsFunction) for each in functions)

    @lazy
    def eager_stages(self) -> int:
        """How many stages are computed at once even if rows are deferred, to learn their order."""
        ends = (n + each.computes_rows for n, each in enumerate(self.stages) if each.needs_values)
        return max(ends, default=0)

    def compute(self, traversal: Traversal, span: Span, error: Exception | None) -> Computed:
        """Returns the output of a span. `error` is what `base` raised after its rows.

        If a row fails, this returns the output of the windows before it, with the error; and if
        every stage is row-wise, that of the rows before it too. It bisects to find that row if the
        error does not name one.
        """
        # Part of a window must not be handed out if reading it again would give other rows.
        is_row_wise = self.base.traits.is_live or self.is_row_wise
        step = 1 if is_row_wise else span.size
        best = Computed(None, Report(), 0)
        count = len(span.rows) if error is None or is_row_wise else 0
        bad = count + 1  # the first `best.good` rows compute, and the first `bad` do not
        while best.good < count:
            report, part = Report(), span._replace(rows=span.rows[:count])
            try:
                best = Computed(self.run(traversal, part, report, error is not None), report, count)
                count = (count + bad) // 2 // step * step
            except WorkerError as raised:
                return Computed(None, Report(), 0, raised)
            except Exception as raised:
                traversal.run.context.check_open()
                error, failed = raised, report.failed_step
                bad = count if failed is None else failed + 1
                count = ((best.good + bad) // 2 if failed is None else failed) // step * step
        return best._replace(error=error)

    def run(self, traversal: Traversal, span: Span, report: Report, is_cut_short: bool) -> Window:
        """Runs every stage on a span, or raises. This decides which are computed now."""
        run, stages, defers = traversal.run, self.stages, traversal.defers
        window = self._window(traversal, span, is_cut_short)
        allocate = run.context.scratch if defers and not run.is_parallel else run.destination.empty
        request = window.request(run.context, index=window.positions, report=report)
        if span.items is None:  # a source's kernels take only plain arrays
            request = request.select(window.all_rows)
        source = request = request.replace(allocate=allocate, window=None)
        outputs: list[Output] | None = [] if traversal.trace else None
        now = self.eager_stages if defers else len(stages)
        if not defers or self.needs_values:
            window.may_end_unread = traversal.takes_references and not run.is_parallel
            window = self._compute_now(stages[:now], window, request, outputs)
        elif span.items is None:
            window.items = Deferred.rows_of(self.base, request)
        request = request.replace(allocate=run.context.scratch)
        for are_maps, group in itertools.groupby(stages[now:], lambda each: each.computes_rows):
            maps, before = tuple(group), dataclasses.replace(window, defers=True)
            window = self._apply(maps, before, request, outputs)
            if are_maps and run.is_parallel and len(window.origins):
                read = functools.partial(self._read_in_process, maps, before, window.items)
                window.items = Deferred.of(
                    read, len(before.items), before.items, places=window.items.places
                )
        if traversal.trace and len(window.origins):
            rows = source if span.items is None else span.items
            window.items = traversal.trace.window(self.base, rows, outputs or [], window.items)
        elif self.reshapes and len(window.origins) and not self.rows_per_item(span.number):
            window.items = tables.stamped(
                window.items, window.salt, window.positions, window.origins
            )
        return window

    def _window(self, traversal: Traversal, span: Span, is_cut_short: bool) -> Window:
        count, lane = len(span.rows), traversal.lane
        origins = up_to(count)
        identities = positions = origins + span.rows.start
        numbers = range(span.number, span.number - count // -span.size)
        if lane is not None:  # each lane has rows and random draws of its own
            numbers = range(lane.distinct(numbers.start), lane.distinct(numbers.stop), lane.lanes)
            if self.base.random_access:
                identities = positions = lane.rows(positions, traversal.random_epoch)
            else:
                identities = lane.distinct(positions)
        items = Table([]) if span.items is None else span.items.cut(0, count)
        settings = (traversal.order_epoch, traversal.random_epoch), is_cut_short, traversal.sampling
        return Window(items, self.base, positions, identities, origins, numbers, *settings)

    def _compute_now(
        self, stages: Sequence[WindowNode], window: Window, request: Request, outputs: Any
    ) -> Window:
        """Idle threads share the reading, and the stages that treat each row on its own."""
        alone = list(
            itertools.takewhile(lambda s: s.windowing.is_row_wise and s.computes_rows, stages)
        )
        has_work = alone or self.base.random_access or isinstance(window.items, Deferred)
        if outputs is not None or self.base.traits.is_live or not has_work:
            return self._dispatch(stages, window, request, outputs)

        def compute(rows: slice, part: Request) -> Window:
            if len(part) == len(request):
                return self._dispatch(stages, window, part, None)
            items = window.items.cut(rows.start, rows.stop) if len(window.items) else Table([])
            own = dataclasses.replace(window.with_rows(rows, items), may_end_unread=False)
            return self._dispatch(alone, own, part, None)

        output, kind = routing.SharedOutput(request), alone[-1] if alone else self.base
        if len(parts := routing.in_slices(kind, request, compute, output)) == 1:
            return parts[0]
        held = [part.items for part in parts if len(part.origins)]
        window = dataclasses.replace(
            window,
            items=Table(output.joined(list(map(tables.values, held))), tables.joined_places(held)),
            identities=np.concatenate([part.identities for part in parts]),
            origins=np.concatenate([part.origins for part in parts]),
        )
        rest = stages[len(alone) :]
        return self._dispatch(rest, window, request, None) if rest and held else window

    def _dispatch(
        self, stages: Sequence[WindowNode], window: Window, request: Request, outputs: Any
    ) -> Window:
        """Reads a window's rows and applies some stages: in a worker process, if that is worth it.

        The last stage that copies rows allocates as `request` says. Earlier ones use scratch.
        """
        is_last_copy = all(stage.windowing.makes_views for stage in stages)
        for_input = request if is_last_copy else request.as_input()
        runs = window.items.runs() if window.may_end_unread and self.reads_runs else []
        copies = self.may_write and bool(stages) and stages[0] is self.stages[0]
        items = window.items if runs else window.items.table(for_input, copies)
        window = dataclasses.replace(window, items=items, runs=runs)
        is_unread = not len(window.items)
        if (
            not (is_unread or any(stage.computes_rows for stage in stages))
            or self.base.traits.may_block
        ):
            return self._apply(stages, window, request, outputs)

        def what() -> str:
            first = window.describe(0, request.context)
            return f"window {window.numbers[0]}, which starts with {first}"

        borrows = not is_last_copy and stages[0].windowing.copies_input
        unread = for_input.replace(borrows=borrows) if is_unread else None
        call = functools.partial(request.context.call, what, self._rows_after)
        return dataclasses.replace(window, **call(stages, window, request, outputs, unread))

    def _rows_after(self, *arguments: Any) -> dict[str, Any]:
        """`_apply` for a worker process, which sends back only what has changed."""
        window = self._apply(*arguments)
        return {name: getattr(window, name) for name in ("items", "identities", "origins", "salt")}

    def _apply(
        self,
        stages: Sequence[WindowNode],
        window: Window,
        request: Request,
        outputs: list[Output] | None,
        unread: Request | None = None,
    ) -> Window:
        if unread is not None:
            window.items = Table(self.base.read(unread))
        context, may_end_unread = request.context, window.may_end_unread
        writer = max(
            (n for n, stage in enumerate(stages) if not stage.windowing.makes_views), default=-1
        )
        for place, stage in enumerate(stages):
            if len(window.origins) == 0:
                return dataclasses.replace(window, items=Table([]))
            window.may_end_unread = may_end_unread and stage is self.stages[-1]
            allocate = request.allocate if place >= writer else context.scratch
            asked = window.request(context, report=request.report, allocate=allocate)
            output = stage.run(asked, window)
            if outputs is not None:
                outputs.append(output)
            context.check_sound()  # the stage may have copied borrowed rows
            window = after(window, output)
        return window

    def _read_in_process(
        self, maps: Sequence[WindowNode], window: Window, mapped: Items, request: Request
    ) -> list[Column]:
        """Reads the input of some deferred rows here, and has one process call all the maps."""
        if request.lengths or request.context.call_in_process is None:
            return mapped.read(request)
        rows = window.items.picked(request.index, request.context.scratch)
        own = window.with_rows(request.index, rows.table(request.as_input().replace(window=None)))
        own.positions, own.origins = own.positions[own.origins], own.all_rows
        own.defers, asked = False, request.replace(report=Report(), window=None)
        try:
            return request.answer(self._dispatch(maps, own, asked, None).columns)
        finally:
            request.report.absorb(asked.report, request.step)
