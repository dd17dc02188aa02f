"""Reuses the memory of batches, so that a steady run maps no new pages and has no page faults."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import math
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.rows.spec import Array

SMALLEST_BLOCK = 1 << 16
_IDLE_ALLOCATIONS = 256  # an idle block is freed after this many further allocations


class Block(mmap.mmap):
    """Page-aligned anonymous memory, unmapped when its last reference dies."""

    arena: weakref.ref[Arena]
    offset: int  # its position in the shared memory file, if it is part of one

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self))


class Arena:
    """Allocates arrays, and reuses their memory once the last view of them is gone.

    Each array is a view of a "lease", a byte array over one block. Anyone who needs the bytes to
    stay unchanged holds a view: the user, a transfer in flight, or a CPU device that aliases them.
    Allocation never waits, so it cannot deadlock. The arena stays small because the work in flight
    is bounded.

    Args:
        smallest: Arrays of fewer bytes come from malloc.

    Attributes:
        create: If set, the function that allocates new blocks, in memory shared with workers.
    """

    def __init__(self, smallest: int = SMALLEST_BLOCK) -> None:
        self._smallest = smallest
        self._lock = threading.Lock()
        self._leases: dict[int, tuple[weakref.ref[Array], Block]] = {}
        # A lease can die on any thread at any moment. Its callback is this deque's `append`, which
        # takes no lock and runs no Python code in which Ctrl-C could be lost.
        self._returned: collections.deque[weakref.ref[Array]] = collections.deque()
        self._idle: list[tuple[int, Block]] = []
        self._allocations = 0
        self._closed = False
        self.create: Callable[[int], Block] | None = None

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < self._smallest or dtype.hasobject or self._closed:
            return np.empty(shape, dtype)
        step = 1 << (nbytes.bit_length() - 3)  # four sizes per doubling, so that blocks get reused
        size = -(-nbytes // step) * step
        block = self._reuse(size)
        if block is None:
            block = self._create(size)
            block.arena = weakref.ref(self)
        lease = np.ndarray(size, np.uint8, block)
        with self._lock:
            if not self._closed:
                reference = weakref.ref(lease, self._returned.append)
                self._leases[id(reference)] = reference, block
        return lease[:nbytes].view(dtype).reshape(shape)

    def owns(self, array: Array) -> bool:
        block = getattr(array.base, "base", None)  # NumPy points every view at the lease
        return isinstance(block, Block) and block.arena() is self

    def place_of(self, array: Array) -> tuple[int, int, int]:
        """Returns the offset and the size of `array`'s shared block, and its own offset in that."""
        block: Any = getattr(array.base, "base", None)
        return block.offset, len(block), array.ctypes.data - block.address

    def close(self) -> None:
        """Frees the idle blocks. Those in use are freed with their last view."""
        self._closed, self.create = True, None
        with self._lock:
            self._leases.clear()
            self._returned.clear()
            self._idle.clear()

    def _reuse(self, size: int) -> Block | None:
        with self._lock:
            self._allocations += 1
            while self._returned:
                _, block = self._leases.pop(id(self._returned.popleft()))
                self._idle.append((self._allocations, block))
            while self._idle and self._idle[0][0] < self._allocations - _IDLE_ALLOCATIONS:
                self._discard(self._idle.pop(0)[1])
            for index in reversed(range(len(self._idle))):  # the newest is likeliest to be cached
                if size <= len(self._idle[index][1]) < 2 * size:
                    return self._idle.pop(index)[1]
            return None

    def _create(self, size: int) -> Block:
        if self.create is not None:
            return self.create(size)
        block = Block(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and optional
            block.madvise(mmap.MADV_HUGEPAGE)
        return block

    def _discard(self, block: Block) -> None:
        """Lets a subclass clean up just before an idle block is freed."""


@functools.cache
def warm_malloc() -> None:
    """Stops glibc from returning the memory of users' arrays to the kernel.

    Those arrays are freed a unit at a time, which by default shrinks the heap. Faulting the pages
    back in can cost more than the user's function does. glibc raises its trim threshold after it
    frees a large mapped allocation (up to 32 MiB), so this frees one without touching its pages.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(31 << 20))))
