"""The node: one stage of a plan. Most sources and operations implement `contracts` instead."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import NoRowsError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.operation import UNKNOWN, Fingerprint, Setting
from jaxfeed.plan.request import Request
from jaxfeed.plan.traits import Traits
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array, Schema, Shape
from jaxfeed.runtime import spans
from jaxfeed.runtime.context import Context

T = TypeVar("T")
Digests: TypeAlias = dict[str, str | None]
ItemShapes: TypeAlias = tuple[Shape | None, ...]  # the shape of each field of one item


class Route(NamedTuple):
    """The part of a request that goes to one parent, and which of the requested rows it answers."""

    parent: Node
    request: Request
    rows: Array | None = None


class Node:
    """A sequence of items, each a row or a whole batch. Subclasses are frozen dataclasses.

    Attributes:
        name: For messages, statistics, digests and the wire.
        op: The source or operation that the node runs, if that is written against a contract.
        random_access: Whether `read` works. If not, the node is a `StreamNode`.
        own_traits: What this node alone adds to `traits`.
        setting: What may change in this node at a checkpoint.
    """

    name: ClassVar[str]
    op = cast(Any, None)
    random_access = True
    own_traits = Traits()
    setting = cast("Setting | None", None)

    @property
    def parents(self) -> Sequence[Node]:
        return ()

    @lazy
    def label(self) -> str:
        """What statistics call the node. Nodes with one label are counted together."""
        return self.name

    # What the items are like. Unless a node overrides these, they follow from its parents.

    @lazy
    def traits(self) -> Traits:
        return self.own_traits.after(parent.traits for parent in self.parents)

    @lazy
    def length(self) -> Any:
        """The number of items, `ENDLESS`, or for a stream `None` if it is unknown."""
        return self.parents[0].length

    @lazy
    def schema(self) -> Schema:
        """The fields of an item. Finding them may compute the first items."""
        return self.parents[0].schema

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        """Returns each combination of field shapes that items `start` to `stop` may have."""
        return [tuple(field.spec.shape for field in self.schema.fields)]

    def knows_lengths(self, column: int) -> bool:
        """Whether a request for a field's lengths is answered without reading or computing it."""
        return bool(self.parents) and all(parent.knows_lengths(column) for parent in self.parents)

    @property
    def can_share(self) -> bool:
        """Whether the items are batches of which one host's rows can be computed alone."""
        return False

    @lazy
    def cycle(self) -> int:
        """For a random-access node, about how many items make one pass over every source."""
        if self.length != ENDLESS:
            return int(self.length)
        return sum(parent.cycle for parent in self.parents)

    def left_out(self) -> collections.Counter[str]:
        """Counts, for `stats()`, the rows that were dropped when the plan was built."""
        return sum((parent.left_out() for parent in self.parents), collections.Counter())

    def prepare_for_workers(self) -> None:
        """Computes what is inferred from the first rows now, so that it is pickled too."""
        _ = self.schema

    # What identifies the items in saved state and in caches.

    def fingerprint(self, rows_read: int) -> Fingerprint:
        """Returns the options of this node alone that decide its first `rows_read` items."""
        return Fingerprint()

    def parent_rows_read(self, rows_read: int) -> Sequence[int]:
        """Bounds how many items of each parent the first `rows_read` items depend on."""
        return [rows_read] * len(self.parents)

    def value_key(self, is_portable: bool) -> Any:
        """See `Operation.value_key`."""
        return None

    @lazy
    def digests(self) -> Callable[[int], Digests]:
        """Hashes the fingerprints that decide the first so many items.

        For a stream, that number is instead how far any of its mixes has been read.
        """
        if self.traits.has_schedule:
            return functools.partial(_digests, self)
        return functools.partial(_constant, _digests(self, ENDLESS))

    # Other forms of the same stage.

    def with_parents(self, parents: Sequence[Node]) -> Node:
        """Returns the same operation on other inputs."""
        return cast(Node, dataclasses.replace(cast(Any, self), parent=parents[0]))

    def with_options(self, **options: Any) -> Self:
        return cast(Self, dataclasses.replace(cast(Any, self), **options))

    def for_lanes(self, lanes: int) -> Node:
        """Returns what each lane runs in place of this node. A Dataset's rows are dealt out."""
        return self if self.random_access else rewritten(self, lambda each: each.for_lanes(lanes))

    def in_order(self, change: Callable[[Node], Node]) -> Node:
        """Returns the form that runs after a change of recipe. `change` returns a parent's."""
        return self if self.random_access else rewritten(self, change)

    # Reading in any order.

    def read(self, request: Request) -> list[Column]:
        """Returns the requested items, of which there is at least one, as columns.

        An item must not depend on which others are requested with it. The caller owns the answer:
        it shares no memory with the source, unless the request `borrows`.
        """
        answer = spans.timed(self.label, None if request.lengths else list, self.produce, request)
        request.context.check_sound()
        return answer

    def produce(self, request: Request) -> list[Column]:
        """Does the work of `read`, which times it."""
        raise NotImplementedError

    def compute(self, request: Request) -> list[Column]:
        """Reads in a worker process if the run has any, and otherwise here."""
        return request.context.call(lambda: describe(self, request), self.read, request)

    def routes(self, request: Request) -> list[Route]:
        """Returns the request that each parent gets for the requested items."""
        return [Route(parent, request) for parent in self.parents]

    def origin(self, request: Request) -> str:
        """Names the source row behind the one requested item."""
        return " and ".join(route.parent.origin(route.request) for route in self.routes(request))

    def first_items(self, context: Context, most: int, count: int) -> Iterator[Request]:
        """Yields requests for the first `most` items, `count` at a time."""
        stop = min(self.length, most)
        for start in range(0, stop, count):
            yield Request.of(range(start, min(start + count, stop)), context)


@dataclasses.dataclass(frozen=True, eq=False)
class Unary(Node):
    """A node with one parent. Unless it overrides `produce`, it only chooses the parent's items."""

    parent: Node

    @property
    def parents(self) -> Sequence[Node]:
        return (self.parent,)

    @lazy
    def own_traits(self) -> Traits:
        return Traits(has_python_rows=only_chooses(self) and self.parent.traits.has_python_rows)

    def upstream(self, request: Request) -> Request:
        """Returns the request for the parent's items behind the requested ones."""
        return request

    def routes(self, request: Request) -> list[Route]:
        return [Route(self.parent, self.upstream(request))]

    def produce(self, request: Request) -> list[Column]:
        return self.parent.read(self.upstream(request))

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        if only_chooses(self):
            return self.parent.item_shapes(start, stop)
        return super().item_shapes(start, stop)


def only_chooses(node: Node) -> bool:
    return type(node).produce is Unary.produce


def source_of(node: Node, request: Any) -> tuple[Node, Request]:
    """Follows a request, if there is one, down through the nodes that only choose rows."""
    while only_chooses(node):
        if request is not None:
            request = spans.timed(node.label, None, cast(Unary, node).upstream, request)
        node = node.parents[0]
    return node, request


def rewritten(node: Node, change: Callable[[Node], Node]) -> Node:
    """Returns `node` on what `change` makes of its parents. What stays the same is shared."""
    parents = list(map(change, node.parents))
    return node if parents == list(node.parents) else node.with_parents(parents)


def stages_of(plan: Node) -> list[Node]:
    """Returns every stage once, each after its parents."""
    found: dict[Node, None] = {}

    def visit(stage: Node) -> None:
        if stage not in found:
            for parent in stage.parents:
                visit(parent)
            found[stage] = None

    visit(plan)
    return list(found)


def checked(node: Node) -> Node:
    """Raises now whatever is wrong with the schema, which is otherwise found on first use."""
    if not node.traits.schema_must_wait:
        with contextlib.suppress(NoRowsError):
            _ = node.schema
    return node


def function_of(node: Node) -> Any:
    """Returns the user's `Function` that a stage applies to its rows, if it has one."""
    return getattr(node.op, "function", None) if node.parents else None


def varies(plan: Node) -> bool:
    """Whether some source gives other values when it is read again. It is slow to find out."""
    return any(stage.op.varies() for stage in stages_of(plan) if stage.op)


def describe(node: Node, request: Request) -> str:
    """Names the requested items, for messages."""
    first = node.origin(request.select(slice(1)))
    return f"{first}, and the {len(request) - 1} after it" if len(request) > 1 else first


def blame(node: Node, error: BaseException, request: Request, row: int, what: str) -> None:
    """Records that `error` belongs to one row of `request`, and says so in a note."""
    request.report.failed_step = int(request.step[row])
    error.add_note(f"jaxfeed: in {what}, on {node.origin(request.select(np.array([row])))}.")


def each_row(node: Node, request: Request, what: str, visit: Callable[[int], T]) -> list[T]:
    """Calls `visit`, which runs a user's code, with the number of each requested row."""
    check_open, results = request.context.check_open, []
    for row in range(len(request)):
        check_open()
        try:
            results.append(visit(row))
        except Exception as error:
            blame(node, error, request, row, what)
            raise
    return results


@contextlib.contextmanager
def blaming(rows: Node, request: Request, what: str) -> Iterator[None]:
    """Catches a `RowError`, and raises the error that it wraps with a note naming the row."""
    try:
        yield
    except RowError as wrapper:
        blame(rows, wrapper.error, request, wrapper.row, what)
        raise wrapper.error from None


def _digests(node: Node, rows_read: int) -> Digests:
    fingerprint, parents = node.fingerprint(rows_read), node.parents
    structure = [node.name, fingerprint.structure]
    # After a stream that a worker computes, stages have other windows and positions than here.
    if any(p.traits.is_remote_stream and p.traits.lanes == node.traits.lanes for p in parents):
        structure.append("after connect")
    parts = fingerprint._replace(structure=structure)._asdict()
    bounds = node.parent_rows_read(rows_read) if node.random_access else [rows_read] * len(parents)
    inherited = [parent.digests(bound) for parent, bound in zip(parents, bounds, strict=True)]
    return {n: _digest(part, [d[n] for d in inherited]) for n, part in parts.items()}


def _constant(digests: Digests, rows_read: int) -> Digests:
    return digests


def _digest(part: Any, inherited: list[str | None]) -> str | None:
    if part is UNKNOWN or None in inherited:
        return None
    if part is None and len(inherited) == 1:
        return inherited[0]  # so a new node changes only the digests that it has a part in
    return hashlib.blake2b(json.dumps([part, inherited]).encode(), digest_size=8).hexdigest()
