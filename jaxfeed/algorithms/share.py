"""Describes a share: the rows of each global batch that one host holds."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Self

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.rows.spec import Array, Shape


@dataclasses.dataclass(frozen=True)
class Share:
    """The rows that a host holds of a batch of any size, which is cut into equal parts.

    Attributes:
        parts: The number of parts, each of which is a run of consecutive rows.
        mine: The parts that this host holds, in increasing order. There is at least one, so the
            size of a share determines the size of its batch.
    """

    parts: int = 1
    mine: tuple[int, ...] = (0,)

    @classmethod
    def of(cls, parts: int, mine: Iterable[int]) -> Self:
        """Returns the share in its fewest parts, so that equal shares compare equal."""
        chosen = set(mine)
        edges = chosen.symmetric_difference(number + 1 for number in chosen)
        common = math.gcd(parts, *edges)
        return cls(parts // common, tuple(sorted({number // common for number in chosen})))

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.mine))} of {self.parts}"

    def _part_size(self, rows: int) -> int:
        if rows % self.parts:
            raise SpecError(
                f"A batch's {rows} rows do not divide into the {self.parts} parts that the hosts "
                f"hold. Make the batch size a multiple of {self.parts}, and use "
                'remainder="drop" or "pad" for a short last batch, from the run\'s start.'
            )
        return rows // self.parts

    def rows(self, batch_size: int) -> Array:
        """Returns the indices of the share's rows in a batch."""
        part_size = self._part_size(batch_size)
        indices: Array = (np.array(self.mine)[:, None] * part_size + np.arange(part_size)).ravel()
        return indices

    def place(self, row: int, batch_size: int) -> int:
        """Converts the index of a row in the batch to its index in the share."""
        part_size = self._part_size(batch_size)
        return part_size and self.mine.index(row // part_size) * part_size + row % part_size

    def local_shape(self, shape: Shape, axis: int) -> Shape:
        """Returns the shape of the share of a leaf whose rows lie along `axis`."""
        if self.parts == 1 or (rows := shape[axis]) is None:
            return shape
        return *shape[:axis], self._part_size(rows) * len(self.mine), *shape[axis + 1 :]

    def global_shape(self, shape: Shape, axis: int, name: str) -> Shape:
        """Returns the shape of the whole leaf, given that of its share."""
        if self.parts == 1 or len(shape) <= axis or (rows := shape[axis]) is None:
            return shape
        if rows % len(self.mine):
            raise SpecError(
                f"{name}: this host's {rows} rows do not divide into the {len(self.mine)} parts "
                f"that its devices hold. Supply a multiple of {len(self.mine)}."
            )
        return *shape[:axis], rows // len(self.mine) * self.parts, *shape[axis + 1 :]


WHOLE = Share()
