"""Builds the stage that groups items, for random-access nodes and for streams alike."""

from __future__ import annotations

import contextlib
from typing import Any

from jaxfeed import arguments
from jaxfeed.algorithms import options
from jaxfeed.algorithms.options import Padding
from jaxfeed.errors import SpecError
from jaxfeed.plan import batch
from jaxfeed.plan.node import Node
from jaxfeed.plan.stage import NoRowsError, Stage, static_shapes
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.streams import shapes


def grouping(size: Any, remainder: Any, padding: Padding | None) -> batch.Grouping:
    size = arguments.integer("The batch size", size, 1)
    return batch.Grouping(
        size, arguments.choice("remainder", remainder, options.REMAINDERS), padding
    )


def fitting(rows: Stage, padding: Padding | None) -> Stage:
    """Returns `rows` without the overlong ones, if they are to be dropped."""
    return shapes.DropOverlong(rows, padding) if padding and padding.overlong == "drop" else rows


def check_one_width(batches: Stage) -> None:
    """Refuses to stack batches that differ by more than a short last one."""
    if not batches.schema_must_wait:
        with contextlib.suppress(NoRowsError):
            fixed = static_shapes(batches.item_shapes(0, ENDLESS))
            if len({tuple(shape and shape[1:] for shape in form) for form in fixed}) > 1:
                raise SpecError(
                    f"stack needs batches of one shape, but these have {len(fixed)}. Use "
                    "padded_batch with a pad_to, or pack, in place of several widths."
                )


def grouped(rows: Stage, size: Any, remainder: Any, padding: Padding | None = None) -> Any:
    groups, rows = grouping(size, remainder, padding), fitting(rows, padding)
    node = batch.Batch(rows, groups) if isinstance(rows, Node) else shapes.Batch(rows, groups)
    if padding is not None or remainder == "pad":
        node.check()
    return node
