"""`bucket(lanes=)`: each lane sorts its own window, and all give each batch the same width.

Once a window, each lane counts the rows that need each width or more. The greatest of those counts
over all lanes decide the batches, so every lane's rows fit, whichever host holds it.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import options, randomness
from jaxfeed.algorithms.buckets import Buckets
from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import ClosedError, DataError, StateError
from jaxfeed.lazy import lazy
from jaxfeed.ops.lanes import CUT_SHORT, LaneBatches, LanesCursor, Runs
from jaxfeed.plan import measuring, routing
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.node import ItemShapes, blaming
from jaxfeed.plan.recipes import carrying, handover
from jaxfeed.plan.recipes.refusals import Reading, check_fields
from jaxfeed.plan.streams import checksums, tables
from jaxfeed.plan.streams.cursor import Cursor, Position, Tally, Traversal, Undecided
from jaxfeed.plan.streams.positions import window_has_changed
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.window import Window
from jaxfeed.plan.streams.windows import gather, open_cursor
from jaxfeed.plan.traits import Traits
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array, Schema

# The fewer rows a lane sorts, the more its counts differ from the other lanes', and are padded.
# It decides the output: never change it.
FEWEST_ROWS_IN_LANE = 512


class BucketsPosition(NamedTuple):
    """The windows so far, each lane's position before the next, and the batches taken of that.

    Attributes:
        checks: For an open window, each lane's checksum of its rows and their buckets.
        is_earlier: 1 if the open window is of an earlier recipe. Each lane's position is then an
            `EarlierPosition`, whose rows to skip are that window.
    """

    windows: int
    lanes: dict[int, Position]
    offset: int = 0
    checks: dict[str, int] | None = None
    is_earlier: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class LaneBuckets(LaneBatches):
    """`grouping.size` is the smallest batch size, and `window` has the rows of all lanes."""

    name = "bucket in lanes"
    setting = None  # type: ignore[assignment]

    buckets: Buckets
    seed: int
    window: int

    @property
    def unsettled_fields(self) -> list[int]:
        return self.builder.to_longest

    @lazy
    def in_lane(self) -> Buckets:
        runs = tuple(size // self.count for size in self.buckets.batch_sizes)
        return Buckets(self.buckets.widths, runs)

    @lazy
    def own_traits(self) -> Traits:
        return Traits(batch_axes=1, lanes=self.count, lanes_agree=True, reshapes=True)

    @lazy
    def length(self) -> Any:
        return ENDLESS if self.parent.length == ENDLESS else None

    @lazy
    def schema(self) -> Schema:
        has_one_size = len(set(self.buckets.batch_sizes)) == 1
        return self.builder.schema(self.grouping.size if has_one_size else None)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return list(map(self.builder.shapes_of, self.buckets.batch_sizes, self.buckets.widths))

    def fingerprint(self, rows_read: int) -> Fingerprint:
        structure = [
            self.grouping.remainder,
            options.canonical(self.builder.padding.by),
            self.count,
        ]
        lengths = [self.buckets.widths, self.buckets.batch_sizes, self.window]
        return Fingerprint(structure=structure, seeds=self.seed, lengths=lengths)

    def position_of(self, stored: Any) -> Any:
        return BucketsPosition(*super().position_of(stored), *stored[2:])

    def rows_in_lanes(self, position: Any) -> int:
        """The last window may be short, so rows that end count as far as the batches can hold."""
        if not position or not position.offset or position.is_earlier:
            return 0
        most = position.offset * max(self.in_lane.batch_sizes)
        return int(min(self.window // self.count, ENDLESS if self.length == ENDLESS else most))

    def ahead_by_part(self, position: Any, lane: Lane | None, ahead: float) -> list[float]:
        given = position.offset * float(np.mean(self.in_lane.batch_sizes)) if position else 0
        return [ahead + min(given, self.rows_in_lanes(position))]

    def check_change(self, new: Any, position: Any, reading: Reading) -> None:
        if position is not None and position.offset:
            position, reading = self._after_window(new, position), reading.replace(holder="bucket")
            if position.is_earlier:
                check_fields(self.parent, new.parent, "bucket", reading.where)
        super().check_change(new, position, reading)

    def carry(self, new: Any, position: Any, lane: Lane | None, step: int) -> Position:
        return super().carry(new, self._after_window(new, position), lane, step)

    def _after_window(self, new: Any, position: BucketsPosition) -> BucketsPosition:
        """Leaves an open window to the earlier recipe, unless only maps of a Dataset are new."""
        is_same = new.parent is self.parent or new.parent.random_access
        if is_same or position.is_earlier or not position.offset:
            return position
        rows = self.window // self.count
        lanes = {n: carrying.earlier(self.parent, at, rows) for n, at in position.lanes.items()}
        return position._replace(lanes=lanes, is_earlier=1)

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        return _BucketsCursor(self, traversal, position)


class _Sorted(NamedTuple):
    """One lane's window: its rows, the bucket that each needs, and the position after them.

    `has_ids` says that a stage `reshapes`. Otherwise workers send none, nor need to.
    """

    rows: Items
    buckets: Array
    end: Position
    has_ids: bool

    def checksum(self) -> int:
        start = checksums.checksum(self.rows.ids) if self.has_ids else 0
        return checksums.checksum(self.buckets, start)


class _BucketsCursor(LanesCursor):
    """Plans all the batches of a window at once."""

    _node: LaneBuckets

    def __init__(self, node: LaneBuckets, traversal: Traversal, position: Any) -> None:
        super().__init__(node, traversal, position)
        self._next = position or BucketsPosition(0, {})
        self._windows: list[_Sorted] | None = None
        self._failure: Exception | None = None

    def ready(self, wanted: int) -> int:
        return super().ready(1)

    def _plan_batch(self) -> bool:
        node, at = self._node, self._next
        rows, smallest = node.window // node.count, node.in_lane.batch_sizes[-1]
        windows = self._read_windows(rows)
        fewest, most, needs = self._agreed(windows, rows)
        total = most + -most % smallest
        if node.grouping.remainder != "pad" and fewest < rows:
            total = fewest - fewest % smallest
            needs = self._agreed(windows, total)[2]
            dropped = sum(len(window.buckets) - total for window in windows)
            self._tally.counts.update({"dropped_rows": dropped, CUT_SHORT: int(most and not total)})
        checks = {str(n): own.checksum() for n, own in zip(self._numbers, windows, strict=True)}
        if at.checks and not self._traversal.trace and not checks.items() <= at.checks.items():
            raise window_has_changed()
        self._windows, self._has_ended = None, not total
        if total:
            self._plan_window(windows, np.array([total, *needs, 0]), checks)
        return bool(total)

    def _plan_window(self, windows: list[_Sorted], needs: Array, checks: dict[str, int]) -> None:
        """`needs` counts the rows of each bucket or a wider one."""
        node, at, epoch = self._node, self._next, self._traversal.order_epoch
        key = randomness.fold(randomness.key(node.name, node.seed), np.array([epoch]))
        noise = randomness.fold(randomness.fold(key, np.array([at.windows])), np.arange(needs[0]))
        buckets, starts = node.in_lane.batches(-np.diff(needs), noise)
        by_lane = dict(zip(self._numbers, windows, strict=True))
        held = [by_lane[number] for number in self._held]
        orders = [np.argsort(-own.buckets[: needs[0]], kind="stable") for own in held]
        is_open = at._replace(lanes={n: at.lanes.get(n) for n in by_lane}, checks=checks)
        self._next = BucketsPosition(at.windows + 1, {n: own.end for n, own in by_lane.items()})
        tally = self._tally.drain()
        for number in range(at.offset, len(buckets)):
            run, start = node.in_lane.batch_sizes[buckets[number]], starts[number]
            chosen = [order[start : start + run] for order in orders]
            parts = [
                own.rows.picked(n, np.empty) for own, n in zip(held, chosen, strict=True) if len(n)
            ]
            after = is_open._replace(offset=number + 1) if number + 1 < len(buckets) else self._next
            counted = Tally(mix_rows=tally.mix_rows) if number else tally
            width = node.buckets.widths[buckets[number]]
            self._planned.append(Runs(run, list(map(len, chosen)), parts, after, counted, width))

    def _read_windows(self, rows: int) -> list[_Sorted]:
        """An error is held until the other hosts have been told, or they would wait for ever."""
        if self._windows is None:
            self._windows = []
            try:
                for lane in self._lanes if not self._next.is_earlier else ():
                    lane.expect(rows)
                for number, lane in zip(self._numbers, self._lanes, strict=True):
                    self._windows.append(self._read_window(number, lane, rows))
            except ClosedError:
                raise
            except Exception as error:
                self._failure = error
        return self._windows

    def _read_window(self, number: int, cursor: Cursor, rows: int) -> _Sorted:
        node, traversal = self._node, self._traversal
        if not self._next.is_earlier:
            gather(cursor, rows, parts := list[Items]())
            return _Sorted(
                *self._measured(parts, traversal, False),
                cursor.position,
                node.parent.traits.reshapes,
            )
        if node.parent.traits.is_remote_stream:
            steps = -(node.window // -node.grouping.size)
            raise StateError(
                "A window of bucket was open when the recipe changed, and workers cannot finish "
                f"it. Go on without workers for {steps} steps, and save again."
            )
        lane, end = Lane(number, node.count), self._next.lanes[number]
        earlier, start = carrying.recalled(node.parent, end, lane)
        traversal = handover.replaying(traversal).replace(lane=lane)
        with contextlib.closing(open_cursor(earlier, traversal, start)) as replay:
            gather(replay, rows, parts := list[Items]())
        return _Sorted(*self._measured(parts, traversal, True), end, earlier.traits.reshapes)

    def _measured(
        self, parts: list[Items], traversal: Traversal, is_earlier: bool
    ) -> tuple[Items, Array]:
        """Returns references to the rows, and their buckets. Only if it must, it computes them."""
        if not parts:
            return Table([]), np.empty(0, np.int64)
        node, builder, rows = self._node, self._node.builder, tables.references(parts)
        request = Window.of(node.parent, rows).request(traversal.run.context)
        with blaming(node.rows, request, "bucket"):
            if not is_earlier and measuring.has_shapes(builder, node.rows, builder.sized_by_batch):
                shapes = measuring.shapes(builder, node.rows, request, builder.sized_by_batch)
            else:
                asked = request.as_input().replace(window=None)
                values = routing.read_in_slices(node.parent, rows.read, asked)
                rows = tables.references([Table(values, rows.places)])
                shapes = builder.measure(values)
                self._tally.counts += request.report.total()
            builder.overlong(shapes, refuse=True)
        return rows, np.searchsorted(node.buckets.widths, builder.bucket_lengths(shapes))

    def _agreed(self, windows: list[_Sorted], rows: int) -> tuple[int, int, list[int]]:
        """Returns the fewest and the most rows in a lane, and the most that need each wider bucket.

        Only the first `rows` of each lane count for the buckets.
        """
        node, run = self._node, self._traversal.run
        wider = np.arange(1, len(node.buckets.widths))[:, None]
        by_lane = [
            [0, -len(own.buckets), len(own.buckets), *(own.buckets[:rows] >= wider).sum(axis=1)]
            for own in windows
        ]
        failed = [1] + [0] * (len(wider) + 2)
        found: Any = failed if self._failure else np.max(by_lane, axis=0).tolist()
        if run.exchange is not None:
            name = f"{self._traversal.random_epoch}-{self._next.windows}-{rows}"
            if (found := run.exchange.greatest(run, node, name, found)) is None:
                raise Undecided
        if found[0]:
            raise self._failure or DataError(
                "Another host could not read its lanes' next window of bucket. See its error."
            )
        return -found[1], found[2], found[3:]
