"""The settings of each operation that may change at a checkpoint, as JSON, and how to undo that.

The settings of a mix are in `outline`, since they hold the outlines of its named parts.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxfeed.algorithms import options
from jaxfeed.ops.batch import Batch, Grouping, IndexedBatches
from jaxfeed.ops.bucket import Bucket
from jaxfeed.ops.lanes import LaneBatches
from jaxfeed.ops.pack import Pack
from jaxfeed.ops.repeat import Repeat
from jaxfeed.ops.slice import Slice
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.node import Node
from jaxfeed.plan.streams.block_node import BlockNode
from jaxfeed.rows.indices import ENDLESS

Change: TypeAlias = Literal["weights", "sources", "batch_size", "row_length", "duration", "names"]


class Setting(NamedTuple):
    """What may change in one node.

    Attributes:
        word: The word in `allow` that lets `value` differ.
        fixed: The node's fingerprint without the value.
        window: For batches, the rows in a window. It follows from the rest of the plan.
    """

    word: Change
    what: str
    value: Any
    fixed: Fingerprint
    window: int | None = None

    def stored(self) -> Any:
        return self.value if self.word != "batch_size" else [self.value, self.window]

    def value_in(self, stored: Any) -> Any:
        return stored if self.word != "batch_size" else stored[0]


def grouping_of(node: Node) -> Grouping | None:
    """Returns the grouping of a node that makes batches of consecutive items."""
    if isinstance(node, LaneBatches):
        return node.grouping
    op = getattr(node, "op", None)
    return op.grouping if type(op) is Batch else None


def setting_of(node: Node) -> Setting | None:
    op, window = getattr(node, "op", None), getattr(node, "window_size", None)
    if isinstance(node, Slice):
        fixed = Fingerprint(lengths=[node.start or 0, node.stride])
        return Setting("duration", "take's count", _stored_count(node.stop), fixed)
    if isinstance(node, Repeat):
        return Setting("duration", "repeat's count", _stored_count(node.count), Fingerprint())
    if grouping := grouping_of(node):
        fixed = node.fingerprint(0)._replace(lengths=None)
        return Setting("batch_size", "the batch size", grouping.sizes, fixed, window)
    if isinstance(op, Bucket):
        fixed = op.fingerprint()._replace(lengths=op.buckets.widths)
        sizes = [list(op.buckets.batch_sizes), op.window]
        return Setting("batch_size", "bucket's batch sizes and window", sizes, fixed, window)
    if isinstance(op, Pack):
        fixed = op.fingerprint()._replace(lengths=op.window)
        return Setting("row_length", "pack's length", row_length_of(op), fixed)
    return None


def value_of(node: Node) -> Any:
    return setting.value if (setting := setting_of(node)) else None


def with_setting(node: Node, stored: Any) -> Node:
    """Returns a node like `node`, with a setting that an outline holds."""
    if isinstance(node, Slice):
        return dataclasses.replace(node, stop=_count(stored))
    if isinstance(node, Repeat):
        return dataclasses.replace(node, count=_count(stored))
    if isinstance(node, LaneBatches):
        return dataclasses.replace(node, grouping=_regrouped(node.grouping, stored[0]))
    if isinstance(node, IndexedBatches):
        op = dataclasses.replace(node.op, grouping=_regrouped(node.op.grouping, stored[0]))
        return dataclasses.replace(node, op=op)
    assert isinstance(node, BlockNode)
    if isinstance(node.op, Pack):
        return node.with_options(row_length=row_length_from(node.op, stored))
    if isinstance(node.op, Bucket):
        sizes, window = stored[0]
        buckets = dataclasses.replace(node.op.buckets, batch_sizes=tuple(sizes))
        grouping = dataclasses.replace(node.op.grouping, size=sizes[-1])
        return node.with_options(buckets=buckets, window=window, grouping=grouping)
    assert isinstance(node.op, Batch)
    changed = node.with_options(grouping=_regrouped(node.op.grouping, stored[0]))
    vars(changed)["window_size"] = stored[1] or changed.window_size
    return changed


def row_length_of(pack: Pack) -> Any:
    """Returns the length of all fields, or a list with each one's."""
    if isinstance(pack.row_length, Mapping | tuple):
        by_field = options.per_field("length", pack.row_length, pack.input.schema.structure)
        return [int(length) for length, _ in by_field]
    return int(pack.row_length)


def row_length_from(pack: Pack, stored: Any) -> Any:
    return pack.input.schema.structure.build(stored) if isinstance(stored, list) else stored


def _regrouped(grouping: Grouping, sizes: Any) -> Grouping:
    (_, size), *later = sizes if isinstance(sizes, list) else [(0, sizes)]
    return dataclasses.replace(
        grouping, size=size, later=tuple((step, each) for step, each in later)
    )


def _stored_count(count: Any) -> int | None:
    return None if count == ENDLESS else count


def _count(stored: int | None) -> Any:
    return ENDLESS if stored is None else stored
