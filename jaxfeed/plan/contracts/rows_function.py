"""The contract of a function for `map` that brings its own batching, spec and version."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema


class RowsFunction(abc.ABC):
    """Replaces some fields of a row with new ones, for many rows in one call.

    Attributes:
        version: Identifies its results in saved state and in caches.
        variant: A JSON value that tells its results apart in caches, but not in saved state.
        reads_as_written: The fields that it wants as Python lists and dicts, not as columns.
        decode: Turns the tokens that it makes back into text, if it makes any.
    """

    version: str
    variant: Any = None
    reads_as_written: tuple[str, ...] = ()
    decode: Callable[[list[int]], str] | None = None

    @abc.abstractmethod
    def fields(self, schema: Schema) -> tuple[list[int], Schema]:
        """Returns the numbers of the fields that it reads, and the schema of its results.

        The results' fields that are passed through have their input's number as their `tag`.
        """

    @abc.abstractmethod
    def compute(self, schema: Schema, read: Sequence[Column]) -> list[Column]:
        """Returns a column for each new field, in the results' order, or raises `RowError`."""

    @abc.abstractmethod
    def __call__(self, row: Any) -> Any:
        """Returns the result for one row."""
