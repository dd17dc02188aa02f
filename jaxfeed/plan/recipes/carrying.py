"""Turns a position in the earlier plan into one in the new plan. Nothing is read or refused here.

Where that would take reading, the result holds an `EarlierPosition`, for `handover` to finish.
"""

import itertools
from typing import TYPE_CHECKING, Any, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import forms
from jaxfeed.plan.recipes.outline import outline_of
from jaxfeed.plan.recipes.places import (
    Place,
    at_row,
    base_of,
    below_functions,
    chains_down_to,
    counterparts,
    is_function,
    kept,
    unwrapped,
)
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
    if (old := unwrapped(old, new)).random_access:
        return _stream_at(old, new, Place.of(old, position, lane).rows_read)
    if chain_of(old):
        return _window(old, new, position, lane, step)
    if kept(old, new) is not new:  # added stages start at their first window
        base = cast(Chain, chain_of(new)).base
        return WindowPosition(0, 0, carried(old, base, position, lane, step))
    return cast("Relay", old).carry(new, position, lane, step) if old.parents else position


def earlier(old: Node, position: Position, skip: int = 0, seen: Any = None) -> EarlierPosition:
    checksum = seen and seen["seen"][0]
    return EarlierPosition(as_stored(outline_of(old)), as_stored(position), skip, (), checksum)


def _window(old: Node, new: Node, position: Any, lane: Lane | None, step: int) -> Position:
    place = Place.of(old, position, lane)
    if place.used is None:
        return position if only_gains_maps(old, new) else earlier(old, position)
    base, rows = place.chain.base, place.rows_read
    chains = chains_down_to(counterparts(place.chain, new)[0], new)
    if base.random_access:
        inner = None if chains[-1].base.random_access else _stream_at(base, chains[-1].base, rows)
    elif place.used:
        inner = earlier(base, position.input, place.used, position.seen)
    else:
        inner = carried(base, chains[-1].base, position.input, lane, place.first_row)
    for chain in reversed(chains):
        number = position.window + bool(place.used)
        if chain.schedule:  # a window is then a step
            number = position.window if place.chain.schedule else step
        inner = WindowPosition(number, 0, inner, rows)
    return inner


def only_gains_maps(old: Node, new: Node) -> bool:
    """Whether `new` is the chain of `old` with maps at its end, which can take hold at once."""
    before, after = (cast(Chain, chain_of(each)).stages for each in (old, new))
    return after[: len(before)] == before and all(s.one_to_one for s in after[len(before) :])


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
    """Returns the position of `stream` after what it makes of so many items of `dataset`.

    The two are the same but for their form, and for functions that `stream` may have gained.
    """
    if stream.random_access or not (rows := min(rows, dataset.length)):
        return at_row(rows)
    base = below_functions(dataset)
    if (chain := chain_of(stream)) is None:
        return cast("HybridNode", base).position_after(
            rows, lambda n, rows: _stream_at(base.parents[n], stream.parents[n], rows)
        )
    number = rows if chain.schedule else 0
    for _ in itertools.filterfalse(is_function, chain.stages):
        rows = min(base.parent_rows_read(rows)[0], base.parents[0].length)
        base = below_functions(base.parents[0])
    at = None if chain.base.random_access else _stream_at(base, chain.base, rows)
    return WindowPosition(number, 0, at, rows)
