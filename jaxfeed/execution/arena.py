"""Reusable memory for batches, so that a steady run neither maps pages nor faults them in."""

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
_IDLE_ALLOCATIONS = 256  # a block that so many allocations have passed over is given up


class Block(mmap.mmap):
    """Page-aligned anonymous memory, unmapped when its last reference dies."""

    arena: weakref.ref[Arena]
    offset: int  # in the file of shared memory, if it lies in one

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self))


class Arena:
    """Hands out arrays whose memory comes back when the last view of them dies.

    Whoever needs the bytes to stay as they are (the user, a transfer in flight, or a CPU device
    that aliases them) does so by holding a view. Allocation never waits, so it cannot deadlock;
    the arena stays small because the work in flight is bounded.

    Attributes:
        create: If set, makes the blocks, in memory that worker processes share.
    """

    def __init__(self) -> None:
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
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST_BLOCK or dtype.hasobject or self._closed:
            return np.empty(shape, dtype)
        step = 1 << (size.bit_length() - 3)  # four sizes per doubling, so that blocks recur
        size = -(-size // step) * step
        block = self._reuse(size)
        if block is None:
            block = self._create(size)
            block.arena = weakref.ref(self)
        lease = np.ndarray(size, np.uint8, block)
        with self._lock:
            if not self._closed:
                watch = weakref.ref(lease, self._returned.append)
                self._leases[id(watch)] = watch, block
        return lease[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def owns(self, array: Array) -> bool:
        block = getattr(array.base, "base", None)  # NumPy points every view at the lease
        return isinstance(block, Block) and block.arena() is self

    def place_of(self, array: Array) -> tuple[int, int]:
        """Returns the offset and the size of the shared block that an array was given."""
        block: Any = getattr(array.base, "base", None)
        return block.offset, len(block)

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
            for place in reversed(range(len(self._idle))):  # the latest is likeliest in cache
                if size <= len(self._idle[place][1]) < 2 * size:
                    return self._idle.pop(place)[1]
            return None

    def _create(self, size: int) -> Block:
        if self.create is not None:
            return self.create(size)
        block = Block(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and optional
            block.madvise(mmap.MADV_HUGEPAGE)
        return block

    def _discard(self, block: Block) -> None:
        """Called before an idle block is let go."""


@functools.cache
def warm_malloc() -> None:
    """Keeps glibc from returning to the kernel the arrays that users' functions allocate.

    They are freed a unit at a time, which by default shrinks the heap, and faulting the pages back
    in can cost more than the function does. glibc raises its thresholds to the largest mapped
    chunk that it has freed, up to 32 MiB; this frees one without touching its pages.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(31 << 20))))
