"""Copies rows with stores that pass the cache by, while fetching the next row.

That is about half again as fast as `np.take` once a unit outgrows the cache, and widens tokens in
the same pass. It needs Numba, so a process starts to use it only when copying is what limits it.
"""

from __future__ import annotations

import sys
import time

import numpy as np

from jaxfeed.rows.spec import Array

_SMALLEST_ROW, _SMALLEST_COPY = 512, 1 << 20  # bytes
_WORTH_LOADING = 1 << 29  # bytes, within half a second


class _Demand:
    began, nbytes = 0.0, 0


def suits(source: Array, out: Array) -> bool:
    """Whether to `gather` rows of arrays like `source` into `out`."""
    widens = source.dtype == np.uint16 and out.dtype in (np.int32, np.uint32)
    if (
        out.nbytes < max(_SMALLEST_COPY, _SMALLEST_ROW * len(out))
        or not (widens or source.dtype == out.dtype)
        or not (source.flags.c_contiguous and out.flags.c_contiguous and out.flags.aligned)
        or out.dtype.hasobject
        or source.shape[1:] != out.shape[1:]
    ):
        return False
    if "jaxfeed.rows.kernels" in sys.modules:
        return True
    if (now := time.perf_counter()) > _Demand.began + 0.5:
        _Demand.began, _Demand.nbytes = now, 0
    _Demand.nbytes += out.nbytes
    return _Demand.nbytes > _WORTH_LOADING


def gather(source: Array, index: Array, out: Array, by_address: bool = False) -> Array:
    """Fills `out` with rows of `source`; or, `by_address`, with rows like them anywhere."""
    from jaxfeed.rows import kernels

    origin = (0, 1) if by_address else (source.ctypes.data, source[:1].nbytes)
    kernels.stream_rows(index, *origin, out.ctypes.data, out[:1].nbytes, source.dtype != out.dtype)
    return out
