"""Which rows of a global batch one host needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.rows.spec import Array, Shape


@dataclasses.dataclass(frozen=True)
class Share:
    """Some of the `parts` equal runs that a batch's rows are cut into, whatever their number.

    Attributes:
        mine: The numbers of those runs, rising. There is at least one, so the size of a share
            tells the size of its batch.
    """

    parts: int = 1
    mine: tuple[int, ...] = (0,)

    @classmethod
    def of(cls, parts: int, mine: Iterable[int]) -> Share:
        """Returns the share in its fewest parts, so that equal shares compare equal."""
        chosen = set(mine)
        edges = chosen.symmetric_difference(number + 1 for number in chosen)
        common = math.gcd(parts, *edges)
        return cls(parts // common, tuple(sorted({number // common for number in chosen})))

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.mine))} of {self.parts}"

    def run_length(self, rows: int) -> int:
        if rows % self.parts:
            raise SpecError(
                f"A batch's {rows} rows do not divide into the {self.parts} parts that the hosts "
                'hold. Use remainder="drop" or "pad" for a short last batch.'
            )
        return rows // self.parts

    def rows(self, height: int) -> Array:
        """Returns the rows of a batch of `height` rows that are in the share."""
        run = self.run_length(height)
        found: Array = (np.array(self.mine)[:, None] * run + np.arange(run)).ravel()
        return found

    def place(self, row: int, height: int) -> int:
        """Returns where a row of the batch lies among those of the share."""
        run = self.run_length(height)
        return run and self.mine.index(row // run) * run + row % run

    def narrowed(self, shape: Shape, axis: int) -> Shape:
        """Returns the shape of the share of a leaf whose rows lie along `axis`."""
        if self.parts == 1 or (rows := shape[axis]) is None:
            return shape
        return *shape[:axis], self.run_length(rows) * len(self.mine), *shape[axis + 1 :]

    def widened(self, shape: Shape, axis: int, name: str) -> Shape:
        """Returns the shape of the whole leaf, given that of its share."""
        if self.parts == 1 or len(shape) <= axis or (rows := shape[axis]) is None:
            return shape
        if rows % len(self.mine):
            raise SpecError(
                f"{name}: this host's {rows} rows do not divide into the {len(self.mine)} parts "
                f"that its devices hold. HostRows a multiple of {len(self.mine)}."
            )
        return *shape[:axis], rows // len(self.mine) * self.parts, *shape[axis + 1 :]


WHOLE = Share()
