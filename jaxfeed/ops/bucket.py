"""`bucket`: batches of rows of similar length."""

import dataclasses
from typing import Any

from jaxfeed.algorithms import options
from jaxfeed.algorithms.buckets import Buckets
from jaxfeed.ops.batch import Batch
from jaxfeed.plan.contracts.block_op import BatchRows, Block, BlockOp, Windowing
from jaxfeed.plan.contracts.operation import Fingerprint, Setting
from jaxfeed.plan.node import ItemShapes
from jaxfeed.rows.spec import Schema

_WINDOW_IS_OPEN = (
    "bucket's batch sizes cannot change while one of its windows is open, since the rest of that "
    "window would not fill the new batches. Change them at a step where a window ends, or use "
    "padded_batch with widths= from the run's start."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Bucket(Batch):
    """Sorts each window into batches by length. `grouping.size` is the smallest batch size."""

    name, reshapes = "bucket", True

    buckets: Buckets
    seed: int
    window: int

    def windowing(self) -> Windowing:
        return Windowing(self.window, copies_input=True)

    def setting(self) -> Setting:
        def options(stored: Any) -> dict[str, Any]:
            sizes, window = stored[0]
            buckets = dataclasses.replace(self.buckets, batch_sizes=tuple(sizes))
            return {
                "buckets": buckets,
                "window": window,
                "grouping": self.grouping.with_sizes(sizes[-1]),
            }

        sizes, fixed = (
            [list(self.buckets.batch_sizes), self.window],
            self.fingerprint()._replace(lengths=self.buckets.widths),
        )
        what = "bucket's batch sizes and window"
        return Setting("batch_size", what, sizes, fixed, options, if_open=_WINDOW_IS_OPEN)

    @property
    def _has_one_size(self) -> bool:
        return len(set(self.buckets.batch_sizes)) == 1

    def length(self) -> Any:
        return super().length() if self._has_one_size else BlockOp.length(self)

    def schema(self) -> Schema:
        return super().schema() if self._has_one_size else self.builder.schema(None)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        shapes = list(map(self.builder.shapes_of, self.buckets.batch_sizes, self.buckets.widths))
        tail = self.grouping.tail(self._rows)
        if self.grouping.remainder == "keep" and tail != 0 and stop >= (self.length() or 0):
            shapes += self.builder.item_shapes([tail])
        return shapes

    def apply(self, block: Block) -> BatchRows:
        shapes = block.shapes(self.builder, self.builder.sized_by_batch)
        lengths, noise = self.builder.bucket_lengths(shapes), block.noise(self.seed)[0]
        return BatchRows(self.buckets.cut(lengths, noise, self._remainder(block)), shapes)

    def fingerprint(self) -> Fingerprint:
        by = options.canonical(self.grouping.padding and self.grouping.padding.by)
        lengths = [self.buckets.widths, self.buckets.batch_sizes, self.window]
        return Fingerprint(
            structure=[self.grouping.remainder, by], seeds=self.seed, lengths=lengths
        )
