"""Sorts a window of rows into batches of a few widths, with no row left over."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.batching import BatchLayout
from jaxfeed.errors import SpecError
from jaxfeed.rows import ragged
from jaxfeed.rows.spec import Array

_UNREACHABLE = 1 << 60


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The widths, rising, and the rows in a batch of each."""

    widths: tuple[int, ...]
    batch_sizes: tuple[int, ...] = dataclasses.field(metadata={"wire_name": "heights"})

    @classmethod
    def of(
        cls, widths: tuple[int, ...] | None, batch_size: Any, max_tokens: Any, multiple: Any
    ) -> Buckets:
        if widths is None:
            raise TypeError(
                "bucket's widths is None. Pass a list of sizes, such as [64, 128, 256]."
            )
        multiple = arguments.integer("multiple_of", multiple, 1)
        if (batch_size is None) == (max_tokens is None):
            raise SpecError("bucket needs one of batch_size= and max_tokens=, and not both.")
        if batch_size is not None:
            if (size := arguments.integer("batch_size", batch_size, 1)) % multiple:
                raise SpecError(f"batch_size={size} must be a multiple of multiple_of={multiple}.")
            return cls(widths, (size,) * len(widths))
        if (budget := arguments.integer("max_tokens", max_tokens, 1)) < widths[-1] * multiple:
            raise SpecError(
                f"max_tokens={budget} cannot hold {multiple} row(s) of width {widths[-1]}. Raise "
                f"it to {widths[-1] * multiple}, or lower the last width or multiple_of."
            )
        return cls(widths, tuple(budget // width // multiple * multiple for width in widths))

    def window(self, given: Any) -> int:
        """Returns the rows in a window: a multiple of the smallest batch, so that it has no tail.

        A window wastes about half a batch at each width, so the default is 128 of the largest
        batch, or as few as 16 if rows are very long. It decides the output: never change it.
        """
        if given is None:
            tallest = self.batch_sizes[0]
            given = max(16 * tallest, min(128 * tallest, (1 << 24) // self.widths[-1]))
        return (
            -(-arguments.integer("window", given, 1) // self.batch_sizes[-1]) * self.batch_sizes[-1]
        )

    def cut(self, lengths: Array, noise: Array, remainder: str) -> BatchLayout:
        """Returns the batches of a window.

        Args:
            lengths: The width that each row needs.
            noise: Random numbers, one a row, that put the batches in order.
            remainder: The fate of rows past a multiple of the smallest batch. They come last.
        """
        widths, batch_sizes = np.array(self.widths), np.array(self.batch_sizes)
        kinds = np.searchsorted(widths, lengths).astype(np.min_scalar_type(len(widths)))
        whole = len(lengths) - len(lengths) % self.batch_sizes[-1]
        widest_first = np.argsort(len(widths) - 1 - kinds[:whole], kind="stable")
        counts = self._batch_counts(np.bincount(kinds[:whole], minlength=len(widths)))
        batch_kinds = np.repeat(np.arange(len(widths))[::-1], counts[::-1])

        turn = np.argsort(noise[: len(batch_kinds)], kind="stable")
        starts = ragged.offsets_of(batch_sizes[batch_kinds])[turn]
        batch_kinds = batch_kinds[turn]
        sizes = batch_sizes[batch_kinds]
        shifts = np.repeat(starts - ragged.offsets_of(sizes)[:-1], sizes)
        order = widest_first[shifts + np.arange(whole)]
        if whole < len(lengths) and remainder != "drop":
            batch_kinds = np.append(batch_kinds, kinds[whole:].max())
            sizes = np.append(sizes, len(lengths) - whole)
            order = np.concatenate([order, np.arange(whole, len(lengths))])
        return BatchLayout(
            sizes,
            batch_sizes[batch_kinds] if remainder == "pad" else sizes,
            order,
            widths[batch_kinds],
        )

    def _batch_counts(self, rows: Array) -> Array:
        """Returns how many full batches of each width hold exactly these rows in the fewest slots.

        A row may ride in a wider batch. Going from the widest down, `costs[n]` is the least that
        holds `n` rows, among them all those that fit nothing narrower: an unbounded knapsack.
        """
        total = int(rows.sum())
        if len(set(self.batch_sizes)) == 1:  # then riding along is only ever for filling a batch
            so_far: Array = -(-np.cumsum(rows[::-1]) // self.batch_sizes[0])
            return np.diff(so_far, prepend=0)[::-1]
        costs = np.full(total + 1, _UNREACHABLE)
        costs[0] = 0
        before, needed = [], 0
        for kind in reversed(range(len(rows))):
            height, slots = self.batch_sizes[kind], self.batch_sizes[kind] * self.widths[kind]
            before.append(costs)
            grid = np.pad(costs, (0, -len(costs) % height), constant_values=_UNREACHABLE)
            grid = grid.reshape(-1, height)
            ramp = np.arange(len(grid))[:, None] * slots
            costs = (np.minimum.accumulate(grid - ramp) + ramp).ravel()[: total + 1]
            needed += int(rows[kind])
            costs[:needed] = _UNREACHABLE
        counts = np.zeros(len(rows), np.int64)
        for kind, earlier in enumerate(reversed(before)):
            height, slots = self.batch_sizes[kind], self.batch_sizes[kind] * self.widths[kind]
            choices = earlier[total::-height]
            counts[kind] = np.argmin(choices + np.arange(len(choices)) * slots)
            total -= int(counts[kind]) * height
        return counts
