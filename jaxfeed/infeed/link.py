"""The calls that cross from host memory to the devices."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any

import jax

from jaxfeed.execution.arena import Block
from jaxfeed.infeed.placement import Pieces, Placement, index_key
from jaxfeed.infeed.shardings import Shardings


class Link:
    """Starts and awaits transfers, and registers memory for DMA where the backend can.

    Attributes:
        refusal: Why memory could not be registered, once that has happened.
    """

    def __init__(self, given: Shardings) -> None:
        self._client, self._x64 = given.any_device().client, given.x64
        self.refusal: str | None = None
        # The method is undocumented, and exists on backends where it only raises: try it.
        page = Block(-1, mmap.PAGESIZE)
        if self.register(page):
            self.unregister(page)

    def register(self, block: Block) -> bool:
        try:
            self._client.dma_map(block.address, len(block))
        except (AttributeError, RuntimeError, TypeError) as error:
            self.refusal = str(error)
            return False
        return True

    def unregister(self, block: Block) -> None:
        with contextlib.suppress(RuntimeError):  # the device has failed, and has said so elsewhere
            self._client.dma_unmap(block.address)

    def start(self, placement: Placement, staged: list[Any]) -> Any:
        """Starts moving a batch. Its memory must stay as it is until `finish` has returned."""
        moved, whole = list(staged), []
        with jax.enable_x64(self._x64):  # the setting is per thread
            for number, (leaf, value) in enumerate(zip(placement.leaves, staged, strict=True)):
                if leaf.sharding is not None and isinstance(value, Pieces):
                    moved[number] = _from_pieces(value, leaf.sharding, leaf.device_dtype)
                elif leaf.sharding is not None:
                    whole.append(number)
            targets = [placement.leaves[number].sharding for number in whole]
            arrays = jax.device_put([staged[number] for number in whole], targets)
        for number, array in zip(whole, arrays, strict=True):
            moved[number] = array
        return moved

    def finish(self, started: Any) -> list[Any]:
        """Waits until the devices have read a batch, and returns its leaves."""
        for leaf in started:
            if isinstance(leaf, jax.Array):
                leaf.block_until_ready()
        return list(started)


def _from_pieces(pieces: Pieces, sharding: jax.sharding.Sharding, dtype: Any) -> jax.Array:
    return jax.make_array_from_callback(
        pieces.shape,
        sharding,
        lambda index: pieces.by_index[index_key(index, pieces.shape)],
        dtype,
    )
