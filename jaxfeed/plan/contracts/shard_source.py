"""The contract of a source that is read from the front of each shard to its back."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from jaxfeed.algorithms.lanes import RowShare
from jaxfeed.plan.contracts.operation import Operation
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema
from jaxfeed.runtime.context import Context


class ShardBlock(NamedTuple):
    """Consecutive rows of one shard. With no rows, `columns` may be empty.

    Attributes:
        resume_at: A JSON value from which `scan` goes on after these rows. Saved state holds it.
        counts: What to add to the counters in `stats()`, such as the bad records skipped.
        error: Why the shard cannot be read past these rows.
        stands_for: If the columns hold only a lane's share, the number of all the rows.
    """

    columns: list[Column]
    resume_at: Any
    counts: Mapping[str, int] = {}
    error: Exception | None = None
    stands_for: int | None = None


class ShardSource(Operation):
    """Rows whose number and places are not known until they are read."""

    schema: Schema
    runs_users_code: ClassVar[bool] = False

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

    def alone(self) -> "ShardSource":
        """Returns the source to scan if only one shard is open. Its blocks may be larger."""
        return self

    def is_local(self, shard: int) -> bool:
        """Whether reading a shard only computes, and does not wait for a store."""
        return False

    def describe(self, shard: int, row: int) -> str:
        """Names a row, for messages."""
        return f"row {row} of shard {shard} of {self.name}"
