"""Learns what a plan's rows are like from the first few."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxfeed.errors import NoRowsError
from jaxfeed.plan.node import Node, each_row
from jaxfeed.plan.request import Request
from jaxfeed.rows import as_given, columns, probing
from jaxfeed.rows.spec import loosened
from jaxfeed.runtime.context import Context

T = TypeVar("T")


def probes(node: Node, compute: Callable[[Request], T], what: str) -> Iterator[T]:
    """Yields `compute(request)` for each of the first items. `what` names it in errors."""
    with contextlib.closing(Context()) as context:
        yield from probing.probe(node.first_items(context, probing.MOST_PROBES, 1), compute, what)


def first_shapes(node: Node, count: int = 1) -> list[Any] | None:
    """Returns each leaf's shape in the first items, if any, with `None` where they differ."""
    with contextlib.suppress(NoRowsError):
        items = itertools.islice(probes(node, node.read, node.name), count)
        shapes = ([columns.row_shape(column, 0) for column in item] for item in items)
        return [functools.reduce(loosened, leaf) for leaf in zip(*shapes, strict=True)]
    return None


def probe_rows(node: Node, function: Callable[[Any], T], what: str) -> Iterator[T]:
    """Yields the results of `function` on the first rows."""

    def compute(request: Request) -> T:
        (row,) = as_given.rows_of(node.schema, node.read(request))
        return each_row(node, request, what, lambda _: function(row))[0]

    return probes(node, compute, what)
