"""`shuffle`. On a Dataset it permutes indices, with no buffer. On a Stream it permutes windows."""

import dataclasses
from typing import Any

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.repeat import Repeat
from jaxfeed.plan.contracts.block_op import Block, BlockOp, Keep, Windowing
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.node import Node
from jaxfeed.plan.streams.shard_node import ShardNode
from jaxfeed.plan.streams.window_node import DEFAULT_WINDOW
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, groups
from jaxfeed.rows.spec import Array
from jaxfeed.storage.records import Locality

BLOCKS_PER_WINDOW = 32
_SMALLEST_IN_LANE = 256  # rows in a window; it decides the order
# Rows that all share one key are permuted far faster. Runs this long get a call of their own.
_MIN_ROWS_PER_KEY = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Shuffle(IndexMap):
    """A new permutation of all rows in each epoch."""

    name = "shuffle"
    is_permutation = True

    seed: int

    def __post_init__(self) -> None:
        if self.input_length == ENDLESS:
            raise SpecError(
                "shuffle needs a finite Dataset, but this one is endless. Shuffle first and then "
                "repeat: each epoch gets a new order."
            )
        if self.input_length > INDEX_LIMIT:
            raise SpecError(f"shuffle takes up to 2**63 rows, not {self.input_length}. Take fewer.")

    @lazy
    def _key(self) -> Array:
        return randomness.key("shuffle", self.seed)

    def length(self) -> int:
        return self.input_length

    def upstream(self, indices: Array, epochs: Array) -> Array:
        if type(self) is Shuffle and len(indices) <= _MIN_ROWS_PER_KEY:
            rows = randomness.permute_by_epoch(indices, self.input_length, self._key, epochs)
            if rows is not None:
                return rows
        if len(indices) > _MIN_ROWS_PER_KEY and len(ends := np.flatnonzero(np.diff(epochs))) == 1:
            halves = slice(ends[0] + 1), slice(ends[0] + 1, None)
            return np.concatenate([self.upstream(indices[half], epochs[half]) for half in halves])
        return self._permute(indices, randomness.fold_epochs(self._key, epochs))

    def _permute(self, index: Array, keys: Array) -> Array:
        return randomness.permute(index, self.input_length, keys)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(seeds=self.seed)


@dataclasses.dataclass(frozen=True, eq=False)
class BlockShuffle(Shuffle):
    """Permutes runs of `block` rows, then the rows within each `window` of the result.

    A window holds whole blocks, so each block is needed for one stretch of the epoch. The short
    last block joins a window chosen by the key, which is that much longer than the others.
    """

    block: int
    window: int

    def locality(self, requested: Locality) -> Locality:
        return self.block, self.window

    def _permute(self, index: Array, keys: Array) -> Array:
        blocks, tail = divmod(self.input_length, self.block)
        whole = self.input_length - tail
        if whole <= self.window:
            return super()._permute(index, keys)
        tail_key, block_key, row_key = randomness.fold(keys, np.arange(3)[:, None])
        tail_window = (tail_key % np.uint64(-(-whole // self.window))).astype(np.int64)

        window = index // self.window
        window = np.where(
            window > tail_window, np.maximum((index - tail) // self.window, tail_window), window
        )
        start = window * self.window
        offset = index - start - tail * (window > tail_window)
        size = np.minimum(self.window, whole - start)

        row_key, counts = randomness.fold(row_key, window), size + tail * (window == tail_window)
        # Permute each window by itself if the runs are long, or else all windows of a size at once.
        is_run = len(keys) == 1 and len(index) > _MIN_ROWS_PER_KEY * (np.ptp(window) + 1)
        for _, rows in groups(window if is_run else counts):
            group_keys = row_key[rows[:1] if is_run else rows]
            offset[rows] = randomness.permute(offset[rows], int(counts[rows[0]]), group_keys)
        in_tail = offset >= size
        slot, in_block = np.divmod(np.where(in_tail, 0, start + offset), self.block)
        placed = randomness.permute(slot, blocks, block_key) * self.block + in_block
        result: Array = np.where(in_tail, whole + offset - size, placed)
        return result

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(structure="block", seeds=self.seed, lengths=[self.block, self.window])


@dataclasses.dataclass(frozen=True, eq=False)
class WindowShuffle(BlockOp):
    """Permutes the rows within each window of a stream."""

    name, reshapes = "shuffle windows", False

    seed: int
    window: int

    def windowing(self) -> Windowing:
        # After shards it ends its chain, so that a window of images is not decoded all at once.
        return Windowing(self.window, merges=True, ends_chain=self.input.traits.has_shards)

    def for_lanes(self, lanes: int) -> dict[str, Any]:
        is_default = self.window == DEFAULT_WINDOW
        return {"window": max(DEFAULT_WINDOW // lanes, _SMALLEST_IN_LANE)} if is_default else {}

    def length(self) -> Any:
        return self.input.length

    def needs_values(self) -> bool:
        return False

    def apply(self, block: Block) -> Keep:
        order = block.noise(self.seed).argsort()
        order += np.arange(0, order.size, order.shape[1])[:, None]
        return Keep(order.ravel())

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(seeds=self.seed, lengths=self.window)


def with_shuffled_shards(node: Node, seed: int, open_shards: int | None) -> Node | None:
    """Returns `node` with its shards permuted, or `None` if it is not their rows one by one."""
    if isinstance(node, ShardNode):
        return dataclasses.replace(node, seed=seed, open_shards=open_shards)
    keeps_rows = isinstance(node, Repeat) or getattr(node, "windowing", Windowing()).is_row_wise
    if keeps_rows and (parent := with_shuffled_shards(node.parents[0], seed, open_shards)):
        return node.with_parents([parent])
    return None
