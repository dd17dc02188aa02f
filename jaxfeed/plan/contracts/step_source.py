"""The contract of a source that can read some steps of a row without the rest, for `sliding`."""

import abc

from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array


class StepReader(abc.ABC):
    """Reads ranges along the first axis of some fields. The other fields are read whole."""

    @abc.abstractmethod
    def counts(self, rows: Array) -> Array:
        """Returns the number of steps in each row, or -1 if that row must be read whole."""

    @abc.abstractmethod
    def read(self, request: ReadRequest, starts: Array, stops: Array) -> list[Column]:
        """Answers as `ColumnSource.read` does, with only those steps of each requested row."""


class StepSource(abc.ABC):
    """A further base class for a `ColumnSource`."""

    @abc.abstractmethod
    def steps(self, numbers: tuple[int, ...]) -> StepReader | None:
        """Returns a reader for the steps of the numbered fields, if they can be read apart."""
