"""The node: one stage of a plan. Most sources and operations implement `contracts` instead."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import NoRowsError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.block_op import ItemShapes
from jaxfeed.plan.contracts.operation import UNKNOWN, Fingerprint
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns, probing, user_columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.lookup import Lookup
from jaxfeed.rows.probing import MOST_PROBES
from jaxfeed.rows.spec import Array, Schema, loosened
from jaxfeed.runtime import spans
from jaxfeed.runtime.context import Context

T = TypeVar("T")
Digests: TypeAlias = dict[str, str | None]


class Route(NamedTuple):
    """The part of a request that goes to one parent, and which of the requested rows it answers."""

    parent: Node
    request: Request
    rows: Array | None = None


class Node:
    """A sequence of items, each a row or a whole batch. Subclasses are frozen dataclasses.

    Attributes:
        name: For messages, statistics, digests and the wire.
        random_access: Whether `read` works. If not, the node is a `StreamNode`.
        is_remote_stream: A worker computes it in order. Later stages then have other windows and
            positions than they would have after the same stages in this process.
        pickles_when_live: It is pickled for worker processes even if its input is live. Any other
            node that is live is replaced by a placeholder there.
    """

    name: ClassVar[str]
    random_access = True
    is_remote_stream = False
    pickles_when_live: ClassVar[bool] = False

    @property
    def parents(self) -> Sequence[Node]:
        return ()

    @lazy
    def label(self) -> str:
        """What statistics call the node. Nodes with one label are counted together."""
        return str(getattr(getattr(self, "function", None), "label", self.name))

    # What the items are like. Unless a node overrides these, they follow from its parents.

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
    def batch_axes(self) -> int:
        """0 if the items are rows, 1 if they are batches, 2 if they are stacks of batches."""
        return max((parent.batch_axes for parent in self.parents), default=0)

    @lazy
    def random_stages(self) -> int:
        """The most random functions on any path from a source to here. It seeds the next one."""
        return max((parent.random_stages for parent in self.parents), default=0)

    @lazy
    def is_live(self) -> bool:
        """Whether some input cannot be read twice."""
        return any(parent.is_live for parent in self.parents)

    @lazy
    def may_block(self) -> bool:
        """Whether the rows come from other threads, which may not have started yet."""
        return any(parent.may_block for parent in self.parents)

    @property
    def schema_must_wait(self) -> bool:
        """Whether learning the schema or the shapes means waiting for other threads."""
        return any(parent.schema_must_wait for parent in self.parents)

    @lazy
    def runs_users_code(self) -> bool:
        """Whether this node or one before it calls a user's function or source."""
        return bool(getattr(self, "function", None)) or any(p.runs_users_code for p in self.parents)

    @lazy
    def has_mix(self) -> bool:
        """Whether this node or one before it is a `mix`."""
        return any(parent.has_mix for parent in self.parents)

    @lazy
    def has_named_mix(self) -> bool:
        """Whether this node or one before it is a `mix` whose parts have names."""
        return any(parent.has_named_mix for parent in self.parents)

    @lazy
    def has_named_stream_that_ends(self) -> bool:
        """Whether a part of a named mix of Streams may end, which only reading it can tell."""
        return any(parent.has_named_stream_that_ends for parent in self.parents)

    @lazy
    def has_shards(self) -> bool:
        """Whether this node or one before it reads shards from front to back."""
        return any(parent.has_shards for parent in self.parents)

    @lazy
    def lanes(self) -> int | None:
        """The number of lanes, if this node or one before it is a batch that has them."""
        return self.parents[0].lanes if self.batch_axes and self.parents else None

    @lazy
    def ends_by_lane(self) -> bool:
        """Whether the items end when lanes do, which a host cannot tell from its own lanes."""
        return self.lanes is not None and self.parents[0].ends_by_lane

    def with_parents(self, parents: Sequence[Node]) -> Node:
        """Returns the same operation on other inputs."""
        return cast(Node, dataclasses.replace(cast(Any, self), parent=parents[0]))

    @lazy
    def cycle(self) -> int:
        """For a random-access node, about how many items make one pass over every source."""
        if self.length != ENDLESS:
            return int(self.length)
        return sum(parent.cycle for parent in self.parents)

    def left_out(self) -> collections.Counter[str]:
        """Counts, for `stats()`, the rows that were dropped when the plan was built."""
        return sum((parent.left_out() for parent in self.parents), collections.Counter())

    def check(self) -> None:
        """Raises now whatever is wrong with the schema, which is otherwise found on first use."""
        if not self.schema_must_wait:
            with contextlib.suppress(NoRowsError):
                _ = self.schema

    def check_lanes(self) -> None:
        """Raises if this node cannot be computed for one lane's rows."""

    def prepare_for_workers(self) -> None:
        """Computes what is inferred from the first rows now, so that it is pickled too."""
        _ = self.schema

    # What identifies the items in saved state and in caches.

    def fingerprint(self, rows_read: int) -> Fingerprint:
        """Returns the options of this node alone that decide its first `rows_read` items."""
        return Fingerprint()

    def cache_key(self) -> Any:
        """Returns, as JSON, what changes the values but is not in the fingerprint, for `cache`."""
        return None

    def portable_key(self) -> Any:
        """Returns `cache_key` without what differs between copies of the data, for `save`."""
        return self.cache_key()

    def describe_place(self, key: int, shard: int, row: int) -> str | None:
        """Names a row of a shard, if the source with that key feeds this node."""
        named = (parent.describe_place(key, shard, row) for parent in self.parents)
        return next(filter(None, named), None)

    def parent_rows_read(self, rows_read: int) -> Sequence[int]:
        """Bounds how many items of each parent the first `rows_read` items depend on."""
        return [rows_read] * len(self.parents)

    def varies(self) -> bool:
        """Whether some source gives other values when it is read again. It is slow to find out."""
        return any(parent.varies() for parent in self.parents)

    @lazy
    def has_schedule(self) -> bool:
        """Whether a mix changes its weights, so that digests depend on how far it is read."""
        return any(parent.has_schedule for parent in self.parents)

    def digests(self, rows_read: int) -> Digests:
        """Hashes the fingerprints that decide the first `rows_read` items.

        For a stream, `rows_read` is instead how far any of its mixes has been read.
        """
        return self._digests(rows_read) if self.has_schedule else self._constant_digests

    @lazy
    def _constant_digests(self) -> Digests:
        return self._digests(ENDLESS)

    def _digests(self, rows_read: int) -> Digests:
        fingerprint = self.fingerprint(rows_read)
        structure = [self.name, fingerprint.structure]
        if any(p.is_remote_stream and p.lanes == self.lanes for p in self.parents):
            structure.append("after connect")
        parts = fingerprint._replace(structure=structure)._asdict()
        unchanged = [rows_read] * len(self.parents)
        bounds = self.parent_rows_read(rows_read) if self.random_access else unchanged
        inherited = [p.digests(bound) for p, bound in zip(self.parents, bounds, strict=True)]
        return {n: _digest(part, [d[n] for d in inherited]) for n, part in parts.items()}

    # Reading in any order.

    def read(self, request: Request) -> list[Column]:
        """Returns the requested items, of which there is at least one, as columns.

        An item must not depend on which others are requested with it. The caller owns the answer:
        it shares no memory with the source, unless the request `borrows`.
        """
        answer = spans.timed(self.label, None if request.lengths else list, self.produce, request)
        if request.context.errors:
            raise copy.copy(request.context.errors[0])
        return answer

    def produce(self, request: Request) -> list[Column]:
        """Does the work of `read`, which times it."""
        raise NotImplementedError

    @lazy
    def has_python_rows(self) -> bool:
        """Whether the rows come straight from a user's code, and can be read as that gave them."""
        return False

    @lazy
    def has_lookups(self) -> bool:
        """Whether each field is rows of one stored array, unchanged. See `gathering.py`."""
        return False

    def lookups(self, request: Request) -> list[Lookup]:
        """Returns where each field of the requested rows is stored, if the node `has_lookups`."""
        raise NotImplementedError

    def compute(self, request: Request) -> list[Column]:
        """Reads in a worker process if the run has any, and otherwise here."""
        return request.context.call(lambda: self.describe(request), self.read, request)

    def describe(self, request: Request) -> str:
        """Names the requested items, for messages."""
        first = self.origin(request.select(slice(1)))
        return f"{first}, and the {len(request) - 1} after it" if len(request) > 1 else first

    def routes(self, request: Request) -> list[Route]:
        """Returns the request that each parent gets for the requested items."""
        return [Route(parent, request) for parent in self.parents]

    def origin(self, request: Request) -> str:
        """Names the source row behind the one requested item."""
        return " and ".join(route.parent.origin(route.request) for route in self.routes(request))

    def blame(self, error: BaseException, request: Request, row: int, what: str) -> None:
        """Records that `error` belongs to one row of `request`, and says so in a note."""
        request.report.failed_step = int(request.step[row])
        error.add_note(f"jaxfeed: in {what}, on {self.origin(request.select(np.array([row])))}.")

    def identities(self, request: Request) -> Array:
        """Returns an id for each requested item, unique in its epoch, to seed random functions."""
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
            return [functools.reduce(loosened, leaf) for leaf in zip(*shapes, strict=True)]
        return None

    def probes(self, compute: Callable[[Request], T], what: str) -> Iterator[T]:
        """Yields `compute(request)` for each of the first items. `what` names it in errors."""
        with contextlib.closing(Context()) as context:
            yield from probing.probe(self.first_items(context, MOST_PROBES, 1), compute, what)

    def probe_rows(self, function: Callable[[Any], T], what: str) -> Iterator[T]:
        """Yields the results of `function` on the first rows."""

        def compute(request: Request) -> T:
            (row,) = user_columns.rows_of(self.schema, self.read(request))
            return each_row(self, request, what, lambda _: function(row))[0]

        return self.probes(compute, what)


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
    def has_python_rows(self) -> bool:
        return type(self).produce is Unary.produce and self.parent.has_python_rows

    @lazy
    def has_lookups(self) -> bool:
        return type(self).produce is Unary.produce and self.parent.has_lookups

    def lookups(self, request: Request) -> list[Lookup]:
        return self.parent.lookups(spans.timed(self.label, None, self.upstream, request))

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return self.parent.item_shapes(start, stop)


def each_row(node: Node, request: Request, what: str, visit: Callable[[int], T]) -> list[T]:
    """Calls `visit`, which runs a user's code, with the number of each requested row."""
    check_open, results = request.context.check_open, []
    for row in range(len(request)):
        check_open()
        try:
            results.append(visit(row))
        except Exception as error:
            node.blame(error, request, row, what)
            raise
    return results


@contextlib.contextmanager
def blaming(rows: Node, request: Request, what: str) -> Iterator[None]:
    """Catches a `RowError`, and raises the error that it wraps with a note naming the row."""
    try:
        yield
    except RowError as wrapper:
        rows.blame(wrapper.error, request, wrapper.row, what)
        raise wrapper.error from None


def _digest(part: Any, inherited: list[str | None]) -> str | None:
    if part is UNKNOWN or None in inherited:
        return None
    if part is None and len(inherited) == 1:
        return inherited[0]  # so a new node changes only the digests that it has a part in
    return hashlib.blake2b(json.dumps([part, inherited]).encode(), digest_size=8).hexdigest()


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
