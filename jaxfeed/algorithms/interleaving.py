"""Maps each position of an interleave to a part and a row, given the parts' lengths."""

import collections
from collections.abc import Sequence

import numpy as np

from jaxfeed.rows import ragged
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, groups
from jaxfeed.rows.spec import Array


class Rounds:
    """The whole order of an interleave, stored as stretches of identical rounds.

    In a round, each of `cycle_length` slots has a turn, in which it reads up to `block` rows of its
    part. An empty slot opens the next part on its turn. As in tf.data, a part is known to have
    ended only when a read fails, which ends that turn. So a part whose length is a multiple of
    `block` takes one more, empty turn.
    """

    def __init__(self, lengths: Sequence[int], cycle_length: int, block: int) -> None:
        self._starts: list[int] = []
        self._turns: list[Array] = []  # per stretch, a table of (part, first row, rows per round)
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
