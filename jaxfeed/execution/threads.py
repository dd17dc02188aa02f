"""The threads that run jobs, or that wait for those who do."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Hashable
from typing import Any

from jaxfeed.errors import ClosedError
from jaxfeed.execution import lifetime
from jaxfeed.execution.executors import Executor, usable_cores
from jaxfeed.execution.rendezvous import Rendezvous

_MOST_DEFAULT_THREADS = 32
_MOST_WAITING_THREADS = 256


class Pool:
    """The threads of one run. Jobs start in the order submitted, and are collected by key.

    One thread submits and collects; any thread may close.
    """

    def __init__(self, executor: Executor) -> None:
        default = min(usable_cores(), _MOST_DEFAULT_THREADS)
        self._most = default if executor.n is None else executor.n
        self.size = 1 if executor.n is None else executor.n
        self._memory, self._tunes = executor.memory, executor.n is None
        self._remote: dict[Hashable, int] = {}
        self._reserved: dict[Hashable, int] = {}
        self._deferred: dict[Hashable, Callable[[], Any]] = {}
        self._jobs: queue.SimpleQueue[tuple[Hashable, Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._results = Rendezvous()
        self._threads: list[lifetime.Thread] = []
        self._lock = threading.Lock()
        self._closed = False

    def allow_calls(self, source: Hashable, count: int) -> None:
        """Makes room for as many calls as a remote source can have in flight. Any thread may."""
        if self._tunes:
            self._remote[source] = count
            self.size = max(self.size, min(sum(list(self._remote.values())), _MOST_WAITING_THREADS))

    @property
    def is_remote(self) -> bool:
        return bool(self._remote)

    def spare_bytes(self) -> int:
        """Returns what the jobs leave of the budget. Any thread may ask."""
        return self._memory - sum(list(self._reserved.values()))

    def has_room(self, nbytes: int, first: bool) -> bool:
        """Whether a job may be submitted ahead of need. A lane's `first` needs only the memory."""
        # Two spare jobs keep every thread busy while the consumer works through a result.
        # Remote answers come out of order, so more are needed.
        spare = self.size if self._remote else 2
        return (
            self.size > 0
            and (first or len(self._reserved) < self.size + spare)
            and sum(self._reserved.values()) + nbytes <= self._memory
        )

    def submit(self, key: Hashable, job: Callable[[], Any], nbytes: int, inline: bool) -> None:
        """Starts a job or, if it is `inline`, keeps it for `collect` to run."""
        self._reserved[key] = nbytes
        if inline or self.size == 0:
            self._deferred[key] = job
            return
        with self._lock:
            if self._closed:
                raise _closed()
            self._jobs.put((key, job))
            while len(self._threads) < min(self.size, len(self._reserved)):
                self._threads.append(lifetime.Thread("worker", self._work))
                self._threads[-1].start()

    def collect(self, key: Hashable) -> Any:
        """Returns a job's result. If interrupted, it can be called again."""
        if key in self._deferred:
            result = self._deferred[key]()
            del self._deferred[key]
        else:
            if self.size < self._most and len(self._reserved) > 1:
                self.size += key not in self._results.pending()
            result, error = self._results.recv(key)
            if error is not None:
                raise error
        del self._reserved[key]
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
