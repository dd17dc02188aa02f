"""The contract of the library's own random-access sources, which write rows where they are wanted.

`Source` is the simpler contract for users. `sources/custom.py` turns one into the other.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from jaxfeed.plan.contracts.operation import Operation
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Allocate, Column, LazyRagged
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage.records import Locality

SCATTERED = (1, 1)  # the rows beside those requested will not be wanted soon


@dataclasses.dataclass
class ReadRequest:
    """The rows and columns to read from a source, and where to write them.

    Attributes:
        index: The rows, as int64, in any order and perhaps repeated. It is never written to.
        columns: The numbers of the fields wanted, in the order wanted, or `None` for all.
        lengths: Answer with the size of each row's first axis, in place of its values.
        allocate: Provides the memory for the answer.
        python_rows: Answer with one column of whole rows, each as the user's code gave it.
        borrows: The caller copies the rows itself, so the answer may point into the source.
    """

    index: Array
    context: Context
    _: dataclasses.KW_ONLY
    columns: tuple[int, ...] | None = None
    lengths: bool = False
    allocate: Allocate = np.empty
    locality: Locality = None
    borrows: bool = False
    python_rows: bool = False

    def __len__(self) -> int:
        return len(self.index)

    def replace(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))  # `dataclasses.replace` costs ten times as much
        changed.__dict__ = self.__dict__ | changes
        return changed

    def select(self, rows: Array | slice) -> Self:
        """Returns the request for some of these rows."""
        return self.replace(index=self.index[rows])

    def count(self, name: str, rows: Array) -> None:
        """Adds these rows to a counter in `stats()`. Only the subclass `Request` keeps counts."""

    def wanted(self, field_count: int) -> tuple[int, ...]:
        """Returns the numbers of the fields wanted."""
        return tuple(range(field_count)) if self.columns is None else self.columns

    def take_from(self, column: Column) -> Column:
        """Returns what is requested of one field, given a column with all the source's rows."""
        if self.lengths:
            return columns.lengths(column, self.index)
        if self.borrows and isinstance(column, Ragged) and LazyRagged.can_hold(column):
            return LazyRagged(column, self.index)
        return columns.take(column, self.index, self.allocate)

    def answer(self, computed: list[Column]) -> list[Column]:
        """Returns what is requested, given the values of every field for the requested rows."""
        picked = [computed[number] for number in self.wanted(len(computed))]
        return [columns.lengths(column) for column in picked] if self.lengths else picked


class ColumnSource(Operation):
    """Rows that can be read in any order. `schema` and `length` may be fields or properties."""

    schema: Schema
    length: int
    runs_users_code: ClassVar[bool] = False
    has_python_rows = False  # it can answer a request for `python_rows`

    @abc.abstractmethod
    def read(self, request: ReadRequest) -> list[Column]:
        """Returns the wanted columns of the requested rows, or raises `RowError` for a bad row.

        It is asked for `lengths` only of the fields for which it `knows_lengths`.
        """

    def knows_lengths(self, column: int) -> bool:
        """Whether the length of each row of a field can be learned without reading the row."""
        return False

    def describe(self, row: int) -> str:
        """Names a row, for messages."""
        return f"row {row} of {self.name}"

    def place_of(self, row: int) -> tuple[str | None, int]:
        """Returns the path of the file that holds a row, if there is one, and its number there."""
        return None, row

    def arrays(self) -> list[Callable[[Context], Array]] | None:
        """If each field is one stored array, returns a function for each that gives that array."""
        return None
