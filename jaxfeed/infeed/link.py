"""The JAX calls that copy host memory to the devices."""

import contextlib
import mmap
from typing import Any

import jax

from jaxfeed.infeed.placement import Placement, Shards, index_key
from jaxfeed.infeed.shardings import Shardings
from jaxfeed.runtime.arena import Block


class Link:
    """Starts and awaits transfers, and registers memory for DMA where the backend can.

    Attributes:
        refusal: The backend's error if it refused to register memory, or else `None`.
    """

    def __init__(self, shardings: Shardings) -> None:
        self._client, self._x64 = shardings.local_device().client, shardings.x64
        self.refusal: str | None = None
        # `dma_map` is undocumented, and on some backends it always raises, so try it on one page.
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
        with contextlib.suppress(RuntimeError):  # a failed device has already raised its error
            self._client.dma_unmap(block.address)

    def start(self, placement: Placement, staged: list[Any]) -> Any:
        """Starts moving a batch. Its memory must stay as it is until `finish` has returned."""
        moved, unsplit = list(staged), []
        with jax.enable_x64(self._x64):  # the setting is per thread
            for number, (leaf, value) in enumerate(zip(placement.leaves, staged, strict=True)):
                if leaf.sharding is not None and isinstance(value, Shards):
                    moved[number] = _from_shards(value, leaf.sharding, leaf.device_dtype)
                elif leaf.sharding is not None:
                    unsplit.append(number)
            targets = [placement.leaves[number].sharding for number in unsplit]
            arrays = jax.device_put([staged[number] for number in unsplit], targets)
        for number, array in zip(unsplit, arrays, strict=True):
            moved[number] = array
        return moved

    def finish(self, started: Any) -> list[Any]:
        """Waits until the devices have read a batch, and returns its leaves."""
        for leaf in started:
            if isinstance(leaf, jax.Array):
                leaf.block_until_ready()
        return list(started)


def _from_shards(shards: Shards, sharding: jax.sharding.Sharding, dtype: Any) -> jax.Array:
    shape, by_index = shards
    return jax.make_array_from_callback(
        shape, sharding, lambda index: by_index[index_key(index, shape)], dtype
    )
