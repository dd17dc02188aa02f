"""`bucket`: batches of rows of similar length."""

import dataclasses
from typing import Any

from jaxfeed.algorithms import options
from jaxfeed.algorithms.buckets import Buckets
from jaxfeed.ops.batch import Batch
from jaxfeed.plan.contracts.block_op import BatchRows, Block, BlockOp, ItemShapes
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.rows.spec import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class Bucket(Batch):
    """Sorts each window into batches by length. `grouping.size` is the smallest batch size."""

    name = "bucket"
    is_row_wise, copies_input = False, True

    buckets: Buckets
    seed: int
    window: int

    def window_size(self) -> int:
        return self.window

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
