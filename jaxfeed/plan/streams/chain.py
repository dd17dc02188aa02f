"""Computes one window through a run of fused stages."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.errors import WorkerError
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report, Request
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Traversal
from jaxfeed.plan.streams.tables import Deferred, Items, Table
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context

if TYPE_CHECKING:
    from jaxfeed.plan.streams.window_node import WindowNode


@dataclasses.dataclass
class Window:
    """A window's rows, as they reach one stage.

    Attributes:
        identities: An id for each row, unique in the epoch, which seeds random functions. It does
            not depend on the window size.
        origins: For each row, the row of the chain's input that it came from.
        describe: Names a row of the chain's input.
        is_cut_short: An error follows these rows, so they are not the stream's last.
        defers: The stage may leave its output unread.
        may_end_unread: This stage may leave its output unread, though its input has been read.
        is_sample: It is computed only to infer a spec.
        all_rows: The indices of all the rows: 0, 1, 2, ...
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
    is_sample: bool = False
    may_end_unread: bool = False

    def __post_init__(self) -> None:
        self.all_rows = np.arange(len(self.origins))

    @property
    def columns(self) -> list[Column]:
        """The rows' values, for a stage that `needs_values` or does not defer."""
        return tables.values(self.items)

    def request(self, context: Context, **options: Any) -> Request:
        """Returns the request for all the rows. A row's step is its origin."""
        order = np.full_like(self.origins, self.order_epoch)
        random = np.full_like(self.origins, self.random_epoch)
        request = Request(self.all_rows, context, order, random, self.origins, Report())
        return request.replace(window=self, **options)

    def narrowed(self, rows: Array, items: Table) -> Window:
        """Returns the window of some of these rows, whose values are `items`."""
        identities, origins = self.identities[rows], self.origins[rows]
        return dataclasses.replace(
            self, items=items, identities=identities, origins=origins, defers=False
        )


class Output(NamedTuple):
    """What one stage makes of a window."""

    items: Items
    sources: Array | None  # the input row behind each output row, unless they are one to one
    identities: Array | None = None  # of the output rows, if they do not follow from `sources`
    members: Callable[[int], Array] | None = None  # an output row's input rows, if it has several
    splits_rows: bool = False  # one input row may be the source of several output rows

    def inputs_of(self, row: int) -> list[int]:
        """Returns the input rows that went into one output row."""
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
        size: The rows of `base` in a window, or `None` if any number will do.
    """

    base: Node
    stages: tuple[WindowNode, ...] = ()
    size: int | None = None

    @property
    def is_one_to_one(self) -> bool:
        return all(stage.one_to_one for stage in self.stages)

    def compute(
        self,
        traversal: Traversal,
        number: int,
        rows: range,
        table: Items | None,
        error: Exception | None,
    ) -> Computed:
        """Returns the output of window `number`.

        If a row fails and every stage is row-wise, this returns the output of the rows before it,
        with the error. It bisects to find that row if the error does not name one.

        Args:
            rows: The window's positions in `base`.
            table: Those rows, or `None` if `base` has random access and they are yet to be read.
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
                    traversal, number, rows[:count], table, report, error is not None
                )
                best = Computed(output.items, report.total())
                good = count
                count = (good + bad) // 2
            except WorkerError as raised:
                return Computed(Table([]), collections.Counter(), raised)
            except Exception as raised:
                traversal.run.context.check_open()
                error, failed = raised, report.failed_step
                if not row_wise:
                    break
                bad = count if failed is None else failed + 1
                count = (good + bad) // 2 if failed is None else failed
        return best._replace(error=error)

    def dispatch(
        self,
        traversal: Traversal,
        number: int,
        rows: range,
        table: Items | None,
        report: Report,
        is_cut_short: bool,
    ) -> Output:
        """Calls `run`: in a worker process, if there are any and the whole window is worth it."""

        def what() -> str:
            places = None if table is None else table.places
            first = describe_row(
                self.base, self._base_request(traversal, rows, Report()), places, 0
            )
            return f"window {number}, which starts with {first}"

        if isinstance(table, Deferred) and not traversal.defers:
            table = self._read(traversal, table.cut(0, len(rows)), report)
        arguments = traversal, number, rows, table, report, is_cut_short
        has_work = self.base.random_access or any(s.calls_function for s in self.stages)
        if has_work and not (traversal.defers or self.base.may_block):
            return traversal.run.context.call(what, self.run, *arguments)
        return self.run(*arguments)

    def _read(self, traversal: Traversal, references: Deferred, report: Report) -> Table:
        run, is_final = traversal.run, all(stage.is_cheap for stage in self.stages)
        allocate = run.destination.empty if is_final else run.context.scratch
        return references.table(run.context, allocate, report)

    def _base_request(self, traversal: Traversal, rows: range, report: Report) -> Request:
        """Returns the request for a window's rows. A row's step is its place in the window."""
        places = np.arange(len(rows))
        order = np.full(len(rows), traversal.order_epoch)
        random = np.full(len(rows), traversal.random_epoch)
        index, lane = places + rows.start, traversal.lane
        if lane is not None and self.base.random_access:
            index = lane.rows(index, traversal.random_epoch)
        return Request(index, traversal.run.context, order, random, places, report)

    def run(
        self,
        traversal: Traversal,
        number: int,
        rows: range,
        table: Items | None,
        report: Report,
        is_cut_short: bool,
    ) -> Output:
        """Runs every stage on a window, or raises. The output's `sources` are rows of `base`."""
        context, destination = traversal.run.context, traversal.run.destination.empty
        # The last stage that copies rows writes to the destination. Earlier ones use scratch.
        writer = max((n for n, stage in enumerate(self.stages) if not stage.is_cheap), default=-1)
        base_request = self._base_request(traversal, rows, report)
        identities, origins = base_request.index, base_request.step
        if (lane := traversal.lane) is not None:  # each lane has random draws of its own
            number = lane.distinct(number)
            identities = identities if self.base.random_access else lane.distinct(identities)
        epochs, defers = (traversal.order_epoch, traversal.random_epoch), traversal.defers
        items: Items
        if table is not None:
            items = table.cut(0, len(rows))
        elif defers:
            items = Deferred.rows_of(self.base, base_request)
        else:
            allocate = destination if writer < 0 else context.scratch
            borrows = writer >= 0 and self.stages[0].borrows
            items = Table(self.base.read(base_request.replace(allocate=allocate, borrows=borrows)))
        describe = functools.partial(
            describe_row, self.base, base_request, in_shards := items.places
        )
        outputs: list[Output] = []
        for place, stage in enumerate(self.stages):
            if len(origins) == 0:
                items = Table([])
                break
            window = Window(
                items,
                identities,
                origins,
                describe,
                number,
                *epochs,
                is_cut_short,
                defers,
                traversal.sampling,
            )
            window.may_end_unread = traversal.takes_references and stage is self.stages[-1]
            allocate = destination if place >= writer and not defers else context.scratch
            request = window.request(context, report=report, allocate=allocate)
            if isinstance(items, Deferred) and stage.needs_values:
                window.items = Table(items.read(request.as_input()))
            if defers and stage.calls_function and stage.needs_values:
                what = functools.partial(describe, int(origins[0]))
                output = context.call(what, stage.run, request, window)
            else:
                output = stage.run(request, window)
            items, sources, new_identities = output[:3]
            if traversal.trace:
                outputs.append(output)
            if new_identities is not None:
                identities, origins = new_identities, origins[sources]
            elif sources is not None:
                identities, origins = identities[sources], origins[sources]
                if output.splits_rows:  # rows with one source differ by their order among them
                    turn = np.arange(len(sources)) - np.searchsorted(sources, sources)
                    identities = randomness.fold(identities.view(np.uint64), turn).view(np.int64)
        if traversal.trace:
            items = traversal.trace(self.base, base_request, table, outputs, items)
        if in_shards is not None:
            items = dataclasses.replace(items, places=in_shards[origins])
        return Output(items, origins, identities)


def describe_row(base: Node, rows: Request, places: Array | None, row: int) -> str:
    """Names the source row behind one of the requested items of `base`, as far as that is known."""
    if places is not None and (named := base.describe_place(*places[row].tolist())):
        return named if not base.batch_axes else f"the batch that starts with {named}"
    request = rows.select(np.array([row]))
    if base.random_access:
        return base.origin(request)
    return f"{'batch' if base.batch_axes else 'row'} {request.index[0]} of {base.name}"
