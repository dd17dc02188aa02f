"""Plans whose items are batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.options import Remainder
from jaxfeed.api import batching
from jaxfeed.api.plan import Plan
from jaxfeed.api.types import Version
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.iteration.share_iterator import ShareIterator
from jaxfeed.ops.map_batches import MapBatches
from jaxfeed.plan.functions import Function
from jaxfeed.rows.spec import SpecTree
from jaxfeed.runtime import executors


class Batches(Plan):
    """A sequence of batches. Iterate it for NumPy arrays, or give it to `Infeed`."""

    def __iter__(self) -> Iterator:
        return self.iterate()

    def iterate(
        self, executor: executors.Executor | None = None, *, share: tuple[int, int] | None = None
    ) -> Iterator:
        """Returns an iterator that computes ahead on `executor`, which never changes the data.

        Args:
            share: `(index, count)`: give only this run of each batch's rows, as one of `count`
                hosts would hold it. Join the shares' states with `jf.merge_states`. If a plan with
                lanes ends, each share ends with its own lanes.
        """
        if share is None:
            return Iterator(self._node, executors.checked(executor))
        return ShareIterator(self._node, executors.checked(executor), share)

    @overload
    def __getitem__(self, index: slice) -> Batches: ...
    @overload
    def __getitem__(self, index: int) -> Any: ...
    def __getitem__(self, index: int | slice) -> Any:
        """Computes one batch, or returns the `Batches` in a slice. Both need random access."""
        return self._slice(index) if isinstance(index, slice) else self._item(index)

    def map(
        self, fn: Callable[[Any], Any], *, spec: SpecTree | None = None, version: Version = None
    ) -> Batches:
        """Applies a pure function to each whole batch. See `Dataset.map` for the options."""
        return self._mapped(MapBatches, Function.of("map", fn, spec, version))

    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any],
        seed: int,
        *,
        spec: SpecTree | None = None,
        version: Version = None,
    ) -> Batches:
        """Applies `fn(batch, generator)`, with a generator of its own for each batch and epoch."""
        return self._mapped(MapBatches, Function.of("random_map", fn, spec, version).seeded(seed))

    def stack(self, n: int, remainder: Remainder = "keep") -> Batches:
        """Stacks `n` batches of one shape on a new leading axis, for `lax.scan`.

        Rows are then axis 1. `remainder` is for a short last stack, as in `batch`.
        """
        n = arguments.integer("The batch size", n, 1)
        batching.check_one_width(self._node)
        return Batches(batching.grouped(self._node, n, remainder))
