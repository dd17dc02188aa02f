"""The base classes of random-access plan nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from jaxfeed.context import Context
from jaxfeed.lazy import lazy
from jaxfeed.metering import spans
from jaxfeed.plan.request import Request
from jaxfeed.plan.stage import ItemShapes, NoRowsError, Stage
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.lookup import Lookup
from jaxfeed.rows.spec import Array, Shape, loosened

T = TypeVar("T")

_MOST_PROBES = 1024
_MOST_FAILED_PROBES = 32


class Route(NamedTuple):
    """The part of a request that goes to one parent, and which of the asked rows it answers."""

    parent: Node
    request: Request
    rows: Array | None = None


class Node(Stage):
    """A sequence whose items can be read in any order. An item is a row, or a whole batch."""

    @property
    def parents(self) -> Sequence[Node]:
        return ()

    def read(self, request: Request) -> list[Column]:
        """Returns the requested items, of which there is at least one, as columns.

        Reading `a` and then `b` must equal reading `a + b`. The caller owns the answer: it shares
        no memory with the source, unless the request `borrows`.
        """
        return spans.timed(self.label, None if request.lengths else list, self.produce, request)

    def produce(self, request: Request) -> list[Column]:
        """Does the work of `read`, which times it."""
        raise NotImplementedError

    @lazy
    def has_lookups(self) -> bool:
        """Whether every field is only copied, out of one stored array."""
        return False

    def lookups(self, request: Request) -> list[Lookup]:
        """Returns where each field of the requested rows is stored, if the node `has_lookups`."""
        raise NotImplementedError

    def compute(self, request: Request) -> list[Column]:
        """Reads, wherever the run computes."""
        return request.context.call(lambda: self.describe(request), self.read, request)

    def describe(self, request: Request) -> str:
        first = self.origin(request.select(slice(1)))
        return first + f", and the {len(request) - 1} after it" * (len(request) > 1)

    def routes(self, request: Request) -> list[Route]:
        """Returns where the requested items come from."""
        return [Route(parent, request) for parent in self.parents]

    def origin(self, request: Request) -> str:
        """Names the source row behind the one requested item."""
        return " and ".join(route.parent.origin(route.request) for route in self.routes(request))

    def blame(self, error: BaseException, request: Request, row: int, what: str) -> None:
        """Records that `error` belongs to one row of `request`, and says so in a note."""
        request.report.failed_step = int(request.step[row])
        error.add_note(f"jaxfeed: in {what}, on {self.origin(request.select(np.array([row])))}.")

    def identities(self, request: Request) -> Array:
        """Returns a number for each requested item that no other item of its epoch has."""
        return request.index

    def first_items(self, context: Context, most: int, count: int) -> Iterator[Request]:
        """Yields requests for the first `most` items, `count` at a time."""
        stop = min(self.length, most)
        for start in range(0, stop, count):
            yield Request.of(range(start, min(start + count, stop)), context)

    def first_shapes(self, count: int = 1) -> list[Any] | None:
        """Returns each leaf's shape in the first items, if any, with `None` where they differ."""
        with contextlib.suppress(NoRowsError):
            items = itertools.islice(self.probes(self.read, self.name), count)
            shapes = ([columns.row_shape(column, 0) for column in item] for item in items)
            return [_common_shape(leaf) for leaf in zip(*shapes, strict=True)]
        return None

    def probes(self, compute: Callable[[Request], T], what: str) -> Iterator[T]:
        """Yields `compute` of the first items, one at a time, to learn what the items are like.

        Items that fail are passed over, so that their errors arrive when they are due.
        """
        failures: list[Exception] = []
        found = False
        with contextlib.closing(Context()) as context:
            requests = self.first_items(context, _MOST_PROBES, 1)
            while len(failures) < _MOST_FAILED_PROBES:
                try:
                    if (request := next(requests, None)) is None:
                        break
                    value = compute(request)
                except Exception as error:
                    failures.append(error)
                else:
                    found = True
                    yield value
        if not found:
            if failures:
                failures[0].add_note(
                    f"jaxfeed: none of the first rows could be read to find the spec of {what}. If "
                    "later ones can, pass spec=."
                )
                raise failures[0]
            raise NoRowsError(f"{what} has no rows to take a spec from. Pass spec=.")


@dataclasses.dataclass(frozen=True, eq=False)
class Unary(Node):
    """A node with one parent. Unless it overrides `produce`, it only chooses the parent's items."""

    parent: Node

    @property
    def parents(self) -> Sequence[Node]:
        return (self.parent,)

    def upstream(self, request: Request) -> Request:
        """Returns the request for the parent's items behind the requested ones."""
        return request

    def routes(self, request: Request) -> list[Route]:
        return [Route(self.parent, self.upstream(request))]

    def produce(self, request: Request) -> list[Column]:
        return self.parent.read(self.upstream(request))

    @lazy
    def has_lookups(self) -> bool:
        return type(self).produce is Unary.produce and self.parent.has_lookups

    def lookups(self, request: Request) -> list[Lookup]:
        return self.parent.lookups(spans.timed(self.label, None, self.upstream, request))

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.parent.item_shapes(start, stop)


def _common_shape(shapes: Sequence[Shape | None]) -> Shape | None:
    return functools.reduce(loosened, shapes)


class _Readable(Protocol):
    def read(self, request: Request, /) -> list[Column]: ...


def read_routes(
    routes: Sequence[tuple[_Readable, Request, Array | None]], request: Request
) -> list[Column]:
    """Answers a request whose rows are shared out among several sources, as `Route`s say."""
    if len(routes) == 1:
        source, own, _ = routes[0]
        return source.read(own)
    scratch = request.context.scratch
    answers = [source.read(own.replace(allocate=scratch)) for source, own, _ in routes]
    places = [rows for _, _, rows in routes if rows is not None]
    return [
        columns.scatter(parts, places, request.allocate) for parts in zip(*answers, strict=True)
    ]


def each_row(node: Node, request: Request, what: str, visit: Callable[[int], object]) -> None:
    """Calls `visit`, which runs a user's code, with the number of each requested row."""
    check_open = request.context.check_open
    for row in range(len(request)):
        check_open()
        try:
            visit(row)
        except Exception as error:
            node.blame(error, request, row, what)
            raise
