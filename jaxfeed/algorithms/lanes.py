"""Shares rows and shards among the lanes of a plan.

These rules decide the order of users' data: never change them.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array

_ROUND_KEY = randomness.key("lanes")


class ShardShare(NamedTuple):
    """A lane's shards in one epoch. Of each, it takes every `sharers`-th row, from row `turn` on.

    Attributes:
        places: The shards' places in that epoch's order of all shards.
    """

    places: range
    turn: int = 0
    sharers: int = 1


class Lane(NamedTuple):
    """Lane `number` of `lanes`. Its share moves on to another lane in each epoch."""

    number: int
    lanes: int

    def distinct(self, value: Any) -> Any:
        """Turns a seed or an index of this lane into one that no other lane has."""
        return value * self.lanes + self.number

    def shards(self, count: int, epoch: int) -> ShardShare:
        """Gives whole shards if there are enough. Otherwise a few lanes share each one."""
        share = (self.number + epoch) % self.lanes
        if count >= self.lanes:
            return ShardShare(range(share, count, self.lanes))
        turn, place = divmod(share, count)
        return ShardShare(range(place, place + 1), turn, len(range(place, self.lanes, count)))

    def rows(self, rounds: Array, epoch: int) -> Array:
        """Returns this lane's rows of a Dataset, which is dealt out in rounds of a row for each.

        Each round starts with another lane, so a Dataset that repeats gives no lane the same rows.
        """
        shift = (randomness.fold(_ROUND_KEY, rounds) % np.uint64(self.lanes)).astype(np.int64)
        turns = (shift + (self.number + epoch) % self.lanes) % self.lanes
        rows: Array = rounds * self.lanes + turns
        return rows

    def length(self, rows: Any, epoch: int) -> Any:
        """Returns how many of a Dataset's rows this lane gets."""
        if rows == ENDLESS:
            return rows
        rounds = rows // self.lanes
        return rounds + int(self.rows(np.array([rounds]), epoch)[0] < rows)
