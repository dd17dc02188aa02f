"""The threads that run jobs, or that wait for those who do."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from jaxfeed.errors import ClosedError
from jaxfeed.execution import cores, lifetime
from jaxfeed.execution.rendezvous import Rendezvous
from jaxfeed.execution.tuning import Periods, Tuner
from jaxfeed.metering.totals import Totals

_MOST_WAITING_THREADS = 256


class Pool:
    """The threads of one run. Jobs start in the order submitted, and are collected by key.

    One thread submits and collects; any thread may close.

    Args:
        threads: How many to use, or `None` to tune that.
    """

    def __init__(self, threads: int | None, memory: int, totals: Totals) -> None:
        self._tuner, self._tunes = Tuner(threads, cores.usable), threads is None
        self.periods = Periods(self._tuner, totals)
        self._memory, self._totals = memory, totals
        self._remote: dict[Hashable, int] = {}
        self._reserved: dict[Hashable, int] = {}
        self._deferred: dict[Hashable, tuple[Callable[[], Any], bool]] = {}
        self._jobs: queue.SimpleQueue[tuple[Hashable, Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._results = Rendezvous()
        self._threads: list[lifetime.Thread] = []
        self._working = 0  # the threads that have not been told to end
        self._lock = threading.Lock()
        self._closed = False

    @property
    def size(self) -> int:
        return self._tuner.threads

    def allow_calls(self, source: Hashable, count: int) -> None:
        """Makes room for as many calls as a remote source can have in flight. Any thread may."""
        if self._tunes:
            self._remote[source] = count
            calls = min(sum(list(self._remote.values())), _MOST_WAITING_THREADS)
            self._tuner.fix(max(self.size, calls))

    @property
    def is_remote(self) -> bool:
        return bool(self._remote)

    def spare_bytes(self) -> int:
        """Returns what the jobs leave of the budget. Any thread may ask."""
        return self._memory - sum(list(self._reserved.values()))

    def has_room(self, nbytes: int, first: bool) -> bool:
        """Whether a job may be submitted ahead of need. A lane's `first` needs only the memory."""
        # Spare jobs keep every thread busy while the consumer works through a result. Remote
        # answers come out of order, so more are needed.
        spare = self.size if self._remote else self._tuner.spare
        return (
            self.size > 0
            and (first or len(self._reserved) < self.size + spare)
            and sum(self._reserved.values()) + nbytes <= self._memory
        )

    def submit(self, key: Hashable, job: Callable[[], Any], nbytes: int, inline: bool) -> None:
        """Starts a job or, if it is `inline`, keeps it for `collect` to run."""
        self._reserved[key] = nbytes
        size = self._totals.threads = self.size
        if inline or size == 0:
            self._deferred[key] = job, inline
            return
        with self._lock:
            if self._closed:
                raise _closed()
            self._jobs.put((key, job))
            while self._working > size:
                self._working -= 1
                self._jobs.put(None)
            while self._working < min(size, len(self._reserved)):
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                self._threads.append(lifetime.Thread("worker", self._work))
                self._threads[-1].start()
                self._working += 1

    def collect(self, key: Hashable) -> Any:
        """Returns a job's result. If interrupted, it can be called again."""
        began, inline = time.perf_counter(), False
        if key in self._deferred:
            job, inline = self._deferred[key]
            result = job()
            del self._deferred[key]
        else:
            result, error = self._results.recv(key)
            if error is not None:
                raise error
        del self._reserved[key]
        if not inline:
            self.periods.collected(time.perf_counter() - began, len(self._reserved))
        return result

    def forget(self, key: Hashable) -> None:
        """Gives up a job that will not be collected."""
        del self._reserved[key]
        if self._deferred.pop(key, None) is None:
            self._results.recv_async(key)

    def stop(self) -> None:
        """Wakes the collector and tells the threads to end."""
        with self._lock:
            self._closed = True
            for _ in self._threads:
                self._jobs.put(None)
        self._results.abort(_closed())

    def join(self, until: float) -> None:
        lifetime.join(self._threads, until)

    def _work(self) -> None:
        while (entry := self._jobs.get()) is not None:
            if not self._closed:
                self._run(*entry)
            del entry

    def _run(self, key: Hashable, job: Callable[[], Any]) -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = job(), None
        except BaseException as error:
            outcome = None, error
        try:
            self._results.send(key, outcome)
        except ClosedError as closed:
            closed.__traceback__ = None
        finally:
            del outcome  # a traceback leads back here, and a cycle would keep files mapped


def _closed() -> ClosedError:
    return ClosedError("The iterator was closed.")
