"""Everything that one open iterator holds, and the order in which its work is done."""

from __future__ import annotations

import collections
import copy
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from jaxfeed.plan.node import Node
from jaxfeed.runtime import cores
from jaxfeed.runtime.arena import Arena, warm_malloc
from jaxfeed.runtime.background import Background
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Executor, Processes, Threads
from jaxfeed.runtime.threads import Pool
from jaxfeed.runtime.totals import Sampler, Totals

if TYPE_CHECKING:
    from jaxfeed.runtime.process_pool import ProcessPool

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Run:
    """The threads, memory and mapped files of one pass over a plan.

    Attributes:
        destination: The memory that finished items are written to.
        is_parallel: Functions run in worker processes.
        threads: The number of threads, if the user has chosen it.
    """

    def __init__(
        self,
        executor: Executor,
        plan: Node,
        destination: Arena | None = None,
        totals: Totals | None = None,
    ) -> None:
        warm_malloc()
        self._scratch = Arena()
        self.is_parallel = isinstance(executor, Processes)
        self.destination = destination or (Arena() if self.is_parallel else self._scratch)
        self._owns_destination = destination is None
        self.totals = totals or Totals()
        count = executor.n or cores.usable() if self.is_parallel else executor.n
        self.pool = Pool(count, executor.memory, self.totals, not plan.runs_users_code)
        self.context = Context(self._scratch.empty, self.pool.spare_bytes)
        self.context.allow_calls = self.pool.allow_calls
        self._background = Background()
        self.context.in_background = self._background.start
        self.threads = executor.n if isinstance(executor, Threads) else None
        self.generations = itertools.count()
        self._processes: ProcessPool | None = None
        if self.is_parallel and count:
            from jaxfeed.runtime import process_pool

            sizes = count, executor.memory // 2
            self._processes = process_pool.ProcessPool(
                *sizes, plan, self, self.context, self.destination
            )
            self.context.call_in_process = self._processes.call

    def branch(self, threads: int, memory: int) -> Run:
        """Returns a run for another consumer thread. Only its pool is its own, to stop and join."""
        branch = copy.copy(self)
        branch.pool = Pool(threads, memory, self.totals, may_inline=True)
        return branch

    def stop(self) -> None:
        self.context.close()
        self.pool.stop()
        self._background.stop()
        if self._processes is not None:
            self._processes.stop()

    def close(self, until: float) -> None:
        self.stop()
        self.pool.join(until)
        self._background.join(until)
        self.context.close()  # again, for what a worker acquired as it was told to stop
        self._scratch.close()
        if self._owns_destination:
            self.destination.close()
        if self._processes is not None:
            self._processes.close()
            self._processes = self.context.call_in_process = None


class Jobs(Protocol[T_co]):
    """A sequence of independent units of work."""

    def expected_bytes(self) -> int:
        """Returns about how much the next job will hold."""

    def next_job(self) -> Callable[[], T_co] | None:
        """Returns the next job, or `None` after the last."""


class Prefetcher(Generic[T]):
    """Runs jobs ahead on the pool, and returns their results in order.

    Room is granted in job order, and the oldest job needs none, so it always advances. If it is
    `inline`, it runs each job when that is needed, on the consumer's thread.
    """

    def __init__(self, run: Run, jobs: Jobs[T], inline: bool = False) -> None:
        self._pool, self._inline = run.pool, inline
        # The jobs' owner holds the prefetcher. A cycle would delay freeing its memory.
        self._jobs: Jobs[T] = weakref.proxy(jobs)
        self._keys = zip(itertools.repeat(next(run.generations)), itertools.count())
        self._sampler = Sampler(run.totals)
        self._held_bytes = 0
        self._submitted: collections.deque[tuple[int, int]] = collections.deque()

    def next(self) -> T | None:
        if not self._submitted and not self._submit(self._jobs.expected_bytes()):
            return None
        result: T = self._pool.collect(self._submitted[0])
        self._submitted.popleft()
        return result

    def look_ahead(self, most: int = sys.maxsize) -> None:
        """Submits up to `most` further jobs, as far as there is room."""
        for _ in range(0 if self._inline else most):
            nbytes = self._jobs.expected_bytes()
            if not self._pool.has_room(nbytes, not self._submitted) or not self._submit(nbytes):
                return

    def use_threads(self) -> None:
        """Stops running jobs inline."""
        self._inline = False

    def use_idle_threads(self) -> None:
        """Submits a job for each idle thread, however many results other prefetchers hold."""
        while not self._inline and len(self._submitted) < self._pool.size:
            nbytes = self._jobs.expected_bytes()
            if not self._pool.has_idle_thread(nbytes) or not self._submit(nbytes):
                return

    def hold(self, nbytes: int) -> None:
        """Counts the collected result that is in use, in place of the last, towards the budget."""
        self._pool.held_bytes += nbytes - self._held_bytes
        self._held_bytes = nbytes

    def close(self) -> None:
        self.hold(0)
        while self._submitted:
            self._pool.forget(self._submitted.popleft())

    def _submit(self, nbytes: int) -> bool:
        job = self._jobs.next_job()
        if job is not None:
            key = next(self._keys)
            self._pool.submit(key, self._sampler.job(job), nbytes, self._inline)
            self._submitted.append(key)
        return job is not None
