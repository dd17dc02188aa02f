"""Which part each position of an interleave reads, when the parts' lengths are known."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from jaxfeed.rows import ragged
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, groups
from jaxfeed.rows.spec import Array


class Rounds:
    """The visits to all slots, as stretches of identical rounds.

    A vacant slot opens the next part on its turn. A part is known to have ended only when a draw
    fails, which ends that turn; so one that ends on the edge of a block takes one more, empty turn.
    """

    def __init__(self, lengths: Sequence[int], cycle_length: int, block: int) -> None:
        self._starts: list[int] = []
        self._turns: list[Array] = []  # for each stretch, rows of (part, first row, rows a round)
        waiting = collections.deque(range(len(lengths)))
        slots: list[int | None] = [None] * min(cycle_length, len(lengths))
        used, position = [0] * len(lengths), 0
        while position < INDEX_LIMIT:
            slots = [waiting.popleft() if part is None and waiting else part for part in slots]
            left = {part: lengths[part] - used[part] for part in slots if part is not None}
            if not left:
                break
            fewest = min(left.values())
            rounds = INDEX_LIMIT if fewest == ENDLESS else max(fewest // block, 1)
            turns = [(part, used[part], min(rows, block)) for part, rows in left.items() if rows]
            if turns:
                self._starts.append(position)
                self._turns.append(np.array(turns, np.int64))
            for part, _, rows in turns:
                used[part] += rows * rounds
                position += rows * rounds
            slots = [None if part is None or left[part] < block else part for part in slots]

    def locate(self, index: Array) -> tuple[Array, Array]:
        """Returns the part that each position reads, and the row of that part."""
        part, row = np.empty_like(index), np.empty_like(index)
        for number, rows in groups(np.searchsorted(self._starts, index, side="right") - 1):
            parts, firsts, sizes = self._turns[number].T
            edges = ragged.offsets_of(sizes)
            rounds, offset = np.divmod(index[rows] - self._starts[number], edges[-1])
            turn = np.searchsorted(edges, offset, side="right") - 1
            part[rows] = parts[turn]
            row[rows] = firsts[turn] + rounds * sizes[turn] + offset - edges[turn]
        return part, row
