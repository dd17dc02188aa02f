"""Gathers rows from many tables of many columns in one compiled call.

With NumPy, each column of each table costs a call, and each call hands the GIL to another thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfeed.rows import streaming
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.spec import Array

_FEWEST_ENTRIES = 1 << 14  # a smaller gather is not worth loading Numba for


class DenseColumns:
    """Where a table's columns lie in memory, if all are contiguous arrays of numbers.

    Attributes:
        forms: Each column's dtype and row shape, or nothing if some column is of another kind.
    """

    def __init__(self, found: Sequence[Any]) -> None:
        is_dense = all(
            type(c) is np.ndarray
            and c.flags.c_contiguous
            and c.dtype.isnative
            and c.dtype.kind not in "OUST"
            for c in found
        )
        self.forms = [(column.dtype, column.shape[1:]) for column in found] if is_dense else []
        self.addresses = [column.ctypes.data for column in found] if is_dense else []

    @staticmethod
    def gather(
        parts: Sequence[DenseColumns], which: Array, rows: Array, allocate: Allocate
    ) -> list[Column] | None:
        """Returns row `rows[i]` of `parts[which[i]]` for each `i`, or `None` if it cannot."""
        forms = parts[0].forms
        is_worth_it = len(rows) * len(forms) >= _FEWEST_ENTRIES or streaming.has_kernels()
        if not (forms and is_worth_it) or any(part.forms != forms for part in parts):
            return None
        from jaxfeed.rows import kernels

        out = [allocate((len(rows), *shape), dtype) for dtype, shape in forms]
        targets = np.array([(array.ctypes.data, array.nbytes // len(rows)) for array in out])
        kernels.gather_columns(np.array([part.addresses for part in parts]), which, rows, targets)
        return list(out)
