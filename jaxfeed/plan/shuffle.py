"""Shuffles that hold no buffer: each position is mapped to a row when it is read."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Unary
from jaxfeed.plan.request import SCATTERED, Request
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, groups
from jaxfeed.rows.spec import Array

BLOCKS_PER_WINDOW = 32
_FEWEST_FOR_SPAN = 16
_UNITS_PER_SPAN = 32
_SPAN = 1 << 15
_ROWS_A_KEY = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Shuffle(Unary):
    """A new permutation of all rows in each epoch."""

    name = "shuffle"
    seed: int

    def __post_init__(self) -> None:
        if self.length == ENDLESS:
            raise SpecError(
                "shuffle needs a finite Dataset, but this one is endless. Shuffle first and then "
                "repeat: each epoch gets a new order."
            )
        if self.length > INDEX_LIMIT:
            raise SpecError(f"shuffle takes up to 2**63 rows, not {self.length}. Take fewer.")

    @lazy
    def _key(self) -> Array:
        return randomness.key("shuffle", self.seed)

    def upstream(self, request: Request) -> Request:
        index = self._from_span(request) if _FEWEST_FOR_SPAN <= len(request) < _SPAN // 2 else None
        if index is None:
            index = self._permuted(request.index, request.order_epoch)
        return request.replace(index=index, reach=None, locality=self._locality())

    def _permuted(self, index: Array, epochs: Array) -> Array:
        """Rows that share a key are permuted far faster, so a run across an epoch's end is cut."""
        if len(index) > _ROWS_A_KEY and len(ends := np.flatnonzero(epochs[1:] != epochs[:-1])) == 1:
            halves = slice(ends[0] + 1), slice(ends[0] + 1, None)
            return np.concatenate([self._permuted(index[half], epochs[half]) for half in halves])
        return self._permute(index, randomness.fold_epochs(self._key, epochs))

    def _locality(self) -> tuple[int, int]:
        return SCATTERED

    def _from_span(self, request: Request) -> Array | None:
        """Answers consecutive positions from a longer run of the order, computed once.

        Each NumPy call hands the GIL to another thread, so threads that permute a unit at a time
        spend longer taking turns than gathering rows.
        """
        index, epochs = request.index, request.order_epoch
        start, epoch = int(index[0]), int(epochs[0])
        stop = start + len(index)
        # Bytes are compared because that keeps the GIL.
        if index[-1] != stop - 1 or epochs.tobytes() != epochs[:1].tobytes() * len(epochs):
            return None
        if index.tobytes() != np.arange(start, stop, dtype=np.int64).tobytes():
            return None
        spans: list[tuple[int, int, Array]] = request.context.resource(self, list)
        for known_epoch, first, order in tuple(spans):
            if known_epoch == epoch and first <= start and stop <= first + len(order):
                return order[start - first : stop - first]
        end = min(start + max(len(index), min(len(index) * _UNITS_PER_SPAN, _SPAN)), self.length)
        order = self._permute(np.arange(start, end), randomness.fold(self._key, epochs[:1]))
        spans[:] = [(epoch, start, order), *spans[:1]]
        return order[: len(index)]

    def _permute(self, index: Array, keys: Array) -> Array:
        return randomness.permute(index, self.length, keys)

    def facts(self, reach: int) -> dict[str, Any]:
        return {"seeds": self.seed}

    def parent_rows_read(self, reach: int) -> list[int]:
        return [ENDLESS]


@dataclasses.dataclass(frozen=True, eq=False)
class BlockShuffle(Shuffle):
    """Permutes runs of `block` rows, then the rows within each `window` of the result.

    A window holds whole blocks, so each block is needed for one stretch of the epoch. The short
    last block joins a window chosen by the key, which is that much longer than the others.
    """

    block: int
    window: int

    def _locality(self) -> tuple[int, int]:
        return self.block, self.window

    def _permute(self, index: Array, keys: Array) -> Array:
        blocks, tail = divmod(self.length, self.block)
        whole = self.length - tail
        if whole <= self.window:
            return super()._permute(index, keys)
        tail_key, block_key, row_key = randomness.fold(keys, np.arange(3)[:, None])
        host = (tail_key % np.uint64(-(-whole // self.window))).astype(np.int64)

        window = index // self.window
        window = np.where(window > host, np.maximum((index - tail) // self.window, host), window)
        start = window * self.window
        offset = index - start - tail * (window > host)
        size = np.minimum(self.window, whole - start)

        row_key, counts = randomness.fold(row_key, window), size + tail * (window == host)
        # Rows that share a key are permuted far faster, so long runs of one window go apart.
        is_run = len(keys) == 1 and len(index) > _ROWS_A_KEY * (np.ptp(window) + 1)
        for _, rows in groups(window if is_run else counts):
            own = row_key[rows[:1] if is_run else rows]
            offset[rows] = randomness.permute(offset[rows], int(counts[rows[0]]), own)
        in_tail = offset >= size
        slot, within = np.divmod(np.where(in_tail, 0, start + offset), self.block)
        placed = randomness.permute(slot, blocks, block_key) * self.block + within
        result: Array = np.where(in_tail, whole + offset - size, placed)
        return result

    def facts(self, reach: int) -> dict[str, Any]:
        return {"seeds": self.seed, "structure": "block", "lengths": [self.block, self.window]}
