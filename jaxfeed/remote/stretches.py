"""Serves a part that is computed in order, such as a stream of shards, a stretch at a time.

Any replica can start at any position, as a restored iterator does. The one that computed the
stretch before has kept its cursor, and simply goes on.
"""

import collections
import json
import threading
from typing import Any, NamedTuple, cast

import numpy as np

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes.handover import Recipes
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Cursor, Tally, Traversal
from jaxfeed.plan.streams.positions import parse_position, position_text
from jaxfeed.plan.streams.tables import Items
from jaxfeed.plan.streams.windows import gather, open_cursor
from jaxfeed.remote.messages import InvalidError, require
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.runtime import lifetime
from jaxfeed.storage.results import ResultCache

_STRETCH_BYTES, _LANE_STRETCH_BYTES, _MOST_MARKS = 1 << 22, 1 << 18, 256
_MOST_PAUSED_LANES, _MOST_PAUSED_STREAMS, _MOST_LANES = 4096, 4, 1 << 20


class _Paused(NamedTuple):
    cursor: Cursor
    traversal: Traversal

    def close(self) -> None:
        self.cursor.close()
        self.traversal.run.pool.stop()
        self.traversal.run.pool.join(lifetime.deadline())


class Stretches:
    """Any thread may ask. Each lane is computed by its request's thread, and a stream by a pool."""

    def __init__(self, node: Node, most_items: int, threads: int, memory: int) -> None:
        self._node, self._most_items = node, most_items
        self._threads, self._memory = threads, memory
        self._lock = threading.Lock()
        self._paused: dict[tuple[Any, ...], _Paused] | None = {}

    def answer(self, asked: Any, run: Run, results: ResultCache) -> tuple[list[Column], list[Any]]:
        """Returns the columns, of which the last has ids, and the marks for a `Stretch` message."""
        require(0 < asked.items_per_mark <= self._most_items, "its marks are too far apart")
        require(asked.lane < max(asked.lanes, 1) <= _MOST_LANES, "its lane is not among its lanes")
        lane = Lane(asked.lane, asked.lanes) if asked.lanes else None
        which = lane, asked.order_epoch, asked.random_epoch, asked.whole_shards

        def compute(_: Any) -> list[tuple[Any, int]]:
            paused = self._resume(which, asked.position, run)
            try:
                taken, marks, can_go_on = self._read(paused, asked.items_per_mark)
            except BaseException:
                paused.close()
                raise
            if can_go_on:
                self._pause((*which, marks[-1]["position"]), paused)
            else:
                paused.close()
            items = tables.joined(taken, np.empty)
            found = [*tables.values(items), items.ids] if len(items) else []
            return [((found, marks), columns.nbytes(found) + len(repr(marks)))]

        key = self, *which, asked.position, asked.items_per_mark
        return cast(tuple[list[Column], list[Any]], results.get([key], compute)[0])

    def close(self) -> None:
        with self._lock:
            paused, self._paused = self._paused or {}, None
        for each in paused.values():
            each.close()

    def _resume(self, which: tuple[Any, ...], text: str, run: Run) -> _Paused:
        with self._lock:
            if paused := (self._paused or {}).pop((*which, text), None):
                return paused
        lane, order_epoch, random_epoch, whole_shards = which
        branch = run.branch(0 if lane else self._threads, self._memory // _MOST_PAUSED_STREAMS)
        traversal = Traversal(
            branch,
            Tally(),
            order_epoch,
            random_epoch,
            lane=lane,
            history=Recipes(),
            whole_shards=whole_shards,
        )
        try:
            position = parse_position(self._node, json.loads(text))
            return _Paused(open_cursor(self._node, traversal, position), traversal)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise InvalidError(f"its position is not one of this part's ({error!r})") from None

    def _pause(self, key: tuple[Any, ...], paused: _Paused) -> None:
        with self._lock:
            if self._paused is None or key in self._paused:
                unwanted = [paused]
            else:
                self._paused[key] = paused
                most = _MOST_PAUSED_LANES if key[0] else _MOST_PAUSED_STREAMS
                alike = [each for each in self._paused if bool(each[0]) == bool(key[0])]
                unwanted = list(map(self._paused.pop, alike[:-most]))
        for each in unwanted:
            each.close()

    def _read(self, paused: _Paused, per_mark: int) -> tuple[list[Items], list[Any], bool]:
        """An error after some items is left for the next request, which meets it at once."""
        cursor, traversal = paused
        room = _LANE_STRETCH_BYTES if traversal.lane else _STRETCH_BYTES
        taken, marks, can_go_on = list[Items](), list[Any](), True
        while can_go_on and room > 0 and len(marks) < _MOST_MARKS:
            group, is_end = list[Items](), False
            try:
                is_end = gather(cursor, per_mark, group) < per_mark
                can_go_on = not is_end
            except Exception:
                if not (taken or group):
                    raise
                can_go_on = False
            tally = traversal.tally.drain()
            counts = tally.counts if group or is_end else collections.Counter[str]()
            marks.append(
                {
                    "items": sum(map(len, group)),
                    "position": position_text(cursor.position),
                    "mix_rows": tally.mix_rows,
                    "counts": [{"name": name, "amount": amount} for name, amount in counts.items()],
                    "is_end": is_end,
                }
            )
            taken += group
            room -= sum(items.nbytes() for items in group)
        return taken, marks, can_go_on
