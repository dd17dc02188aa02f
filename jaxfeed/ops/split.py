"""The ranges of rows that a TFDS split string names."""

import dataclasses

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.rows import ragged
from jaxfeed.rows.indices import locate
from jaxfeed.rows.spec import Array
from jaxfeed.storage.records import Locality


@dataclasses.dataclass(frozen=True, eq=False)
class Split(IndexMap):
    """Joins ranges of rows. `ranges` has a start and a stop for each."""

    name = "split"

    ranges: Array

    @lazy
    def _starts(self) -> Array:
        return ragged.offsets_of(self.ranges[:, 1] - self.ranges[:, 0])

    def length(self) -> int:
        return int(self._starts[-1])

    def upstream(self, indices: Array, epochs: Array) -> Array:
        which, offsets = locate(self._starts, indices)
        rows: Array = self.ranges[which, 0] + offsets
        return rows

    def locality(self, requested: Locality) -> Locality:
        return requested


def places_in(ranges: Array, rows: Array) -> Array:
    """Returns, in order, where some sorted input rows come in the output of `Split`."""
    starts, within = ragged.offsets_of(ranges[:, 1] - ranges[:, 0]), rows.searchsorted(ranges)
    return np.concatenate(
        [rows[low:high] + (starts[n] - ranges[n, 0]) for n, (low, high) in enumerate(within)]
    )
