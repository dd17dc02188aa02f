"""`sample`: rows drawn with replacement, in proportion to their weights."""

from __future__ import annotations

import dataclasses
import reprlib
from typing import Any

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.rows.indices import ENDLESS, first
from jaxfeed.rows.spec import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Sample(IndexMap):
    """Each draw is a keyed hash of its position and epoch, looked up in the cumulative weights.

    Attributes:
        bounds: The share of all weight that lies in each row and those before it. The last is 1.
    """

    name = "sample"

    bounds: Array
    seed: int

    @classmethod
    def of(cls, input_length: int, weights: Any, seed: int) -> Sample:
        if input_length == ENDLESS:
            raise SpecError(
                "sample needs a finite Dataset, but this one is endless. Sample first and then "
                "repeat: each epoch gets new draws."
            )
        try:
            given = np.asarray(weights)
        except ValueError:  # the entries have several shapes
            given = np.fromiter(weights, object)
        if given.ndim != 1 or not np.can_cast(given.dtype, np.float64, "same_kind"):
            raise SpecError(
                f"sample's weights are {given.dtype} of shape {given.shape}: "
                f"{reprlib.repr(weights)}. Pass a vector with a number for each row."
            )
        if len(given) != input_length:
            raise SpecError(
                f"sample has {len(given)} weights, but the Dataset has {input_length} rows. Give "
                "one for each row; from a weight for each class, pass weights[labels]."
            )
        bounds = given.astype(np.float64)
        if np.ma.is_masked(weights):
            raise SpecError("sample: some weights are masked. Pass weights.filled(0).")
        if (row := first(~np.isfinite(bounds) | (bounds < 0))) is not None:
            raise SpecError(
                f"sample: the weight of row {row} is {given[row]}. Give each row a finite weight "
                "that is not negative; 0 leaves a row out."
            )
        if input_length:
            if not bounds.any():
                raise SpecError("sample: all the weights are 0. Give some row a positive weight.")
            np.cumsum(bounds / bounds.max(), out=bounds)  # scaled, so that the sum cannot overflow
            bounds /= bounds[-1]
        return cls(input_length, bounds, seed)

    @lazy
    def _key(self) -> Array:
        return randomness.key("sample", self.seed)

    def length(self) -> int:
        return self.input_length

    def upstream(self, indices: Array, epochs: Array) -> Array:
        bits = randomness.fold(randomness.fold_epochs(self._key, epochs), indices)
        return self.bounds.searchsorted((bits >> np.uint64(11)) * 2.0**-53, side="right")
