"""A mix at a checkpoint: what state keeps of it, and how its weights and its parts may change."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jaxfeed.algorithms import mixing
from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import StateError
from jaxfeed.ops.join import RowJoin
from jaxfeed.ops.mix_cursors import MixPosition
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import comparison, forms, outline, refusals, taken
from jaxfeed.plan.recipes.carrying import carried, earlier
from jaxfeed.plan.recipes.outline import (
    Compound,
    Difference,
    Dropped,
    Outline,
    outline_of,
    part_name,
)
from jaxfeed.plan.recipes.places import Visit
from jaxfeed.plan.recipes.refusals import Reading
from jaxfeed.plan.recipes.taken import Counts
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.positions import parse_position
from jaxfeed.rows.indices import ENDLESS

_MOST_WEIGHTS = 32  # of parts without names; state must not grow with those, so more are hashed


class _Stored(NamedTuple):
    """The settings of a mix.

    Attributes:
        phases: Each start row with its quotas, or a hash of them.
        is_stream: As in `MixChanges`, but 0 or 1.
        random_stages: That of its traits, which depends on the parts.
        parts: The outline of each part by name, if they have names.
    """

    phases: Any
    is_stream: int
    random_stages: int
    parts: dict[str, Any] | None


@dataclasses.dataclass(frozen=True, eq=False)
class MixChanges(RowJoin, Compound):
    """The options of a `Mix`, and all that it does when they change.

    Attributes:
        earlier_random_stages: In a plan that is rebuilt from saved state, what its traits had,
            which a part that has been dropped no longer tells.
        is_stream: It is a stream even if its parts are Datasets, so each has a position of its own.
        may_leave_rows: The user has said how it ends.
        names: The name of each part, if they have names. They are sorted.
        listed: The names in the user's order, which is that of the same mix without names.
    """

    schedule: mixing.Schedule
    _: dataclasses.KW_ONLY
    earlier_random_stages: int = 0
    is_stream: bool = False
    may_leave_rows: bool = True
    names: tuple[str, ...] | None = None
    listed: tuple[str, ...] | None = None

    def timeline(self, lane: Lane | None, lengths: Mapping[int, int]) -> mixing.Timeline:
        """Returns the turns in a lane, given the lengths of the parts that are known to end."""
        schedule = self.schedule
        if lane is not None:  # or all lanes would read the same part at once
            schedule = dataclasses.replace(schedule, seed=lane.distinct(schedule.seed))
        return mixing.Timeline(schedule, [lengths.get(n, ENDLESS) for n in range(len(self.parts))])

    # What state keeps.

    def stored(self) -> _Stored:
        parts = self.names and dict(zip(self.names, map(outline_of, self.parts), strict=True))
        return _Stored(
            self._phases(), int(self.is_stream), self.traits.random_stages, parts or None
        )

    def fixed(self) -> list[Any]:
        count = None if self.names else len(self.parts)
        return [[self.name, count, self.schedule.on_exhausted], self.schedule.seed, None, None]

    def _phases(self) -> Any:
        phases = [[start, *quotas] for start, quotas in self.schedule.phases]
        return (
            outline.hashed(phases)
            if not self.names and sum(map(len, phases)) > _MOST_WEIGHTS
            else phases
        )

    def differences(self, stored: Any, compares_data: bool, where: str) -> Iterator[Difference]:
        was = _Stored(*stored)
        parts, names = was.parts or {}, self.names or ()
        for name in sorted(set(parts) ^ set(names)):
            change = "gone" if name in parts else "new"
            yield Difference("sources", f"{part_name(name, where)} is {change}")
        if list(parts) == list(names) and was.phases != self._phases():
            text = f"the mix in {where} has other weights"
            if isinstance(was.phases, str):
                yield Difference(None, f"{text}, and too many to keep for parts without names")
            else:
                yield Difference("weights", text + self._shares())
        for name, part in zip(names, self.parts, strict=False):
            if name in parts:
                yield from comparison.differences(
                    parts[name], part, compares_data, part_name(name, where)
                )

    def _shares(self) -> str:
        quotas = self.schedule.phases[0][1]
        pairs = zip(self.names or range(len(quotas)), quotas, strict=True)
        shares = ", ".join(f"{name!r}: {quota / sum(quotas):.3g}" for name, quota in pairs)
        return f" ({shares})" if len(self.schedule.phases) == 1 else ""

    def as_it_was(self, stored: Any, rebuild: Callable[[Node], Node], keeps_form: bool) -> Node:
        was, schedule = _Stored(*stored), self.schedule
        names, by_name = (
            was.parts and tuple(was.parts),
            dict(zip(self.names or (), self.parts, strict=False)),
        )
        if was.parts is None:
            parts = tuple(map(rebuild, self.parts))
        else:
            parts = tuple(
                forms.as_it_was(by_name[name], own, keeps_form)
                if name in by_name and not isinstance(by_name[name], Dropped)
                else forms.dropped(Outline(*own))
                for name, own in was.parts.items()
            )
        if names != self.names or was.phases != self._phases():
            phases = tuple((start, tuple(quotas)) for start, *quotas in was.phases)
            schedule = dataclasses.replace(schedule, phases=phases)
        is_stream = not self.random_access if keeps_form else bool(was.is_stream)
        mix = type(self)(
            parts,
            schedule,
            is_stream=is_stream,
            names=names or None,
            earlier_random_stages=was.random_stages,
        )
        is_same = (parts, schedule, mix.names) == (self.parts, self.schedule, self.names)
        return self if is_same and mix.random_access == self.random_access else mix

    def before_names(self, pairs: list[tuple[Node, Node]]) -> tuple[Node, Node]:
        order = [(self.names or ()).index(name) for name in self.listed or self.names or ()]
        phases = tuple((at, tuple(quotas[n] for n in order)) for at, quotas in self.schedule.phases)
        schedule, (unnamed, named) = (
            dataclasses.replace(self.schedule, phases=phases),
            zip(*(pairs[n] for n in order), strict=True),
        )
        mix = type(self)(unnamed, schedule, is_stream=self.is_stream)
        return mix, mix.with_options(parts=named, names=self.listed or self.names)

    # Its position.

    def position_of(self, stored: Any) -> MixPosition:
        position = MixPosition(*stored)
        parked = position.parked and {
            n: (rows, parse_position(self, at)) for n, (rows, at) in position.parked.items()
        }
        return position._replace(
            ended=tuple((n, rows) for n, rows in position.ended), parked=parked
        )

    def with_inputs(self, position: MixPosition, lane: Lane | None, visit: Visit) -> Position:
        return position._replace(parts=[visit(n, at, lane) for n, at in enumerate(position.parts)])

    def position_after(self, rows: int, inner: Callable[[int, int], Position]) -> Position:
        counts = list(enumerate(self.parent_rows_read(rows)))
        ended = tuple((n, count) for n, count in counts if count == self.parts[n].length)
        return MixPosition(rows, ended, [inner(*each) for each in counts])

    def check_change(self, new: Self, position: MixPosition | None, reading: Reading) -> None:
        at = position or MixPosition(0, (), [None] * len(self.parts))
        reading = reading.replace(ahead=reading.ahead + at.ahead)
        kept: dict[Any, Node] = dict(
            zip(new.names or range(len(new.parts)), new.parts, strict=True)
        )
        for number, (part, own) in enumerate(zip(self.parts, at.parts, strict=True)):
            name = self.names[number] if self.names else number
            where = part_name(name, reading.where) if isinstance(name, str) else reading.where
            is_read = self.schedule.reads(number, at.rows) and number not in dict(at.ended)
            inner = reading.replace(where=where)
            inner = inner if is_read else inner.replace(ahead=0, holder=None, regrouper=None)
            if name in kept:
                refusals.check(part, kept[name], own, inner)
            elif inner.holder or (inner.ahead and part.length is None):
                raise StateError(
                    f"{where[0].upper()}{where[1:]} cannot be dropped yet: the open window of "
                    f"{inner.holder or 'a later map or batch'} holds rows of it. Give it weight "
                    '0 with allow={"weights"}, and drop it at a later checkpoint, when that window '
                    "has ended."
                )
        for name, (_, parked) in (at.parked or {}).items():
            if name in kept:
                where = part_name(name, reading.where)
                refusals.check_earlier(
                    kept[name], parked, reading.afresh(where=where), returns=True
                )

    def check_rows(self, new: Self, rows: int, where: str) -> None:
        if (self.names, self.schedule) != (new.names, new.schedule):
            raise refusals.read_as_dataset(self, where)
        super().check_rows(new, rows, where)
        if self.parent_rows_read(rows) != new.parent_rows_read(rows):
            raise StateError(f"The run has passed the end of a part of the mix in {where}.")

    def carry(self, new: Self, position: MixPosition, lane: Lane | None, step: int) -> Position:
        if position.ahead:
            return earlier(
                self, position._replace(ahead=0, seen=None), position.ahead, position.seen
            )
        old_names, new_names = (mix.names or range(len(mix.parts)) for mix in (self, new))
        counts = self._given(position, lane)
        given = dict(
            zip(old_names, zip(self.parts, counts, position.parts, strict=True), strict=True)
        )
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
        parked |= {
            name: (count, _parked(was, at)) for name, (was, count, at) in given.items() if at
        }
        # Which parts have ended is forgotten. Each is found to have ended again at its next turn.
        turns = new.timeline(lane, {}).counts(position.rows)
        offsets = [count - turn for count, turn in zip(counts, turns, strict=True)]
        return MixPosition(
            position.rows, (), parts, offsets if any(offsets) else None, parked or None
        )

    # The rows that each part has given, by arithmetic alone.

    def rows_given(self, rows: int) -> Counts:
        given = self.parent_rows_read(rows)
        return self._by_path(given, map(taken.in_dataset, self.parts, given))

    def rows_taken(self, position: Any, lane: Lane | None, ahead: int, held: Any) -> Counts:
        at = position or MixPosition(0, (), [None] * len(self.parts))
        before, after = (self._given(at, lane, more) for more in (0, ahead + at.ahead))
        inner = (
            taken.rows_taken(part, own, lane, later - now)
            for part, own, now, later in zip(self.parts, at.parts, before, after, strict=True)
        )
        parked = Counts({name: count for name, (count, _) in (at.parked or {}).items()})
        return self._by_path(after, inner) + parked

    def ahead_by_part(self, position: Any, lane: Lane | None, ahead: float) -> Sequence[float]:
        at = position or MixPosition(0, (), [None] * len(self.parts))
        before, after = (self._given(at, lane, more) for more in (0, round(ahead) + at.ahead))
        return [later - now for now, later in zip(before, after, strict=True)]

    def _given(self, position: MixPosition, lane: Lane | None, ahead: int = 0) -> list[int]:
        """Returns how many rows each part has given, once `ahead` more have been taken."""
        offsets, lengths = position.offsets or [0] * len(self.parts), dict(position.ended)
        for number, part in enumerate(self.parts if ahead and lane is None else ()):
            if part.random_access:
                lengths.setdefault(number, part.length - offsets[number])
        timeline = self.timeline(lane, lengths)
        turns = timeline.counts(min(position.rows + ahead, timeline.length))
        return [turn + offset for turn, offset in zip(turns, offsets, strict=True)]

    def _by_path(self, given: Iterable[int], inner: Iterable[Counts]) -> Counts:
        """Joins the rows that each part has given with the counts of the mixes inside each."""
        counts = Counts()
        for number, (rows, within) in enumerate(zip(given, inner, strict=True)):
            if self.names:
                counts[name := self.names[number]] += rows
                within = Counts({f"{name}/{path}": count for path, count in within.items()})
            counts.update(within)
        return counts


def _parked(part: Node, position: Position) -> Position:
    is_ready = position is None or isinstance(position, EarlierPosition)
    return position if is_ready else earlier(part, position)
