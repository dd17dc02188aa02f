"""Which part each position of a mix reads, in integer arithmetic and without any state.

Weights become quotas that sum to a period. A period is cut into blocks; the quotas are spread
evenly over the blocks, and each block's positions are permuted by the seed. So every period is
exact, every stretch is close, and a position costs one block to locate wherever it is.

These rules decide the order of users' data: change none.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms import randomness
from jaxfeed.errors import SpecError
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, groups
from jaxfeed.rows.spec import Array

LONGEST_PERIOD = 2**20
_BLOCK = 64


def quotas(weights: Any, parts: int) -> tuple[int, ...]:
    """Returns how many rows each part supplies in one period.

    Shares that are simple fractions (0.7 and 0.3, or thirds) are kept exactly. Others are rounded
    to the longest period by largest remainder.
    """
    if not isinstance(weights, Iterable) or len(weights := list(weights)) != parts:
        raise SpecError(f"mix has {parts} parts, but the weights are {weights!r}. Give one each.")
    for weight in weights:
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise SpecError(f"mix: the weight {weight!r} is not a finite number of at least 0.")
    exact = [Fraction(int(w) if isinstance(w, numbers.Integral) else float(w)) for w in weights]
    if not (total := sum(exact)):
        raise SpecError(f"mix: the weights {weights} are all 0. Make at least one positive.")
    shares = [weight / total for weight in exact]

    simple = [share.limit_denominator(LONGEST_PERIOD) for share in shares]
    period = math.lcm(*(share.denominator for share in simple))
    if period <= LONGEST_PERIOD and sum(simple) == 1:
        result = [int(share * period) for share in simple]
    else:
        result = [int(share * LONGEST_PERIOD) for share in shares]
        by_remainder = sorted(range(parts), key=lambda i: result[i] - shares[i] * LONGEST_PERIOD)
        for part in by_remainder[: LONGEST_PERIOD - sum(result)]:
            result[part] += 1
    for part, (weight, quota) in enumerate(zip(weights, result, strict=True)):
        if weight and not quota:
            raise SpecError(
                f"mix: part {part} has weight {weight!r}, under 1/{LONGEST_PERIOD} of the total, "
                "so it would never be read. Raise it, or write 0 to leave the part out."
            )
    return tuple(result)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The arguments of a mix: `phases` pairs each first row with the quotas from there on."""

    phases: tuple[tuple[int, tuple[int, ...]], ...]
    seed: int
    on_exhausted: str

    @classmethod
    def of(cls, weights: Any, parts: int, seed: int, on_exhausted: str) -> Schedule:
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
        """Returns how many rows it may take to go through the cycle of every part."""
        return self.phases[-1][0] + max(
            rows * sum(shares) // share
            for _, shares in self.phases
            for rows, share in zip(cycles, shares, strict=True)
            if share
        )

    def facts(self, reach: int) -> dict[str, Any]:
        begun = [phase for phase in self.phases if phase[0] < max(reach, 1)]
        return {"structure": self.on_exhausted, "seeds": self.seed, "weights": begun}


class Phase:
    """An endless mixture with fixed quotas. Positions count from the phase's own start."""

    def __init__(self, quotas: Sequence[int], seed: int, start: int) -> None:
        common = math.gcd(*quotas)
        self._quotas = [quota // common for quota in quotas]
        self._period = sum(self._quotas)
        self._width = min(self._period, _BLOCK)
        self._key = randomness.key("mix", seed, start)

    def _spread(self, positions: Array) -> Array:
        """Returns the rows that each part has supplied before each block edge in `positions`."""
        periods, left = np.divmod(positions, self._period)
        counts = np.zeros((len(positions), len(self._quotas)), np.int64)
        room = self._period
        for part, quota in enumerate(self._quotas):
            if quota:
                share = (left * quota + room // 2) // room
                counts[:, part] = periods * quota + share
                left, room = left - share, room - quota
        return counts

    def _block_start(self, positions: Any) -> Any:
        return positions - positions % self._period % self._width

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Returns the part at each position, and how many rows that part has supplied before."""
        starts, block = np.unique(self._block_start(positions), return_inverse=True)
        sizes = np.minimum(self._width, self._period - starts % self._period)
        before, after = np.split(self._spread(np.concatenate([starts, starts + sizes])), 2)

        # List each block's rows part by part. The last block of a period may be short: its spare
        # slots go to a part that does not exist, and stay at the end.
        parts, slots = len(self._quotas), np.arange(self._width)
        held = np.column_stack([after - before, self._width - sizes])
        labels = np.tile(np.arange(parts + 1), len(starts))
        listed = np.repeat(labels, held.ravel()).reshape(len(starts), self._width)
        noise = randomness.fold(self._key, starts[:, None] + slots)
        noise[listed == parts] = np.iinfo(np.uint64).max
        dealt = np.take_along_axis(listed, np.argsort(noise, axis=1, kind="stable"), axis=1)

        # A part's rows keep their order, whichever slots it was dealt.
        entry = np.empty_like(dealt)
        np.put_along_axis(entry, np.argsort(dealt, axis=1, kind="stable"), slots, axis=1)
        slot = positions - starts[block]
        part = dealt[block, slot]
        first_entry = (np.cumsum(held, axis=1) - held)[block, part]
        return part, before[block, part] + entry[block, slot] - first_entry

    def counts(self, position: int) -> list[int]:
        """Returns how many rows each part has supplied before `position`."""
        start = self._block_start(position)
        counts = self._spread(np.array([start]))[0]
        if position > start:
            parts, _ = self.locate(np.arange(start, position))
            counts += np.bincount(parts, minlength=len(counts))
        return [int(count) for count in counts]

    def first_shortage(self, available: Sequence[int]) -> tuple[int, int]:
        """Returns the first position that asks a part for more than it has, and that part."""
        pairs = zip(available, self._quotas, strict=True)
        periods = min(
            rows // quota if quota and rows != ENDLESS else ENDLESS for rows, quota in pairs
        )
        if (periods + 1) * self._period >= INDEX_LIMIT:
            return ENDLESS, -1
        limit = np.array([min(rows, INDEX_LIMIT - 1) for rows in available], np.int64)
        edges = range(periods * self._period, (periods + 1) * self._period, self._width)
        past = bisect.bisect(
            edges, False, key=lambda e: bool((self._spread(np.array([e])) > limit).any())
        )
        positions = np.arange(edges[past - 1], min(edges[past - 1] + self._width, edges.stop))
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
        self._bases: list[list[int]] = []
        self.length = self._lay_out(schedule, lengths)

    def _lay_out(self, schedule: Schedule, lengths: Sequence[int]) -> int:
        position, used = 0, [0] * len(lengths)
        ends = [start for start, _ in schedule.phases[1:]] + [ENDLESS]
        spent: set[int] = set()
        for (_, planned), end in zip(schedule.phases, ends, strict=True):
            while position < end:
                active = [0 if part in spent else quota for part, quota in enumerate(planned)]
                if not any(active):  # then the next phase begins early
                    break
                phase = Phase(active, schedule.seed, position)
                self._starts.append(position)
                self._phases.append(phase)
                self._bases.append(used)
                left = [length - count for length, count in zip(lengths, used, strict=True)]
                size, part = phase.first_shortage(left)
                if position + size >= end:
                    size = end - position
                elif schedule.on_exhausted == "stop":
                    return position + size
                else:
                    spent.add(part)
                position += size
                if position != ENDLESS:
                    used = [a + b for a, b in zip(used, phase.counts(size), strict=True)]
        return position

    def locate(self, index: Array) -> tuple[Array, Array]:
        """Returns the part that each position reads, and the row of that part."""
        part, row = np.empty_like(index), np.empty_like(index)
        for number, rows in groups(np.searchsorted(self._starts, index, side="right") - 1):
            found, rank = self._phases[number].locate(index[rows] - self._starts[number])
            part[rows], row[rows] = found, rank + np.array(self._bases[number])[found]
        return part, row

    def counts(self, position: int) -> list[int]:
        """Returns how many rows each part has supplied before `position`."""
        if position > min(self.length, INDEX_LIMIT - 1) or position == ENDLESS:
            return [ENDLESS] * len(self._bases[0])
        number = bisect.bisect(self._starts, position) - 1
        counts = self._phases[number].counts(position - self._starts[number])
        return [a + b for a, b in zip(self._bases[number], counts, strict=True)]
