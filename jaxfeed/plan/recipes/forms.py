"""Other forms of a plan: as it was when an outline was made, as a stream, and without names."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from jaxfeed.errors import StateError
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import comparison
from jaxfeed.plan.recipes.outline import ON_WORKERS, Compound, Dropped, Outline, is_opaque, served
from jaxfeed.plan.streams.cursor import Cursor, EarlierPosition, Position, StreamNode, Traversal
from jaxfeed.plan.streams.positions import as_stored
from jaxfeed.plan.streams.tables import Deferred, Items


def as_stream(node: Node) -> Node:
    """Returns the same sequence, with a position for each mix and batch that may change.

    A Dataset's position is one number, which means other rows under other weights or sizes.
    """
    return node if is_opaque(node) else node.in_order(as_stream)


def as_it_was(node: Node, stored: Any, keeps_form: bool) -> Node:
    """Returns `node` with the settings and parts of an outline. What has not changed is shared.

    Args:
        keeps_form: Its Streams are those of `node`, so that it can run in the place of `node`.
            Otherwise they are those of the outline, so that it can parse the saved position.
    """
    saved = Outline(*stored)
    return _rebuilt(comparison.as_built(node, saved).runnable, iter(saved.settings), keeps_form)


def _rebuilt(node: Node, settings: Iterator[Any], keeps_form: bool) -> Node:
    if (outline := served(node)) and any(each != next(settings) for each in outline.settings):
        raise StateError(f"The recipe {ON_WORKERS}.")
    if is_opaque(node):
        return node
    rebuild = functools.partial(_rebuilt, settings=settings, keeps_form=keeps_form)
    if isinstance(node, Compound):
        return node.as_it_was(next(settings), rebuild, keeps_form)
    stored: Any = next(settings) if (setting := node.setting) else None
    changed = _on_earlier_parents(node, list(map(rebuild, node.parents)))
    if setting is None or (changed is node and setting.stored() == stored):
        return changed
    if setting.window and setting.word == "batch_size" and not (stored[1] or keeps_form):
        changed = node.op.of(changed.parents[0], node.op.grouping)  # it was a Dataset's
    return changed.with_options(**setting.options(stored))


def _on_earlier_parents(node: Node, parents: Sequence[Node]) -> Node:
    """Stream stages keep what they inferred from their first rows, as a dropped part has none."""
    if list(parents) == list(node.parents):
        return node
    changed = node.with_parents(parents)
    if node.random_access or changed.random_access or node.op is None:
        return changed
    return cast(Node, dataclasses.replace(cast(Any, node), parent=parents[0]))


def dropped(outline: Outline) -> Node:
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
        if as_stored(Outline(*at.outline)) != as_stored(self._part.outline) or at.repacked:
            at = EarlierPosition(self._part.outline, as_stored(at))
        self.position = at._replace(skip=at.skip + count, checksum=None)
        return Deferred.of(self._part.produce, count)


def before_names(node: Node, is_new: Callable[[Sequence[str]], bool]) -> tuple[Node, Node]:
    """Returns the plan without the names that `is_new` finds, and that plan with them put back.

    The two give the same sequence, which differs from that of `node` by the order of the parts.
    """
    if not node.traits.has_named_mix or is_opaque(node):
        return node, node
    pairs = [before_names(parent, is_new) for parent in node.parents]
    if isinstance(node, Compound) and node.names and is_new(node.names):
        return node.before_names(pairs)
    unnamed, named = (node.with_parents(parents) for parents in zip(*pairs, strict=True))
    return unnamed, _on_earlier_parents(unnamed, named.parents)  # windows may depend on names
