"""Spreads one run's requests over replicas, and carries on when some of them fail."""

from __future__ import annotations

import dataclasses
import logging
import random
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from grpc import StatusCode

from jaxfeed.context import Context
from jaxfeed.errors import ClosedError, WorkerError
from jaxfeed.execution import lifetime
from jaxfeed.metering import advice, spans
from jaxfeed.remote import wire
from jaxfeed.remote.finding import Replicas, Target
from jaxfeed.remote.transport import Call, CallError, Connection

T = TypeVar("T")

_MOST_LOSSES = 4  # of workers that had begun one request
_STRAGGLE_FACTOR, _LEAST_STRAGGLE, _FIRST_STRAGGLE = 4, 0.25, 5.0
_LOOKUP_SECONDS = 2.0
_OUR_FAULT = (StatusCode.INVALID_ARGUMENT, StatusCode.OUT_OF_RANGE)
_log = logging.getLogger("jaxfeed")
_jitter = random.Random()
_OPENING = threading.Lock()


@dataclasses.dataclass(eq=False)
class _Worker:
    """One replica.

    Attributes:
        pace: Its seconds for an item, over those of the other workers.
        fault: Why it is not in use. It is asked to describe itself again from `retry_at` on.
    """

    target: Target
    connection: Connection
    concurrency: int
    calls: int = 0
    pace: float = 1.0
    fault: str | None = None
    failures: int = 0
    retry_at: float = 0.0
    is_probed: bool = False

    @property
    def turns(self) -> float:
        """How many times its own time a further call would take, with its wait."""
        return max((self.calls + 1) / self.concurrency, 1)

    @property
    def cost(self) -> float:
        return self.pace * self.turns + self.calls * 1e-6


class _Attempt(NamedTuple):
    worker: _Worker
    began: float
    turns: float


class Cluster:
    """It has no thread of its own: the threads that wait for answers do its housekeeping."""

    def __init__(self, replicas: Replicas, context: Context) -> None:
        self._replicas, self._allow_calls = replicas, context.allow_calls
        self._changed = threading.Condition()
        self._workers: dict[Target, _Worker] = {}
        self._calls: set[Call[Any]] = set()
        self._seconds: dict[Any, float] = {}  # that an item usually takes, by the kind of request
        self._looked_up, self._is_looking, self._is_closed = time.monotonic(), False, False
        with self._changed:
            for target, concurrency in replicas.first.items():
                self._workers[target] = _Worker(target, self._connect(target), concurrency)
            self._resize()
        context.on_close.add(self.close)

    @classmethod
    def of(cls, replicas: Replicas, context: Context) -> Cluster:
        with _OPENING:  # a second one would hold connections that nobody closes
            return context.resource(replicas, lambda: cls(replicas, context), lasting=True)

    def fetch(
        self,
        request: bytes,
        read: Callable[[wire.Reader, str], T],
        what: Callable[[], str],
        size: tuple[Any, int],
        home: bytes | None = None,
    ) -> T:
        """Returns what `read` makes of the first answer that comes.

        Args:
            size: A kind of request whose items cost alike, and how many this one has.
            home: Requests with the same go to the same worker, which has their work in its cache.
        """
        attempts: dict[Call[T], _Attempt] = {}
        losses: list[str] = []
        with self._changed:
            try:
                next_attempt = usable_at = time.monotonic()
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
                    wake = self._tend(now)
                    is_due = not attempts or now >= next_attempt
                    if is_due and (
                        chosen := self._choose({a.worker for a in attempts.values()}, home)
                    ):
                        if not attempts:  # a wait is put down to the worker that was asked first
                            spans.note(label=advice.WORKER + chosen.target.address)
                        attempt = _Attempt(chosen, now, chosen.turns)
                        attempts[self._ask(chosen, request, read)] = attempt
                        next_attempt = now + self._patience(size) * attempt.turns * len(attempts)
                    if attempts:
                        usable_at = now
                    elif now >= usable_at + self._replicas.settings.timeout:
                        raise self._all_lost(what())
                    due = next_attempt if attempts else usable_at + self._replicas.settings.timeout
                    self._changed.wait(min(wake, due if due > now else wake) - now)
                    usable_at = time.monotonic() if attempts else usable_at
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

    def _resize(self) -> None:
        """One call more than each computes hides the time on the wire."""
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

    def _ask(
        self, worker: _Worker, request: bytes, read: Callable[[wire.Reader, str], T]
    ) -> Call[T]:
        def ended(_: Call[T]) -> None:
            worker.calls -= 1

        worker.calls += 1
        connection = worker.connection
        return self._start(lambda call: connection.fetch(call, request, read), ended)

    def _choose(self, asked: set[_Worker], home: bytes | None) -> _Worker | None:
        usable = [w for w in self._workers.values() if w.fault is None and w not in asked]
        if home is None or not usable:
            return min(usable, key=lambda worker: worker.cost, default=None)
        quickest = min(worker.pace for worker in usable)
        usable = [worker for worker in usable if worker.pace < _STRAGGLE_FACTOR * quickest]
        return max(
            usable, key=lambda w: hash((zlib.crc32(home), zlib.crc32(w.target.address.encode())))
        )

    def _patience(self, size: tuple[Any, int]) -> float:
        usual = self._seconds.get(size[0])
        return (
            _FIRST_STRAGGLE
            if usual is None
            else max(_STRAGGLE_FACTOR * usual * size[1], _LEAST_STRAGGLE)
        )

    def _note_success(
        self, attempt: _Attempt, size: tuple[Any, int], others: Iterable[_Attempt]
    ) -> None:
        now = time.monotonic()
        worker, began, turns = attempt
        seconds = max(now - began, 1e-6) / size[1] / turns
        usual = self._seconds.setdefault(size[0], seconds)
        self._seconds[size[0]] += (seconds - usual) / 8
        for each in self._workers.values():  # so that a slow one is tried again in time
            each.pace += (1 - each.pace) / 256
        worker.pace += (min(seconds / usual, 16) - worker.pace) / 4
        worker.failures = 0
        for slower, earlier, _ in others:
            if earlier < began and now - earlier > 2 * (now - began):
                self._set_aside(slower, f"It has not answered in {now - earlier:.1f} s.")

    def _note_failure(
        self, worker: _Worker, error: BaseException, losses: list[str], what: Callable[[], str]
    ) -> None:
        if not isinstance(error, CallError):
            raise error
        if error.code in _OUR_FAULT:
            raise WorkerError(f"{error} It was asked for {what()}.")
        self._set_aside(worker, str(error))
        if error.had_started and error.code != StatusCode.CANCELLED:
            losses.append(f"{worker.target.address} ({error.code.name})")
        if len(losses) >= _MOST_LOSSES:
            raise WorkerError(
                f"{len(losses)} workers in turn were lost while computing {what()}: "
                f"{', '.join(losses)}. A row there may crash them, use too much memory, or take "
                "longer than connect's deadline=."
            )

    def _set_aside(self, worker: _Worker, fault: str) -> None:
        if worker.fault is None:
            _log.warning("Going on without the worker %s for now. %s", worker.target.address, fault)
            self._back_off(worker)
        worker.fault = fault

    def _back_off(self, worker: _Worker) -> None:
        longest = min(self._replicas.settings.timeout / 8, 5)
        pause = min(0.05 * 2 ** min(worker.failures, 10), longest) * _jitter.uniform(0.5, 1.5)
        worker.failures, worker.retry_at = worker.failures + 1, time.monotonic() + pause

    def _tend(self, now: float) -> float:
        """Starts the probes and the lookup that are due, and returns when the next will be."""
        due = [now + _LOOKUP_SECONDS]
        for worker in self._workers.values():
            if worker.fault is not None and not worker.is_probed:
                if now >= worker.retry_at:
                    self._probe(worker)
                else:
                    due.append(worker.retry_at)
        if self._replicas.may_change and not self._is_looking:
            if now >= self._looked_up + _LOOKUP_SECONDS:
                self._is_looking = True
                self._start(lambda _: self._replicas.look_up(), self._follow)
            else:
                due.append(self._looked_up + _LOOKUP_SECONDS)
        return min(due)

    def _probe(self, worker: _Worker) -> None:
        """Uses a new connection. The old one is closed once its calls can be asked elsewhere."""
        connection, worker.is_probed = self._connect(worker.target), True

        def ended(call: Call[Any]) -> None:
            worker.is_probed, spare = False, connection
            if call.value is None:
                worker.fault = str(call.error)
            elif call.value.identity != self._replicas.identity:
                worker.fault = "It now serves another plan or other data."
            elif self._workers.get(worker.target) is worker:
                _log.info("Using the worker %s.", worker.target.address)
                worker.fault, worker.concurrency = None, max(call.value.concurrency, 1)
                if not worker.calls:
                    worker.connection, spare = connection, worker.connection
                self._resize()
            if worker.fault is not None:
                self._back_off(worker)
            spare.close()

        self._start(
            lambda call: connection.describe(call, self._replicas.settings.timeout / 2), ended
        )

    def _follow(self, lookup: Call[list[Target]]) -> None:
        """A failed lookup changes nothing, and a worker that has left keeps its calls."""
        self._is_looking, self._looked_up = False, time.monotonic()
        if not lookup.value or self._is_closed:
            return
        for target in lookup.value:
            if target not in self._workers:
                self._workers[target] = _Worker(
                    target, self._connect(target), 1, fault="It is new."
                )
        for target, worker in list(self._workers.items()):
            if target not in lookup.value:
                worker.fault, worker.retry_at = (
                    "It is no longer listed.",
                    self._looked_up + 2 * _LOOKUP_SECONDS,
                )
                if not worker.calls:
                    self._workers.pop(target).connection.close()

    def _all_lost(self, what: str) -> WorkerError:
        faults = "".join(f"\n  {t.address}: {w.fault}" for t, w in list(self._workers.items())[:16])
        return WorkerError(
            f"No worker has been there for {self._replicas.settings.timeout:g} s to compute "
            f"{what}. Start them again; the iterator's state is sound. To wait longer, raise "
            f"connect's timeout=.{faults}"
        )
