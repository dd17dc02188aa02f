"""The contract of an operation that turns each window of a stream's rows into other rows."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout
from jaxfeed.algorithms.packing import Layout, Packer
from jaxfeed.plan.contracts.operation import Operation, check_members
from jaxfeed.plan.node import ItemShapes, Node
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array, Schema

# Given each field's total length in the first 0, 1, 2, ... rows, returns a window's rows.
# If that is more than it was shown, it is asked again once there are as many.
WindowRule: TypeAlias = Callable[[Array], int]


class Windowing(NamedTuple):
    """How a stage takes its input.

    Attributes:
        size: The rows in a window, or `None` if the output is the same for any size.
        schedule: Gives the size of each window by its number, if the sizes differ.
        rule: Sizes each window by its rows' lengths, up to `size` rows.
        rows_per_item: Given a window's number, says how many consecutive rows make each item, if
            that is how the stage works.
        is_row_wise: The output for a window's first rows is the start of the whole window's
            output. The rows before a bad one can then be delivered.
        merges: It can take several full windows at once.
        ends_chain: Later stages have windows of their own, since these are large.
        copies_input: All values are copied into the output, so the input may view a source.
        reads_runs: It takes its values from `Block.runs`, so they need not be copied together.
        makes_views: The output only views the input, and so is not worth a thread.
        only_looks: A user's function is given the rows in a form in which it cannot change them.
    """

    size: int | None = None
    schedule: Callable[[int], int] | None = None
    rule: WindowRule | None = None
    rows_per_item: Callable[[int], int] | None = None
    is_row_wise: bool = False
    merges: bool = False
    ends_chain: bool = False
    copies_input: bool = False
    reads_runs: bool = False
    makes_views: bool = False
    only_looks: bool = False


class Block(Protocol):
    """A window's rows, as `apply` sees them. To fail on one, raise `RowError(row, error)`."""

    def __len__(self) -> int: ...

    @property
    def number(self) -> int:
        """How many windows came before this one."""

    @property
    def is_cut_short(self) -> bool:
        """Whether an error follows these rows, so that they are not the stream's true end."""

    def each_row(self, visit: Callable[[int, Any], object], copies: bool = False) -> None:
        """Calls `visit(number, row)` for each row. An error gets a note that names its row.

        An operation that keeps the rows asks for `copies`, since a user's code may write to them.
        """

    def runs(self) -> list[tuple[Array, list[Column]]]:
        """Returns the rows' values in one or more runs, each with the numbers of its rows."""

    def lengths(self) -> Array:
        """Returns the size of the first axis of each row, with a column for each field."""

    def shapes(self, builder: BatchBuilder, fields: Sequence[int]) -> list[Array | None]:
        """Returns each row's shape, by field. Fields that are not in `fields` may be `None`."""

    def noise(self, seed: int) -> Array:
        """Returns `[window, row] -> ` a random uint64. Those of a window are all distinct."""

    def count(self, name: str, rows: Array) -> None:
        """Adds these rows to the counter `name` in `stats()`."""

    def is_first_time(self) -> bool:
        """Returns `True` once for all operations of this name in a run, to warn only once."""

    def check_open(self) -> None:
        """Raises if the iterator has been closed. Call it in a loop that may be long."""


class Keep(NamedTuple):
    """The output is these input rows, in this order, each at most once."""

    rows: Array


class Expand(NamedTuple):
    """The output is new rows. `sources` has the input row that each came from, in rising order."""

    columns: list[Column]
    sources: Array


class PackRows(NamedTuple):
    """The output is the rows that `packer` makes of the input, as `layout` places them."""

    packer: Packer
    layout: Layout


class BatchRows(NamedTuple):
    """The output is batches. `shapes` is the result of `Block.shapes`, if that has been called."""

    layout: BatchLayout
    shapes: list[Array | None] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class BlockOp(Operation):
    """Computes a window's output from that window's rows alone.

    `apply` describes the output, and does not copy it. So the same code serves one host, which
    builds all of it, and several, which each read only the rows of their own share.
    """

    input: Node
    reshapes: ClassVar[bool] = True  # see `Traits`

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            check_members(cls, BatchOp if issubclass(cls, BatchOp) else BlockOp)

    @abc.abstractmethod
    def apply(self, block: Block) -> Keep | Expand | PackRows | BatchRows:
        """Describes the output for one window."""

    def windowing(self) -> Windowing:
        """Says how it takes its input. If its output depends on its windows, give their size."""
        return Windowing()

    def for_lanes(self, lanes: int) -> dict[str, Any]:
        """Returns the options that it has in a lane, where they differ."""
        return {}

    def once_changed(self) -> dict[str, Any]:
        """Returns the options that it has after a change of recipe, where they differ."""
        return {}

    def schema(self) -> Schema:
        """Returns the fields of the output."""
        return self.input.schema

    def length(self) -> Any:
        """Returns the number of output items, `ENDLESS`, or `None` if it is unknown."""
        return self.input.length if self.input.length in (0, ENDLESS) else None

    def needs_values(self) -> bool:
        """Whether the rows must be read first. If not, `apply` uses only their known lengths."""
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class BatchOp(BlockOp):
    """A block operation that returns `BatchRows`. Every window but the last is full."""

    @property
    @abc.abstractmethod
    def builder(self) -> BatchBuilder:
        """Checks, pads and stacks the rows."""

    @abc.abstractmethod
    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        """Returns each combination of shapes that batches `start` to `stop` may have."""
