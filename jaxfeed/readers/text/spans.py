"""Turns the spans that `text_kernels` finds into columns. Import this module at first use."""

import numpy as np
import pyarrow as pa

from jaxfeed.readers.text import text_kernels as kernels
from jaxfeed.rows.spec import Array


def strings(text: Array, offsets: Array) -> Array:
    """Decodes UTF-8 strings that lie end to end. Raises `UnicodeDecodeError` if one is not."""
    return np.fromiter(_as_arrow(text, offsets).to_pylist(), object, len(offsets) - 1)


def cells(data: Array, spans: Array) -> Array:
    """Returns the text of CSV cells."""
    return strings(*_copied(data, spans))


def numbers(
    data: Array, spans: Array, dtype: np.dtype[np.generic], decimal: str
) -> tuple[Array, Array]:
    """Returns int64 or float64 values, and the rows that are no plain number and were left 0."""
    values, marks = np.empty(len(spans), np.int64), np.empty(len(spans), np.uint8)
    is_integer = dtype.kind in "iu"
    left = kernels.read_numbers(data, spans, 0 if is_integer else ord(decimal), values, marks)
    found = values if is_integer else values.view(np.float64)
    if not left:
        return found, values[:0]
    if len(long := np.flatnonzero(marks == kernels.LONG)):
        text, offsets = _copied(data, spans[long] * (1, 1, 0))
        if decimal != ".":
            text[text == ord(decimal)] = ord(".")
        found[long] = _as_arrow(text, offsets).cast(pa.float64()).to_numpy()
    return found, np.flatnonzero(marks == kernels.OTHER)


def _copied(data: Array, spans: Array) -> tuple[Array, Array]:
    text = np.empty(int((spans[:, 1] - spans[:, 0]).sum()), np.uint8)
    kernels.copy_cells(data, spans, text, offsets := np.empty(len(spans) + 1, np.int64))
    return text, offsets


def _as_arrow(text: Array, offsets: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers, 0)
