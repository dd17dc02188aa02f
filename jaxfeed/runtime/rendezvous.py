"""`Rendezvous`, which passes values between threads by key."""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypeAlias

from jaxfeed import arguments
from jaxfeed.errors import ClosedError, Error, ExhaustedError

# The inner dicts are ordered sets, so that a cancelled receiver leaves in constant time.
_Receivers: TypeAlias = dict[Hashable, collections.OrderedDict[Future[Any], None]]


class Pending(NamedTuple):
    """The numbers of values and of receivers that wait under one key. One of them is always 0."""

    values: int
    receivers: int


class Rendezvous:
    """A thread-safe table of first-in, first-out channels, one for each key.

    Each value goes to exactly one receiver. Values are passed by reference, and sending never
    blocks. Leaving a `with` block fails the remaining receivers and waits for running callbacks.

    Args:
        capacity: The most values that may wait, over all keys. A send beyond it raises, so that a
            mistyped key cannot leak memory without bound. By default there is no limit.
    """

    def __init__(self, *, capacity: int | None = None) -> None:
        self._capacity = None if capacity is None else arguments.integer("capacity", capacity, 1)
        # Use `with self._lock`: Ctrl-C can interrupt a Condition's `__enter__` halfway.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._values: dict[Hashable, collections.deque[Any]] = {}
        self._receivers: _Receivers = {}
        self._stored = 0
        self._closed = False
        self._error: BaseException | None = None
        self._callback_threads: list[int] = []
        weakref.finalize(self, _cancel_all, self._receivers).atexit = False

    def send(self, key: Hashable, value: Any) -> None:
        """Hands `value` to the key's oldest receiver, or keeps it for the next one.

        Raises:
            ClosedError: After `close`. After `abort`, that call's error is raised.
            Error: If `capacity` values are waiting already.
        """
        self._deliver(key, value, requeue=False)

    def recv(self, key: Hashable, timeout: float | None = None) -> Any:
        """Removes and returns the key's oldest value, waiting for one if necessary.

        A call that raises has removed nothing.

        Raises:
            TimeoutError: If no value came within `timeout` seconds.
            ExhaustedError: If the rendezvous is closed and the key has no value left.
        """
        timeout = arguments.timeout(timeout)
        future = self.recv_async(key)
        try:
            future.exception(timeout)
        except TimeoutError:
            if future.cancel():
                raise TimeoutError(
                    f"Nothing was sent to {key!r} within {timeout} s. pending() lists the keys "
                    "that are in use."
                ) from None
        except BaseException:  # Ctrl-C
            if not future.cancel() and future.exception() is None:
                self._deliver(key, future.result(), requeue=True)
            raise
        return future.result()

    def recv_async(self, key: Hashable) -> Future[Any]:
        """Returns a future for the key's next value. Cancelling it withdraws this receiver.

        The future's callbacks run once, on the thread that sent, cancelled, closed or aborted. No
        lock is held while they run, so they may use the rendezvous.
        """
        future: Future[Any] = Future()
        with self._lock:
            if self._error is not None:
                future.set_exception(self._error)
            elif values := self._values.get(key):
                future.set_result(values.popleft())
                self._stored -= 1
                if not values:
                    del self._values[key]
            elif self._closed:
                future.set_exception(_exhausted(key))
            else:
                self._receivers.setdefault(key, collections.OrderedDict())[future] = None
                future.add_done_callback(functools.partial(_withdraw, weakref.ref(self), key))
        return future

    def close(self) -> None:
        """Refuses further sends.

        Values that were already sent can still be received. Once a key has none left, its receivers
        get `ExhaustedError`.
        """
        with self._lock:
            self._closed = True
            receivers = self._claim_all()
        with self._running_callbacks():
            for key, receiver in receivers:
                receiver.set_exception(_exhausted(key))

    def abort(self, error: BaseException) -> int:
        """Fails every receiver and every later call with `error`. The first abort's error wins.

        Returns:
            The number of waiting values that were dropped.
        """
        if not isinstance(error, BaseException):
            raise TypeError(f"abort needs an exception, not {error!r}. To end normally, close().")
        with self._lock:
            if self._error is None:
                self._error = error
            values, self._values = self._values, {}  # their destructors run outside the lock
            dropped, self._stored = self._stored, 0
            receivers = self._claim_all()
        values.clear()
        with self._running_callbacks():
            for _, receiver in receivers:
                receiver.set_exception(self._error)
        return dropped

    def pending(self) -> dict[Hashable, Pending]:
        """Returns a named tuple of counts, `(values, receivers)`, for each key that is in use."""
        with self._lock:
            counts = {key: Pending(0, len(waiting)) for key, waiting in self._receivers.items()}
            return counts | {key: Pending(len(queued), 0) for key, queued in self._values.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort(ClosedError("The rendezvous was shut down at the end of its with block."))
        caller = threading.get_ident()
        with self._lock:
            self._changed.wait_for(
                lambda: all(thread == caller for thread in self._callback_threads)
            )

    def _claim_receiver(self, key: Hashable) -> Future[Any] | None:
        """Removes the key's oldest live receiver, which from then on cannot be cancelled."""
        while waiting := self._receivers.get(key):
            receiver, _ = waiting.popitem(last=False)
            if not waiting:
                del self._receivers[key]
            if receiver.set_running_or_notify_cancel():
                return receiver
        return None

    def _claim_all(self) -> list[tuple[Hashable, Future[Any]]]:
        """Claims every receiver. The caller must then complete them in `_running_callbacks`."""
        claimed = []
        for key in list(self._receivers):
            while (receiver := self._claim_receiver(key)) is not None:
                claimed.append((key, receiver))
        self._callback_threads.append(threading.get_ident())
        return claimed

    @contextlib.contextmanager
    def _running_callbacks(self) -> Iterator[None]:
        """On exit, removes this thread from `_callback_threads`, to which the caller added it."""
        try:
            yield
        finally:
            with self._lock:
                self._callback_threads.remove(threading.get_ident())
                self._changed.notify_all()

    def _deliver(self, key: Hashable, value: Any, *, requeue: bool) -> None:
        """Hands over or stores a value. `requeue` puts back one that an interrupted `recv` took."""
        with self._lock:
            if self._error is not None:
                if requeue:
                    return
                raise self._error
            if self._closed and not requeue:
                raise ClosedError(f"Cannot send to {key!r}: the rendezvous is closed.")
            receiver = self._claim_receiver(key)
            if receiver is None:
                if not requeue and self._capacity is not None and self._stored >= self._capacity:
                    raise Error(
                        f"Cannot send to {key!r}: {self._stored} values are waiting, which is the "
                        "capacity. Look in pending() for a key that nobody receives."
                    )
                values = self._values.setdefault(key, collections.deque())
                values.insert(0 if requeue else len(values), value)
                self._stored += 1
                return
            self._callback_threads.append(threading.get_ident())
        with self._running_callbacks():
            receiver.set_result(value)


def _exhausted(key: Hashable) -> ExhaustedError:
    return ExhaustedError(f"The rendezvous is closed, and no value is left for {key!r}.")


def _withdraw(owner: weakref.ref[Rendezvous], key: Hashable, future: Future[Any]) -> None:
    if future.cancelled() and (rendezvous := owner()) is not None:
        with rendezvous._lock:
            waiting = rendezvous._receivers.get(key)
            if waiting is not None and future in waiting:
                del waiting[future]
                future.set_running_or_notify_cancel()  # wakes concurrent.futures.wait
                if not waiting:
                    del rendezvous._receivers[key]


def _cancel_all(receivers: _Receivers) -> None:
    for waiting in receivers.values():
        for future in waiting:
            future.cancel()
            future.set_running_or_notify_cancel()
