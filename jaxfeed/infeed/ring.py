"""Staging memory that a device can read by DMA."""

from __future__ import annotations

import mmap
import threading

import numpy as np

from jaxfeed.execution.arena import Arena, Block
from jaxfeed.infeed.link import Link


class Ring(Arena):
    """An arena of registered blocks, which rows are gathered into and devices read from.

    A transfer holds its views until it has finished, so a block comes round again only then.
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
            # A fork elsewhere in the program must not part the pages that we write from those that
            # the device reads.
            block.madvise(mmap.MADV_DONTFORK)
        # Registering would fault the pages in too, but one block at a time, and holding the GIL.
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
