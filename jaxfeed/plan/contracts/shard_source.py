"""The contract of a source that is read from the front of each shard to its back."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from jaxfeed.algorithms.lanes import RowShare
from jaxfeed.plan.contracts.operation import Operation
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context


class ShardBlock(NamedTuple):
    """Consecutive rows of one shard. With no rows, `columns` may be empty.

    Attributes:
        resume_at: A JSON value from which `scan` goes on after these rows. Saved state holds it.
        counts: What to add to the counters in `stats()`, such as the bad records skipped.
        error: Why the shard cannot be read past these rows.
        stands_for: If the columns leave out bad records or other lanes', the number of them all.
        kept: Then, the numbers among those of the records that they hold.
    """

    columns: list[Column]
    resume_at: Any
    counts: Mapping[str, int] = {}
    error: Exception | None = None
    stands_for: int | None = None
    kept: Array | None = None

    @property
    def records(self) -> int:
        held = len(self.columns[0]) if self.columns else 0
        return held if self.stands_for is None else self.stands_for


class ShardSource(Operation):
    """Rows whose number and places are not known until they are read."""

    schema: Schema
    runs_users_code: ClassVar[bool] = False
    skips = False  # it leaves bad records out, and counts them

    @abc.abstractmethod
    def shard_count(self) -> int:
        """Returns the number of shards."""

    @abc.abstractmethod
    def scan(self, shard: int, start: Any, context: Context) -> Iterator[ShardBlock]:
        """Yields a shard's rows from `start`: a block's `resume_at`, or `None` for the front.

        No two blocks of a shard have the same `resume_at`, and a scan that resumes gives the same
        blocks as one that does not.
        """

    def scan_share(
        self, shard: int, start: Any, context: Context, share: RowShare, first_row: int
    ) -> Iterator[ShardBlock]:
        """Like `scan`, from the shard's row `first_row`. It need not decode other lanes' rows."""
        return self.scan(shard, start, context)

    def sizes(self) -> Sequence[int]:
        """Returns numbers in proportion to the shards' rows, by which lanes get equal shares."""
        return [1] * self.shard_count()

    def rows_per_size(self) -> float | None:
        """Estimates from a sample how many rows there are for each unit of `sizes`."""
        return None

    @abc.abstractmethod
    def name_of(self, shard: int) -> Any:
        """Returns a shard's path, or what else the user calls it."""

    def first_record(self, shard: int) -> int:
        """Returns the number in its file of the shard's first record."""
        return 0

    def by_age(self) -> Sequence[int]:
        """Returns the shards, the oldest first, as far as that is known."""
        return range(self.shard_count())

    @abc.abstractmethod
    def subset(self, shards: Sequence[int]) -> Self:
        """Returns the source that has only these shards, for its fingerprint."""

    def alone(self) -> "ShardSource":
        """Returns the source to scan if only one shard is open. Its blocks may be larger."""
        return self

    def is_local(self, shard: int) -> bool:
        """Whether reading a shard only computes, and does not wait for a store."""
        return False

    def describe(self, shard: int, row: int) -> str:
        """Names a row, for messages."""
        return f"row {row} of shard {shard} of {self.name}"
