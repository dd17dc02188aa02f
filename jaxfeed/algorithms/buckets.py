"""Sorts a window of rows by length into full batches of a few widths."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.batching import BatchLayout
from jaxfeed.errors import SpecError
from jaxfeed.rows import ragged
from jaxfeed.rows.spec import Array

_UNREACHABLE = 1 << 60


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The widths, in increasing order, and the batch size at each width."""

    widths: tuple[int, ...]
    batch_sizes: tuple[int, ...]

    @classmethod
    def of(
        cls, widths: tuple[int, ...] | None, batch_size: Any, max_tokens: Any, multiple: Any
    ) -> Self:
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

    def window(self, requested: int | None) -> int:
        """Returns the rows in a window, rounded up to a multiple of the smallest batch size.

        A window wastes about half a batch at each width, so the default is 128 of the largest
        batch, or as few as 16 if rows are very long. It decides the output: never change it.
        """
        largest, smallest = self.batch_sizes[0], self.batch_sizes[-1]
        if requested is None:
            requested = max(16 * largest, min(128 * largest, (1 << 24) // self.widths[-1]))
        return -(-arguments.integer("window", requested, 1) // smallest) * smallest

    def cut(self, lengths: Array, noise: Array, remainder: str) -> BatchLayout:
        """Assigns the rows of a window to batches.

        Args:
            lengths: The width that each row needs.
            noise: One random number for each row, used to shuffle the batches.
            remainder: What to do with the last rows, if their number is not a multiple of the
                smallest batch size. Unless they are dropped, they form the last batch.
        """
        widths, batch_sizes = np.array(self.widths), np.array(self.batch_sizes)
        row_buckets = np.searchsorted(widths, lengths).astype(np.min_scalar_type(len(widths)))
        full = len(lengths) - len(lengths) % self.batch_sizes[-1]
        widest_first = np.argsort(len(widths) - 1 - row_buckets[:full], kind="stable")
        buckets, starts = self.batches(
            np.bincount(row_buckets[:full], minlength=len(widths)), noise
        )

        sizes = batch_sizes[buckets]
        shifts = np.repeat(starts - ragged.offsets_of(sizes)[:-1], sizes)
        order = widest_first[shifts + np.arange(full)]
        if full < len(lengths) and remainder != "drop":
            buckets = np.append(buckets, row_buckets[full:].max())
            sizes = np.append(sizes, len(lengths) - full)
            order = np.concatenate([order, np.arange(full, len(lengths))])
        return BatchLayout(
            sizes, batch_sizes[buckets] if remainder == "pad" else sizes, order, widths[buckets]
        )

    def batches(self, rows: Array, noise: Array) -> tuple[Array, Array]:
        """Returns each batch's bucket, and where it starts among the rows, sorted widest first.

        `rows` counts the rows that need each width. The batches are shuffled by `noise`.
        """
        buckets = np.repeat(np.arange(len(rows))[::-1], self._batch_counts(rows)[::-1])
        shuffled = np.argsort(noise[: len(buckets)], kind="stable")
        return buckets[shuffled], ragged.offsets_of(np.array(self.batch_sizes)[buckets])[shuffled]

    def _batch_counts(self, rows: Array) -> Array:
        """Returns how many full batches of each width hold these rows with the least padding.

        `rows` counts the rows that need each width. A row may also go in a wider batch, which makes
        this an unbounded knapsack problem. It is solved from the widest bucket down: `costs[n]` is
        the fewest slots that hold `n` rows, including every row too long for the remaining widths.
        """
        total = int(rows.sum())
        if len(set(self.batch_sizes)) == 1:  # then a row moves to a wider batch only to fill it
            cumulative: Array = -(-np.cumsum(rows[::-1]) // self.batch_sizes[0])
            return np.diff(cumulative, prepend=0)[::-1]
        costs = np.full(total + 1, _UNREACHABLE)
        costs[0] = 0
        history, needed = [], 0
        for bucket in reversed(range(len(rows))):
            size, slots = self.batch_sizes[bucket], self.batch_sizes[bucket] * self.widths[bucket]
            history.append(costs)
            grid = np.pad(costs, (0, -len(costs) % size), constant_values=_UNREACHABLE)
            grid = grid.reshape(-1, size)
            ramp = np.arange(len(grid))[:, None] * slots
            costs = (np.minimum.accumulate(grid - ramp) + ramp).ravel()[: total + 1]
            needed += int(rows[bucket])
            costs[:needed] = _UNREACHABLE
        counts = np.zeros(len(rows), np.int64)
        for bucket, earlier in enumerate(reversed(history)):
            size, slots = self.batch_sizes[bucket], self.batch_sizes[bucket] * self.widths[bucket]
            choices = earlier[total::-size]
            counts[bucket] = np.argmin(choices + np.arange(len(choices)) * slots)
            total -= int(counts[bucket]) * size
        return counts
