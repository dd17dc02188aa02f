"""`Batches.iterate(share=)`: one host's rows of each batch, with no JAX."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.share import Share
from jaxfeed.errors import NoRowsError, SpecError
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.iteration.reader import END, Delivery, Reader
from jaxfeed.ops.lanes import HELD_LANES_ENDED
from jaxfeed.plan.node import Node
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.runtime.executors import Executor


class ShareIterator(Iterator):
    """Yields part `index` of `count` equal runs of each batch's rows."""

    _moves_past_errors = False  # the other shares would not have met the error
    _saves_all_lanes = False

    def __init__(self, plan: Node, executor: Executor, share: Any) -> None:
        if not isinstance(share, tuple | list) or len(share) != 2:
            raise SpecError(f"share is {share!r}. Pass (index, count), such as (0, 4).")
        count = arguments.integer("share's count", share[1], 1)
        if not 0 <= (index := arguments.integer("share's index", share[0])) < count:
            raise SpecError(f"share is {share!r}. Give an index from 0 to {count - 1}.")
        if plan.traits.is_live:
            raise SpecError("A live input cannot be shared out. Give each host its own input.")
        self._share, self._name = Share.of(count, [index]), f"{index}/{count}"
        self._axis, shares = plan.traits.batch_axes - 1, None
        with contextlib.suppress(NoRowsError):
            if count > 1 and plan.length != 0 and plan.can_share:
                for shape in filter(None, itertools.chain(*plan.item_shapes(0, ENDLESS))):
                    self._share.local_shape(shape, self._axis)  # refuses rows that do not divide
                shares = (self._share,) * len(plan.schema.fields)
        super().__init__(plan, executor, shares)

    def get_state(self) -> dict[str, Any]:
        """Returns the position. With lanes, it restores only after `jf.merge_states`."""
        is_partial = self._shares is not None and self._stateful().traits.lanes
        own = {"share": self._name} | ({"ended": 1} if self._at_end and self._step else {})
        return super().get_state() | (own if is_partial else {})

    def _open(self) -> Reader:
        plan = self._stateful()
        if self._shares is not None:
            return _UntilLanesEnd(super()._open())
        return self._open_plan(lambda: functools.partial(_cut, plan, self._share, self._axis))


def _cut(plan: Node, share: Share, axis: int, leaves: Sequence[Any]) -> Any:
    """Returns a share of a batch that had to be computed whole. What has no rows stays whole."""
    sizes = [np.shape(leaf)[axis : axis + 1] for leaf in leaves]
    rows = statistics.mode([size for size in sizes if size] or [()])
    own = (
        leaf.take(share.rows(*rows), axis) if rows and size == rows else leaf
        for leaf, size in zip(leaves, sizes, strict=True)
    )
    return plan.schema.structure.build(list(own))


class _UntilLanesEnd(NamedTuple):
    """Ends where an `Infeed` would ask the other hosts whether their lanes go on."""

    batches: Reader

    def read(self) -> Delivery:
        _, _, counts = delivery = self.batches.read()
        return (END, None, counts) if counts and counts.get(HELD_LANES_ENDED) else delivery

    def stop(self) -> None:
        self.batches.stop()

    def close(self, until: float) -> None:
        self.batches.close(until)
