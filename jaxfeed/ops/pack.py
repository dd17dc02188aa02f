"""`pack`: examples joined into rows of one length."""

import dataclasses
import logging
from typing import Any

from jaxfeed.algorithms import options
from jaxfeed.algorithms.packing import Layout, Packer
from jaxfeed.lazy import lazy
from jaxfeed.plan import measuring
from jaxfeed.plan.contracts.block_op import Block, BlockOp, PackRows, WindowRule
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.rows.spec import Schema

_MOST_WASTE = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class Pack(BlockOp):
    """Places each window's examples by their lengths alone. `Packer` holds the algorithm.

    Attributes:
        repacked: For a window that was open when the length changed: each earlier length, with the
            rows that were taken at it.
    """

    name = "pack"
    copies_input = True

    row_length: Any
    split: bool
    fill: Any
    overlong: str
    window: int
    by_length: bool = dataclasses.field(default=False, kw_only=True)  # `window` is only a limit
    fit: str = dataclasses.field(default="first", kw_only=True)
    max_segments: int | None = dataclasses.field(default=None, kw_only=True)
    segments: Any = dataclasses.field(default=None, kw_only=True)
    repacked: tuple[tuple[Any, int], ...] = dataclasses.field(default=(), kw_only=True)

    @lazy
    def _packer(self) -> Packer:
        return self._packer_for(self.row_length)

    def _packer_for(self, row_length: Any) -> Packer:
        settings = row_length, self.split, self.fill, self.overlong
        return Packer(
            self.input.schema,
            *settings,
            self.input.first_shapes,
            self.fit,
            self.max_segments,
            self.segments,
        )

    def window_size(self) -> int:
        return self.window

    def window_rule(self) -> WindowRule | None:
        return self._packer.examples_wanted if self.by_length else None

    def schema(self) -> Schema:
        return self._packer.schema

    def needs_values(self) -> bool:
        return not measuring.has_lengths(self.input, range(len(self.input.schema.fields)))

    def apply(self, block: Block) -> PackRows:
        first, *later = [*(self._packer_for(length) for length, _ in self.repacked), self._packer]
        layout, left_out = first.plan(block.lengths())
        for packer, (_, rows_taken) in zip(later, self.repacked, strict=True):
            layout, left_out = packer.plan_rest(layout, rows_taken)
        for name, examples in left_out.items():
            block.count(name, examples)
        if len(block) == self.window and not self.repacked:
            self._mention_waste(block, layout)
        return PackRows(self._packer, layout)

    def _mention_waste(self, block: Block, layout: Layout) -> None:
        """A window's last row is half empty on average, whatever it happens to be in this one."""
        waste = self._packer.avoidable_waste(layout)
        if waste > _MOST_WASTE and layout.rows * _MOST_WASTE < 0.5 and block.is_first_time():
            logging.getLogger("jaxfeed").warning(
                "pack leaves %.1f%% of its slots empty, because a window of %d examples fills only "
                "%d rows, and the last of them is not full. Pass window=%d or more.",
                100 * waste,
                self.window,
                layout.rows,
                1 << (self.window * 200 // layout.rows).bit_length(),
            )

    def fingerprint(self) -> Fingerprint:
        lengths = [options.canonical(self.row_length), self.window]
        later = [self.fit, self.max_segments] if self.fit != "first" or self.max_segments else []
        return Fingerprint(structure=[self.split, self.overlong, *later], lengths=lengths)

    def cache_key(self) -> Any:
        fill = options.canonical(self.fill)
        return fill if self.segments is None else [fill, self.segments]
