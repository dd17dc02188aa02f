"""Finds the epoch that each lane is in, and forgets the lists of shards that all have passed."""

import collections
import dataclasses
from typing import Any, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.plan.node import Node, rewritten, stages_of
from jaxfeed.plan.recipes import carrying
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.window_node import chain_of


def lane_epochs(plan: Node, root: Position) -> dict[int, list[tuple[Lane, int]]]:
    """Returns, by `ShardNode.key`, each lane that the position holds, with its epoch.

    An open window may reach into a later one.
    """
    epochs = collections.defaultdict(list)

    def visit(node: Any, at: Position, lane: Lane | None, epoch: int) -> None:
        if not node.traits.has_shards or node.traits.is_remote_stream:
            return
        if isinstance(at, EarlierPosition):
            visit(*carrying.recalled(node, at, lane), lane, epoch)
        elif not node.parents:
            epochs[node.key].append((lane or Lane(0, 1), epoch))
        elif chain := chain_of(node):
            visit(chain.base, at and at.input, lane, epoch)
        else:
            inner, unread = node.epoch_at(at, epoch), dict(enumerate(node.parents))

            def visit_input(number: int, own: Position, its: Lane | None) -> None:
                unread.pop(number, None)
                visit(node.parents[number], own, its, inner)

            if at is not None:
                node.with_inputs(at, lane, visit_input)
            for parent in unread.values():
                visit(parent, None, lane, inner)

    visit(plan, root, None, 0)
    return epochs


def has_joins(plan: Node) -> bool:
    """Whether some source of shards may still read an earlier list of them."""
    return any(source.joins for source in sources(plan))


def without_passed_lists(plan: Node, root: Position) -> Node:
    """Returns the same sequence from `root` on. A lane that it lacks may be in any epoch."""
    if not has_joins(plan):
        return plan
    epochs = lane_epochs(plan, root)

    def pruned(node: Any, is_repeated: bool) -> Node:
        if not node.traits.has_shards or node.traits.is_remote_stream:
            return cast(Node, node)
        if not node.parents:
            held = collections.Counter(lane.lanes for lane in dict(epochs[node.key]))
            has_all = all(count == lanes for lanes, count in held.items())
            lowest = min((epoch for _, epoch in epochs[node.key] if has_all), default=0)
            left = tuple(each for each in node.joins if each[0] > lowest)
            return cast(Node, node if left == node.joins else dataclasses.replace(node, joins=left))
        if chain_of(node) is None:
            if node.resets_order and is_repeated:  # its input's epochs come round again
                return cast(Node, node)
            is_repeated |= node.whole_passes(1) != 1
        return rewritten(node, lambda parent: pruned(parent, is_repeated))

    return pruned(plan, False)


def sources(plan: Node) -> list[Any]:
    """Returns the `ShardNode`s."""
    return [s for s in stages_of(plan) if s.own_traits.has_shards and not s.traits.is_remote_stream]
