"""`stats()["sources"]`: what each named part has given. It follows from the position alone."""

import collections
from collections.abc import Collection, Iterator
from typing import Any

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.ops.lanes import LaneBatches
from jaxfeed.ops.map import Map
from jaxfeed.ops.mix import Mix, MixPosition
from jaxfeed.ops.repeat import Repeat
from jaxfeed.ops.shuffle import WindowShuffle
from jaxfeed.ops.slice import Slice
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import carrying
from jaxfeed.plan.recipes.counting import Counts, given_by_parts, in_dataset, in_mix, is_counted
from jaxfeed.plan.recipes.places import Place, rows_per_item, with_inputs
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.in_turn import SequencePosition
from jaxfeed.plan.streams.window_node import InOrder, WindowNode
from jaxfeed.rows.indices import ENDLESS


def sources(
    plan: Node, position: Position, held: Collection[int] | None
) -> dict[str, dict[str, Any]]:
    """Returns the figures by name, or by path for a name that several mixes use.

    Args:
        held: The lanes to count, if not all.
    """
    counts, parts = rows_taken(plan, position, None, held=held), dict(_named_parts(plan, ()))
    uses = collections.Counter(path[-1] for path in parts)
    figures = {}
    for path, part in parts.items():
        rows, length = counts["/".join(path)], _length_before_repeat(part)
        epochs = rows / length if length and length != ENDLESS else None
        figures["/".join(path[-1:] if uses[path[-1]] == 1 else path)] = {
            "rows": rows,
            "epochs": epochs,
        }
    return figures


def _named_parts(node: Node, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Node]]:
    names = node.names if isinstance(node, Mix) else None
    for number, parent in enumerate(node.parents):
        inner = (*path, names[number]) if names else path
        if names:
            yield inner, parent
        if is_counted(parent):
            yield from _named_parts(parent, inner)


def _length_before_repeat(part: Node) -> Any:
    node, length = part, part.length
    while len(node.parents) == 1:
        parent = node.parents[0]
        keeps_rows = isinstance(node, Map | Repeat | Slice | InOrder) or node.random_access
        is_reordering = isinstance(getattr(node, "op", None), WindowShuffle)
        if not (keeps_rows or is_reordering or getattr(node, "one_to_one", False)):
            break
        node, length = parent, parent.length if isinstance(node, Repeat) else length
    return length


def rows_taken(
    node: Node,
    position: Position,
    lane: Lane | None,
    ahead: int = 0,
    held: Collection[int] | None = None,
) -> Counts:
    """Returns the counts once `ahead` more items have been taken. An open window counts in full."""
    if not (is_counted(node) and (position or ahead)):
        return Counts()
    if isinstance(position, EarlierPosition):
        old, inner = carrying.recalled(node, position, lane)
        return rows_taken(old, inner, lane, ahead + position.skip)
    if node.random_access or isinstance(node, WindowNode):
        place = Place.of(node, position, lane)
        if place.used is None and place.position.taken:
            return Counts(place.position.taken)
        rows = place.rows_read + ahead * (rows_per_item(place.chain, place.position.window) or 0)
        if (base := place.chain.base).random_access:
            return in_dataset(base, rows)
        return rows_taken(base, place.position.input, lane, rows - place.first_row, held)
    if isinstance(node, Mix):
        at = position or MixPosition(0, (), [None] * len(node.parts))
        before, after = (given_by_parts(node, at, lane, more) for more in (0, ahead + at.ahead))
        inner = (
            rows_taken(part, own, lane, later - now)
            for part, own, now, later in zip(node.parts, at.parts, before, after, strict=True)
        )
        parked = Counts({name: count for name, (count, _) in (at.parked or {}).items()})
        return in_mix(node, after, inner) + parked
    counts = Counts(position.taken if isinstance(position, SequencePosition) else None)
    if isinstance(node, LaneBatches):
        for number, at in position.lanes.items() if position else ():
            if held is None or number in held:
                counts += rows_taken(node.parent, at, Lane(number, node.count))
    elif position is None:
        counts += rows_taken(node.parents[0], None, lane, ahead)
    else:

        def add(parent: int, at: Position) -> None:
            counts.update(rows_taken(node.parents[parent], at, lane, ahead, held))

        with_inputs(node, position, add)
    return counts
