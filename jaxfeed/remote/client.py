"""What a trainer calls."""

import functools
import json
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, cast

from jaxfeed import arguments
from jaxfeed.api.batches import Batches
from jaxfeed.api.dataset import Dataset, Stream
from jaxfeed.errors import ClosedError, SpecError, WorkerError
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report, Request
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams.chain import Span
from jaxfeed.plan.streams.cursor import Tally, Traversal
from jaxfeed.plan.streams.window_node import WindowNode
from jaxfeed.plan.streams.windows import FALLBACK_WINDOW
from jaxfeed.remote import cluster, description, discovery, security
from jaxfeed.remote.discovery import Addresses
from jaxfeed.remote.in_order import RemoteStream
from jaxfeed.remote.security import Credentials
from jaxfeed.remote.sources import Fetch, Positions, RemoteItems, RemoteWindows
from jaxfeed.remote.transport import Call, Connection, Settings
from jaxfeed.rows import user_columns
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Threads

T = TypeVar("T")

_KINDS = {kind.__name__: kind for kind in (Dataset, Stream, Batches)}


def connect(
    addresses: Addresses,
    timeout: float = 30,
    credentials: Credentials | None = None,
    *,
    min_workers: int | None = None,
    deadline: float | None = 600,
    compress: bool = False,
) -> Any:
    """Returns the Dataset, Stream or Batches that some workers serve, with the same saved state.

    Args:
        addresses: The `HOST:PORT` of each replica, or a function that lists them. A DNS name stands
            for all its addresses. Names and the function are followed as their answers change.
        timeout: The seconds to wait for the workers now, and later whenever all of them are lost.
        min_workers: Begin once so many have answered. By default, one must at each address.
        deadline: The seconds that one request may take.
        compress: Have answers compressed with zstd, for a slow network.
    """
    fewest = None if min_workers is None else arguments.integer("min_workers", min_workers, 1)
    settings = _settings(credentials, timeout, deadline)
    replicas, described = discovery.find(addresses, settings, fewest)
    fetch = functools.partial(cluster.fetch, replicas)
    kind, plan, _ = plan_of(described, replicas.identity, fetch, compress)
    return _KINDS[kind](plan)


def plan_of(text: str, identity: str, fetch: Fetch, compress: bool) -> tuple[str, Node, list[Node]]:
    """Returns the kind of plan that a worker has described, that plan, and its parts."""
    try:
        summary, parts = json.loads(text), list[Node]()
        if (version := summary.get("version", 1)) != description.VERSION:
            raise WorkerError(
                f"The worker runs another release of jaxfeed: it describes plans in version "
                f"{version}, and this one in {description.VERSION}. Install one release on both."
            )
        for number, part in enumerate(summary["parts"]):
            fields = {
                "summary": part,
                "identity": identity,
                "number": number,
                "fetch": fetch,
                "compress": compress,
            }
            if "windows" in part:
                parts.append(RemoteWindows(parent=Positions(part, identity), **fields))
            elif part["traits"]["is_remote_stream"]:
                parts.append(RemoteStream(**fields))
            else:
                parts.append(RemoteItems(**fields))
        return summary["kind"], description.joined(summary["whole"], parts), parts
    except (ValueError, LookupError, TypeError, RecursionError, AttributeError) as error:
        raise WorkerError(
            f"The worker's plan cannot be understood ({error!r}). Upgrade jaxfeed here to the "
            "worker's release."
        ) from None


def _settings(credentials: Any, timeout: Any, deadline: Any) -> Settings:
    if not (seconds := arguments.timeout(timeout)):
        raise SpecError(f"timeout is {timeout!r}. Give a number of seconds above 0.")
    return Settings(security.checked(credentials), seconds, arguments.timeout(deadline))


class WorkerClient:
    """One connection to one worker, with no retries. Any thread may use it.

    A failed call raises a `WorkerError` whose `code` is gRPC's status code.
    """

    def __init__(
        self,
        address: str,
        timeout: float = 30,
        credentials: Credentials | None = None,
        *,
        deadline: float | None = 600,
    ) -> None:
        self.address = security.normalised(address)
        self._settings = _settings(credentials, timeout, deadline)
        self._connection = Connection(self.address, self._settings)
        self._changed = threading.Condition()
        self._calls: set[Call[Any]] = set()
        self._is_cancelled = False
        self._parts: list[Node] | None = None

    def describe(self) -> dict[str, Any]:
        """Returns the plan's `kind`, `cardinality`, `spec`, `digests`, `identity` and `parts`."""
        told = self._call(lambda call: self._connection.describe(call, self._settings.timeout))
        kind, plan, self._parts = plan_of(told.plan, told.identity, self._fetch, False)
        return {
            "kind": kind,
            "cardinality": plan.length,
            "spec": plan.schema.spec_tree(),
            "digests": plan.digests(ENDLESS),
            "identity": told.identity,
            "parts": list(map(_kind_of_part, self._parts)),
        }

    def fetch(
        self, index: Iterable[int] | None = None, *, window: int | None = None, part: int = 0
    ) -> list[Any]:
        """Returns the rows or batches at `index`, or those of a `window`, in their first epoch.

        A window past the end has none. A Stream that joins others has a `part` for each.
        """
        if self._parts is None:
            self.describe()
        stage = (self._parts or [])[part]
        if stage.traits.is_remote_stream:
            raise SpecError("This part of the worker's plan is read in order. Use jf.connect.")
        if stage.random_access and index is not None and window is None:
            request = Request.of(list(index))
            found = stage.read(request) if len(request) else []
        elif not stage.random_access and window is not None and index is None:
            found = _window(cast(WindowNode, stage), arguments.integer("window", window, 0))
        else:
            wanted = "a list of indices" if stage.random_access else "window=NUMBER"
            raise SpecError(
                f"This part of the worker's plan is fetched by {wanted}. Pass that alone."
            )
        return user_columns.rows_of(stage.schema, found) if found else []

    def cancel(self) -> None:
        """Makes every call, now or later, raise `ClosedError`, and closes the connection."""
        with self._changed:
            self._is_cancelled = True
            for call in self._calls:
                call.cancel()
            self._changed.notify_all()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _fetch(self, context: Context, request: bytes, read: Any, *_: Any) -> Any:
        return self._call(lambda call: self._connection.fetch(call, request, read))

    def _call(self, work: Callable[[Call[T]], T]) -> T:
        def ended(_: Call[T]) -> None:
            with self._changed:
                self._changed.notify_all()

        call = Call(work, ended)
        with self._changed:
            try:
                if not self._is_cancelled:
                    self._calls.add(call)
                    call.thread.start()
                self._changed.wait_for(lambda: call.is_done or self._is_cancelled)
            finally:
                self._calls.discard(call)
                call.cancel()
            if self._is_cancelled:
                raise ClosedError(f"The client of {self.address} was cancelled. Make a new one.")
        if call.error is not None:
            raise call.error
        return call.value  # type: ignore[return-value]


def _kind_of_part(part: Node) -> str:
    return (
        "items" if part.random_access else "in order" if part.traits.is_remote_stream else "windows"
    )


def _window(stage: WindowNode, number: int) -> list[Any]:
    size = stage.chain.size or FALLBACK_WINDOW
    if not (rows := range(number * size, min((number + 1) * size, stage.chain.base.length))):
        return []
    run = Run(Threads(0), stage)
    try:
        return stage.chain.run(
            Traversal(run, Tally()), Span(number, rows, size), Report(), False
        ).columns
    finally:
        run.close(lifetime.deadline())
