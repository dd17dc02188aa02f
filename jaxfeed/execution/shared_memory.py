"""Memory that worker processes can map. It has no name, so nothing outlives its users."""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
import weakref
from typing import IO

from jaxfeed.execution.arena import Block
from jaxfeed.storage import mapping

_MAP_FIXED = 0x10


def anonymous_file() -> IO[bytes]:
    """On Linux, its size is not limited by that of `/dev/shm`."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("jaxfeed"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def view(descriptor: int, offset: int, size: int, kind: type[Block] = Block) -> Block:
    """Maps part of a file over anonymous pages, since `mmap` would hold a descriptor for each."""
    block = kind(-1, size)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    mapping.map_at(
        block.address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset
    )
    block.offset = offset
    return block


class _Owned(Block):
    """Gives its pages back when it dies, since the file lives as long as any of its blocks."""

    owner = 0
    _getpid, _remove = staticmethod(os.getpid), getattr(mmap, "MADV_REMOVE", None)  # outlive exit

    def __del__(self) -> None:
        if self._remove is not None and self.owner == self._getpid():  # not in a fork of ours
            self.madvise(self._remove)


class SharedMemory:
    """One file, which grows by a block at a time."""

    def __init__(self) -> None:
        self._file = anonymous_file()
        self.descriptor = self._file.fileno()
        self._lock = threading.Lock()
        self._size = 0
        weakref.finalize(self, self._file.close).atexit = False

    def block(self, size: int) -> Block:
        with self._lock:
            offset = self._size
            self._size += -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
            self._file.truncate(self._size)
        block = view(self.descriptor, offset, size, _Owned)
        assert isinstance(block, _Owned)
        block.owner = os.getpid()
        return block
