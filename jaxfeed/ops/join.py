"""The bases of the operations that have several inputs."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import NoRowsError
from jaxfeed.lazy import lazy
from jaxfeed.plan import routing
from jaxfeed.plan.node import Node, Route
from jaxfeed.plan.relay import HybridNode
from jaxfeed.plan.request import Request
from jaxfeed.plan.traits import Traits
from jaxfeed.rows import as_given, spec
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, groups
from jaxfeed.rows.spec import Array, Schema


@dataclasses.dataclass(frozen=True, eq=False)
class Join(HybridNode):
    """A node whose parents are its `parts`."""

    parts: tuple[Node, ...]

    @property
    def parents(self) -> Sequence[Node]:
        return self.parts

    def with_parents(self, parents: Sequence[Node]) -> Node:
        return dataclasses.replace(self, parts=tuple(parents))

    def for_parts(self, request: Request) -> Request:
        """Returns the request for the parts. A finite join tells them how far an epoch reads."""
        return request if self.length == ENDLESS else request.replace(rows_read_bound=self.length)


class RowJoin(Join):
    """A join in which each row comes whole from one part."""

    @lazy
    def length(self) -> Any:
        lengths = [part.length for part in self.parts]
        return ENDLESS if ENDLESS in lengths else None if None in lengths else sum(lengths)

    @lazy
    def schema(self) -> Schema:
        return common_schema(self.parts, self.name)

    @lazy
    def own_traits(self) -> Traits:
        return Traits(has_python_rows=self._has_python_rows)

    @property
    def _has_python_rows(self) -> bool:
        return self.random_access and any(part.traits.has_python_rows for part in self.parts)

    def locate(self, index: Array) -> tuple[Array, Array]:
        """Returns the part that each position reads, and the row of that part."""
        raise NotImplementedError

    def routes(self, request: Request) -> list[Route]:
        part_of, index = self.locate(request.index)
        request = self.for_parts(request)
        return [
            Route(self.parts[part], request.select(rows, index=index[rows]), rows)
            for part, rows in groups(part_of)
        ]

    def produce(self, request: Request) -> list[Column]:
        routes = [(_reader(part, asked), asked, rows) for part, asked, rows in self.routes(request)]
        return routing.read_rows(routes, request)


def _reader(part: Node, request: Request) -> routing.Read:
    """A part that has only columns answers a request for `python_rows` with rows made of them."""

    def python_rows(request: Request) -> list[Column]:
        rows = as_given.rows_of(part.schema, part.read(request.as_input()))
        return [np.fromiter(rows, object, len(rows))]

    return python_rows if request.python_rows and not part.traits.has_python_rows else part.read


def common_schema(parts: Sequence[Node], by: str, names: Sequence[str] | None = None) -> Schema:
    """Returns the schema that admits every part's rows. An empty part need not know its own."""
    schemas: dict[str | int, Schema] = {}
    for number, part in enumerate(parts):
        try:
            schemas[names[number] if names else number] = part.schema
        except NoRowsError:
            if number == len(parts) - 1 and not schemas:
                raise
    return spec.joined(schemas, by)


def check_parts(parts: Sequence[Node], by: str, names: Sequence[str] | None = None) -> None:
    """Raises if the parts' rows do not fit one schema. `by` names the operation in the error."""
    with contextlib.suppress(NoRowsError):
        common_schema(parts, by, names)
