"""`stats()["sources"]`: what each named part has given. It follows from the position alone."""

import collections
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.plan.node import Node, only_chooses
from jaxfeed.plan.recipes import carrying
from jaxfeed.plan.recipes.outline import part_names, served
from jaxfeed.plan.recipes.places import Place
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.window_node import chain_of
from jaxfeed.rows.indices import ENDLESS

if TYPE_CHECKING:
    from jaxfeed.plan.relay import Relay


# Rows by path: the names of the enclosing parts and the part's own, joined by "/".
Counts: TypeAlias = collections.Counter[str]


def sources(
    plan: Node,
    position: Position,
    held: Collection[Lane] | None,
    estimate: Callable[[tuple[str, ...]], float | None],
) -> dict[str, dict[str, Any]]:
    """Returns the figures by name, or by path for a name that several mixes use.

    Args:
        held: The lanes to count, if not all.
        estimate: Gives the epochs of a part whose length is not known, by its path.
    """
    counts, parts = rows_taken(plan, position, None, held=held), dict(named_parts(plan, ()))
    uses = collections.Counter(path[-1] for path in parts)
    figures = {}
    for path, part in parts.items():
        rows, length = counts["/".join(path)], length_before_repeat(part)
        epochs = rows / length if length and length != ENDLESS else estimate(path) if rows else 0.0
        figures["/".join(path[-1:] if uses[path[-1]] == 1 else path)] = {
            "rows": rows,
            "epochs": epochs,
        }
    return figures


def named_parts(node: Node, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Node]]:
    names = part_names(node)
    for number, parent in enumerate(node.parents):
        inner = (*path, names[number]) if names else path
        if names:
            yield inner, parent
        if is_counted(parent):
            yield from named_parts(parent, inner)


def length_before_repeat(part: Node) -> Any:
    """Returns the rows in one pass over a part, if that is known."""
    node, length = part, part.length
    while len(node.parents) == 1 and (
        only_chooses(node) or node.random_access or getattr(node, "keeps_rows", False)
    ):
        node, length = node.parents[0], getattr(node, "pass_length", length)
    return length


def rows_taken(
    node: Node,
    position: Position,
    lane: Lane | None,
    ahead: int = 0,
    held: Collection[Lane] | None = None,
) -> Counts:
    """Returns the counts once `ahead` more items have been taken. An open window counts in full."""
    if not (is_counted(node) and (position or ahead)):
        return Counts()
    if isinstance(position, EarlierPosition):
        old, inner = carrying.recalled(node, position, lane)
        return rows_taken(old, inner, lane, ahead + position.skip)
    if chain_of(node) is None:
        return cast("Relay", node).rows_taken(position, lane, ahead, held)
    place = Place.of(node, position, lane)
    if place.used is None and place.position.taken:
        return Counts(place.position.taken)
    rows = place.rows_read + ahead * (place.chain.rows_per_item(place.position.window) or 0)
    if (base := place.chain.base).random_access:
        return in_dataset(base, rows)
    return rows_taken(base, place.position.input, lane, rows - place.first_row, held)


def is_counted(node: Node) -> bool:
    """Whether there are named parts, other than on workers or within `interleave`."""
    return node.traits.has_named_mix and getattr(node, "counts_parts", True) and not served(node)


def in_dataset(node: Node, rows: int) -> Counts:
    """Returns the counts behind a Dataset's first rows. A shuffled mix counts as if in order."""
    if not is_counted(node) or not (rows := min(rows, node.length)):
        return Counts()
    if hasattr(node, "rows_given"):  # a mix, or a repeat, counts for itself
        return cast(Counts, node.rows_given(rows))
    bounds = (rows if bound == ENDLESS else bound for bound in node.parent_rows_read(rows))
    return sum(map(in_dataset, node.parents, bounds), Counts())
