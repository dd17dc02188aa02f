"""Everything that one open iterator holds, and the order in which its work is done."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from jaxfeed.execution.arena import Arena, warm_malloc
from jaxfeed.execution.threads import Pool, Threads
from jaxfeed.plan.request import Context

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Run:
    """The threads, memory and mapped files of one pass over a plan.

    Attributes:
        destination: The memory that finished items are written to.
    """

    def __init__(self, executor: Threads, destination: Arena | None = None) -> None:
        warm_malloc()
        self._scratch = Arena()
        self.destination = destination or self._scratch
        self.context = Context(self._scratch.empty)
        self.pool = Pool(executor)
        self.generations = itertools.count()

    def stop(self) -> None:
        self.context.close()
        self.pool.stop()

    def close(self, until: float) -> None:
        self.stop()
        self.pool.join(until)
        self._scratch.close()


class Jobs(Protocol[T_co]):
    """A sequence of independent units of work."""

    def expected_bytes(self) -> int | None:
        """Returns about how much the next job will hold, or `None` if it must not run early."""

    def next_job(self) -> Callable[[], T_co] | None:
        """Returns the next job, or `None` after the last."""


class Lane(Generic[T]):
    """Runs jobs ahead on the pool, and returns their results in order.

    Room is granted in job order, and the oldest job needs none, so a lane always advances.
    """

    def __init__(self, run: Run, jobs: Jobs[T]) -> None:
        self._pool, self._jobs = run.pool, jobs
        self._keys = zip(itertools.repeat(next(run.generations)), itertools.count())
        self._submitted: collections.deque[tuple[int, int]] = collections.deque()

    def next(self) -> T | None:
        if not self._submitted and not self._submit(self._jobs.expected_bytes() or 0):
            return None
        result: T = self._pool.collect(self._submitted[0])
        self._submitted.popleft()
        return result

    def look_ahead(self) -> None:
        while (nbytes := self._jobs.expected_bytes()) is not None and self._pool.has_room(nbytes):
            if not self._submit(nbytes):
                return

    def _submit(self, nbytes: int) -> bool:
        job = self._jobs.next_job()
        if job is not None:
            key = next(self._keys)
            self._pool.submit(key, job, nbytes)
            self._submitted.append(key)
        return job is not None
