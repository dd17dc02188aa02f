"""Memory shared with worker processes. Its file has no name, so it is freed when they all exit."""

import mmap
import os
import threading
import weakref

from jaxfeed.runtime.arena import Block
from jaxfeed.storage import mapping
from jaxfeed.storage.writing import anonymous_file

_MAP_FIXED = 0x10


def view(descriptor: int, offset: int, size: int, kind: type[Block] = Block) -> Block:
    """Maps part of a file.

    `mmap.mmap` would keep a descriptor open for each mapping, so this creates an anonymous block
    and maps the file over it.
    """
    block = kind(-1, size)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    mapping.map_at(
        block.address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset
    )
    block.offset = offset
    return block


class _OwnedBlock(Block):
    """A block that frees its pages when it is collected. Otherwise the file would keep them."""

    owner_pid = 0
    # They are stored on the class because module globals may be gone at interpreter exit.
    _getpid, _remove = staticmethod(os.getpid), getattr(mmap, "MADV_REMOVE", None)

    def __del__(self) -> None:
        if self._remove is not None and self.owner_pid == self._getpid():  # not in a forked child
            self.madvise(self._remove)


class SharedMemory:
    """Allocates blocks from one shared file, which grows by a block at a time."""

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
        block = view(self.descriptor, offset, size, _OwnedBlock)
        assert isinstance(block, _OwnedBlock)
        block.owner_pid = os.getpid()
        return block
