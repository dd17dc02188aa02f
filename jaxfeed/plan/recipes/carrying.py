"""Turns a position in the earlier plan into one in the new plan. Nothing is read or refused here.

Where that would take reading, the result holds an `EarlierPosition`, for `handover` to finish.
"""

from typing import TYPE_CHECKING, Any, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import forms
from jaxfeed.plan.recipes.outline import outline_of
from jaxfeed.plan.recipes.places import Place, at_row, base_of
from jaxfeed.plan.streams.chain import Chain
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.positions import WindowPosition, as_stored, parse_position
from jaxfeed.plan.streams.window_node import chain_of

if TYPE_CHECKING:
    from jaxfeed.plan.relay import HybridNode, Relay


def carried(old: Node, new: Node, position: Position, lane: Lane | None, step: int = 0) -> Position:
    """Returns the position from which `new` gives the rows that `old` has not.

    Args:
        step: About how many items `old` has given, for a new schedule of batch sizes.
    """
    if old is new or position is None or isinstance(position, EarlierPosition):
        return position
    if old.random_access:
        return at_row(Place.of(old, position, lane).rows_read)
    if chain_of(old):
        return _window(old, new, position, lane, step)
    return cast("Relay", old).carry(new, position, lane, step)


def earlier(old: Node, position: Position, skip: int = 0) -> EarlierPosition:
    return EarlierPosition(as_stored(outline_of(old)), as_stored(position), skip)


def _window(old: Node, new: Node, position: Any, lane: Lane | None, step: int) -> Position:
    place = Place.of(old, position, lane)
    if place.used is None:
        return earlier(old, position)
    base, new_base = place.chain.base, base_of(new, place.chain)
    number = position.window + bool(place.used)
    if cast(Chain, chain_of(new)).schedule:  # a window is then a step
        number = position.window if place.chain.schedule else step
    if base.random_access:
        inner = None
    elif place.used:
        inner = earlier(base, position.input, place.used)
    else:
        inner = carried(base, new_base, position.input, lane, place.first_row)
    return WindowPosition(number, 0, inner, place.rows_read)


def recalled(new: Node, position: EarlierPosition, lane: Lane | None) -> tuple[Node, Position]:
    """Returns the earlier node that can run in the place of `new`, and its position."""
    saved, old = (forms.as_it_was(new, position.outline, keeps) for keeps in (False, True))
    return old, in_form(saved, old, parse_position(saved, position.stored), lane)


def in_form(saved: Node, other: Node, position: Position, lane: Lane | None) -> Position:
    """Returns the same place in another form of the same plan, in which more nodes are streams."""
    if saved is other or position is None or isinstance(position, EarlierPosition):
        return position
    if lane is not None or not saved.parents or saved.own_traits.lanes:
        return position
    if saved.random_access:
        return _stream_at(saved, other, Place.of(saved, position, None).rows_read)
    if chain := chain_of(other):
        base, other_base = base_of(saved, chain), chain.base
        if base.random_access and not other_base.random_access:
            first_row = Place.of(saved, position, None).first_row
            return position._replace(input=_stream_at(base, other_base, first_row))
        return position._replace(input=in_form(base, other_base, position.input, None))
    return cast("Relay", saved).with_inputs(
        position, None, lambda n, at, _: in_form(saved.parents[n], other.parents[n], at, None)
    )


def _stream_at(dataset: Node, stream: Node, rows: int) -> Position:
    """Returns the position of `stream` after so many items of `dataset`, which it equals."""
    if stream.random_access or not (rows := min(rows, dataset.length)):
        return at_row(rows)
    if (chain := chain_of(stream)) is None:
        return cast("HybridNode", dataset).position_after(
            rows, lambda n, rows: _stream_at(dataset.parents[n], stream.parents[n], rows)
        )
    base, number = dataset, rows if chain.schedule else 0
    for _ in chain.stages:
        rows, base = min(base.parent_rows_read(rows)[0], base.parents[0].length), base.parents[0]
    at = None if chain.base.random_access else _stream_at(base, chain.base, rows)
    return WindowPosition(number, 0, at, rows)
