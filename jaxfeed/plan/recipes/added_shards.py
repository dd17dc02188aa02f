"""Finds the epoch that each lane is in, and forgets the lists of shards that all have passed."""

import collections
import dataclasses
from typing import Any, TypeAlias, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.plan.node import Node, rewritten, stages_of
from jaxfeed.plan.recipes import carrying
from jaxfeed.plan.recipes.outline import part_names
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.window_node import chain_of

_Path: TypeAlias = tuple[str | int, ...]  # the name or number of the part taken at each join


def lane_epochs(plan: Node, root: Position) -> dict[_Path, dict[Lane, int]]:
    """Returns, for each source of shards, the epoch of each lane that the position holds.

    An open window may reach into a later one.
    """
    epochs: dict[_Path, dict[Lane, int]] = collections.defaultdict(dict)

    def visit(node: Any, at: Position, lane: Lane | None, epoch: int, path: _Path) -> None:
        if not _reads_shards(node):
            return
        if isinstance(at, EarlierPosition):
            visit(*carrying.recalled(node, at, lane), lane, epoch, path)
        elif not node.parents:
            epochs[path][lane or Lane(0, 1)] = epoch
        elif chain := chain_of(node):
            visit(chain.base, at and at.input, lane, epoch, path)
        else:
            inner, paths = node.epoch_at(at, epoch), _paths(node, path)
            unread = set(range(len(paths)))

            def visit_input(number: int, own: Position, its: Lane | None) -> None:
                unread.discard(number)
                visit(node.parents[number], own, its, inner, paths[number])

            if at is not None:
                node.with_inputs(at, lane, visit_input)
            for number in sorted(unread):
                visit_input(number, None, lane)

    visit(plan, root, None, 0, ())
    return epochs


def without_passed_lists(plan: Node, root: Position) -> Node:
    """Returns the same sequence from `root` on. A lane that it lacks may be in any epoch."""
    if not has_joins(plan):
        return plan
    epochs = lane_epochs(plan, root)

    def pruned(node: Any, path: _Path, is_repeated: bool) -> Node:
        if not _reads_shards(node):
            return cast(Node, node)
        if not node.parents:
            has_all = all(lane.lanes == len(epochs[path]) for lane in epochs[path])
            lowest = min(epochs[path].values(), default=0) if has_all else 0
            left = tuple(each for each in node.joins if each[0] > lowest)
            return cast(Node, node if left == node.joins else dataclasses.replace(node, joins=left))
        if chain_of(node) is None:
            if node.resets_order and is_repeated:  # its input's epochs come round again
                return cast(Node, node)
            is_repeated |= node.numbers_epochs
        paths = iter(_paths(node, path))
        return rewritten(node, lambda parent: pruned(parent, next(paths), is_repeated))

    return pruned(plan, (), False)


def has_joins(plan: Node) -> bool:
    """Whether some source of shards may still read an earlier list of them."""
    return any(source.joins for source in sources(plan))


def sources(plan: Node) -> list[Any]:
    """Returns the `ShardNode`s."""
    return [s for s in stages_of(plan) if s.own_traits.has_shards and _reads_shards(s)]


def _reads_shards(node: Node) -> bool:
    return node.traits.has_shards and not node.traits.is_remote_stream


def _paths(node: Node, path: _Path) -> list[_Path]:
    """Returns each parent's path. A stage with one input adds nothing, since it may be new."""
    parts = part_names(node) or range(len(node.parents))
    return [(*path, part) for part in parts] if len(parts) > 1 or part_names(node) else [path]
