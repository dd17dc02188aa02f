"""Describes rows of a stored array, so that a batch can copy them without running the plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.rows import columns
from jaxfeed.rows.columns import Allocate
from jaxfeed.rows.spec import Array


class Lookup(NamedTuple):
    """The `rows` of one field, in the array that `stored` returns, to be copied as `dtype`.

    Attributes:
        source: The label of the node that stores them, for statistics.
        counts_rows: True for that node's first field only, so that each row is counted once.
    """

    source: str
    stored: Callable[[], Array]
    rows: Array
    dtype: np.dtype[Any]
    counts_rows: bool = True

    def copy(self, rows: Array, allocate: Allocate) -> Array:
        stored = self.stored()
        out = allocate((len(rows), *stored.shape[1:]), self.dtype)
        return columns.gather(stored, rows, out)
