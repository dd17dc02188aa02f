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
_TURN_SECONDS, _LONGEST_TURN = 0.02, 64  # in jobs


class Pool:
    """The threads of one run. Jobs start in the order submitted, and are collected by key.

    One thread submits and collects; any thread may close.

    Args:
        threads: How many to use, or `None` to tune that.
        may_inline: Tuning may give jobs to the consumer's thread, since they run no user's code.
    """

    def __init__(self, threads: int | None, memory: int, totals: Totals, may_inline: bool) -> None:
        self._tuner, self._tunes = Tuner(threads, cores.usable), threads is None
        self.periods = Periods(self._tuner, totals)
        self._memory, self._totals, self._may_inline = memory, totals, may_inline
        self._remote: dict[Hashable, int] = {}
        self._reserved: dict[Hashable, int] = {}
        self._inline: dict[Hashable, Callable[[], Any]] = {}
        self._held: dict[Hashable, Callable[[], Any]] = {}  # until the consumer gives way
        self._turn = 1  # how many to hold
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
        most = self.size + (self.size if self._remote else self._tuner.spare)
        if self.size == 0:
            first, most = False, self._turn * (self._tunes and not self._may_inline)
        return (first or len(self._reserved) < most) and (
            sum(self._reserved.values()) + nbytes <= self._memory
        )

    def submit(self, key: Hashable, job: Callable[[], Any], nbytes: int, inline: bool) -> None:
        """Starts a job or, if it is `inline`, keeps it for `collect` to run."""
        self._reserved[key] = nbytes
        self._totals.threads = max(self.size, int(self._tunes))
        if inline or (self.size == 0 and not self._tunes):
            self._inline[key] = job
            return
        self._held[key] = job
        if self.size:
            self._start_held()

    def collect(self, key: Hashable) -> Any:
        """Returns a job's result. If interrupted, it can be called again."""
        if key in self._inline:
            result = self._inline[key]()
            del self._inline[key], self._reserved[key]
            return result
        began = time.perf_counter()
        if (job := self._held.get(key)) and self._may_inline:
            result = job()
            self._held.pop(key, None)
        else:
            if job:
                self._take_turn()
            result, error = self._results.recv(key)
            if error is not None:
                raise error
        del self._reserved[key]
        self.periods.collected(time.perf_counter() - began, len(self._reserved))
        return result

    def _take_turn(self) -> None:
        """Waits while one thread runs all the held jobs, so that nobody contends for the GIL.

        Running them here would be quicker still, but a user's function could then see the caller's
        thread-local settings, such as JAX's 64-bit mode, at some steps and not at others.
        """
        began, count, last = time.perf_counter(), len(self._held), object()
        self._held[last] = lambda: None
        self._start_held()
        self._results.recv(last)
        pace = (time.perf_counter() - began) / count
        self._turn = min(max(int(_TURN_SECONDS / pace), 1), _LONGEST_TURN)

    def _start_held(self) -> None:
        size = max(self.size, 1)
        with self._lock:
            if self._closed:
                raise _closed()
            while self._working > size:
                self._working -= 1
                self._jobs.put(None)
            for key in list(self._held):
                self._jobs.put((key, self._held.pop(key)))
            while self._working < min(size, len(self._reserved)):
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                self._threads.append(lifetime.Thread("worker", self._work))
                self._threads[-1].start()
                self._working += 1

    def forget(self, key: Hashable) -> None:
        """Gives up a job that will not be collected."""
        del self._reserved[key]
        if self._inline.pop(key, None) is None and self._held.pop(key, None) is None:
            self._results.recv_async(key)

    def stop(self) -> None:
        """Wakes the collector and tells the threads to end."""
        with self._lock:
            self._closed = True
            self._held.clear()  # their owners hold this pool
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
