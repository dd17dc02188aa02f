"""`select`: the rows at some indices, or where a mask is true."""

from __future__ import annotations

import dataclasses
import reprlib
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.rows.indices import INDEX_LIMIT, first
from jaxfeed.rows.spec import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Select(IndexMap):
    """Output row `i` is input row `rows[i]`."""

    name = "select"

    rows: Array

    @classmethod
    def of(cls, input_length: int, which: Any) -> Select:
        which = np.asarray(which)
        if which.ndim != 1 or (which.size and which.dtype.kind not in "biu"):
            raise SpecError(
                f"select was given {which.dtype} of shape {which.shape}: {reprlib.repr(which)}. "
                "Pass a vector of integers or a boolean mask; cast whole floats with astype(int)."
            )
        if which.dtype == bool:
            if len(which) != input_length:
                raise SpecError(
                    f"select's mask has {len(which)} entries, but the Dataset has {input_length} "
                    "rows. Give one for each row, or pass indices: np.flatnonzero(mask)."
                )
            which = np.flatnonzero(which)
        limit = min(input_length, INDEX_LIMIT)
        if (place := first((which < 0) | (which >= limit))) is not None:
            raise SpecError(
                f"select: the index {which[place]}, at position {place}, is out of range for "
                f"{input_length} rows. Count from 0, and stay below {limit}."
            )
        return cls(input_length, which.astype(np.int64))  # a copy, so the plan cannot change

    def length(self) -> int:
        return len(self.rows)

    def upstream(self, indices: Array, epochs: Array) -> Array:
        return self.rows.take(indices)
