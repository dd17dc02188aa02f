"""`batch(lanes=)`: each batch is made of equal runs of rows, one from each lane.

A lane is a cursor on the same rows as the others, whose `Traversal.lane` gives it its own share of
each source. A host opens only the lanes that it holds.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.lanes import Lane
from jaxfeed.algorithms.share import WHOLE, Share
from jaxfeed.errors import ClosedError, NoRowsError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.batch import Batch, Grouping
from jaxfeed.plan import forming, routing
from jaxfeed.plan.contracts.operation import Fingerprint, Setting
from jaxfeed.plan.node import ItemShapes, Node, Unary
from jaxfeed.plan.recipes.places import Visit
from jaxfeed.plan.recipes.refusals import Reading
from jaxfeed.plan.relay import Relay
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Cursor, Position, Tally, Traversal
from jaxfeed.plan.streams.tables import Deferred, Items, Table
from jaxfeed.plan.streams.window import Window
from jaxfeed.plan.streams.window_node import WindowRows
from jaxfeed.plan.streams.windows import gather, open_cursor
from jaxfeed.plan.traits import Traits
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime import spans

# Among a batch's counts: this host's lanes have ended, and the batch holds only filler rows.
HELD_LANES_ENDED = "held lanes ended"
CUT_SHORT = "cut_short"


class LanesPosition(NamedTuple):
    """The batches so far, and the position of each lane, or on several hosts of each held one."""

    batches: int
    lanes: dict[int, Position]


@dataclasses.dataclass(frozen=True, eq=False)
class LaneBatches(Unary, Relay):
    """Takes `grouping.size // count` rows from each of `count` lanes for each batch."""

    name = "batch in lanes"

    grouping: Grouping
    count: int

    @classmethod
    def of(cls, rows: Node, grouping: Grouping, count: int, *options: Any) -> LaneBatches:
        for _, size, _ in grouping.phases:
            if size % count:
                raise SpecError(
                    f"lanes={count} does not divide the batch size, {size}. Choose one that "
                    "does, and is a multiple of every number of hosts that the run may have."
                )
        if rows.traits.is_live:
            raise SpecError(
                f"lanes={count} needs rows that can be shared out, but this input is live. Use "
                "jf.from_shards, or give each host its own input with Infeed(local=True)."
            )
        if grouping.remainder == "keep" and rows.length != ENDLESS:
            raise SpecError(
                f"With lanes={count}, rows that end need another remainder, since the lanes end at "
                'different steps. Pass remainder="pad" to read every row, or "drop" to stop when '
                "the first lane does; or repeat() the rows."
            )
        node = cls(rows.for_lanes(count), grouping, count, *options)
        with contextlib.suppress(NoRowsError):
            if sized := node.unsettled_fields:
                raise SpecError(
                    f"lanes={count} needs batches of one shape, but the padding of "
                    f"row{rows.schema.fields[sized[0]].path} would depend on other lanes' rows. "
                    "Give it a size in pad_to, or use bucket or pack."
                )
        return node

    @lazy
    def rows(self) -> WindowRows:
        return WindowRows(self.parent)

    @lazy
    def _batch(self) -> Batch:
        return Batch(self.rows, self.grouping)

    @property
    def builder(self) -> BatchBuilder:
        return self._batch.builder

    @property
    def unsettled_fields(self) -> list[int]:
        """Those whose padding a lane cannot know."""
        return self.builder.sized_by_batch

    @property
    def common_run(self) -> int:
        """A number of rows that divides every run. A worker marks its position after so many."""
        return math.gcd(*(size for _, size, _ in self.grouping.phases)) // self.count

    @lazy
    def own_traits(self) -> Traits:
        return Traits(
            batch_axes=1, lanes=self.count, ends_by_lane=bool(self.parent.length != ENDLESS)
        )

    @property
    def setting(self) -> Setting:  # type: ignore[override]
        return self._batch.setting()._replace(
            fixed=self.fingerprint(0)._replace(lengths=None),
            options=lambda stored: {"grouping": self.grouping.with_sizes(stored[0])},
        )

    def in_order(self, change: Callable[[Node], Node]) -> Node:
        return self  # its mixes are streams already

    @lazy
    def length(self) -> Any:
        rows = self.parent.length
        return self.grouping.count(rows) if self.parent.random_access or rows == ENDLESS else None

    @lazy
    def schema(self) -> Schema:
        return self.builder.schema(self.grouping.constant_size)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.builder.item_shapes(self.grouping.batch_sizes(ENDLESS, 0, ENDLESS))

    @property
    def can_share(self) -> bool:
        return True

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return self._batch.fingerprint()._replace(structure=[self.grouping.remainder, self.count])

    def position_of(self, stored: Any) -> LanesPosition:
        return LanesPosition(stored[0], {n: stored[1][str(n)] for n in range(self.count)})

    def with_inputs(self, position: LanesPosition, lane: Lane | None, visit: Visit) -> Position:
        lanes = {n: visit(0, at, Lane(n, self.count)) for n, at in position.lanes.items()}
        return position._replace(lanes=lanes)

    def check_change(self, new: Any, position: Any, reading: Reading) -> None:
        super().check_change(new, position or LanesPosition(0, {0: None}), reading)

    def open(self, traversal: Traversal, position: LanesPosition | None) -> Cursor:
        return LanesCursor(self, traversal, position)


def held_lanes(shares: Iterable[Share] | None, count: int) -> tuple[int, ...]:
    """Returns the lanes that have rows in any of a host's shares."""
    held = set[int]()
    for share in set(shares or [WHOLE]):
        for part in share.mine:
            held.update(range(part * count // share.parts, -(-(part + 1) * count // share.parts)))
    return tuple(sorted(held))


class Runs(NamedTuple):
    """One batch before it is built: `sizes` real rows of each held lane, which lie in `parts`."""

    run: int
    sizes: list[int]
    parts: list[Items]
    position: Position
    tally: Tally
    width: int | None = None  # if the lanes have agreed on one


class LanesCursor(Cursor):
    """Gathers references to the rows of the batches that are wanted. They are read in a job."""

    def __init__(self, node: LaneBatches, traversal: Traversal, position: Any) -> None:
        self._node, self._traversal, self.position = node, traversal, position
        self._batches: int = position[0] if position else 0
        saved = position.lanes if position else {}
        self._held = held_lanes(traversal.shares, node.count)
        is_alone = node.own_traits.lanes_agree and traversal.run.exchange is None
        self._numbers = range(node.count) if is_alone else self._held  # of the lanes that are read
        self._tally = Tally()
        traversal = traversal.replace(takes_references=True, tally=self._tally)
        self._lanes = [
            open_cursor(node.parent, traversal.replace(lane=Lane(n, node.count)), saved.get(n))
            for n in self._numbers
        ]
        self._planned: collections.deque[Runs] = collections.deque()
        self._unread: Deferred | None = (
            None  # the next planned batches of one shape, once one is taken
        )
        self._has_begun = self._has_ended = False
        self._error: Exception | None = None

    def ready(self, wanted: int) -> int:
        planned = self._planned
        for _ in range(0 if planned else wanted):
            try:
                if self._error or self._has_ended or not self._plan_batch():
                    break
            except ClosedError:
                raise
            except Exception as error:
                self._error = error
        if not planned:
            if self._error is not None:
                raise self._error
            self._traversal.tally.add(self._tally.drain())
            return 0
        if not self._traversal.defers:  # `take` builds them, and one bad row would fail them all
            return 1
        first, *later = planned
        alike = (first.run, first.width, Tally(mix_rows=first.tally.mix_rows))
        return 1 + len(
            list(itertools.takewhile(lambda b: (b.run, b.width, b.tally) == alike, later))
        )

    def _plan_batch(self) -> bool:
        run = self._node.grouping.size_at(self._batches) // self._node.count
        for lane in () if self._has_begun else self._lanes:
            lane.expect(self._node.common_run)
        self._has_begun, counts = True, self._tally.counts
        gathered: list[list[Items]] = [[] for _ in self._lanes]
        sizes = list(map(gather, self._lanes, itertools.repeat(run), gathered))
        if min(sizes) < run and self._node.grouping.remainder != "pad":
            self._has_ended = True
            counts.update({"dropped_rows": sum(sizes), CUT_SHORT: int(any(sizes))})
        elif not any(sizes) and len(self._held) == self._node.count:
            self._has_ended = True
        else:
            if not any(sizes):  # other hosts' lanes may go on
                counts[HELD_LANES_ENDED] = 1
            self._batches += 1
            positions = {n: lane.position for n, lane in zip(self._held, self._lanes, strict=True)}
            parts, position = (
                list(itertools.chain(*gathered)),
                LanesPosition(self._batches, positions),
            )
            self._planned.append(Runs(run, sizes, parts, position, self._tally.drain()))
        return not self._has_ended

    def trail(self) -> Callable[[int], Position]:
        return [None, *(batch.position for batch in self._planned)].__getitem__

    def take(self, count: int) -> Items:
        if self._traversal.defers and not self._unread:
            self._unread = self._alike_batches()
        batches, run = [self._planned.popleft() for _ in range(count)], self._traversal.run
        self.position = batches[-1].position
        self._traversal.tally.add(batches[0].tally)
        made: Items
        if (unread := self._unread) is not None:
            made = unread.cut(0, count)
            self._unread = unread.cut(count, len(unread)) if count < len(unread) else None
        else:
            read = _Batches(self._node, self._held, batches).read
            request = Request.of(range(count), run.context, allocate=run.destination.empty)
            made = Table(read(request))
            self._traversal.tally.counts += request.report.total()
        trace = self._traversal.trace
        return trace.joined(made, [batch.parts for batch in batches]) if trace else made

    def _alike_batches(self) -> Deferred:
        """Those of one shape are built in one call, even if their counts part them in `take`."""
        form = self._planned[0].run, self._planned[0].width
        batches = list(itertools.takewhile(lambda b: (b.run, b.width) == form, self._planned))
        read = _Batches(self._node, self._held, batches).read
        return Deferred.of(read, len(batches), *(part for b in batches for part in b.parts))

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


class _Batches(NamedTuple):
    """Builds batches of one size from a host's lanes."""

    node: LaneBatches
    held: Sequence[int]
    batches: list[Runs]

    def read(self, request: Request) -> list[Column]:
        return spans.timed(self.node.label, list, self._build, request)

    def _build(self, request: Request) -> list[Column]:
        node, builder = self.node, self.node.builder
        chosen = [self.batches[number] for number in request.index.tolist()]
        sizes, run = np.array([batch.sizes for batch in chosen]), chosen[0].run
        parts = [part for batch in chosen for part in batch.parts]
        items = tables.references(parts) if parts else Table([])
        rows = Window.of(node.parent, items).request(
            request.context,
            report=request.report,
            step=request.step.repeat(sizes.sum(axis=1)),
            allocate=request.allocate,
        )
        if not parts:
            inputs = list(map(builder.empty_column, range(len(builder.rules))))
        else:
            asked = (rows.as_input() if builder.pads else rows).replace(window=None)
            inputs = routing.read_in_slices(node.parent, items.read, asked)
        widths = None if (width := chosen[0].width) is None else np.full(sizes.size, width)
        layout = BatchLayout(sizes.ravel(), np.full(sizes.size, run), None, widths)
        by_lane = forming.build_batches(builder, node.rows, rows, inputs, layout, node.name)
        shares = request.shares or (WHOLE,) * len(by_lane)
        return request.answer([self._share_of(*pair) for pair in zip(by_lane, shares, strict=True)])

    def _share_of(self, by_lane: Any, share: Share) -> Array:
        """Joins the lanes' runs, and leaves out the rows of a lane that the share only overlaps."""
        count, run, *rest = by_lane.shape
        batches: Array = by_lane.reshape(count // len(self.held), len(self.held) * run, *rest)
        if len(share.mine) * self.node.count == len(self.held) * share.parts:
            return batches
        wanted = share.rows(run * self.node.count)
        return batches[:, np.searchsorted(self.held, wanted // run) * run + wanted % run]
