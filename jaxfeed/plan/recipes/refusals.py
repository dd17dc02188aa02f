"""Finds, before anything is read, the changes that would lose or repeat rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import NoRowsError, StateError
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import carrying
from jaxfeed.plan.recipes.comparison import differences
from jaxfeed.plan.recipes.outline import NO_LONGER_SKIPS, is_opaque, value_of
from jaxfeed.plan.recipes.places import (
    Place,
    below_functions,
    chains_down_to,
    counterparts,
    kept,
    unwrapped,
)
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
        epoch: The one that the node is in.
        order_epoch: The one whose order it is read in.
        is_repeated: A later stage makes epochs of it.
        has_one_order: All those epochs read it as the first did, since a slice lies between.
        joins: Collects, by `where` and the new plan's source of shards, each list of them that the
            run has read, with the first epoch that no lane has begun with it.
    """

    compares_data: bool
    allowed: frozenset[str]
    where: str = "the plan"
    lane: Lane | None = None
    ahead: int = 0
    holder: str | None = None
    regrouper: str | None = None
    is_past: bool = False
    advance: Callable[[Node, Position, int, "Reading"], Position] | None = None
    epoch: int = 0
    order_epoch: int = 0
    is_repeated: bool = False
    has_one_order: bool = False
    joins: dict[tuple[str, Node], dict[Any, int]] = dataclasses.field(default_factory=dict)

    def afresh(self, **changes: Any) -> "Reading":
        """Returns how a node is read that no open window reaches."""
        return self.replace(ahead=0, holder=None, regrouper=None, is_past=False).replace(**changes)

    def replace(self, **changes: Any) -> "Reading":
        return dataclasses.replace(self, **changes)


def check(old: Node, new: Node, position: Position, reading: Reading) -> None:
    """Raises a `StateError` unless `carrying.carried` would be exact."""
    if isinstance(position, EarlierPosition):
        check_earlier(new, position, reading)
        position = None  # what the open windows hold after that is under `old`
    if old is new or not (position or reading.ahead or reading.is_past):
        return
    if (old := unwrapped(old, new)).random_access:
        if reading.lane and not below_functions(new).random_access:
            raise StateError(
                f"A new stage in {reading.where} makes a Stream of a Dataset that the lanes have "
                "been sharing by rows. Put it after repeat, just before pack, mix or batch."
            )
        rows = Place.of(old, position, reading.lane).rows_read + reading.ahead
        rows = min(rows * (reading.lane.lanes if reading.lane else 1), old.length)
        check_dataset(old, new, ENDLESS if reading.is_past else rows, reading.where)
    elif chain_of(old):
        _check_window(old, new, position, reading)
    elif old.parents:
        cast("Relay", old).check_change(kept(old, new), position, reading)
    elif old.own_traits.has_shards:
        known = reading.joins.setdefault((reading.where, kept(old, new)), {})
        for until, shards in cast(Any, old).joins:
            if reading.has_one_order and until == ENDLESS:
                raise StateError(
                    f"Shards cannot be added in {reading.where}, since a take or skip before "
                    "repeat keeps the same rows in every epoch. Leave them out there. In a mix "
                    "with names, they can be a new part."
                )
            known[shards] = max(
                known.get(shards, 0), reading.epoch + 1 if until == ENDLESS else until
            )


def check_earlier(
    new: Node, position: EarlierPosition, reading: Reading, returns: bool = False
) -> None:
    """`returns` says that this is a part that was dropped, whose changes no restore has seen."""
    for found in differences(position.outline, new, reading.compares_data, reading.where):
        if returns and found.word in {"functions", "shards"} - reading.allowed:
            raise StateError(f'Since it was last read, {found.text}. Add "{found.word}" to allow.')
        if found.word is None:
            raise StateError(
                f"Since it was last read, {found.text}. Build it as it was, or give it a new name, "
                "and it starts at its beginning."
            )
    old, inner = carrying.recalled(new, position, reading.lane)
    check(old, new, inner, reading.replace(ahead=reading.ahead + position.skip))
    if reading.advance and position.skip and not old.random_access:
        check(old, new, reading.advance(old, inner, position.skip, reading), reading)


def _check_window(old: Node, new: Node, position: Any, reading: Reading) -> None:
    place, later = Place.of(old, position, reading.lane), reading.regrouper
    stages = counterparts(place.chain, new)
    _check_stages(place, stages[0], old, new, reading.where)
    is_open = place.used is None or bool(reading.ahead)
    for was, stage in zip(place.chain.stages[::-1], stages[::-1], strict=True):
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
    per_item = place.chain.rows_per_item(place.position.window)
    ahead = place.rows_read - place.first_row + reading.ahead * (per_item or 1)
    holder = later if place.used is None else reading.holder
    inner = reading.replace(ahead=ahead, holder=holder, regrouper=later)
    base = place.chain.base
    at = WindowPosition(0, 0, None, place.first_row) if base.random_access else place.position.input
    check(base, new_base := stages[0].parents[0], at, inner)
    # Only reading the window tells whether it has reached a count.
    if reading.advance and base is not new_base and not base.random_access:
        after = reading.advance(base, at, place.rows_read - place.first_row, reading)
        check(base, new_base, after, inner.replace(ahead=0, holder=None, regrouper=None))


def _check_stages(place: Place, first: Node, old: Node, new: Node, where: str) -> None:
    """`first` stands for the earlier chain's first stage."""
    base, lowest = place.chain.base, chains_down_to(first, new)[-1]
    if not base.random_access and kept(base, first.parents[0]) in lowest.stages:
        raise StateError(f"A map in {where} {NO_LONGER_SKIPS}.")
    if place.used is None and not carrying.only_gains_maps(old, new):
        check_fields(old, new, old.name, where)


def check_fields(old: Node, new: Node, holder: str, where: str) -> None:
    """Raises unless the rows of `old`, which an open window holds, can stand for those of `new`."""
    with contextlib.suppress(NoRowsError):
        before, after = ({f.path: f.spec.dtype for f in each.schema.fields} for each in (old, new))
        if before != after:
            raise StateError(
                f"The open window of {holder} in {where} holds {old.schema.spec_tree()}, but "
                f"the new plan gives {new.schema.spec_tree()} there. Keep the fields and their "
                "dtypes, and change them in a later map."
            )


def check_dataset(old: Node, new: Node, rows: int, where: str) -> None:
    """Raises unless two Datasets begin with the same `rows` items."""
    if old is not (new := kept(old, new)) and rows and not is_opaque(old):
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
    if changed and rows > min(old.length, ENDLESS if new.length is None else new.length):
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
