"""Finds, before anything is read, the changes that would lose or repeat rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import StateError
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import carrying
from jaxfeed.plan.recipes.outline import differences, is_opaque, value_of
from jaxfeed.plan.recipes.places import Place, base_of
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.positions import WindowPosition
from jaxfeed.plan.streams.window_node import chain_of
from jaxfeed.rows.indices import ENDLESS

if TYPE_CHECKING:
    from jaxfeed.plan.relay import Relay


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
        check_earlier(new, position, reading)
        position = None  # what the open windows hold after that is under `old`
    if old is new or not (position or reading.ahead or reading.is_past):
        return
    if old.random_access:
        rows = Place.of(old, position, reading.lane).rows_read + reading.ahead
        rows = min(rows * (reading.lane.lanes if reading.lane else 1), old.length)
        check_dataset(old, new, ENDLESS if reading.is_past else rows, reading.where)
    elif chain_of(old):
        _check_window(old, new, position, reading)
    elif old.parents:
        cast("Relay", old).check_change(new, position, reading)


def check_earlier(new: Node, position: EarlierPosition, reading: Reading) -> None:
    for found in differences(position.outline, new, reading.compares_data, reading.where):
        if found.word is None:
            raise StateError(
                f"Since it was last read, {found.text}. Build it as it was, or give it a new name, "
                "and it starts at its beginning."
            )
    old, inner = carrying.recalled(new, position, reading.lane)
    check(old, new, inner, reading.replace(ahead=reading.ahead + position.skip))


def _check_window(old: Node, new: Node, position: Any, reading: Reading) -> None:
    place, later, stage = Place.of(old, position, reading.lane), reading.regrouper, new
    is_open = place.used is None or bool(reading.ahead)
    for was in reversed(place.chain.stages):
        changed = was.setting if value_of(was) != value_of(stage) else None
        if changed and changed.if_open and is_open:
            raise StateError(changed.if_open)
        if changed and changed.finish and later:
            raise StateError(
                f"{changed.what} in {reading.where} cannot change under {later}, whose open window "
                f"holds rows of the earlier length. Put {later} before {was.name}, from the run's "
                "start."
            )
        if is_open and was.windowing.rows_per_item is None:
            later = was.name
        stage = stage.parents[0]
    per_item = place.chain.rows_per_item(place.position.window)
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


def check_dataset(old: Node, new: Node, rows: int, where: str) -> None:
    """Raises unless two Datasets begin with the same `rows` items."""
    if old is not new and rows and not is_opaque(old):
        getattr(old, "check_rows", functools.partial(check_parents, old))(new, rows, where)


def check_parents(old: Node, new: Node, rows: int, where: str) -> None:
    """What `check_dataset` does for a node that has no more to say."""
    changed = old.setting if value_of(old) != value_of(new) else None
    if changed and changed.word != "duration":
        raise read_as_dataset(old, where)
    for was, parent, bound in zip(
        old.parents, new.parents, old.parent_rows_read(rows), strict=True
    ):
        check_dataset(was, parent, bound, where)
    if changed and rows > min(old.length, new.length):
        raise passed(old, where)


def read_as_dataset(old: Node, where: str) -> StateError:
    return StateError(
        f"The {old.name} in {where} cannot change, because a later stage, such as shuffle, "
        "select, with_index, interleave, or a slice under lanes=, reads it as a Dataset. From "
        "the run's start, move that stage into the parts, or call take on the batches."
    )


def passed(old: Node, where: str) -> StateError:
    setting = old.setting
    assert setting is not None
    return StateError(
        f"The run has passed {setting.what} in {where}, or has read those rows in an order that "
        f"depends on it, so it must stay as it was. Change only counts that lie ahead."
    )
