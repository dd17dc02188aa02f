"""The nodes that fetch a worker's parts. They behave as the parts would, state included."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.block_op import Windowing
from jaxfeed.plan.node import Node, describe
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.chain import Chain
from jaxfeed.plan.streams.tables import Deferred, Table
from jaxfeed.plan.streams.window import Output, Window
from jaxfeed.plan.streams.window_node import WindowNode, one_row
from jaxfeed.plan.traits import Traits
from jaxfeed.remote import description, messages, wire
from jaxfeed.remote.description import Described
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.runtime import spans
from jaxfeed.runtime.context import Context

_NUMBER = Spec((), np.int64)


class Answer(NamedTuple):
    """A worker's decoded response, and that worker's address."""

    header: Any
    columns: list[Column]
    address: str


class Fetch(Protocol):
    """Gets an answer from some worker, as `Cluster.fetch` does."""

    def __call__(
        self,
        context: Context,
        request: bytes,
        read: Callable[[wire.Reader, str], Answer],
        what: Callable[[], str],
        size: tuple[Any, int],
        affinity: bytes | None,
        /,
    ) -> Answer: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Remote(Described):
    """The base of the nodes that fetch part `number` of a worker's plan."""

    number: int
    fetch: Fetch
    compress: bool

    def _ask(
        self,
        request: Request,
        specs: Callable[[Any], Sequence[Spec]],
        rows: int | None,
        what: Callable[[], str],
        affinity: Any,
        **asked: Any,
    ) -> Answer:
        """Sends one request, and returns the answer. Counts and errors go to `request.report`.

        Args:
            specs: Given the response's header, returns the spec that each column must have.
            rows: How many rows the columns must have, or `None` for any number.
            affinity: Requests with the same value go to the same worker. `None` is any worker.
            asked: Fields of the `FetchRequest`.
        """
        message = messages.FetchRequest(
            identity=self.identity, part=self.number, compress=self.compress, **asked
        )
        read = functools.partial(_read, specs, rows, len(request), request.allocate)
        size = (self.number, tuple(asked), request.lengths), len(request)
        key = None if affinity is None else repr((self.number, affinity)).encode()
        arguments = request.context, message.SerializeToString(), read, what, size, key
        answer = spans.timed(self.label, lambda each: each.columns, self.fetch, *arguments)
        header = answer.header
        if header.HasField("failure"):
            if header.failure.HasField("place"):
                request.report.failed_step = int(request.step[header.failure.place])
            raise messages.exception(header.failure, answer.address)
        for count in header.counts:
            request.report.count(count.name, request.step[list(count.places)], count.amount)
        return answer

    def for_lanes(self, lanes: int) -> Node:
        if not self.random_access:
            raise SpecError(
                "lanes= cannot follow a Stream that workers compute, since they must know the "
                "lanes. Move the batch with lanes= into the workers' plan."
            )
        return self

    def _items(
        self, request: Request, what: Callable[[], str], affinity: Any, **asked: Any
    ) -> list[Column]:
        """Fetches the requested items, in as many calls as the worker's limit requires."""
        most = messages.MOST_ITEMS if request.lengths else self.summary["most_items"]
        if len(request) > most:
            starts = range(0, len(request), most)
            parts = [
                self._items(request.select(slice(at, at + most)), what, affinity, **asked)
                for at in starts
            ]
            return [
                columns.concatenate(each, request.allocate) for each in zip(*parts, strict=True)
            ]
        fields, specs = self.schema.fields, []
        for number in request.wanted(len(fields)):
            spec = fields[number].spec
            if request.shares and spec.shape:
                shape = request.shares[number].local_shape(spec.shape, self.traits.batch_axes - 1)
                spec = Spec(shape, spec.dtype)
            specs.append(_NUMBER if request.lengths else spec)
        items = messages.items(request, len(fields))
        return self._ask(
            request, lambda _: specs, len(request), what, affinity, items=items, **asked
        ).columns


def _read(
    specs: Callable[[Any], Sequence[Spec]],
    rows: int | None,
    asked: int,
    allocate: Allocate,
    reader: wire.Reader,
    address: str,
) -> Answer:
    """Decodes and checks the response to a request for `asked` items."""
    header = reader.header
    places = [header.failure.place, *(place for count in header.counts for place in count.places)]
    if not 0 <= min(places) <= max(places) < asked:
        raise wire.MalformedError("it speaks of an item that was not asked for")
    decoded = reader.columns([] if header.HasField("failure") else specs(header), rows, allocate)
    return Answer(header, decoded, address)


class RemoteItems(Remote):
    """Fetches the items of a random-access part."""

    def produce(self, request: Request) -> list[Column]:
        # Hosts that want rows of batches which are computed whole should ask the same worker.
        is_cut = request.shares is not None and not self.summary["can_share"]
        affinity = int(request.index[0]) // len(request) if is_cut else None
        return self._items(request, lambda: describe(self, request), affinity)

    def origin(self, request: Request) -> str:
        item = "batch" if self.traits.batch_axes else "row"
        return f"{item} {request.index[0]} of the workers' plan"


@dataclasses.dataclass(frozen=True, eq=False)
class Positions(Described):
    """Stands for the node under a worker's windows. Its rows are only their own positions."""

    @lazy
    def length(self) -> Any:
        return description.parse_count(self.summary["base"]["length"])

    @lazy
    def schema(self) -> Schema:
        return Schema.of(_NUMBER)

    @lazy
    def traits(self) -> Traits:
        return Traits(has_mix=self.summary["traits"]["has_mix"])

    def produce(self, request: Request) -> list[Column]:
        return [request.index.copy()]

    def origin(self, request: Request) -> str:
        return f"source row {request.index[0]} of the workers' plan"


@dataclasses.dataclass(frozen=True, eq=False)
class RemoteWindows(Remote, WindowNode):
    """Fetches the windows of a chain. Later stages fuse with it as with the real one."""

    @lazy
    def windowing(self) -> Windowing:
        windows = self.summary["windows"]
        return Windowing(
            rows_per_item=one_row if windows["one_to_one"] else None,
            is_row_wise=windows["is_row_wise"],
        )

    @lazy
    def chain(self) -> Chain:
        stage: Any = self
        return Chain(self.parent, (stage,), self.summary["windows"]["size"])

    def apply(self, request: Request, window: Window) -> Output:
        positions: Any = window.columns[0]
        asked = {
            "number": window.numbers[0],
            "start": int(positions[0]),
            "stop": int(positions[-1]) + 1,
            "order_epoch": window.epochs[0],
            "random_epoch": window.epochs[1],
            "is_cut_short": window.is_cut_short,
        }
        # All hosts ask the same worker about a window, so that it is computed once.
        affinity = (window.numbers[0], window.epochs[1]) if window.defers else None

        def what() -> str:
            return f"window {asked['number']} (source rows {asked['start']} to {asked['stop'] - 1})"

        def specs(header: Any) -> list[Spec]:
            fields = self.schema.fields if len(header.columns) > 3 else ()
            return [*(field.spec for field in fields), _NUMBER, _NUMBER, _NUMBER]

        *values, sources, identities, ids = self._ask(
            request, specs, None, what, affinity, window=asked | {"plan_only": window.defers}
        ).columns
        assert isinstance(sources, np.ndarray) and isinstance(identities, np.ndarray)
        known = tables.places_with_ids(ids) if self.traits.reshapes else None
        if not window.defers:
            return Output(Table(values, known), sources, identities)
        read = functools.partial(self._items, what=what, affinity=affinity, window=asked)
        return Output(Deferred.of(read, len(sources), places=known), sources, identities)
