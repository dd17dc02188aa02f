"""What Datasets, Streams and Batches have in common."""

import contextlib
from typing import Any, Self

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import NoRowsError
from jaxfeed.iteration import lineage
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.iteration.lineage import SourceRow
from jaxfeed.ops.map import Map
from jaxfeed.ops.repeat import Repeat
from jaxfeed.ops.slice import Slice
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.plan.row_node import row_node
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context


class Plan:
    """An immutable description of a sequence. Every method returns a new plan."""

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError(
                f"{type(self).__name__} is not built directly. Start from jf.from_arrays, "
                "jf.from_source, jf.from_generator or one of the jf.read_* functions."
            )
        self._node = node

    @property
    def cardinality(self) -> int | float | None:
        """The number of items: an int, `math.inf`, or `None` if it is unknown."""
        length: int | float | None = self._node.length
        return length

    @property
    def spec(self) -> Any:
        """A tree of `Spec`s that describes one item. It may compute the first item to find out."""
        return self._node.schema.spec_tree()

    def __len__(self) -> int:
        size = self.cardinality
        if not isinstance(size, int):
            raise TypeError(f"This plan's cardinality is {size}, so it has no len(). Use take(n).")
        return size

    def __bool__(self) -> bool:
        return self.cardinality != 0

    def __iter__(self) -> Iterator:
        raise NotImplementedError

    def __repr__(self) -> str:
        names = [(stage := self._node).name]
        while len(stage.parents) == 1:
            stage = stage.parents[0]
            names.append(stage.name)
        return f"<jaxfeed.{type(self).__name__}: {' > '.join(reversed(names))}>"

    def repeat(self, n: int | None = None) -> Self:
        """Makes `n` passes, or passes without end. Each is a new epoch for earlier shuffles."""
        count = ENDLESS if n is None else arguments.integer("repeat's count", n, 0)
        return type(self)(Repeat.of(self._node, count))

    def take(self, n: int) -> Self:
        """Keeps the first `n` items: the same ones in every epoch."""
        return type(self)(Slice(self._node, 0, arguments.integer("take's count", n, 0)))

    def skip(self, n: int) -> Self:
        """Leaves out the first `n` items: the same ones in every epoch."""
        return type(self)(Slice(self._node, arguments.integer("skip's count", n, 0), ENDLESS))

    def source_rows(
        self, step: int | None = None, state: dict[str, Any] | None = None
    ) -> list[SourceRow]:
        """Names the file and the record behind each row of one item, as `jaxfeed inspect` does.

        Each entry is a sentence, which also has `.part`, `.path`, `.record` and `.read()`.

        Args:
            step: The item, counted from 0. By default it is the next one after `state`.
            state: A saved state at or before `step`. A Stream is computed from there, not from 0.
        """
        return lineage.source_rows(self._node, step, state)

    def _mapped(self, kind: type[Map], function: Function) -> Self:
        node = row_node(self._node, kind, function)
        if function.lengths_from is not None and not node.traits.schema_must_wait:
            with contextlib.suppress(NoRowsError):
                node.knows_lengths(0)  # refuses now a name that is no field's
        return type(self)(node)

    def _indexed(self) -> Node:
        if not self._node.random_access:
            raise TypeError(
                f"{self!r} has a Stream stage, so it can only be read in order. Use take and "
                "skip, or cache(path) the rows first."
            )
        return self._node

    def _slice(self, bounds: slice) -> Self:
        return type(self)(Slice.of(self._indexed(), bounds))

    def _item(self, index: Any) -> Any:
        number = arguments.integer("An index", index)
        self._check_range(number, number)
        found = self._read(np.array([number]))
        return self._node.schema.structure.build([columns.leaves(column)[0] for column in found])

    def _check_range(self, lowest: int, highest: int) -> None:
        size = min(self._indexed().length, INDEX_LIMIT)
        if lowest < 0:
            raise IndexError(f"Index {lowest} is out of range. Count from 0; the last is len - 1.")
        if highest >= size:
            raise IndexError(f"Index {highest} is out of range: it must be below {size}.")

    def _read(self, index: Array) -> list[Column]:
        with contextlib.closing(Context()) as context:
            return self._indexed().read(Request.of(index, context))


def node_of(plan: Plan) -> Node:
    """Gives the rest of the library the node behind a plan."""
    return plan._node
