"""Other forms of a plan: as it was when an outline was made, as a stream, and without names."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxfeed.errors import StateError
from jaxfeed.ops.batch import Batch, IndexedBatches
from jaxfeed.ops.concatenate import Concatenate
from jaxfeed.ops.lanes import LaneBatches
from jaxfeed.ops.map import Map, PerWindow
from jaxfeed.ops.mix import Mix
from jaxfeed.ops.repeat import Repeat
from jaxfeed.ops.slice import Slice
from jaxfeed.ops.zip import Zip
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes.outline import (
    ON_WORKERS,
    Dropped,
    MixSetting,
    Outline,
    has_setting,
    is_opaque,
    phases_of,
    served,
)
from jaxfeed.plan.recipes.settings import grouping_of, setting_of, with_setting
from jaxfeed.plan.streams.block_node import BlockNode
from jaxfeed.plan.streams.cursor import Cursor, EarlierPosition, Position, StreamNode, Traversal
from jaxfeed.plan.streams.tables import Deferred, Items
from jaxfeed.plan.streams.windows import as_stored
from jaxfeed.rows.indices import ENDLESS


def as_stream(node: Node) -> Node:
    """Returns the same sequence, with a position for each mix and batch that may change.

    A Dataset's position is one number, which means other rows under other weights or sizes.
    """
    if is_opaque(node):
        return node
    if isinstance(node, LaneBatches):  # its mixes are streams already
        return node
    if node.random_access and not _runs_in_order(node):
        return node
    changed = _with_parents(node, list(map(as_stream, node.parents)))
    if isinstance(changed, Mix) and all(part.random_access for part in node.parents):
        return changed if changed.in_order else dataclasses.replace(changed, in_order=True)
    if isinstance(changed, Slice) and not changed.random_access and changed.start is None:
        return dataclasses.replace(changed, start=0)
    if isinstance(changed, IndexedBatches):
        return BlockNode.of(changed.parent, Batch, changed.op.grouping, is_shifted=True)
    if isinstance(changed, BlockNode) and isinstance(changed.op, Batch):
        is_exact = changed.parent.length in (None, ENDLESS)
        return changed if is_exact else changed.with_options(is_shifted=True)
    return changed


def _runs_in_order(node: Node) -> bool:
    if isinstance(node, Slice):
        return node.stride == 1 and min(node.start or 0, node.stop) >= 0
    return isinstance(node, Mix | Map | Repeat | Concatenate | Zip | IndexedBatches)


def _with_parents(node: Node, parents: Sequence[Node]) -> Node:
    is_same = all(new is old for new, old in zip(parents, node.parents, strict=True))
    return node if is_same else node.with_parents(parents)


def as_it_was(node: Node, stored: Any, keeps_form: bool) -> Node:
    """Returns `node` with the settings and parts of an outline. What has not changed is shared.

    Args:
        keeps_form: Its Streams are those of `node`, so that it can run in the place of `node`.
            Otherwise they are those of the outline, so that it can parse the saved position.
    """
    return _rebuilt(node, iter(Outline(*stored).settings), keeps_form)


def _rebuilt(node: Node, settings: Iterator[Any], keeps_form: bool) -> Node:
    if (outline := served(node)) and any(each != next(settings) for each in outline.settings):
        raise StateError(f"The recipe {ON_WORKERS}.")
    if is_opaque(node):
        return node
    stored = next(settings) if has_setting(node) else None
    if isinstance(node, Mix):
        return _rebuilt_mix(node, MixSetting(*stored or ()), settings, keeps_form)
    parents = [_rebuilt(parent, settings, keeps_form) for parent in node.parents]
    setting, changed = setting_of(node), _on_earlier_parents(node, parents)
    grouping = grouping_of(changed) if isinstance(changed, BlockNode) else None
    if grouping and stored and stored[1] is None and not keeps_form:  # it had no windows
        changed = IndexedBatches(parents[0], op=Batch(parents[0], grouping))
    if setting is None or (changed is node and setting.stored() == stored):
        return changed
    return with_setting(changed, stored)


def _rebuilt_mix(mix: Mix, was: MixSetting, settings: Iterator[Any], keeps_form: bool) -> Node:
    names, by_name = (
        was.parts and tuple(was.parts),
        dict(zip(mix.names or (), mix.parts, strict=False)),
    )
    if was.parts is None:
        parts = [_rebuilt(part, settings, keeps_form) for part in mix.parts]
    else:
        parts = [
            as_it_was(by_name[name], stored, keeps_form)
            if name in by_name and not isinstance(by_name[name], Dropped)
            else _dropped(Outline(*stored))
            for name, stored in was.parts.items()
        ]
    schedule = mix.schedule
    if names != mix.names or was.phases != phases_of(mix):
        phases = tuple((start, tuple(quotas)) for start, *quotas in was.phases)
        schedule = dataclasses.replace(schedule, phases=phases)
    in_order = not mix.random_access if keeps_form else bool(was.in_order)
    earlier = Mix(tuple(parts), schedule, in_order=in_order, names=names or None)
    is_same = (earlier.parts, schedule, earlier.names) == (mix.parts, mix.schedule, mix.names)
    if is_same and earlier.random_access == mix.random_access:
        return mix
    vars(earlier)["random_stages"] = was.random_stages
    return earlier


def _on_earlier_parents(node: Node, parents: Sequence[Node]) -> Node:
    """Stream stages keep what they inferred from their first rows, as a dropped part has none."""
    if tuple(parents) == tuple(node.parents):
        return node
    if isinstance(node, BlockNode):
        return BlockNode(parents[0], op=node.op)
    if not isinstance(node, PerWindow):
        return node.with_parents(parents)
    if type(node) is PerWindow and parents[0].random_access:
        return node.kind(parents[0], node.function)
    earlier, mapped = node.with_parents(parents), copy.copy(node.on_windows)
    vars(mapped)["random_stages"] = parents[0].random_stages + (node.function.seed is not None)
    vars(earlier).update(rows=node.rows, on_windows=mapped)
    return earlier


def _dropped(outline: Outline) -> Node:
    return Dropped(outline) if outline.is_dataset else _DroppedStream(outline)


class _DroppedStream(Dropped, StreamNode):
    def parse_position(self, stored: Any) -> Position:
        return EarlierPosition(self.outline, stored)

    def open(self, traversal: Traversal, position: Position) -> Cursor:
        return _Passing(self, position)


class _Passing(Cursor):
    """Only counts the rows that are taken. The part skips them if it ever returns."""

    def __init__(self, part: Dropped, position: EarlierPosition | None) -> None:
        self._part, self.position = part, position

    def ready(self, wanted: int) -> int:
        return wanted

    def take(self, count: int) -> Items:
        at = self.position or EarlierPosition(self._part.outline, None)
        if Outline(*at.outline) != self._part.outline or at.repacked:
            at = EarlierPosition(self._part.outline, as_stored(at))
        self.position = at._replace(skip=at.skip + count)
        return Deferred.of(self._part.produce, count)


def before_names(node: Node, is_new: Callable[[Mix], bool]) -> tuple[Node, Node]:
    """Returns the plan without the names that `is_new` finds, and that plan with them put back.

    The two give the same sequence, which differs from that of `node` by the order of the parts.
    """
    if not node.has_named_mix or is_opaque(node):
        return node, node
    pairs = [before_names(parent, is_new) for parent in node.parents]
    unnamed, named = (
        node.with_parents([a for a, _ in pairs]),
        node.with_parents([b for _, b in pairs]),
    )
    if isinstance(unnamed, BlockNode):  # whose windows may depend on there being names
        named = BlockNode(named.parents[0], op=unnamed.op)
    if isinstance(node, Mix) and node.names and node.listed and is_new(node):
        order = [node.names.index(name) for name in node.listed]
        phases = tuple(
            (start, tuple(quotas[n] for n in order)) for start, quotas in node.schedule.phases
        )
        schedule = dataclasses.replace(node.schedule, phases=phases)
        unnamed = Mix(tuple(pairs[n][0] for n in order), schedule, in_order=node.in_order)
        named = dataclasses.replace(
            unnamed, parts=tuple(pairs[n][1] for n in order), names=node.listed
        )
    return unnamed, named
