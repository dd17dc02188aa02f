"""Maps each position of a mix to a part and a row, without state and in integer arithmetic.

The weights become integer quotas, whose sum is the period. A period is cut into blocks. The quotas
are spread evenly over the blocks, and the seed permutes the positions within each block. So the
proportions are exact over every period and close over any range, and locating a position takes the
work of one block, however far into the mix it is.

These rules decide the order of users' data: never change them.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms import randomness
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, groups
from jaxfeed.rows.spec import Array

_MAX_PERIOD = 2**20
_FEWEST_FOR_NUMPY = 12  # positions; Python's own arithmetic is quicker for fewer
_BLOCK = 64
_FEWEST_TO_COMPILE = 32  # parts


def quotas(weights: Any, parts: int, names: Sequence[str] | None = None) -> tuple[int, ...]:
    """Returns how many rows each part supplies in one period.

    Proportions that are simple fractions (0.7 and 0.3, or thirds) are kept exactly. Others are
    rounded to the longest period by the largest remainder method.
    """
    arguments.ordered("The weights of mix", weights)
    weights = _in_order(weights, names)
    if not isinstance(weights, Iterable) or len(weights := list(weights)) != parts:
        raise SpecError(f"mix has {parts} parts, but the weights are {weights!r}. Give one each.")
    for weight in weights:
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise SpecError(f"mix: the weight {weight!r} is not a finite number of at least 0.")
    exact = [Fraction(int(w) if isinstance(w, numbers.Integral) else float(w)) for w in weights]
    if not (total := sum(exact)):
        raise SpecError(f"mix: the weights {weights} are all 0. Make at least one positive.")
    ratios = [weight / total for weight in exact]

    simple = [ratio.limit_denominator(_MAX_PERIOD) for ratio in ratios]
    period = math.lcm(*(ratio.denominator for ratio in simple))
    if period <= _MAX_PERIOD and sum(simple) == 1:
        result = [int(ratio * period) for ratio in simple]
    else:
        result = [int(ratio * _MAX_PERIOD) for ratio in ratios]
        by_remainder = sorted(range(parts), key=lambda i: result[i] - ratios[i] * _MAX_PERIOD)
        for part in by_remainder[: _MAX_PERIOD - sum(result)]:
            result[part] += 1
    for part, (weight, quota) in enumerate(zip(weights, result, strict=True)):
        if weight and not quota:
            raise SpecError(
                f"mix: part {names[part] if names else part!r} has weight {weight!r}, under "
                f"1/{_MAX_PERIOD} of the total, "
                "so it would never be read. Raise it, or write 0 to leave the part out."
            )
    return tuple(result)


def _in_order(weights: Any, names: Sequence[str] | None) -> Any:
    if names is None:
        if isinstance(weights, Mapping):
            raise SpecError(
                f"mix: the weights {weights!r} have names, but the parts have none. Pass the parts "
                "as a dict with the same names."
            )
        return weights
    if not isinstance(weights, Mapping):
        raise SpecError(
            f"mix: the parts have names, but the weights are {weights!r}. Pass a dict with a "
            f"weight for each of {list(names)}."
        )
    if unknown := [name for name in weights if name not in names]:
        raise SpecError(f"mix: the weights name {unknown}, but the parts are {list(names)}.")
    if missing := [name for name in names if name not in weights]:
        raise SpecError(f"mix: the weights leave out {missing}. Give each part one; 0 is allowed.")
    return [weights[name] for name in names]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The checked arguments of a mix. Each of `phases` is a start row and the quotas from it on."""

    phases: tuple[tuple[int, tuple[int, ...]], ...]
    seed: int
    on_exhausted: str

    @classmethod
    def of(
        cls,
        weights: Any,
        parts: int,
        seed: int,
        on_exhausted: str,
        names: Sequence[str] | None = None,
    ) -> Self:
        is_schedule = isinstance(weights, Mapping) and not any(isinstance(k, str) for k in weights)
        by_row = weights if is_schedule else {0: weights}
        phases = sorted(
            (arguments.integer("A start row in mix's weights", start, 0), quotas(row, parts, names))
            for start, row in by_row.items()
        )
        if not phases or phases[0][0] != 0:
            raise SpecError(f"mix: the schedule {weights!r} has no weights for row 0. Add them.")
        return cls(
            tuple(phases),
            arguments.integer("seed", seed),
            arguments.choice("on_exhausted", on_exhausted, ("stop", "continue")),
        )

    def for_lanes(self, lanes: int) -> Self:
        """Returns the schedule of one lane, given that the start rows count all of them."""
        phases = {-(-start // lanes): quotas for start, quotas in self.phases}
        return dataclasses.replace(self, phases=tuple(phases.items()))

    def cycle(self, cycles: Sequence[int]) -> int:
        """Returns about how many rows of the mix it takes to read `cycles[i]` rows of each part."""
        return self.phases[-1][0] + max(
            rows * sum(phase_quotas) // quota
            for _, phase_quotas in self.phases
            for rows, quota in zip(cycles, phase_quotas, strict=True)
            if quota
        )

    def begun(self, rows_read: int) -> list[tuple[int, tuple[int, ...]]]:
        """Returns the phases that decide the first `rows_read` rows."""
        return [phase for phase in self.phases if phase[0] < max(rows_read, 1)]

    def reads(self, part: int, from_row: int) -> bool:
        """Whether a part has any weight from a row on."""
        ends = [*(start for start, _ in self.phases[1:]), ENDLESS]
        pairs = zip(self.phases, ends, strict=True)
        return any(quotas[part] and end > from_row for (_, quotas), end in pairs)


class Phase:
    """An endless mixture with fixed quotas. Positions count from the phase's own start."""

    def __init__(self, quotas: Sequence[int], seed: int, start: int) -> None:
        common = math.gcd(*quotas)
        self._quotas = [quota // common for quota in quotas]
        self._period, self._quota_array = sum(self._quotas), np.array(self._quotas, np.int64)
        self._block_size = min(self._period, _BLOCK)
        self._key = randomness.key("mix", seed, start)

    def _counts_at_edges(self, positions: Array) -> Array:
        """Returns the rows that each part has supplied before each block edge in `positions`."""
        if len(positions) < _FEWEST_FOR_NUMPY:
            return np.array([self._counts_at(position) for position in positions.tolist()])
        return np.stack(self._counts_at(positions), axis=1)

    def _counts_at(self, position: Any) -> list[Any]:
        """Does the work of `_counts_at_edges`, on one int or on an array of them."""
        periods, left = divmod(position, self._period)
        counts, unassigned = [periods * 0] * len(self._quotas), self._period
        for part, quota in enumerate(self._quotas):
            if quota:
                taken = (left * quota + unassigned // 2) // unassigned
                counts[part] = periods * quota + taken
                left, unassigned = left - taken, unassigned - quota
        return counts

    def _block_start(self, positions: Any) -> Any:
        return positions - positions % self._period % self._block_size

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Returns the part at each position, and how many rows that part has supplied before."""
        if len(self._quotas) >= _FEWEST_TO_COMPILE:
            from jaxfeed.algorithms import order_kernels

            return order_kernels.locate(positions, self._quota_array, self._block_size, self._key)
        starts, block = np.unique(self._block_start(positions), return_inverse=True)
        sizes = np.minimum(self._block_size, self._period - starts % self._period)
        before, after = np.split(self._counts_at_edges(np.concatenate([starts, starts + sizes])), 2)

        # List each block's rows part by part. The last block of a period may be short: its spare
        # slots go to a part that does not exist, and stay at the end.
        parts, slots = len(self._quotas), np.arange(self._block_size)
        block_counts = np.column_stack([after - before, self._block_size - sizes])
        labels = np.tile(np.arange(parts + 1), len(starts))
        sorted_parts = np.repeat(labels, block_counts.ravel()).reshape(
            len(starts), self._block_size
        )
        noise = randomness.fold(self._key, starts[:, None] + slots)
        noise[sorted_parts == parts] = np.iinfo(np.uint64).max
        shuffled = np.take_along_axis(
            sorted_parts, np.argsort(noise, axis=1, kind="stable"), axis=1
        )

        # A part's rows keep their order, whichever slots the shuffle gave it.
        entry = np.empty_like(shuffled)
        np.put_along_axis(entry, np.argsort(shuffled, axis=1, kind="stable"), slots, axis=1)
        slot = positions - starts[block]
        part = shuffled[block, slot]
        first_entry = (np.cumsum(block_counts, axis=1) - block_counts)[block, part]
        return part, before[block, part] + entry[block, slot] - first_entry

    def counts(self, position: int) -> list[int]:
        """Returns how many rows each part has supplied before `position`."""
        start = self._block_start(position)
        counts = self._counts_at_edges(np.array([start]))[0]
        if position > start:
            parts, _ = self.locate(np.arange(start, position))
            counts += np.bincount(parts, minlength=len(counts))
        return [int(count) for count in counts]

    def first_shortage(self, available: Sequence[int]) -> tuple[int, int]:
        """Returns the first position at which a part has no row left, and that part."""
        pairs = zip(available, self._quotas, strict=True)
        periods = min(
            rows // quota if quota and rows != ENDLESS else ENDLESS for rows, quota in pairs
        )
        if (periods + 1) * self._period >= INDEX_LIMIT:
            return ENDLESS, -1
        limit = np.array([min(rows, INDEX_LIMIT - 1) for rows in available], np.int64)
        edges = range(periods * self._period, (periods + 1) * self._period, self._block_size)
        past = bisect.bisect(
            edges, False, key=lambda e: bool((self._counts_at_edges(np.array([e])) > limit).any())
        )
        positions = np.arange(edges[past - 1], min(edges[past - 1] + self._block_size, edges.stop))
        parts, rows = self.locate(positions)
        first = int((rows >= limit[parts]).argmax())
        return int(positions[first]), int(parts[first])


class _Stretch(NamedTuple):
    """A run of a mix's positions that has one phase.

    Attributes:
        number: The entry of the schedule that it belongs to.
        rows_before: How many rows each part has supplied before it.
        exhausted: The parts that have run out by its end.
    """

    start: int
    stop: Any
    phase: Phase
    number: int
    rows_before: list[int]
    exhausted: frozenset[int]


class Timeline:
    """The phases of a mix whose parts have known lengths.

    A new phase begins where the schedule says, and where a part runs out under `"continue"`. Each
    costs time in proportion to the parts, so none is worked out before it is needed.
    """

    def __init__(self, schedule: Schedule, lengths: Sequence[int]) -> None:
        self._schedule, self._lengths = schedule, lengths
        self._stretches: list[_Stretch] = []

    def with_length(self, part: int, length: int, position: int) -> Timeline:
        """Returns the timeline once an endless part has proved to end, at the mix's `position`."""
        lengths = [length if number == part else n for number, n in enumerate(self._lengths)]
        timeline = Timeline(self._schedule, lengths)
        timeline._stretches = [each for each in self._stretches if each.stop < position]
        return timeline

    def _extend(self) -> bool:
        """Adds the next stretch, unless the mix has ended. Racing threads add the same one."""
        count, phases = len(self._stretches), self._schedule.phases
        start, number, used, exhausted = 0, 0, [0] * len(self._lengths), frozenset[int]()
        if count:
            last = self._stretches[count - 1]
            start, number, exhausted = last.stop, last.number, last.exhausted
            if start == ENDLESS or (exhausted and self._schedule.on_exhausted == "stop"):
                return False
            taken = last.phase.counts(start - last.start)
            used = [a + b for a, b in zip(last.rows_before, taken, strict=True)]
        for later in range(number, len(phases)):  # if all its parts have run out, the next begins
            end = phases[later + 1][0] if later + 1 < len(phases) else ENDLESS
            active = [
                quota * (part not in exhausted) for part, quota in enumerate(phases[later][1])
            ]
            if start < end and any(active):
                phase = Phase(active, self._schedule.seed, start)
                left = [length - n for length, n in zip(self._lengths, used, strict=True)]
                size, part = phase.first_shortage(left)
                exhausted |= {part} if start + size < end else set()
                stretch = _Stretch(start, min(start + size, end), phase, later, used, exhausted)
                self._stretches[count : count + 1] = [stretch]
                return True
        return False

    def _reach(self, position: int) -> list[_Stretch]:
        while (not self._stretches or self._stretches[-1].stop <= position) and self._extend():
            pass
        return self._stretches

    @lazy
    def _final_counts(self) -> list[int]:
        """How many rows each part supplies in all. It needs no stretch past the last weights."""
        goes_on, final = self._schedule.on_exhausted == "continue", len(self._schedule.phases) - 1
        while not (goes_on and self._stretches and self._stretches[-1].number == final):
            if not self._extend():
                return self._counts_before(self._stretches[-1].stop)
        last, quotas = self._stretches[-1], self._schedule.phases[-1][1]
        totals = zip(self._lengths, last.rows_before, quotas, strict=True)
        return [length if quota else before for length, before, quota in totals]

    @lazy
    def length(self) -> Any:
        return total if (total := sum(self._final_counts)) < INDEX_LIMIT else ENDLESS

    def locate(self, index: Array) -> tuple[Array, Array]:
        """Returns the part that each position reads, and the row of that part."""
        stretches = self._reach(int(index.max()))
        starts = [stretch.start for stretch in stretches]
        if len(stretches) == 1:
            return stretches[0].phase.locate(index)
        part, row = np.empty_like(index), np.empty_like(index)
        for number, rows in groups(np.searchsorted(starts, index, side="right") - 1):
            stretch = stretches[number]
            parts, offsets = stretch.phase.locate(index[rows] - stretch.start)
            part[rows], row[rows] = parts, offsets + np.array(stretch.rows_before)[parts]
        return part, row

    def counts(self, position: int) -> list[int]:
        """Returns how many rows each part has supplied before `position`."""
        if position == self.length != ENDLESS:
            return self._final_counts
        return self._counts_before(ENDLESS if position > self.length else position)

    def _counts_before(self, position: int) -> list[int]:
        if position >= INDEX_LIMIT:
            return [ENDLESS] * len(self._lengths)
        stretches = self._reach(position)
        stretch = stretches[bisect.bisect(stretches, position, key=lambda each: each.start) - 1]
        counts = stretch.phase.counts(position - stretch.start)
        return [a + b for a, b in zip(stretch.rows_before, counts, strict=True)]
