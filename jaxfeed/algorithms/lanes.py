"""Shares rows and shards among the lanes of a plan.

These rules decide the order of users' data: never change them.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array

_ROUND_KEY = randomness.key("lanes")
_LONGEST_PERIOD = 1 << 30
_MOST_EXCESS = 100  # whole shards serve if at most one part in so many lies beyond equal stretches
_SLIVERS = 400  # no shard is unpacked for less than one part in so many of a stretch


class RowShare(NamedTuple):
    """The rows of a shard that one lane takes: row `r`, if `r * stride % period` is in `turns`."""

    turns: range = range(1)
    period: int = 1
    stride: int = 1

    @classmethod
    def of(cls, start: int, stop: int, period: int) -> "RowShare":
        """Returns a share in the proportion of `start` to `stop`, spread through the shard."""
        if period > _LONGEST_PERIOD:
            start, stop = (at * _LONGEST_PERIOD // period for at in (start, stop))
            period = _LONGEST_PERIOD
        # Steps of the golden ratio spread any range of turns most evenly.
        strides = itertools.count(max(period * 618_033_989 // 10**9, 1))
        return cls(range(start, stop), period, next(n for n in strides if math.gcd(n, period) == 1))

    @property
    def fraction(self) -> float:
        return len(self.turns) / self.period

    @property
    def is_first(self) -> bool:
        """Whether this lane has row 0. It then also counts what belongs to no row."""
        return 0 in self.turns

    def rows(self, first: int, count: int) -> Array:
        """Returns this lane's places among `count` rows, of which the first is row `first`."""
        turns = np.arange(first, first + count) % self.period * self.stride % self.period
        return np.flatnonzero((self.turns.start <= turns) & (turns < self.turns.stop))


class ShardShare(NamedTuple):
    """A lane's shards in one epoch.

    Attributes:
        places: The shards' places in that epoch's order of all shards.
        partial: By place, its rows of the shards that it shares with other lanes.
    """

    places: range
    partial: Mapping[int, RowShare] = {}


def stretch_starts(edges: Array, lanes: int) -> list[int]:
    """Cuts shards that lie end to end between `edges` into equal stretches.

    Returns where each stretch starts and where the last ends, times `lanes`. A cut shard is
    unpacked twice, so a cut moves to the nearest edge where that makes little difference.
    """
    total = int(edges[-1])
    exact = [share * total for share in range(lanes + 1)]

    def nearest_edge(at: int) -> int:
        after = int(edges.searchsorted(-(-at // lanes)))
        near = (int(edge) * lanes for edge in edges[max(after - 1, 0) : after + 1])
        return min(near, key=lambda edge: abs(edge - at))

    whole = list(map(nearest_edge, exact))
    excess = [stop - start - total for start, stop in itertools.pairwise(whole)]
    is_even = sum(max(each, 0) for each in excess) * _MOST_EXCESS <= total * lanes
    if is_even and 4 * max(map(abs, excess)) <= total:
        return whole
    pairs = zip(whole, exact, strict=True)
    return [edge if abs(edge - at) * _SLIVERS <= total else at for edge, at in pairs]


class Lane(NamedTuple):
    """Lane `number` of `lanes`. Its share moves on to another lane in each epoch."""

    number: int
    lanes: int

    def distinct(self, value: Any) -> Any:
        """Turns a seed or an index of this lane into one that no other lane has."""
        return value * self.lanes + self.number

    def stretch(self, edges: Array, starts: Sequence[int], epoch: int) -> ShardShare:
        """Gives a stretch of the shards between `edges`. `starts` comes from `stretch_starts`."""
        share, total = (self.number + epoch) % self.lanes, int(edges[-1])
        start, stop = starts[share : share + 2]
        first = int(edges.searchsorted(start // self.lanes, "right")) - 1
        places, partial = range(first, int(edges.searchsorted(-(-stop // self.lanes)))), {}
        for place in {places[0], places[-1]}:
            low, high = (int(edge) * self.lanes for edge in edges[place : place + 2])
            unit = math.gcd(total, low, high)  # so that equal sharers take their rows by turns
            own = (max(start, low) - low) // unit, (min(stop, high) - low) // unit
            if own[1] - own[0] < (high - low) // unit:
                partial[place] = RowShare.of(*own, (high - low) // unit)
        return ShardShare(places, partial)

    def whole_shards(self, count: int, epoch: int) -> ShardShare:
        """Gives every `lanes`-th shard, whatever its size. A few lanes share each, if need be."""
        share = (self.number + epoch) % self.lanes
        if count >= self.lanes:
            return ShardShare(range(share, count, self.lanes))
        turn, place = divmod(share, count)
        sharers = len(range(place, self.lanes, count))
        return ShardShare(
            range(place, place + 1), {place: RowShare(range(turn, turn + 1), sharers)}
        )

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
