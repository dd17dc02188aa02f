"""A client's connection to one worker, and cancellable calls on it. Nothing here retries."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from jaxfeed.errors import WorkerError
from jaxfeed.remote import messages, security, service, wire
from jaxfeed.remote.security import Credentials
from jaxfeed.remote.service import RefusedError
from jaxfeed.runtime import lifetime

T = TypeVar("T")


class CallError(WorkerError):
    """A call failed with the gRPC status `code`. If `had_started`, the worker was computing it."""

    def __init__(self, address: str, code: StatusCode, details: str, had_started: bool) -> None:
        super().__init__(f"The worker {address} gave {code.name}: {details}")
        self.code, self.had_started = code, had_started


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of a client's connections.

    Attributes:
        timeout: The seconds after which a silent worker counts as lost.
        deadline: The seconds that one fetch may take.
    """

    credentials: Credentials
    timeout: float
    deadline: float | None


class Call(Generic[T]):
    """Runs `work` on its own thread, and then `ended`, so the caller can always stop waiting."""

    def __init__(self, work: Callable[[Call[T]], T], ended: Callable[[Call[T]], None]) -> None:
        self._lock = threading.Lock()
        self._rpc: Any = None
        self.is_cancelled = self.has_started = self.is_done = False
        self.value: T | None = None
        self.error: BaseException | None = None

        def run() -> None:
            try:
                self.value = work(self)
            except BaseException as error:
                self.error = error
            self.is_done, rpc, self._rpc = True, self._rpc, None
            if rpc is not None:
                rpc.cancel()  # an answer may have been left half read
            ended(self)

        self.thread = lifetime.Thread("call", run)

    def attach(self, rpc: Any) -> None:
        """Records the RPC for `cancel` to stop, or stops it now if `cancel` came first."""
        with self._lock:
            self._rpc = rpc
            if self.is_cancelled:
                rpc.cancel()

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            if (rpc := self._rpc) is not None:
                rpc.cancel()


class Connection:
    """A gRPC channel to one worker, or a direct reference to a worker in this process.

    A direct reference never reconnects: once that worker has stopped, every call fails.

    Args:
        name: The host name that the worker's certificate must have, if not the one in `address`.
    """

    def __init__(self, address: str, settings: Settings, name: str | None = None) -> None:
        self.address, self._settings = address, settings
        credentials = security.for_own_user(settings.credentials, address, is_worker=False)
        self._metadata = security.token_metadata(credentials)
        is_tls = bool(credentials.authority or credentials.certificate)
        self._local = None if is_tls else service.BY_ADDRESS.get(address)
        if self._local is not None:
            return
        ping_ms = min(max(int(settings.timeout * 250), 250), 2**29)  # gRPC takes int32
        options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
            ("grpc.http2.max_frame_size", 2 * wire.DATA_BYTES),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),  # so no old channel's back-off is inherited
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.keepalive_time_ms", ping_ms),
            ("grpc.keepalive_timeout_ms", 3 * ping_ms),
            ("grpc.http2.ping_timeout_ms", 3 * ping_ms),
            ("grpc.http2.max_pings_without_data", 0),
            *[("grpc.ssl_target_name_override", name)] * (is_tls and name is not None),
        ]
        if is_tls:
            paths = credentials.authority, credentials.key, credentials.certificate
            tls = grpc.ssl_channel_credentials(*map(security.read_pem, paths))
            self._channel = grpc.secure_channel(address, tls, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._describe = self._channel.unary_unary(f"/{messages.SERVICE}/Describe")
        self._fetch = self._channel.unary_stream(f"/{messages.SERVICE}/Fetch")

    def describe(self, call: Call[Any], timeout: float) -> Any:
        def ask() -> Any:
            metadata = self._metadata
            if self._local is not None:
                return messages.Description.FromString(self._local.describe(metadata))
            call.attach(rpc := self._describe.future(b"", timeout, metadata))
            return messages.Description.FromString(rpc.result())

        return self._translate_errors(call, ask)

    def fetch(self, call: Call[Any], request: bytes, read: Callable[[wire.Reader, str], T]) -> T:
        """Sends `request`, and returns `read(answer, address)`."""

        def ask() -> T:
            responses: Iterator[bytes]
            if self._local is not None:
                responses = self._local.fetch(
                    request, self._metadata, lambda: None, lambda: not call.is_cancelled
                )
            else:
                call.attach(rpc := self._fetch(request, self._settings.deadline, self._metadata))
                call.has_started = messages.STARTED in (rpc.initial_metadata() or ())
                responses = rpc
            return read(wire.Reader(responses), self.address)

        return self._translate_errors(call, ask)

    def close(self) -> None:
        if self._local is None:
            self._channel.close()

    def _translate_errors(self, call: Call[Any], ask: Callable[[], T]) -> T:
        try:
            return ask()
        except grpc.RpcError as error:
            code, details = error.code(), error.details()
        except grpc.FutureCancelledError:
            code, details = StatusCode.CANCELLED, "The call was cancelled."
        except RefusedError as refusal:
            code, details = refusal.code, str(refusal)
        except (wire.MalformedError, DecodeError) as error:
            code, details = StatusCode.DATA_LOSS, f"Its answer is malformed: {error}."
        except ValueError as error:
            if "closed channel" not in str(error):
                raise
            code, details = StatusCode.CANCELLED, "The connection was closed."
        raise CallError(self.address, code, details, call.has_started)
