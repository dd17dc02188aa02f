"""`overlong="drop"`: the stage before a padded batch that leaves out rows that are too long."""

import dataclasses
import functools

import numpy as np

from jaxfeed.algorithms import options
from jaxfeed.algorithms.batching import BatchBuilder
from jaxfeed.algorithms.options import Padding
from jaxfeed.lazy import lazy
from jaxfeed.plan import measuring, sampling
from jaxfeed.plan.contracts.block_op import Block, BlockOp, Keep, Windowing
from jaxfeed.plan.contracts.operation import Fingerprint


@dataclasses.dataclass(frozen=True, eq=False)
class DropOverlong(BlockOp):
    """Keeps the rows that fit the padded shapes."""

    name = "drop overlong"

    padding: Padding

    @lazy
    def _builder(self) -> BatchBuilder:
        return BatchBuilder(
            self.input.schema, self.padding, functools.partial(sampling.first_shapes, self.input)
        )

    def windowing(self) -> Windowing:
        return Windowing(is_row_wise=True, merges=True)

    def needs_values(self) -> bool:
        return not measuring.has_shapes(self._builder, self.input, self._builder.limited)

    def apply(self, block: Block) -> Keep:
        builder = self._builder
        dropped = builder.overlong(block.shapes(builder, builder.limited), refuse=False)
        block.count("dropped_rows", dropped)
        return Keep(np.delete(np.arange(len(block)), dropped))

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=options.canonical([self.padding.pad_to, self.padding.widths]))
