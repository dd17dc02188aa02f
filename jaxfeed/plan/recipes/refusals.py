"""Finds, before anything is read, the changes that would lose or repeat rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import StateError
from jaxfeed.ops.bucket import Bucket
from jaxfeed.ops.concatenate import Concatenate
from jaxfeed.ops.lanes import LaneBatches
from jaxfeed.ops.mix import Mix, MixPosition
from jaxfeed.ops.pack import Pack
from jaxfeed.ops.repeat import Repeat
from jaxfeed.ops.slice import Slice
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.recipes import carrying
from jaxfeed.plan.recipes.outline import Dropped, differences, is_opaque, part_name
from jaxfeed.plan.recipes.places import Place, base_of, rows_per_item, with_inputs
from jaxfeed.plan.recipes.settings import setting_of, value_of
from jaxfeed.plan.streams.chain import Chain
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.in_turn import SequencePosition
from jaxfeed.plan.streams.window_node import WindowNode
from jaxfeed.plan.streams.windows import WindowPosition
from jaxfeed.rows.indices import ENDLESS


@dataclasses.dataclass(frozen=True)
class Reading:
    """How the later stages are reading a node.

    Attributes:
        ahead: Their open windows hold about this many of its items after its position.
        holder: The stage whose open window must read those items again, if any.
        regrouper: A later stage whose windows hold whole rows of the earlier length.
        is_past: The run has been to the node's end before.
        advance: If counts have changed, returns a node's position after some more of its items.
    """

    compares_data: bool
    where: str = "the plan"
    lane: Lane | None = None
    ahead: int = 0
    holder: str | None = None
    regrouper: str | None = None
    is_past: bool = False
    advance: Callable[[Node, Position, int, Lane | None], Position] | None = None

    def replace(self, **changes: Any) -> "Reading":
        return dataclasses.replace(self, **changes)


def check(old: Node, new: Node, position: Position, reading: Reading) -> None:
    """Raises a `StateError` unless `carrying.carried` would be exact."""
    if isinstance(position, EarlierPosition):
        _check_earlier(new, position, reading)
        position = None  # what the open windows hold after that is under `old`
    if old is new or not (position or reading.ahead or reading.is_past):
        return
    if old.random_access:
        rows = Place.of(old, position, reading.lane).rows_read + reading.ahead
        rows = min(rows * (reading.lane.lanes if reading.lane else 1), old.length)
        check_dataset(old, new, ENDLESS if reading.is_past else rows, reading.where)
    elif isinstance(old, WindowNode):
        _check_window(old, new, position, reading)
    elif isinstance(old, Mix):
        assert isinstance(new, Mix)
        _check_mix(old, new, position, reading)
    elif isinstance(old, LaneBatches):
        for number, at in position.lanes.items() if position else [(0, None)]:
            check(old.parent, new.parents[0], at, reading.replace(lane=Lane(number, old.count)))
    else:
        _check_others(old, new, position, reading)


def _check_earlier(new: Node, position: EarlierPosition, reading: Reading) -> None:
    for found in differences(position.outline, new, reading.compares_data, reading.where):
        if found.word is None:
            raise StateError(
                f"Since it was last read, {found.text}. Build it as it was, or give it a new name, "
                "and it starts at its beginning."
            )
    old, inner = carrying.recalled(new, position, reading.lane)
    check(old, new, inner, reading.replace(ahead=reading.ahead + position.skip))


def _check_window(old: WindowNode, new: Node, position: Any, reading: Reading) -> None:
    place, later, stage = Place.of(old, position, reading.lane), reading.regrouper, new
    is_open = place.used is None or bool(reading.ahead)
    for was in reversed(place.chain.stages):
        op, has_changed = getattr(was, "op", None), value_of(was) != value_of(stage)
        if has_changed and isinstance(op, Bucket) and is_open:
            raise StateError(
                "bucket's batch sizes cannot change while one of its windows is open, since the "
                "rest of that window would not fill the new batches. Change them at a step where "
                "a window ends, or use padded_batch with widths=."
            )
        if has_changed and isinstance(op, Pack) and later:
            raise StateError(
                f"pack's length in {reading.where} cannot change under {later}, whose open window "
                f"holds rows of the earlier length. Put {later} before pack, from the run's start."
            )
        if is_open and rows_per_item(Chain(was.parent, (was,)), 0) is None:
            later = was.name
        stage = stage.parents[0]
    per_item = rows_per_item(place.chain, place.position.window)
    ahead = place.rows_read - place.first_row + reading.ahead * (per_item or 1)
    holder = later if place.used is None else reading.holder
    inner = reading.replace(ahead=ahead, holder=holder, regrouper=later)
    base = place.chain.base
    at = WindowPosition(0, 0, None, place.first_row) if base.random_access else place.position.input
    check(base, new_base := base_of(new, place.chain), at, inner)
    # Only reading the window tells whether it has reached a count.
    if reading.advance and base is not new_base and not base.random_access:
        after = reading.advance(base, at, place.rows_read - place.first_row, reading.lane)
        check(base, new_base, after, inner.replace(ahead=0, holder=None, regrouper=None))


def _check_mix(old: Mix, new: Mix, position: MixPosition | None, reading: Reading) -> None:
    at = position or MixPosition(0, (), [None] * len(old.parts))
    reading = reading.replace(ahead=reading.ahead + at.ahead)
    kept: dict[Any, Node] = dict(zip(new.names or range(len(new.parts)), new.parts, strict=True))
    for number, (part, own) in enumerate(zip(old.parts, at.parts, strict=True)):
        name = old.names[number] if old.names else number
        where = part_name(name, reading.where) if isinstance(name, str) else reading.where
        is_read = old.schedule.reads(number, at.rows) and number not in dict(at.ended)
        inner = reading.replace(where=where)
        inner = inner if is_read else inner.replace(ahead=0, holder=None, regrouper=None)
        if name in kept:
            check(part, kept[name], own, inner)
        elif inner.holder or (inner.ahead and part.length is None):
            raise StateError(
                f"{where[0].upper()}{where[1:]} cannot be dropped yet: the open window of "
                f"{inner.holder or 'a later map or batch'} holds rows of it. Give it weight 0 with "
                'allow={"weights"}, and drop it at a later checkpoint, when that window has ended.'
            )
    for name, (_, parked) in (at.parked or {}).items():
        if name in kept:
            where = part_name(name, reading.where)
            _check_earlier(kept[name], parked, Reading(reading.compares_data, where, reading.lane))


def _check_others(old: Node, new: Node, position: Any, reading: Reading) -> None:
    number = position.number if isinstance(position, SequencePosition) else 0
    if isinstance(old, Slice):
        assert isinstance(new, Slice)
        reached = min((position.passed if position else 0) + reading.ahead, old.stop)
        if old.stop != new.stop and (reading.is_past or reached > new.stop):
            raise _passed(old, reading.where)
    elif isinstance(old, Repeat):
        assert isinstance(new, Repeat)
        if old.count != new.count and (reading.is_past or number >= new.count):
            raise _passed(old, reading.where)
        reading = reading.replace(is_past=reading.is_past or number > 0)
        if old.parent.length != ENDLESS:  # an open window may reach into the next pass
            check(old.parent, new.parent, None, reading)
    elif isinstance(old, Concatenate):
        for other, (was, part) in enumerate(zip(old.parts, new.parents, strict=True)):
            if other < number:
                check(was, part, None, Reading(reading.compares_data, reading.where, is_past=True))
            elif other > number and old.parts[number].length != ENDLESS and reading.holder:
                _check_for_dropped(was, part, reading)
    if position is None:
        for was, parent in zip(
            old.parents[: 1 if isinstance(old, Concatenate) else None], new.parents, strict=False
        ):
            check(was, parent, None, reading)
    else:
        with_inputs(old, position, lambda n, at: check(old.parents[n], new.parents[n], at, reading))


def _check_for_dropped(old: Node, new: Node, reading: Reading) -> None:
    """An open window may reach into a later part of a concatenation."""
    if any(isinstance(stage, Dropped) for stage in stages_of(old)):
        check(old, new, None, reading)


def check_dataset(old: Node, new: Node, rows: int, where: str) -> None:
    """Raises unless two Datasets begin with the same `rows` items."""
    if old is new or not rows or is_opaque(old):
        return
    is_same_mix = not isinstance(old, Mix) or (
        isinstance(new, Mix) and (old.names, old.schedule) == (new.names, new.schedule)
    )
    setting = setting_of(old)
    has_changed = setting is not None and setting.value != value_of(new)
    if not is_same_mix or (has_changed and setting and setting.word != "duration"):
        raise StateError(
            f"The {old.name} in {where} cannot change, because a later stage, such as shuffle, "
            "select, with_index, interleave, or a slice under lanes=, reads it as a Dataset. From "
            "the run's start, move that stage into the parts, or call take on the batches."
        )
    for was, parent, bound in zip(
        old.parents, new.parents, old.parent_rows_read(rows), strict=True
    ):
        check_dataset(was, parent, bound, where)
    counts_from_end = isinstance(old, Slice) and min(old.start or 0, old.stride) < 0
    if has_changed and (rows > min(old.length, new.length) or counts_from_end):
        raise _passed(old, where)
    if isinstance(old, Mix) and old.parent_rows_read(rows) != new.parent_rows_read(rows):
        raise StateError(f"The run has passed the end of a part of the mix in {where}.")


def _passed(old: Node, where: str) -> StateError:
    setting = setting_of(old)
    assert setting is not None
    return StateError(
        f"The run has passed {setting.what} in {where}, or has read those rows in an order that "
        f"depends on it, so it must stay as it was. Change only counts that lie ahead."
    )
