"""Gathers large rows with non-temporal stores, which bypass the CPU cache.

Once a unit outgrows the cache, this is about 1.5 times as fast as `np.take`, and it widens uint16
tokens in the same pass. It needs Numba, which is slow to load, so a process switches to it only
when it copies over 1 GB a second.
"""

import sys
import time

import numpy as np

from jaxfeed.rows.spec import Array

_MIN_ROW_BYTES, _MIN_COPY_BYTES = 512, 1 << 20
_BYTES_TO_LOAD_NUMBA = 1 << 29  # copied within half a second


class _RecentCopies:
    """Counts the bytes that this process has copied in the current half second."""

    began, nbytes = 0.0, 0


def has_kernels() -> bool:
    """Whether Numba has been loaded, so that a compiled copy costs nothing to start."""
    return hasattr(sys.modules.get("jaxfeed.rows.kernels"), "best_fit")


def suits(source: Array, out: Array) -> bool:
    """Returns whether to use `gather` for this copy, and counts it towards loading Numba."""
    widens = source.dtype == np.uint16 and out.dtype in (np.int32, np.uint32)
    if (
        out.nbytes < max(_MIN_COPY_BYTES, _MIN_ROW_BYTES * len(out))
        or not (widens or source.dtype == out.dtype)
        or not (source.flags.c_contiguous and out.flags.c_contiguous and out.flags.aligned)
        or out.dtype.hasobject
        or source.shape[1:] != out.shape[1:]
    ):
        return False
    if has_kernels():
        return True
    if (now := time.perf_counter()) > _RecentCopies.began + 0.5:
        _RecentCopies.began, _RecentCopies.nbytes = now, 0
    _RecentCopies.nbytes += out.nbytes
    return _RecentCopies.nbytes > _BYTES_TO_LOAD_NUMBA


def gather(source: Array, index: Array, out: Array, by_address: bool = False) -> Array:
    """Copies the rows of `source` at `index` into `out`.

    With `by_address`, `index` holds the memory addresses of rows, and `source` gives their dtype.
    """
    from jaxfeed.rows import kernels

    origin = (0, 1) if by_address else (source.ctypes.data, source[:1].nbytes)
    kernels.stream_rows(index, *origin, out.ctypes.data, out[:1].nbytes, source.dtype != out.dtype)
    return out
