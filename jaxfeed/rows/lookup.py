"""Rows that need no computing: only to be copied from where they are stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.rows import columns
from jaxfeed.rows.columns import Allocate
from jaxfeed.rows.spec import Array


class Lookup(NamedTuple):
    """Some `rows` of the array that `stored` returns, as `dtype`.

    Attributes:
        source: The label of the stage that stores them.
        counts_rows: It is that stage's first field.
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
