"""`pack`: examples joined into rows of one length."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfeed.algorithms import options
from jaxfeed.algorithms.packing import Layout, Packer
from jaxfeed.lazy import lazy
from jaxfeed.plan import measuring, sampling
from jaxfeed.plan.contracts.block_op import Block, BlockOp, PackRows, Windowing
from jaxfeed.plan.contracts.operation import Fingerprint, Setting
from jaxfeed.plan.streams.window_node import DEFAULT_WINDOW
from jaxfeed.rows.spec import Schema

_MOST_WASTE = 0.01
_LARGEST_IN_LANE = 1 << 16  # examples; `Packer.examples_wanted` nearly always stops sooner


@dataclasses.dataclass(frozen=True, eq=False)
class Pack(BlockOp):
    """Places each window's examples by their lengths alone. `Packer` holds the algorithm.

    Attributes:
        repacked: For a window that was open when the length changed: each earlier length, with the
            rows that were taken at it.
    """

    name = "pack"

    row_length: Any
    split: bool
    fill: Any
    overlong: str
    window: int
    by_length: bool = dataclasses.field(default=False, kw_only=True)  # `window` is only a limit
    fit: str = dataclasses.field(default="first", kw_only=True)
    max_segments: int | None = dataclasses.field(default=None, kw_only=True)
    segments: Any = dataclasses.field(default=None, kw_only=True)
    labels: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)  # they get no segments
    repacked: tuple[tuple[Any, int], ...] = dataclasses.field(default=(), kw_only=True)

    @lazy
    def _packer(self) -> Packer:
        return self._packer_for(self.row_length)

    def _packer_for(self, row_length: Any) -> Packer:
        settings = row_length, self.split, self.fill, self.overlong
        return Packer(
            self.input.schema,
            *settings,
            functools.partial(sampling.first_shapes, self.input),
            self.fit,
            self.max_segments,
            self.segments,
            self.labels,
        )

    def windowing(self) -> Windowing:
        rule = self._packer.examples_wanted if self.by_length else None
        return Windowing(self.window, rule=rule, copies_input=True)

    def for_lanes(self, lanes: int) -> dict[str, Any]:
        is_default = self.window == DEFAULT_WINDOW
        return {"window": _LARGEST_IN_LANE, "by_length": True} if is_default else {}

    def setting(self) -> Setting:
        def length_from(stored: Any) -> Any:
            return self.input.schema.structure.build(stored) if isinstance(stored, list) else stored

        def finish(earlier: list[Any]) -> tuple[list[Any], dict[str, Any]]:
            if self.split and not self.max_segments and len(earlier) > 1:
                earlier = [[sum(int(np.max(n)) * rows for n, rows in earlier), 1]]  # one long row
            return earlier, {"repacked": tuple((length_from(n), rows) for n, rows in earlier)}

        by_field = isinstance(self.row_length, Mapping | tuple)
        length = self._packer.capacity if by_field else int(self.row_length)
        fixed = self.fingerprint()._replace(lengths=self.window)
        return Setting(
            "row_length",
            "pack's length",
            length,
            fixed,
            lambda n: {"row_length": length_from(n)},
            finish=finish,
        )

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
        waste = self._packer.avoidable_waste(layout) if layout.rows * _MOST_WASTE < 0.5 else 0
        if waste > _MOST_WASTE and block.is_first_time():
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

    def value_key(self, is_portable: bool) -> Any:
        fill = options.canonical(self.fill)
        return fill if self.segments is None else [fill, self.segments]
