"""Computes one window through a run of fused stages."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.context import Context
from jaxfeed.errors import WorkerError
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report, Request
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.streams import tables
from jaxfeed.streams.cursor import Traversal
from jaxfeed.streams.tables import Deferred, Items, Table

if TYPE_CHECKING:
    from jaxfeed.streams.window_node import WindowNode


@dataclasses.dataclass
class Window:
    """A window's rows, as they reach one stage.

    Attributes:
        identities: A number for each row that no other row of the pass has, whatever the grid.
        origins: For each row, the row of the chain's input that it came from.
        describe: Names a row of the chain's input.
        is_cut_short: An error follows these rows, so they are not the stream's last.
        defers: The stage may leave its output unread.
    """

    items: Items
    identities: Array
    origins: Array
    describe: Callable[[int], str]
    number: int = 0
    order_epoch: int = 0
    random_epoch: int = 0
    is_cut_short: bool = False
    defers: bool = False

    def __post_init__(self) -> None:
        self.everything = np.arange(len(self.origins))

    @property
    def columns(self) -> list[Column]:
        """The rows' values, for a stage that `needs_values` or does not defer."""
        return tables.values(self.items)

    def request(self, context: Context, **options: Any) -> Request:
        """Returns the request for all the rows. A row's step is its origin."""
        order, random = (
            np.full_like(self.origins, e) for e in (self.order_epoch, self.random_epoch)
        )
        request = Request(self.everything, context, order, random, self.origins, Report())
        return request.replace(window=self, **options)

    def narrowed(self, rows: Array, items: Table) -> Window:
        """Returns the window of some of these rows, whose values are `items`."""
        own: dict[str, Any] = {"identities": self.identities[rows], "origins": self.origins[rows]}
        return dataclasses.replace(self, items=items, defers=False, **own)


class Output(NamedTuple):
    """What one stage makes of a window."""

    items: Items
    sources: Array | None  # the input row behind each output row, unless they are one to one
    identities: Array | None = None  # of the output rows, if they do not follow from `sources`
    members: Callable[[int], Array] | None = None  # an output row's input rows, if it has several
    splits_rows: bool = False  # one input row may be the source of several output rows

    def inputs_of(self, row: int) -> list[int]:
        if self.members is not None:
            return list(map(int, self.members(row)))
        return [row if self.sources is None else int(self.sources[row])]


class Computed(NamedTuple):
    """A window's output, up to its first error."""

    table: Items
    counts: collections.Counter[str]
    error: Exception | None = None


@dataclasses.dataclass(frozen=True)
class Chain:
    """Stages that run one after another on each window of `base`.

    Attributes:
        size: The rows of `base` in a window, or `None` if no stage minds.
    """

    base: Node
    stages: tuple[WindowNode, ...] = ()
    size: int | None = None

    @property
    def is_one_to_one(self) -> bool:
        return all(stage.one_to_one for stage in self.stages)

    def compute(
        self,
        within: Traversal,
        number: int,
        rows: range,
        table: Items | None,
        error: Exception | None,
    ) -> Computed:
        """Returns the output of window `number`.

        Args:
            rows: The window's positions in `base`.
            table: Those rows, unless `base` is a node that they can be read from.
            error: What `base` raised after them.
        """
        # Part of a window must not be handed out if reading it again would give other rows.
        row_wise = self.base.is_live or all(stage.is_row_wise for stage in self.stages)
        best = Computed(Table([]), collections.Counter())
        good, bad = 0, len(rows) + 1  # the first `good` rows compute, and the first `bad` do not
        count = len(rows) if error is None or row_wise else 0
        while good < count:
            report = Report()
            try:
                output = self.dispatch(
                    within, number, rows[:count], table, report, error is not None
                )
                best = Computed(output.items, report.total())
                good = count
                count = (good + bad) // 2
            except WorkerError as raised:
                return Computed(Table([]), collections.Counter(), raised)
            except Exception as raised:
                within.run.context.check_open()
                error, failed = raised, report.failed_step
                bad = count if failed is None else failed + 1
                count = 0 if not row_wise else (good + bad) // 2 if failed is None else failed
        return best._replace(error=error)

    def dispatch(
        self,
        within: Traversal,
        number: int,
        rows: range,
        table: Items | None,
        report: Report,
        cut: bool,
    ) -> Output:
        """Calls `run`: in a worker process, if there are any and the whole window is worth it."""

        def what() -> str:
            first = describe_row(self.base, self.source(within, rows, Report()), 0)
            return f"window {number}, which starts with {first}"

        arguments = within, number, rows, table, report, cut
        has_work = self.base.random_access or any(s.calls_function for s in self.stages)
        if has_work and not (within.defers or self.base.may_block):
            return within.run.context.call(what, self.run, *arguments)
        return self.run(*arguments)

    def source(self, within: Traversal, rows: range, report: Report) -> Request:
        """Returns the request for a window's rows. A row's step is its place in the window."""
        places = np.arange(len(rows))
        order, random = (np.full(len(rows), e) for e in (within.order_epoch, within.random_epoch))
        return Request(places + rows.start, within.run.context, order, random, places, report)

    def run(
        self,
        within: Traversal,
        number: int,
        rows: range,
        table: Items | None,
        report: Report,
        cut: bool,
    ) -> Output:
        """Returns all of a window's output, with each row's origin as its source, or raises."""
        context, final = within.run.context, within.run.destination.empty
        # The last stage that copies rows writes them where they are wanted.
        writer = max((n for n, stage in enumerate(self.stages) if not stage.is_cheap), default=-1)
        source = self.source(within, rows, report)
        origins, epochs = source.step, (within.order_epoch, within.random_epoch)
        found: Items
        if table is not None:
            found = table.cut(0, len(rows))
        elif within.defers:
            found = Deferred.rows_of(self.base, source)
        else:
            allocate = final if writer < 0 else context.scratch
            borrows = writer >= 0 and self.stages[0].borrows
            found = Table(self.base.read(source.replace(allocate=allocate, borrows=borrows)))
        describe, identities = functools.partial(describe_row, self.base, source), source.index
        outputs: list[Output] = []
        for place, stage in enumerate(self.stages):
            if len(origins) == 0:
                found = Table([])
                break
            window = Window(
                found, identities, origins, describe, number, *epochs, cut, within.defers
            )
            allocate = final if place >= writer and not within.defers else context.scratch
            request = window.request(context, report=report, allocate=allocate)
            if isinstance(found, Deferred) and stage.needs_values:
                window.items = Table(found.read(request.as_input()))
            if within.defers and stage.calls_function and stage.needs_values:
                what = functools.partial(describe, int(origins[0]))
                output = context.call(what, stage.run, request, window)
            else:
                output = stage.run(request, window)
            found, sources, named = output[:3]
            outputs += [output] * bool(within.trace)
            if named is not None:
                identities, origins = named, origins[sources]
            elif sources is not None:
                identities, origins = identities[sources], origins[sources]
                if output.splits_rows:
                    turn = np.arange(len(sources)) - np.searchsorted(sources, sources)
                    identities = randomness.fold(identities.view(np.uint64), turn).view(np.int64)
        if within.trace:
            found = within.trace(self.base, source, table, outputs, found)
        return Output(found, origins, identities)


def describe_row(base: Node, rows: Request, row: int) -> str:
    """Names the source row behind one of the requested items of `base`, as far as that is known."""
    request = rows.select(np.array([row]))
    if base.random_access:
        return base.origin(request)
    return f"{'batch' if base.batch_axes else 'row'} {request.index[0]} of {base.name}"
