"""`concatenate`: all rows of each part in turn."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.ops.join import RowJoin
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.recipes import refusals, taken
from jaxfeed.plan.recipes.outline import Dropped
from jaxfeed.plan.recipes.refusals import Reading
from jaxfeed.plan.streams.cursor import Cursor, Position, Traversal
from jaxfeed.plan.streams.in_turn import SequenceCursor, SequencePosition, sequence_inputs
from jaxfeed.plan.streams.windows import open_cursor
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Array


class Concatenate(RowJoin):
    """The parts, end to end."""

    name = "concatenate"

    @classmethod
    def of(cls, parts: tuple[Node, ...]) -> Concatenate:
        """Flattens nested concatenations. One of Datasets stays whole among Streams."""
        random_access = all(part.random_access for part in parts)
        nested = (
            part.parts if isinstance(part, cls) and part.random_access == random_access else (part,)
            for part in parts
        )
        return cls(tuple(itertools.chain.from_iterable(nested)))

    @lazy
    def _bounds(self) -> list[int]:
        return [0, *itertools.accumulate(part.length for part in self.parts)]

    @lazy
    def _starts(self) -> Array:
        return np.array([start for start in self._bounds[:-1] if start < INDEX_LIMIT], np.int64)

    def locate(self, index: Array) -> tuple[Array, Array]:
        part_of = np.searchsorted(self._starts, index, side="right") - 1
        return part_of, index - self._starts[part_of]

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [rows_read - start if rows_read > start else 0 for start in self._bounds[:-1]]

    def position_of(self, stored: Any) -> SequencePosition:
        return SequencePosition(*stored)

    with_inputs = sequence_inputs

    def position_after(self, rows: int, inner: Callable[[int, int], Position]) -> Position:
        part, last = (int(each[0]) for each in self.locate(np.array([rows - 1])))
        before = taken.in_dataset(self, rows - last - 1)
        return SequencePosition(part, inner(part, last + 1), dict(before) or None)

    def check_change(self, new: Concatenate, position: Any, reading: Reading) -> None:
        number, within = position[:2] if position else (0, None)
        may_reach_on = self.parts[number].length != ENDLESS and reading.holder  # by an open window
        for other, (was, part) in enumerate(zip(self.parts, new.parts, strict=True)):
            if other < number:
                refusals.check(was, part, None, reading.afresh(is_past=True))
            elif (
                other > number
                and may_reach_on
                and any(isinstance(s, Dropped) for s in stages_of(was))
            ):
                refusals.check(was, part, None, reading)
        refusals.check(self.parts[number], new.parts[number], within, reading)

    def passes(self, position: Any, inner: float, whole: float) -> float:
        before = position.number * whole if position and position.number else 0
        return float(before + inner) / len(self.parts)

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        def open_part(number: int, inner: Any) -> Cursor:
            return open_cursor(self.parts[number], traversal, inner)

        return SequenceCursor(self, len(self.parts), open_part, traversal, position)
