"""`Ragged`, a column of rows that differ in length."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxfeed.errors import SpecError
from jaxfeed.rows.spec import Array


class Ragged:
    """Variable-length rows stored end to end: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `len` counts the rows. Indexing with an integer and iterating both give views of `values`.

    Attributes:
        values: The rows, concatenated along axis 0.
        offsets: The start of each row and then the end of the last, so from 0 to `len(values)`.
    """

    __slots__ = ("offsets", "values")
    values: Array
    offsets: Array

    def __init__(self, values: npt.ArrayLike, offsets: npt.ArrayLike) -> None:
        if isinstance(
            values, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
        ) and np.ma.is_masked(values):
            raise SpecError("Ragged: values has masked entries. Pass its filled(value).")
        values, offsets = np.asarray(values), np.asarray(offsets)
        if values.ndim == 0:
            raise SpecError(f"Ragged: values is the scalar {values}. Pass the rows end to end.")
        if offsets.ndim != 1 or offsets.size == 0 or offsets.dtype.kind not in "iu":
            raise SpecError(
                f"Ragged: offsets is {offsets.dtype} of shape {offsets.shape}. Pass a vector of "
                "integers with one more entry than there are rows."
            )
        if (falls := offsets[1:] < offsets[:-1]).any():
            at = int(falls.argmax())
            raise SpecError(
                f"Ragged: offsets fall from {offsets[at]} to {offsets[at + 1]} at row {at}. "
                "To turn lengths into offsets, use np.cumsum([0, *lengths])."
            )
        if offsets[0] != 0 or offsets[-1] != len(values):
            raise SpecError(
                f"Ragged: offsets run from {offsets[0]} to {offsets[-1]}, but must run from 0 to "
                f"len(values), which is {len(values)}. Slice values, or mend the offsets."
            )
        self.values, self.offsets = values, offsets.astype(np.int64, copy=False)

    @property
    def lengths(self) -> Array:
        """The length of each row."""
        return np.subtract(self.offsets[1:], self.offsets[:-1])

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `values`."""
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        row = range(len(self))[row]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Array]:
        values = self.values
        return (values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, values {self.dtype}{list(self.values.shape)})"


def unchecked(values: Array, offsets: Array) -> Ragged:
    """Builds a `Ragged` without validating its arguments."""
    ragged = object.__new__(Ragged)
    ragged.values, ragged.offsets = values, offsets
    return ragged


def offsets_of(lengths: Any) -> Array:
    """Returns 0 followed by the cumulative sums of `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets
