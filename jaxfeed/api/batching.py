"""Builds the stage that groups items, for random-access nodes and for streams alike."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from jaxfeed import arguments
from jaxfeed.algorithms import options
from jaxfeed.algorithms.buckets import Buckets
from jaxfeed.algorithms.options import Padding
from jaxfeed.errors import NoRowsError, SpecError
from jaxfeed.ops.batch import Batch, Grouping
from jaxfeed.ops.bucket import Bucket
from jaxfeed.ops.drop_overlong import DropOverlong
from jaxfeed.ops.lane_buckets import FEWEST_ROWS_IN_LANE, LaneBuckets
from jaxfeed.ops.lanes import LaneBatches
from jaxfeed.plan.functions import static_shapes
from jaxfeed.plan.node import Node, checked, stages_of
from jaxfeed.plan.streams.block_node import BlockNode
from jaxfeed.rows.indices import ENDLESS


def grouping(size: Any, remainder: Any, padding: Padding | None) -> Grouping:
    phases = sorted(
        (
            arguments.integer("A start step of the batch sizes", step, 0),
            arguments.integer("The batch size", each, 1),
        )
        for step, each in (size if isinstance(size, Mapping) else {0: size}).items()
    )
    if not phases or phases[0][0] != 0:
        raise SpecError(f"The schedule of batch sizes {size!r} has no size for step 0. Add one.")
    remainder = arguments.choice("remainder", remainder, options.REMAINDERS)
    return Grouping(phases[0][1], remainder, padding, later=tuple(phases[1:]))


def fitting(rows: Node, padding: Padding | None) -> Node:
    """Returns `rows` without the overlong ones, if they are to be dropped."""
    return (
        BlockNode.of(rows, DropOverlong, padding)
        if padding and padding.overlong == "drop"
        else rows
    )


def check_one_width(batches: Node) -> None:
    """Refuses to stack batches that differ by more than a short last one."""
    for stage in stages_of(batches):
        if getattr(getattr(stage.op or stage, "grouping", None), "later", ()):
            raise SpecError("stack needs batches of one shape, not a schedule of sizes. Give one.")
    if not batches.traits.schema_must_wait:
        with contextlib.suppress(NoRowsError):
            fixed = static_shapes(batches.item_shapes(0, ENDLESS))
            if len({tuple(shape and shape[1:] for shape in form) for form in fixed}) > 1:
                raise SpecError(
                    f"stack needs batches of one shape, but these have {len(fixed)}. Use "
                    "padded_batch with a pad_to, or pack, in place of several widths."
                )


def grouped(
    rows: Node, size: Any, remainder: Any, padding: Padding | None = None, lanes: Any = None
) -> Any:
    groups, rows = grouping(size, remainder, padding), fitting(rows, padding)
    if lanes is not None:
        return LaneBatches.of(rows, groups, arguments.integer("lanes", lanes, 1))
    node = Batch.of(rows, groups)
    return checked(node) if padding is not None or remainder == "pad" else node


def bucketed(
    rows: Node,
    padding: Padding,
    remainder: Any,
    seed: Any,
    window: Any,
    lanes: Any,
    batch_size: Any,
    max_tokens: Any,
    multiple_of: Any,
) -> Node:
    lanes = None if lanes is None else arguments.integer("lanes", lanes, 1)
    if lanes and max_tokens is not None:
        multiple_of = math.lcm(arguments.integer("multiple_of", multiple_of, 1), lanes)
    buckets = Buckets.of(padding.widths, batch_size, max_tokens, multiple_of)
    rows, seed = fitting(rows, padding), arguments.integer("seed", seed)
    groups = grouping(buckets.batch_sizes[-1], remainder, padding)
    if lanes is None:
        return checked(BlockNode.of(rows, Bucket, groups, buckets, seed, buckets.window(window)))
    if window is None:
        window = max(buckets.window(None), FEWEST_ROWS_IN_LANE * lanes)
    return LaneBuckets.of(rows, groups, lanes, buckets, seed, buckets.window(window))
