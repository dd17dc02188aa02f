"""The contract of a source that is read from the front of each shard to its back."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxfeed.context import Context
from jaxfeed.contracts.operation import Operation
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema


class ShardBlock(NamedTuple):
    """Consecutive rows of one shard.

    Attributes:
        resume_at: A JSON value from which `scan` goes on after these rows.
        counts: What to add to the counters in `stats()`, such as the bad records skipped.
    """

    columns: list[Column]
    resume_at: Any
    counts: Mapping[str, int] = {}


class ShardSource(Operation):
    """Rows whose number and places are not known until they are read."""

    schema: Schema

    @abc.abstractmethod
    def shard_count(self) -> int:
        """Returns the number of shards."""

    @abc.abstractmethod
    def scan(self, shard: int, start: Any, context: Context) -> Iterator[ShardBlock]:
        """Yields a shard's rows from `start`: a block's `resume_at`, or `None` for the front."""
