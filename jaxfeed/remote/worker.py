"""`Worker`, the gRPC server that computes a plan's items for remote clients."""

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
from jaxfeed.remote import messages, security, service
from jaxfeed.remote.security import Credentials
from jaxfeed.remote.service import RefusedError, Service
from jaxfeed.runtime import executors, lifetime

_MAX_CALLS = 256  # at once; a client whose call is refused tries another worker, or later
_FLUSH_SECONDS = 0.3
_OPTIONS = [
    ("grpc.max_receive_message_length", messages.MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # otherwise two workers could silently share a port
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),  # frees the calls of a trainer that has vanished
]


class Worker:
    """A gRPC server that computes a plan's items for clients that call `connect`.

    It starts serving on background threads as soon as it is built, and runs until `stop` is called
    or its `with` block ends.

    Args:
        plan: The Dataset, Stream or Batches to serve.
        address: The `HOST:PORT` to listen on. Port 0 picks a free port.
        executor: Computes the requests. Use `Processes` for functions that hold the GIL.
        credentials: The token and TLS files. Without a token or mutual TLS, it listens only on
            loopback, and admits only processes of its own user.
        insecure: With neither, admits anyone who can reach the address, which may be any.
        cache_bytes: The size of the cache of recent batches and windows, which clients share.

    Attributes:
        address: The `HOST:PORT` that it listens on, with the port that was picked.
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
        if not (insecure or credentials.authority):
            credentials = security.for_own_user(credentials, address, is_worker=True)
        cache_bytes = arguments.integer("cache_bytes", cache_bytes, 0)
        kind, executor = type(plan).__name__, executors.checked(executor)
        self._service = Service(node_of(plan), kind, executor, credentials, cache_bytes)
        self._stopped = threading.Event()
        self._threads, self._health = _ThreadPerCall(), _Health(self._service)
        self._grpc = grpc.server(
            self._threads, options=_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS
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
            host, _ = security.host_and_port(address)
            self.address = f"{host}:{self._listen(address, credentials)}"
        except BaseException:
            self._service.close()
            raise
        self._grpc.start()
        if not credentials.certificate:  # a direct call would bypass the TLS checks
            service.BY_ADDRESS[self.address] = self._service
        # The guard refers to `self`, so dropping the user's last reference does not stop it.
        self._guard = lifetime.Guard(self, self._shut_down)

    def wait(self, timeout: float | None = None) -> bool:
        """Blocks until the worker stops or `timeout` seconds pass. Returns whether it stopped."""
        return self._stopped.wait(arguments.timeout(timeout))

    def stop(self, grace: float = 0) -> None:
        """Refuses new calls, gives running calls `grace` seconds, and frees all resources."""
        self._shut_down(arguments.timeout(grace) or 0)
        self._guard.close()

    def stats(self) -> dict[str, float]:
        """Returns the worker's counters.

        `requests`, `failures`, `refusals`, `sent_bytes`, `compute_seconds`, `cache_hits` and
        `cache_misses` are totals since it started. `cache_bytes` is the cache's current size.
        """
        return self._service.stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _listen(self, address: str, credentials: Credentials) -> int:
        try:
            if credentials.certificate is None:
                return int(self._grpc.add_insecure_port(address))
            pair = security.read_pem(credentials.key), security.read_pem(credentials.certificate)
            authority = security.read_pem(credentials.authority)
            tls = grpc.ssl_server_credentials([pair], authority, authority is not None)
            return int(self._grpc.add_secure_port(address, tls))
        except RuntimeError:
            raise WorkerError(
                f"The worker cannot listen at {address}. Check that the port is free, that the "
                "host is this machine, and that any key matches its certificate."
            ) from None

    def _shut_down(self, grace: float = 0) -> None:
        if service.BY_ADDRESS.get(self.address) is self._service:
            del service.BY_ADDRESS[self.address]
        self._health.enter_graceful_shutdown()
        # gRPC starts a thread to stop, which Python may refuse at exit.
        with contextlib.suppress(RuntimeError):
            drained = self._grpc.stop(grace)
            lifetime.join(list(self._threads.running), time.monotonic() + grace)
            drained.wait(_FLUSH_SECONDS)  # briefly, since a health watch never drains
            self._grpc.stop(0)
        self._service.close()
        lifetime.join(list(self._threads.running), lifetime.deadline())
        self._stopped.set()

    def _describe(self, request: bytes, context: Any) -> bytes:
        try:
            return self._service.describe(context.invocation_metadata())
        except RefusedError as refusal:
            raise context.abort(refusal.code, str(refusal)) from None

    def _fetch(self, request: bytes, context: Any) -> Iterator[bytes]:
        def started() -> None:
            if context.is_active():
                context.send_initial_metadata([messages.STARTED])

        try:
            yield from self._service.fetch(
                request, context.invocation_metadata(), started, context.is_active
            )
        except RefusedError as refusal:
            context.abort(refusal.code, str(refusal))


class _ThreadPerCall(concurrent.futures.ThreadPoolExecutor):
    """Gives gRPC daemon threads. Python joins a real pool's threads at exit, even stuck ones."""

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


class _Health(health.HealthServicer):  # type: ignore[misc]
    """Answers NOT_SERVING while the worker is stuck, so that a liveness probe restarts it."""

    def __init__(self, served: Service) -> None:
        super().__init__()
        self._served = served

    def Check(self, request: Any, context: Any) -> Any:  # noqa: N802
        for name in ("", messages.SERVICE):
            self.set(name, "NOT_SERVING" if self._served.is_stuck() else "SERVING")
        return super().Check(request, context)
