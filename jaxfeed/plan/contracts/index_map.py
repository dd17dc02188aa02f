"""The contract of an operation that only chooses rows of a Dataset."""

import abc
import dataclasses
from typing import ClassVar

from jaxfeed.plan.contracts.column_source import SCATTERED
from jaxfeed.plan.contracts.operation import Operation, check_members
from jaxfeed.rows.spec import Array
from jaxfeed.storage.records import Locality


@dataclasses.dataclass(frozen=True, eq=False)
class IndexMap(Operation):
    """Says which input row each output row is. No values pass through it.

    Attributes:
        input_length: The number of input rows, or `ENDLESS`.
        is_permutation: Each epoch holds every input row exactly once. If it is false, the shuffles
            before this operation keep their first epoch's order, so it always picks the same rows.
    """

    input_length: int

    is_permutation: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        check_members(cls, IndexMap)

    @abc.abstractmethod
    def length(self) -> int:
        """Returns the number of output rows."""

    @abc.abstractmethod
    def upstream(self, indices: Array, epochs: Array) -> Array:
        """Returns the input row for each output row in its epoch. All three arrays are int64."""

    def locality(self, requested: Locality) -> Locality:
        """Returns the pattern in which input rows are read, given that of the output rows."""
        return SCATTERED
