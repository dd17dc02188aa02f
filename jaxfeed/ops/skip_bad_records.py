"""A reader's `on_error="skip"`: the rows of its files, without those that a check found bad."""

import dataclasses

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.rows.spec import Array
from jaxfeed.storage.records import Locality


@dataclasses.dataclass(frozen=True, eq=False)
class SkipBadRecords(IndexMap):
    """Leaves out the rows whose numbers are in `bad`, which is sorted."""

    name = "skip bad records"

    bad: Array

    @lazy
    def _good_before(self) -> Array:
        return self.bad - np.arange(len(self.bad))

    def length(self) -> int:
        return self.input_length - len(self.bad)

    def upstream(self, indices: Array, epochs: Array) -> Array:
        return indices + np.searchsorted(self._good_before, indices, side="right")

    def locality(self, requested: Locality) -> Locality:
        return requested

    def left_out(self) -> dict[str, int]:
        return {"bad_records": len(self.bad)}

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=self.bad.tolist())
