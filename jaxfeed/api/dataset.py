"""Plans whose items are rows that can be read in any order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.api.batches import Batches
from jaxfeed.api.plan import Plan
from jaxfeed.errors import SpecError
from jaxfeed.execution.iterator import Iterator
from jaxfeed.execution.threads import Threads
from jaxfeed.plan import batch, functions, maps, shuffle
from jaxfeed.plan.functions import Function
from jaxfeed.rows import columns


class Dataset(Plan):
    """Rows with random access. A row is a tree of dicts, tuples and namedtuples, or a bare leaf."""

    def __iter__(self) -> Iterator:
        return Iterator(self._node, Threads(0))

    def __getitem__(self, index: Any) -> Any:
        """Returns a row for an integer, a Dataset for a slice, and columns for an index array."""
        if isinstance(index, slice):
            return self._slice(index)
        if np.ndim(index) == 0:
            return self._item(index)
        index, schema = np.asarray(index), self._node.schema
        if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
            raise TypeError(
                f"The index is {index.dtype} of shape {index.shape}. Pass a vector of integers; "
                "for a mask, pass np.flatnonzero(mask)."
            )
        if index.size == 0:
            return functions.columns_tree(schema, [columns.empty(f.spec) for f in schema.fields])
        self._check_range(int(index.min()), int(index.max()))
        return functions.columns_tree(schema, self._read(index))

    def shuffle(self, seed: int, block: int | None = None, *, window: int | None = None) -> Dataset:
        """Permutes all rows, anew in each epoch, with no buffer and no start-up cost.

        Args:
            seed: Decides the order.
            block: For storage that is slow to seek. Runs of this many rows are permuted, and rows
                are then shuffled among the runs of one window.
            window: The rows in a window: a multiple of `block`, by default 32 times it.
        """
        seed = arguments.integer("seed", seed)
        if block is None:
            if window is not None:
                raise SpecError(f"shuffle: window={window} needs block=. Omit it to shuffle all.")
            return Dataset(shuffle.Shuffle(self._node, seed))
        block = arguments.integer("block", block, 1)
        window = block * shuffle.BLOCKS_PER_WINDOW if window is None else window
        window = arguments.integer("window", window, block)
        if window % block:
            raise SpecError(f"shuffle: window={window} must be a multiple of block={block}.")
        return Dataset(shuffle.BlockShuffle(self._node, seed, block, window))

    def with_index(self) -> Dataset:
        """Adds `index`, each row's position here, and `epoch`, the pass of any later `repeat`."""
        node = maps.WithIndex(self._node)
        node.check()
        return Dataset(node)

    def map(
        self,
        fn: Callable[[Any], Any],
        batched: bool = False,
        *,
        spec: Any = None,
        version: str | int | None = None,
    ) -> Dataset:
        """Applies a pure function to each row. It may be called more than once, on any thread.

        Args:
            fn: Takes a row and returns a row.
            batched: Pass many rows at once, as columns. Each row of the result must depend on
                that row of the input alone.
            spec: A tree of `Spec`s for the result. Without it, dtype and rank come from the first
                row. Every row is checked.
            version: Change it when `fn` changes, to refuse state that was saved before.
        """
        kind = maps.MapColumns if batched else maps.Map
        return Dataset(kind(self._node, Function.of("map", fn, spec, version)))

    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any],
        seed: int,
        *,
        spec: Any = None,
        version: str | int | None = None,
    ) -> Dataset:
        """Applies `fn(row, generator)`, with a generator of its own for each row and epoch.

        The generator is valid only during the call. See `map` for the options.
        """
        function = Function.of("random_map", fn, spec, version).seeded(seed)
        return Dataset(maps.Map(self._node, function))

    def batch(self, size: int, remainder: str = "keep") -> Batches:
        """Groups consecutive rows, which must all have the same shapes.

        Args:
            size: The rows in a batch, over all devices.
            remainder: What to do with a short last batch: `"keep"` it, `"drop"` it, or `"pad"` it
                with zero rows and add a boolean field `valid` to every batch.
        """
        size = arguments.integer("The batch size", size, 1)
        remainder = arguments.choice("remainder", remainder, batch.REMAINDERS)
        node = batch.Batch(self._node, size, remainder)
        if remainder == "pad":
            node.check()
        return Batches(node)
