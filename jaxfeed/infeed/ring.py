"""Staging memory that a device can read by DMA."""

import mmap
import threading

import numpy as np

from jaxfeed.infeed.link import Link
from jaxfeed.runtime.arena import Arena, Block


class Ring(Arena):
    """An arena whose blocks are registered for DMA. Rows are gathered into it and sent from it.

    A transfer holds views of its blocks until it finishes, so they cannot be reused before then.
    """

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._registry_lock = threading.Lock()
        self._registered: dict[int, Block] = {}  # keeps a block mapped while it is registered

    def _create(self, size: int) -> Block:
        block = super()._create(size)
        if self._link.refusal is not None:
            return block
        if self.create is None and hasattr(mmap, "MADV_DONTFORK"):
            # After a fork, copy-on-write would move our writes to new pages, while the device
            # kept reading the old ones.
            block.madvise(mmap.MADV_DONTFORK)
        # Touch every page now. Registering would do it too, but under the lock and the GIL.
        np.frombuffer(block, np.uint8)[:: mmap.PAGESIZE] = 0
        with self._registry_lock:
            if not self._closed and self._link.register(block):
                self._registered[id(block)] = block
        return block

    def _discard(self, block: Block) -> None:
        with self._registry_lock:
            if self._registered.pop(id(block), None) is not None:
                self._link.unregister(block)

    def close(self) -> None:
        """Unregisters every block. No transfer may be in flight."""
        super().close()
        with self._registry_lock:
            while self._registered:
                self._link.unregister(self._registered.popitem()[1])
