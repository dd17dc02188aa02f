"""Maps each position of a mix to a part and a row, without state and in integer arithmetic.

The weights become integer quotas, whose sum is the period. A period is cut into blocks. The quotas
are spread evenly over the blocks, and the seed permutes the positions within each block. So the
proportions are exact over every period and close over any range, and locating a position takes the
work of one block, however far into the mix it is.

These rules decide the order of users' data: never change them.
"""

import bisect
import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms import randomness
from jaxfeed.errors import SpecError
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, groups
from jaxfeed.rows.spec import Array

_MAX_PERIOD = 2**20
_BLOCK = 64


def quotas(weights: Any, parts: int) -> tuple[int, ...]:
    """Returns how many rows each part supplies in one period.

    Proportions that are simple fractions (0.7 and 0.3, or thirds) are kept exactly. Others are
    rounded to the longest period by the largest remainder method.
    """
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
                f"mix: part {part} has weight {weight!r}, under 1/{_MAX_PERIOD} of the total, "
                "so it would never be read. Raise it, or write 0 to leave the part out."
            )
    return tuple(result)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The checked arguments of a mix. Each of `phases` is a start row and the quotas from it on."""

    phases: tuple[tuple[int, tuple[int, ...]], ...]
    seed: int
    on_exhausted: str

    @classmethod
    def of(cls, weights: Any, parts: int, seed: int, on_exhausted: str) -> Self:
        by_row = weights if isinstance(weights, Mapping) else {0: weights}
        phases = sorted(
            (arguments.integer("A start row in mix's weights", start, 0), quotas(row, parts))
            for start, row in by_row.items()
        )
        if not phases or phases[0][0] != 0:
            raise SpecError(f"mix: the schedule {weights!r} has no weights for row 0. Add them.")
        return cls(
            tuple(phases),
            arguments.integer("seed", seed),
            arguments.choice("on_exhausted", on_exhausted, ("stop", "continue")),
        )

    def cycle(self, cycles: Sequence[int]) -> int:
        """Returns about how many rows of the mix it takes to read `cycles[i]` rows of each part."""
        return self.phases[-1][0] + max(
            rows * sum(phase_quotas) // quota
            for _, phase_quotas in self.phases
            for rows, quota in zip(cycles, phase_quotas, strict=True)
            if quota
        )

    def fingerprint_parts(self, rows_read: int) -> dict[str, Any]:
        """Returns the settings that decide the first `rows_read` rows, for the fingerprint."""
        begun = [phase for phase in self.phases if phase[0] < max(rows_read, 1)]
        return {"structure": self.on_exhausted, "seeds": self.seed, "weights": begun}


class Phase:
    """An endless mixture with fixed quotas. Positions count from the phase's own start."""

    def __init__(self, quotas: Sequence[int], seed: int, start: int) -> None:
        common = math.gcd(*quotas)
        self._quotas = [quota // common for quota in quotas]
        self._period = sum(self._quotas)
        self._block_size = min(self._period, _BLOCK)
        self._key = randomness.key("mix", seed, start)

    def _counts_at_edges(self, positions: Array) -> Array:
        """Returns the rows that each part has supplied before each block edge in `positions`."""
        periods, left = np.divmod(positions, self._period)
        counts = np.zeros((len(positions), len(self._quotas)), np.int64)
        unassigned = self._period
        for part, quota in enumerate(self._quotas):
            if quota:
                taken = (left * quota + unassigned // 2) // unassigned
                counts[:, part] = periods * quota + taken
                left, unassigned = left - taken, unassigned - quota
        return counts

    def _block_start(self, positions: Any) -> Any:
        return positions - positions % self._period % self._block_size

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Returns the part at each position, and how many rows that part has supplied before."""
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


class Timeline:
    """The phases of a mix whose parts have known lengths.

    A new phase begins where the schedule says, and where a part runs out under `"continue"`.
    """

    def __init__(self, schedule: Schedule, lengths: Sequence[int]) -> None:
        self._starts: list[int] = []
        self._phases: list[Phase] = []
        self._rows_before: list[list[int]] = []
        self.length = self._lay_out(schedule, lengths)

    def _lay_out(self, schedule: Schedule, lengths: Sequence[int]) -> int:
        """Builds the phases, and returns the length of the mix."""
        position, used = 0, [0] * len(lengths)
        ends = [start for start, _ in schedule.phases[1:]] + [ENDLESS]
        exhausted: set[int] = set()
        for (_, planned), end in zip(schedule.phases, ends, strict=True):
            while position < end:
                active = [0 if part in exhausted else quota for part, quota in enumerate(planned)]
                if not any(active):  # then the next phase begins early
                    break
                phase = Phase(active, schedule.seed, position)
                self._starts.append(position)
                self._phases.append(phase)
                self._rows_before.append(used)
                left = [length - count for length, count in zip(lengths, used, strict=True)]
                size, part = phase.first_shortage(left)
                if position + size >= end:
                    size = end - position
                elif schedule.on_exhausted == "stop":
                    return position + size
                else:
                    exhausted.add(part)
                position += size
                if position != ENDLESS:
                    used = [a + b for a, b in zip(used, phase.counts(size), strict=True)]
        return position

    def locate(self, index: Array) -> tuple[Array, Array]:
        """Returns the part that each position reads, and the row of that part."""
        part, row = np.empty_like(index), np.empty_like(index)
        for number, rows in groups(np.searchsorted(self._starts, index, side="right") - 1):
            parts, offsets = self._phases[number].locate(index[rows] - self._starts[number])
            part[rows], row[rows] = parts, offsets + np.array(self._rows_before[number])[parts]
        return part, row

    def counts(self, position: int) -> list[int]:
        """Returns how many rows each part has supplied before `position`."""
        if position > min(self.length, INDEX_LIMIT - 1) or position == ENDLESS:
            return [ENDLESS] * len(self._rows_before[0])
        number = bisect.bisect(self._starts, position) - 1
        counts = self._phases[number].counts(position - self._starts[number])
        return [a + b for a, b in zip(self._rows_before[number], counts, strict=True)]
