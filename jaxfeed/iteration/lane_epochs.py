"""`stats()["lane_epochs"]`: how far the lanes' passes over their shards have drifted apart."""

import collections
from typing import Any, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.plan.node import Node
from jaxfeed.plan.relay import Relay
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.window_node import chain_of


def lane_epochs(plan: Node, position: Any) -> dict[str, list[int]]:
    """Returns the lowest and highest epoch that a lane is in, for the `repeat` with the most drift.

    It is empty for a plan without lanes or shards, and for one that workers compute.
    """
    epochs: dict[Node, list[int]] = collections.defaultdict(list)

    def visit(node: Node, at: Position, lane: Lane | None) -> None:
        is_known = at is not None and not isinstance(at, EarlierPosition)
        if not (is_known and node.parents and node.traits.has_shards):
            return
        if chain := chain_of(node):
            return visit(chain.base, at.input, lane)
        if lane is not None and hasattr(node, "pass_length"):
            epochs[node].append(at.number)
        cast(Relay, node).with_inputs(
            at, lane, lambda n, own, its: visit(node.parents[n], own, its)
        )

    if not (plan.traits.lanes and plan.traits.has_shards) or plan.traits.is_remote_stream:
        return {}
    visit(plan, position and position.root, None)
    widest = max(epochs.values(), key=lambda each: max(each) - min(each), default=[0])
    return {"lane_epochs": [min(widest), max(widest)]}
