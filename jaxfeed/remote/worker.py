"""The gRPC server of a plan."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from jaxfeed import arguments
from jaxfeed.api.plan import Plan, node_of
from jaxfeed.errors import WorkerError
from jaxfeed.execution import executors, lifetime
from jaxfeed.remote import messages, security, service
from jaxfeed.remote.security import Credentials
from jaxfeed.remote.service import RefusedError, Service

_MOST_CALLS = 256  # at once; more are refused, and their clients try elsewhere or later
_FLUSH_SECONDS = 0.3
_OPTIONS = [
    ("grpc.max_receive_message_length", messages.MOST_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # or two workers could share a port without a word
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),  # frees the calls of a trainer that has vanished
]


class Worker:
    """Serves a plan to `connect`, from the moment that it is made.

    Args:
        address: `HOST:PORT`; port 0 takes a free one.
        executor: Computes the requests. `Processes` suits functions that hold the GIL.
        credentials: What clients must show. Beyond loopback, a token or mutual TLS is needed.
        insecure: Listen beyond loopback without them.
        cache_bytes: How much to keep of the latest batches and windows, for other clients.

    Attributes:
        address: With the port that it has taken.
    """

    def __init__(
        self,
        plan: Plan,
        address: str = "127.0.0.1:0",
        *,
        executor: executors.Executor | None = None,
        credentials: Credentials | None = None,
        insecure: bool = False,
        cache_bytes: int = 256 << 20,
    ) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"Worker serves a Dataset, a Stream or Batches, not {plan!r}.")
        credentials = security.checked(credentials)
        security.check_may_listen(address, credentials, insecure)
        cache_bytes = arguments.integer("cache_bytes", cache_bytes, 0)
        given = node_of(plan), type(plan).__name__, executors.checked(executor), credentials
        self._server = _Server(Service(*given, cache_bytes), address, credentials)
        self.address = self._server.address
        # A worker serves until it is stopped, whether or not anyone holds it.
        self._guard = lifetime.Guard(self._server, self._server.stop)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the worker has stopped, having waited for that."""
        return self._server.stopped.wait(arguments.timeout(timeout))

    def stop(self, grace: float = 0) -> None:
        """Refuses new calls, gives those under way `grace` seconds, and frees everything."""
        self._server.stop(arguments.timeout(grace) or 0)
        self._guard.close()

    def stats(self) -> dict[str, float]:
        """Returns totals since the start, and `cache_bytes` as it is now."""
        return self._server.service.stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Threads(concurrent.futures.ThreadPoolExecutor):
    """gRPC wants this class, whose own threads Python would wait for at exit, however stuck."""

    def __init__(self) -> None:
        super().__init__(1)
        self.running: set[lifetime.Thread] = set()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
            finally:
                self.running.discard(thread)

        self.running.add(thread := lifetime.Thread("serve", run))
        thread.start()
        return future


class _Server:
    def __init__(self, served: Service, address: str, credentials: Credentials) -> None:
        self.service, self.stopped = served, threading.Event()
        self._threads, self._health = _Threads(), health.HealthServicer()
        self._grpc = grpc.server(
            self._threads, options=_OPTIONS, maximum_concurrent_rpcs=_MOST_CALLS
        )
        handlers = {
            "Describe": grpc.unary_unary_rpc_method_handler(self._describe),
            "Fetch": grpc.unary_stream_rpc_method_handler(self._fetch),
        }
        self._grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(messages.SERVICE, handlers)]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        self._health.set(messages.SERVICE, "SERVING")
        try:
            self.address = (
                f"{security.host_and_port(address)[0]}:{self._listen(address, credentials)}"
            )
        except BaseException:
            served.close()
            raise
        self._grpc.start()
        if not credentials.certificate:  # or a call from this process would pass by TLS's checks
            service.BY_ADDRESS[self.address] = served

    def _listen(self, address: str, credentials: Credentials) -> int:
        try:
            if credentials.certificate is None:
                return int(self._grpc.add_insecure_port(address))
            pair = security.pem(credentials.key), security.pem(credentials.certificate)
            authority = security.pem(credentials.authority)
            tls = grpc.ssl_server_credentials([pair], authority, authority is not None)
            return int(self._grpc.add_secure_port(address, tls))
        except RuntimeError:
            raise WorkerError(
                f"The worker cannot listen at {address}. Check that the port is free, that the "
                "host is this machine, and that any key matches its certificate."
            ) from None

    def stop(self, grace: float = 0) -> None:
        if service.BY_ADDRESS.get(self.address) is self.service:
            del service.BY_ADDRESS[self.address]
        self._health.enter_graceful_shutdown()
        with contextlib.suppress(
            RuntimeError
        ):  # it starts a thread, which Python may refuse at exit
            drained = self._grpc.stop(grace)
            lifetime.join(list(self._threads.running), time.monotonic() + grace)
            drained.wait(_FLUSH_SECONDS)  # a watcher of our health would stay for all of `grace`
            self._grpc.stop(0)
        self.service.close()
        lifetime.join(list(self._threads.running), lifetime.deadline())
        self.stopped.set()

    def _describe(self, request: bytes, context: Any) -> bytes:
        try:
            return self.service.describe(request, context.invocation_metadata())
        except RefusedError as refusal:
            raise context.abort(refusal.code, str(refusal)) from None

    def _fetch(self, request: bytes, context: Any) -> Iterator[bytes]:
        def started() -> None:
            if context.is_active():
                context.send_initial_metadata([messages.STARTED])

        try:
            yield from self.service.fetch(
                request, context.invocation_metadata(), started, context.is_active
            )
        except RefusedError as refusal:
            context.abort(refusal.code, str(refusal))
