"""`zip`: parts side by side."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.join import Join
from jaxfeed.plan import routing
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.node import Node, Route
from jaxfeed.plan.recipes.places import Visit
from jaxfeed.plan.relay import refuse_lanes
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Cursor, Position, Traversal
from jaxfeed.plan.streams.tables import Items
from jaxfeed.plan.streams.windows import open_cursor
from jaxfeed.rows import tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class Zip(Join):
    """Each row is a tree like `structure` that holds one row of every part."""

    name = "zip"

    structure: tree.Structure

    @lazy
    def length(self) -> Any:
        """The length that the finite parts share, or `None` if none of theirs is known."""
        lengths, paths = [part.length for part in self.parts], self.structure.paths()
        shortest = min((length for length in lengths if length is not None), default=ENDLESS)
        for path, length in zip(paths, lengths, strict=True):
            if length not in (shortest, ENDLESS, None):
                raise SpecError(
                    f"zip: parts{path} has {length} rows, but "
                    f"parts{paths[lengths.index(shortest)]} has {shortest}. Cut the longer with "
                    f"take({shortest}), or repeat() the shorter."
                )
        return None if shortest == ENDLESS and None in lengths else shortest

    @lazy
    def schema(self) -> Schema:
        return Schema.of(self.structure.build([part.schema.field_tree() for part in self.parts]))

    @lazy
    def owners(self) -> list[tuple[int, int]]:
        """For each field, the part that holds it and its number there."""
        counts = (len(part.schema.fields) for part in self.parts)
        return [(part, column) for part, count in enumerate(counts) for column in range(count)]

    def knows_lengths(self, column: int) -> bool:
        part, number = self.owners[column]
        return self.parts[part].knows_lengths(number)

    def routes(self, request: Request) -> list[Route]:
        return super().routes(self.for_parts(request))

    def produce(self, request: Request) -> list[Column]:
        reads = [part.read for part in self.parts]
        return routing.read_fields(self.owners, reads, self.for_parts(request))

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return Fingerprint(structure=self.structure.paths())

    def for_lanes(self, lanes: int) -> Node:
        return refuse_lanes(self, lanes, "zip", "Zip Datasets")

    def with_inputs(self, position: Any, lane: Lane | None, visit: Visit) -> Position:
        return [visit(number, at, lane) for number, at in enumerate(position)]

    def position_after(self, rows: int, inner: Callable[[int, int], Position]) -> Position:
        return [inner(number, rows) for number in range(len(self.parts))]

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        return _ZipCursor(self, traversal, position)


class _ZipCursor(Cursor):
    """Its position is the list of its parts' positions."""

    def __init__(self, node: Zip, traversal: Traversal, position: Any) -> None:
        self._node, self._trace, self.position = node, traversal.trace, position
        pairs = zip(node.parts, position or [None] * len(node.parts), strict=True)
        self._parts = [open_cursor(part, traversal, inner) for part, inner in pairs]

    def ready(self, wanted: int) -> int:
        counts = [part.ready(wanted) for part in self._parts]
        if 0 in counts:
            paths = self._node.structure.paths()
            for path, part, count in zip(paths, self._node.parts, counts, strict=True):
                if (
                    count
                    and part.length != ENDLESS
                    and not (part.traits.is_live and part.length is None)
                ):
                    raise DataError(
                        f"zip: parts{paths[counts.index(0)]} has ended, but parts{path} has more "
                        "rows. Cut the longer with take(n), or repeat() the shorter, from the "
                        "run's start."
                    )
        return min(counts)

    def take(self, count: int) -> Items:
        taken = [part.take(count) for part in self._parts]
        self.position = [part.position for part in self._parts]
        node = self._node  # so that deferred rows do not keep this cursor alive
        rows = tables.zipped(taken, lambda: node.owners)
        if self._trace is None:
            return rows
        return self._trace.joined(
            rows, [[part.cut(n, n + 1) for part in taken] for n in range(count)]
        )

    def laps(self) -> int:
        return min(part.laps() for part in self._parts)

    def close(self) -> None:
        for part in self._parts:
            part.close()
