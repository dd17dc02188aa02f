"""Turns a position in the earlier plan into one in the new plan. Nothing is read or refused here.

Where that would take reading, the result holds an `EarlierPosition`, for `handover` to finish.
"""

from typing import Any

import numpy as np

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.ops.concatenate import Concatenate
from jaxfeed.ops.lanes import LaneBatches
from jaxfeed.ops.mix import Mix, MixPosition
from jaxfeed.ops.repeat import Repeat
from jaxfeed.ops.slice import Slice, SlicePosition
from jaxfeed.ops.zip import Zip
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import forms
from jaxfeed.plan.recipes.counting import given_by_parts, in_dataset
from jaxfeed.plan.recipes.outline import Dropped, outline_of
from jaxfeed.plan.recipes.places import Place, at_row, base_of, with_inputs
from jaxfeed.plan.recipes.settings import grouping_of
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.in_turn import SequencePosition
from jaxfeed.plan.streams.window_node import WindowNode
from jaxfeed.plan.streams.windows import WindowPosition, as_stored, parse_position


def carried(old: Node, new: Node, position: Position, lane: Lane | None, step: int = 0) -> Position:
    """Returns the position from which `new` gives the rows that `old` has not.

    Args:
        step: About how many items `old` has given, for a new schedule of batch sizes.
    """
    if old is new or position is None or isinstance(position, EarlierPosition):
        return position
    if old.random_access:
        return at_row(Place.of(old, position, lane).rows_read)
    if isinstance(old, WindowNode):
        return _window(old, new, position, lane, step)
    if isinstance(old, Mix):
        assert isinstance(new, Mix)
        if position.ahead:
            return earlier(old, position._replace(ahead=0), position.ahead)
        return _mix(old, new, position, lane)
    if isinstance(old, LaneBatches):
        lanes = {
            number: carried(old.parent, new.parents[0], at, Lane(number, old.count))
            for number, at in position.lanes.items()
        }
        return position._replace(lanes=lanes)
    return with_inputs(
        old, position, lambda n, at: carried(old.parents[n], new.parents[n], at, lane, step)
    )


def earlier(old: Node, position: Position, skip: int = 0) -> EarlierPosition:
    return EarlierPosition(as_stored(outline_of(old)), as_stored(position), skip)


def _window(old: WindowNode, new: Node, position: Any, lane: Lane | None, step: int) -> Position:
    place = Place.of(old, position, lane)
    if place.used is None:
        return earlier(old, position)
    base, new_base = place.chain.base, base_of(new, place.chain)
    number = position.window + bool(place.used)
    assert isinstance(new, WindowNode)
    if any(stage.window_schedule for stage in new.chain.stages):  # a window is then a step
        was_scheduled = any(stage.window_schedule for stage in place.chain.stages)
        number = position.window if was_scheduled else step
    if base.random_access:
        inner = None
    elif place.used:
        inner = earlier(base, position.input, place.used)
    else:
        inner = carried(base, new_base, position.input, lane, place.first_row)
    return WindowPosition(number, 0, inner, place.rows_read)


def _mix(old: Mix, new: Mix, position: MixPosition, lane: Lane | None) -> MixPosition:
    old_names, new_names = (mix.names or range(len(mix.parts)) for mix in (old, new))
    counts = given_by_parts(old, position, lane)
    given = dict(zip(old_names, zip(old.parts, counts, position.parts, strict=True), strict=True))
    parked: dict[Any, Any] = dict(position.parked or {})
    parts, counts = [], []
    for name, part in zip(new_names, new.parts, strict=True):
        if name in given:
            was, count, at = given.pop(name)
            at = _parked(was, at) if isinstance(was, Dropped) else carried(was, part, at, lane)
        else:
            count, at = parked.pop(name, (0, None))
        parts.append(at)
        counts.append(count)
    parked |= {name: (count, _parked(was, at)) for name, (was, count, at) in given.items() if at}
    # Which parts have ended is forgotten. Each is found to have ended again at its next turn.
    turns = new.timeline(lane, {}).counts(position.rows)
    offsets = [count - turn for count, turn in zip(counts, turns, strict=True)]
    return MixPosition(position.rows, (), parts, offsets if any(offsets) else None, parked or None)


def _parked(part: Node, position: Position) -> Position:
    is_ready = position is None or isinstance(position, EarlierPosition)
    return position if is_ready else earlier(part, position)


def recalled(new: Node, position: EarlierPosition, lane: Lane | None) -> tuple[Node, Position]:
    """Returns the earlier node that can run in the place of `new`, and its position."""
    saved, old = (forms.as_it_was(new, position.outline, keeps) for keeps in (False, True))
    return old, in_form(saved, old, parse_position(saved, position.stored), lane)


def in_form(saved: Node, other: Node, position: Position, lane: Lane | None) -> Position:
    """Returns the same place in another form of the same plan, in which more nodes are streams."""
    if saved is other or position is None or isinstance(position, EarlierPosition):
        return position
    if lane is not None or isinstance(saved, Dropped | LaneBatches):
        return position
    if saved.random_access:
        return _stream_at(saved, other, Place.of(saved, position, None).rows_read)
    if isinstance(saved, WindowNode):
        assert isinstance(other, WindowNode)
        base, other_base = base_of(saved, other.chain), other.chain.base
        if base.random_access and not other_base.random_access:
            first_row = Place.of(saved, position, None).first_row
            return position._replace(input=_stream_at(base, other_base, first_row))
        return position._replace(input=in_form(base, other_base, position.input, None))
    return with_inputs(
        saved, position, lambda n, at: in_form(saved.parents[n], other.parents[n], at, None)
    )


def _stream_at(dataset: Node, stream: Node, rows: int) -> Position:
    """Returns the position of `stream` after so many items of `dataset`, which it equals."""
    if stream.random_access or not (rows := min(rows, dataset.length)):
        return at_row(rows)

    def inner(parent: int, rows: int) -> Position:
        return _stream_at(dataset.parents[parent], stream.parents[parent], rows)

    if isinstance(stream, WindowNode):
        base, number = dataset, rows if any(s.window_schedule for s in stream.chain.stages) else 0
        for _ in stream.chain.stages:
            grouping, base = grouping_of(base), base.parents[0]
            rows = min(grouping.rows_before(rows) if grouping else rows, base.length)
        at = None if stream.chain.base.random_access else _stream_at(base, stream.chain.base, rows)
        return WindowPosition(number, 0, at, rows)
    if isinstance(dataset, Mix):
        counts = dataset.parent_rows_read(rows)
        ended = tuple(
            (n, count) for n, count in enumerate(counts) if count == dataset.parts[n].length
        )
        return MixPosition(rows, ended, [inner(*each) for each in enumerate(counts)])
    if isinstance(dataset, Slice):
        return SlicePosition(passed := (dataset.start or 0) + rows, inner(0, passed))
    if isinstance(dataset, Zip):
        return [inner(number, rows) for number in range(len(dataset.parts))]
    if isinstance(dataset, Repeat):
        parent, number = 0, (rows - 1) // dataset.parent.length
        within = rows - number * dataset.parent.length
    else:
        assert isinstance(dataset, Concatenate)
        parent, within = (int(each[0]) for each in dataset.locate(np.array([rows - 1])))
        number, within = parent, within + 1
    taken = in_dataset(dataset, rows - within)
    return SequencePosition(number, inner(parent, within), dict(taken) or None)
