"""The node that fetches a part which workers compute in order. `stretches.py` is their side."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
from typing import Any, cast

import numpy as np

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import WorkerError
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Cursor, Position, StreamNode, Traversal
from jaxfeed.plan.streams.positions import position_text
from jaxfeed.plan.streams.tables import Table
from jaxfeed.remote.sources import Answer, Remote
from jaxfeed.rows.spec import Spec
from jaxfeed.runtime.jobs import Job, in_background


@dataclasses.dataclass(frozen=True, eq=False)
class RemoteStream(Remote, StreamNode):
    """Its position is the worker's, as JSON; or between two marks, `{"after":, "items":}`."""

    @property
    def can_share(self) -> bool:
        return False

    def knows_lengths(self, column: int) -> bool:
        return True  # the rows are always at hand

    def parse_position(self, stored: Any) -> Position:
        return stored

    def open(self, traversal: Traversal, position: Position) -> Cursor:
        return _StretchCursor(self, traversal, position)

    def stretch(self, traversal: Traversal, position: str, per_mark: int) -> Answer:
        """Each lane, or the whole stream, stays with one worker, which has its cursor."""
        lane = traversal.lane or Lane(0, 0)
        asked = {
            "position": position,
            "order_epoch": traversal.order_epoch,
            "random_epoch": traversal.random_epoch,
            "lane": lane.number,
            "lanes": lane.lanes,
            "whole_shards": traversal.whole_shards,
            "items_per_mark": min(per_mark, self.summary["most_items"]),
        }

        def specs(header: Any) -> list[Spec]:
            own = [field.spec for field in self.schema.fields] if header.columns else []
            return [*own, Spec((), np.int64)] if own else []

        def what() -> str:
            return "the next items" + f" of lane {lane.number}" * (lane.lanes > 0)

        request = Request.of([0], traversal.run.context)
        answer = self._ask(request, specs, None, what, lane, stretch=asked)
        marks = answer.header.marks
        if not marks or sum(mark.items for mark in marks) != len(Table(answer.columns)):
            raise WorkerError(f"The marks from {answer.address} do not fit its items. Restart it.")
        return answer


class _StretchCursor(Cursor):
    """Hands out the items up to each mark of one stretch, while the next stretch is fetched."""

    def __init__(self, node: RemoteStream, traversal: Traversal, position: Any) -> None:
        self._node, self._traversal, self.position = node, traversal, position
        is_between = isinstance(position, dict) and "after" in position
        self._after = position["after"] if is_between else position
        self._to_skip = position["items"] if is_between else 0
        self._task: Job[Answer] | None = None
        self._groups: collections.deque[tuple[Table, Any]] = collections.deque()
        self._offset, self._per_mark = 0, 0

    def expect(self, wanted: int) -> None:
        if not self._per_mark:
            self._per_mark = 1 if self._node.traits.batch_axes else wanted
            self._fetch(position_text(self._after))

    def ready(self, wanted: int) -> int:
        self.expect(wanted)
        while True:
            if not self._groups:
                self._collect()
            table, mark = self._groups[0]
            skipped = min(self._to_skip, len(table) - self._offset)
            self._offset, self._to_skip = self._offset + skipped, self._to_skip - skipped
            if self._offset < len(table):
                return len(table) - self._offset
            if mark.is_end:
                self._pass_on_counts(mark)
                return 0
            self._after, self._offset = json.loads(mark.position), 0
            self._groups.popleft()

    def take(self, count: int) -> Table:
        table, mark = self._groups[0]
        self._offset += count
        self.position = {"after": self._after, "items": self._offset}
        tally = self._traversal.tally
        tally.mix_rows = max(tally.mix_rows, mark.mix_rows)
        if self._offset == len(table):
            self.position = json.loads(mark.position)
            self._pass_on_counts(mark)
        return table.cut(self._offset - count, self._offset)

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _fetch(self, position: str) -> None:
        fetch = functools.partial(self._node.stretch, self._traversal, position, self._per_mark)
        self._task = in_background(fetch, self._traversal.run.context, not self._traversal.sampling)

    def _collect(self) -> None:
        if self._task is None:  # after an error, which is then raised again
            self._fetch(position_text(self._after))
        task, self._task = cast(Job[Answer], self._task), None
        task.run()
        answer = task.result(self._traversal.run.context)
        table, start = Table(answer.columns[:-1]), 0
        if answer.columns:
            table.places = tables.places_with_ids(answer.columns[-1])
        for mark in answer.header.marks:
            self._groups.append((table.cut(start, start := start + mark.items), mark))
        if not mark.is_end:
            self._fetch(mark.position)

    def _pass_on_counts(self, mark: Any) -> None:
        self._traversal.tally.counts.update({each.name: each.amount for each in mark.counts})
        del mark.counts[:]
