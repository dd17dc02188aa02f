"""Balances one run's requests over the workers, and retries those that fail or are slow."""

import dataclasses
import logging
import random
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from grpc import StatusCode

from jaxfeed.errors import ClosedError, WorkerError
from jaxfeed.remote import wire
from jaxfeed.remote.discovery import Replicas, Target
from jaxfeed.remote.transport import Call, CallError, Connection
from jaxfeed.runtime import advice, lifetime, spans
from jaxfeed.runtime.context import Context

T = TypeVar("T")

_MAX_LOSSES = 4  # a request fails once this many workers have died while computing it
_STRAGGLE_FACTOR = 4  # a request also goes to another worker after this many times its usual time
_MIN_PATIENCE, _FIRST_PATIENCE = 0.25, 5.0  # seconds; the latter until a request is timed
_LOOKUP_SECONDS = 2.0
_BAD_REQUEST = (StatusCode.INVALID_ARGUMENT, StatusCode.OUT_OF_RANGE)
_log = logging.getLogger("jaxfeed")
_jitter = random.Random()
_CREATION_LOCK = threading.Lock()


@dataclasses.dataclass(eq=False)
class _Worker:
    """The client's record of one worker.

    Attributes:
        slowness: Its time for an item, relative to the average over all workers.
        fault: Why it is suspended, or `None`. A suspended worker is probed again at `retry_at`.
    """

    target: Target
    connection: Connection
    concurrency: int
    calls: int = 0
    slowness: float = 1.0
    fault: str | None = None
    failures: int = 0
    retry_at: float = 0.0
    is_probing: bool = False

    @property
    def load(self) -> float:
        """The factor by which queueing behind its current calls would slow one more call."""
        return max((self.calls + 1) / self.concurrency, 1)

    @property
    def cost(self) -> float:
        return self.slowness * self.load + self.calls * 1e-6  # ties go to the least busy


class _Attempt(NamedTuple):
    """One call of a request to one worker, with that worker's load when it began."""

    worker: _Worker
    began: float
    load: float


def fetch(replicas: Replicas, context: Context, *request: Any) -> Any:
    """Calls `Cluster.fetch` on the run's own cluster, which the first request opens."""
    with _CREATION_LOCK:  # a duplicate would hold connections that nobody closes
        cluster = context.resource(replicas, lambda: Cluster(replicas, context), lasting=True)
    return cluster.fetch(*request)


class Cluster:
    """One run's connections to the workers. Threads that wait in `fetch` do its housekeeping."""

    def __init__(self, replicas: Replicas, context: Context) -> None:
        self._replicas, self._allow_calls = replicas, context.allow_calls
        self._changed = threading.Condition()
        self._workers: dict[Target, _Worker] = {}
        self._calls: set[Call[Any]] = set()
        self._item_seconds: dict[Any, float] = {}  # a moving average for each kind of request
        self._last_lookup = time.monotonic()
        self._is_looking_up = self._is_closed = False
        with self._changed:
            for target, concurrency in replicas.initial.items():
                self._workers[target] = _Worker(target, self._connect(target), concurrency)
            self._update_call_limit()
        context.on_close.add(self.close)

    def fetch(
        self,
        request: bytes,
        read: Callable[[wire.Reader, str], T],
        what: Callable[[], str],
        size: tuple[Any, int],
        affinity: bytes | None,
    ) -> T:
        """Sends `request` to one worker, or more if it is slow, and decodes the first answer.

        Args:
            what: Describes the request, for error messages.
            size: The kind of request and its number of items, which predict how long it takes.
            affinity: Requests with equal keys go to the same worker, so that they hit its cache.
        """
        attempts: dict[Call[T], _Attempt] = {}
        losses: list[str] = []
        with self._changed:
            try:
                next_attempt = last_active = time.monotonic()
                while True:
                    if self._is_closed:
                        raise ClosedError("The iterator was closed.")
                    for call in [call for call in attempts if call.is_done]:
                        attempt = attempts.pop(call)
                        if call.error is None:
                            self._note_success(attempt, size, attempts.values())
                            return call.value  # type: ignore[return-value]
                        self._note_failure(attempt.worker, call.error, losses, what)
                    now = time.monotonic()
                    wake = self._run_housekeeping(now)
                    is_due = not attempts or now >= next_attempt
                    asked = {attempt.worker for attempt in attempts.values()}
                    if is_due and (chosen := self._choose(asked, affinity)):
                        if not attempts:  # statistics charge the wait to the first worker asked
                            spans.note(label=advice.WORKER + chosen.target.address)
                        attempt = _Attempt(chosen, now, chosen.load)
                        attempts[self._start_fetch(chosen, request, read)] = attempt
                        next_attempt = now + self._patience(size) * attempt.load * len(attempts)
                    give_up_at = last_active + self._replicas.settings.timeout
                    if not attempts and now >= give_up_at:
                        raise self._timeout_error(what())
                    due = next_attempt if attempts else give_up_at
                    self._changed.wait(min(wake, due if due > now else wake) - now)
                    if attempts:
                        last_active = time.monotonic()
            finally:
                for call in attempts:
                    call.cancel()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            calls, workers, self._workers = list(self._calls), self._workers, {}
            self._changed.notify_all()
        for call in calls:
            call.cancel()
        for worker in workers.values():
            worker.connection.close()
        lifetime.join([call.thread for call in calls], time.monotonic() + 0.2)

    def _connect(self, target: Target) -> Connection:
        return Connection(target.address, self._replicas.settings, target.name)

    def _update_call_limit(self) -> None:
        """Allows one call more than each worker computes at once, which hides network time."""
        self._allow_calls(self._replicas, sum(w.concurrency + 1 for w in self._workers.values()))

    def _start(self, work: Callable[[Call[T]], T], ended: Callable[[Call[T]], None]) -> Call[T]:
        def finish(call: Call[T]) -> None:
            with self._changed:
                self._calls.discard(call)
                ended(call)
                self._changed.notify_all()

        self._calls.add(call := Call(work, finish))
        call.thread.start()
        return call

    def _start_fetch(
        self, worker: _Worker, request: bytes, read: Callable[[wire.Reader, str], T]
    ) -> Call[T]:
        def ended(_: Call[T]) -> None:
            worker.calls -= 1

        worker.calls += 1
        connection = worker.connection
        return self._start(lambda call: connection.fetch(call, request, read), ended)

    def _choose(self, asked: set[_Worker], affinity: bytes | None) -> _Worker | None:
        usable = [w for w in self._workers.values() if w.fault is None and w not in asked]
        if affinity is None or not usable:
            return min(usable, key=lambda worker: worker.cost, default=None)
        fastest = min(worker.slowness for worker in usable)
        usable = [worker for worker in usable if worker.slowness < _STRAGGLE_FACTOR * fastest]
        key = zlib.crc32(affinity)  # rendezvous hashing, so that every host picks the same worker
        return max(usable, key=lambda w: hash((key, zlib.crc32(w.target.address.encode()))))

    def _patience(self, size: tuple[Any, int]) -> float:
        """Returns the seconds to wait for an answer before also asking another worker."""
        if (usual := self._item_seconds.get(size[0])) is None:
            return _FIRST_PATIENCE
        return max(_STRAGGLE_FACTOR * usual * size[1], _MIN_PATIENCE)

    def _note_success(
        self, attempt: _Attempt, size: tuple[Any, int], others: Iterable[_Attempt]
    ) -> None:
        now = time.monotonic()
        worker, began, load = attempt
        seconds = max(now - began, 1e-6) / size[1] / load
        usual = self._item_seconds.setdefault(size[0], seconds)
        self._item_seconds[size[0]] += (seconds - usual) / 8
        for each in self._workers.values():  # drift to 1, so a slow worker gets another try
            each.slowness += (1 - each.slowness) / 256
        worker.slowness += (min(seconds / usual, 16) - worker.slowness) / 4
        worker.failures = 0
        for slower, earlier, _ in others:
            if earlier < began and now - earlier > 2 * (now - began):
                self._suspend(slower, f"It has not answered in {now - earlier:.1f} s.")

    def _note_failure(
        self, worker: _Worker, error: BaseException, losses: list[str], what: Callable[[], str]
    ) -> None:
        if not isinstance(error, CallError):
            raise error
        if error.code in _BAD_REQUEST:
            raise WorkerError(f"{error} It was asked for {what()}.")
        self._suspend(worker, str(error))
        # A request that waits out its deadline behind stuck ones never starts.
        if error.code == StatusCode.DEADLINE_EXCEEDED or (
            error.had_started and error.code != StatusCode.CANCELLED
        ):
            losses.append(f"{worker.target.address} ({error.code.name})")
        if len(losses) >= _MAX_LOSSES:
            raise WorkerError(
                f"{len(losses)} workers in turn were lost while computing {what()}: "
                f"{', '.join(losses)}. A row there may crash them, use too much memory, or take "
                "longer than connect's deadline=."
            )

    def _suspend(self, worker: _Worker, fault: str) -> None:
        if worker.fault is None:
            _log.warning("Going on without the worker %s for now. %s", worker.target.address, fault)
            self._back_off(worker)
        worker.fault = fault

    def _back_off(self, worker: _Worker) -> None:
        longest = min(self._replicas.settings.timeout / 8, 5)
        pause = min(0.05 * 2 ** min(worker.failures, 10), longest) * _jitter.uniform(0.5, 1.5)
        worker.failures, worker.retry_at = worker.failures + 1, time.monotonic() + pause

    def _run_housekeeping(self, now: float) -> float:
        """Starts any probe or address lookup that is due, and returns when the next is due."""
        due = [now + _LOOKUP_SECONDS]
        for worker in self._workers.values():
            if worker.fault is not None and not worker.is_probing:
                if now >= worker.retry_at:
                    self._probe(worker)
                else:
                    due.append(worker.retry_at)
        if self._replicas.may_change and not self._is_looking_up:
            if now >= self._last_lookup + _LOOKUP_SECONDS:
                self._is_looking_up = True
                self._start(lambda _: self._replicas.look_up(), self._update_workers)
            else:
                due.append(self._last_lookup + _LOOKUP_SECONDS)
        return min(due)

    def _probe(self, worker: _Worker) -> None:
        """Tests a suspended worker on a new connection, which replaces the old one if idle."""
        connection, worker.is_probing = self._connect(worker.target), True

        def ended(call: Call[Any]) -> None:
            worker.is_probing, unused = False, connection
            if call.value is None:
                worker.fault = str(call.error)
            elif call.value.identity != self._replicas.identity:
                worker.fault = "It now serves another plan or other data."
            elif self._workers.get(worker.target) is worker:
                _log.info("Using the worker %s.", worker.target.address)
                worker.fault, worker.concurrency = None, max(call.value.concurrency, 1)
                if not worker.calls:
                    worker.connection, unused = connection, worker.connection
                self._update_call_limit()
            if worker.fault is not None:
                self._back_off(worker)
            unused.close()

        timeout = self._replicas.settings.timeout / 2
        self._start(lambda call: connection.describe(call, timeout), ended)

    def _update_workers(self, lookup: Call[list[Target]]) -> None:
        """Applies a successful lookup. A worker that is no longer listed finishes its calls."""
        self._is_looking_up, self._last_lookup = False, time.monotonic()
        if not lookup.value or self._is_closed:
            return
        for target in lookup.value:
            if target not in self._workers:
                connection = self._connect(target)
                self._workers[target] = _Worker(target, connection, 1, fault="It is new.")
        for target, worker in list(self._workers.items()):
            if target not in lookup.value:
                worker.fault = "It is no longer listed."
                worker.retry_at = self._last_lookup + 2 * _LOOKUP_SECONDS
                if not worker.calls:
                    self._workers.pop(target).connection.close()

    def _timeout_error(self, what: str) -> WorkerError:
        faults = "".join(f"\n  {t.address}: {w.fault}" for t, w in list(self._workers.items())[:16])
        return WorkerError(
            f"No worker has been there for {self._replicas.settings.timeout:g} s to compute "
            f"{what}. Start them again; the iterator's state is sound. To wait longer, raise "
            f"connect's timeout=.{faults}"
        )
