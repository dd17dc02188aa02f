"""The thread pool that runs jobs. Under `Processes`, each thread waits for a worker process."""

import queue
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from jaxfeed.errors import ClosedError
from jaxfeed.runtime import cores, lifetime
from jaxfeed.runtime.rendezvous import Rendezvous
from jaxfeed.runtime.totals import Totals
from jaxfeed.runtime.tuning import Periods, Tuner

_MAX_REMOTE_CALLS = 256
_TURN_SECONDS, _MAX_TURN_JOBS = 0.02, 64


class Pool:
    """The threads of one run. Jobs start in the order submitted, and are collected by key.

    One thread, the consumer, submits and collects. Any thread may stop the pool.

    If the tuner chooses 0 threads, jobs run only while the consumer waits. The consumer runs them
    itself if it `may_inline`. Otherwise it takes turns with one worker thread.

    Args:
        threads: The number of threads, or `None` to tune it.
        memory: The budget, in bytes, for the results of jobs that have not been collected.
        may_inline: Whether jobs may run on the consumer's thread, because they run no user code.
    """

    def __init__(self, threads: int | None, memory: int, totals: Totals, may_inline: bool) -> None:
        self._tuner, self._is_tuned = Tuner(threads, cores.usable), threads is None
        self.periods = Periods(self._tuner, totals)
        self._memory, self._totals, self._may_inline = memory, totals, may_inline
        self._remote_calls: dict[Hashable, int] = {}
        self._reserved_bytes: dict[Hashable, int] = {}
        self._inline: dict[Hashable, Callable[[], Any]] = {}
        self._unstarted: dict[Hashable, Callable[[], Any]] = {}
        self._unfinished: set[Hashable] = set()
        self.held_bytes = 0  # of results that have been collected, and are still in use
        self._turn_jobs = 1  # how many jobs the worker thread runs in one turn
        self._jobs: queue.SimpleQueue[tuple[Hashable, Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._results = Rendezvous()
        self._threads: list[lifetime.Thread] = []
        self._live_threads = 0  # the threads that have not been told to end
        self._lock = threading.Lock()
        self._closed = False

    @property
    def size(self) -> int:
        return self._tuner.threads

    def allow_calls(self, source: Hashable, count: int) -> None:
        """Adds threads for the `count` calls that a remote source can have in flight.

        Any thread may call this.
        """
        if self._is_tuned:
            self._remote_calls[source] = count
            calls = min(sum(list(self._remote_calls.values())), _MAX_REMOTE_CALLS)
            self._tuner.fix(max(self.size, calls))

    @property
    def is_remote(self) -> bool:
        return bool(self._remote_calls)

    def spare_bytes(self) -> int:
        """Returns the part of the memory budget that no job has reserved. Any thread may ask."""
        return self._memory - self.held_bytes - sum(list(self._reserved_bytes.values()))

    def has_room(self, nbytes: int, first: bool) -> bool:
        """Returns whether a job may be submitted before its result is needed.

        The `first` job of a prefetcher is exempt from the limit on the number of jobs, within half
        of the budget. The rest is for what very many lanes or parts hold besides their results.
        """
        # Spare jobs keep every thread busy while the consumer works through a result. Remote
        # answers come out of order, so more are needed.
        spare = self.size if self._remote_calls else self._tuner.spare_jobs(nbytes)
        max_jobs = self.size + spare
        if self.size == 0:
            first, max_jobs = False, self._turn_jobs * (self._is_tuned and not self._may_inline)
        if len(self._reserved_bytes) < max_jobs:
            return nbytes <= self.spare_bytes()
        return first and nbytes <= self.spare_bytes() - self._memory // 2

    def has_idle_thread(self, nbytes: int) -> bool:
        """Returns whether a job would start at once, and its result would fit the budget."""
        return len(self._unfinished) < self.size and nbytes <= self.spare_bytes()

    def submit(self, key: Hashable, job: Callable[[], Any], nbytes: int, inline: bool) -> None:
        """Starts a job or, if it is `inline`, keeps it for `collect` to run."""
        self._reserved_bytes[key] = nbytes
        self._totals.threads = max(self.size, int(self._is_tuned))
        if inline or (self.size == 0 and not self._is_tuned):
            self._inline[key] = job
            return
        self._unstarted[key] = job
        if self.size:
            self._start_jobs()

    def collect(self, key: Hashable) -> Any:
        """Returns a job's result. If interrupted, it can be called again."""
        if key in self._inline:
            result = self._inline[key]()
            del self._inline[key], self._reserved_bytes[key]
            return result
        began = time.perf_counter()
        if (job := self._unstarted.get(key)) and self._may_inline:
            result = job()
            self._unstarted.pop(key, None)
        else:
            if job:
                self._take_turn()
            result, error = self._results.recv(key)
            if error is not None:
                raise error
        del self._reserved_bytes[key]
        self.periods.collected(time.perf_counter() - began, len(self._reserved_bytes))
        return result

    def _take_turn(self) -> None:
        """Waits while one thread runs all the unstarted jobs, so that nobody contends for the GIL.

        Running them on this thread would be faster still. But a user's function could then see the
        caller's thread-local settings, such as JAX's 64-bit mode, at some steps and not at others.
        """
        began, count, sentinel = time.perf_counter(), len(self._unstarted), object()
        self._unstarted[sentinel] = lambda: None
        self._start_jobs()
        self._results.recv(sentinel)
        job_seconds = (time.perf_counter() - began) / count
        self._turn_jobs = min(max(int(_TURN_SECONDS / job_seconds), 1), _MAX_TURN_JOBS)

    def _start_jobs(self) -> None:
        size = max(self.size, 1)
        with self._lock:
            if self._closed:
                raise _closed()
            while self._live_threads > size:
                self._live_threads -= 1
                self._jobs.put(None)
            for key in list(self._unstarted):
                self._unfinished.add(key)
                self._jobs.put((key, self._unstarted.pop(key)))
            while self._live_threads < min(size, len(self._reserved_bytes)):
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                self._threads.append(lifetime.Thread("worker", self._work))
                self._threads[-1].start()
                self._live_threads += 1

    def forget(self, key: Hashable) -> None:
        """Discards a job that will not be collected."""
        del self._reserved_bytes[key]
        if self._inline.pop(key, None) is None and self._unstarted.pop(key, None) is None:
            self._results.recv_async(key)

    def stop(self) -> None:
        """Wakes the collector and tells the threads to end."""
        with self._lock:
            self._closed = True
            self._unstarted.clear()  # breaks a cycle: the jobs' owners refer to this pool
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
        self._unfinished.discard(key)
        try:
            self._results.send(key, outcome)
        except ClosedError as closed:
            closed.__traceback__ = None
        finally:
            del outcome  # a traceback refers to this frame, and the cycle would keep files mapped


def _closed() -> ClosedError:
    return ClosedError("The iterator was closed.")
