"""The contract of a user's own source."""

import abc
from collections.abc import Sequence
from typing import Any

from jaxfeed.rows.spec import Array


class Source(abc.ABC):
    """A base class for your own storage, to pass to `from_source`. It reads many rows in one call.

    Define `spec`, `__len__` and `read`. They are called from several threads at once, and under
    `Processes` the source is pickled. `jaxfeed.testing.check_source` checks all of it.

    Attributes:
        spec: A tree of `Spec`s that describes one row.
        fingerprint: Optional. A string that changes when the data does, and is the same on every
            host. Without it, saved state identifies the data by its length and first row.
        chunk_rows: Optional. How many rows the storage loads together. When rows are read in
            order, or under `shuffle(block=)`, `read` is then asked once for each whole chunk.
    """

    spec: Any
    fingerprint: str | None = None
    chunk_rows: int | None = None

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns the number of rows."""

    @abc.abstractmethod
    def read(self, indices: Array, fields: Sequence[str] | None) -> Any:
        """Returns some rows as columns: a tree like `spec`, with a row for each index in each leaf.

        A column is an array, a `Ragged` or a list. It is copied, so buffers may be reused.

        Args:
            indices: A sorted int64 array with no repeats. It is never empty.
            fields: The top-level names that are wanted, or `None` for all. Returning more is
                harmless.
        """

    def lengths(self, indices: Array) -> Any:
        """Optional. Returns the size of each row's first axis, if that is cheaper than reading it.

        Each host then reads only its own rows of padded, bucketed and packed batches. Return one
        integer array for all the fields whose first axis is free, or a dict of arrays by field.
        """
        raise NotImplementedError
