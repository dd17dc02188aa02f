"""Everything that one open iterator holds, and the order in which its work is done."""

from __future__ import annotations

import collections
import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from jaxfeed.plan.node import Node
from jaxfeed.runtime import cores
from jaxfeed.runtime.arena import Arena, warm_malloc
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Executor, Processes, Threads
from jaxfeed.runtime.jobs import Job, Workers
from jaxfeed.runtime.pool import Pool
from jaxfeed.runtime.totals import Sampler, Totals

if TYPE_CHECKING:
    from jaxfeed.plan.processes.process_pool import ProcessPool

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
# Threads that work ahead of the planner, and are not tuned. Each keeps memory of its own in malloc.
_FEWEST_READERS, _DOWNLOADS = 3, 32


class Exchange(Protocol):
    """Lets the hosts of a run combine a few numbers. All must ask for the same, in one order."""

    def greatest(self, run: Run, stage: Node, name: str, own: list[int]) -> list[int] | None:
        """Returns the greatest of each number over the hosts; or `None`, unless `run.may_wait`."""


class Run:
    """The threads, memory and mapped files of one pass over a plan.

    Attributes:
        destination: The memory that finished items are written to.
        is_parallel: Functions run in worker processes.
        threads: The number of threads, if the user has chosen it.
        readers: The threads that unpack and parse local shards.
        downloads: The threads that wait for a store, a remote worker or a user's shard.
        planner: The thread that reads the plan in order, unless the consumer's own does that.
        exchange: Reaches the other hosts, if the plan's `lanes_agree` and they can be reached.
        may_wait: Nothing that is planned is held back, so waiting for other hosts is no deadlock.
    """

    def __init__(
        self,
        executor: Executor,
        plan: Node,
        destination: Arena | None = None,
        totals: Totals | None = None,
        has_planner: bool = False,
        exchange: Exchange | None = None,
    ) -> None:
        self.exchange, self.may_wait = exchange, True
        warm_malloc()
        self._scratch = Arena(smallest=1 << 20)
        self.is_parallel = isinstance(executor, Processes)
        self.destination = destination or (Arena() if self.is_parallel else self._scratch)
        self._owns_destination = destination is None
        self.totals = totals or Totals()
        count = executor.n or cores.usable() if self.is_parallel else executor.n
        self.context = Context(self._scratch.empty)
        self.planner = Workers("planner", 1) if has_planner else None
        may_inline = has_planner or not plan.traits.runs_users_code
        self.pool = Pool(count, executor.memory, self.totals, self.context, may_inline)
        self.context.cache_bytes, self.context.spread = self.pool.spare_bytes, self.pool.spread
        self.context.allow_calls = self.pool.allow_calls
        self.readers = Workers("reader", max(cores.usable(), _FEWEST_READERS))
        self.downloads = Workers("download", max(cores.usable(), _DOWNLOADS))
        self.context.in_background = self.downloads.start
        self.threads = executor.n if isinstance(executor, Threads) else None
        self._processes: ProcessPool | None = None
        if self.is_parallel and count:
            from jaxfeed.plan.processes import process_pool

            sizes = count, executor.memory // 2
            self._processes = process_pool.ProcessPool(*sizes, plan, self.context, self.destination)
            self.context.call_in_process = self._processes.call

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        before, self.may_wait = self.may_wait, False
        try:
            yield
        finally:
            self.may_wait = before

    def branch(self, threads: int, memory: int) -> Run:
        """Returns a run for another consumer thread. Only its pool is its own, to stop and join."""
        branch = copy.copy(self)
        branch.pool = Pool(threads, memory, self.totals, self.context, may_inline=True)
        return branch

    def stop(self) -> None:
        self.context.close()
        self.pool.stop()
        for workers in filter(None, (self.planner, self.readers, self.downloads)):
            workers.stop()
        if self._processes is not None:
            self._processes.stop()

    def close(self, until: float) -> None:
        self.stop()
        self.pool.join(until)
        for workers in filter(None, (self.planner, self.readers, self.downloads)):
            workers.join(until)
        self.context.spread, self.context.cache_bytes = None, int  # breaks a cycle with the pool
        self.context.allow_calls = lambda source, count: None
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

    Room is granted in job order, and the oldest job needs none, so it always advances.

    Attributes:
        is_inline: It runs each job when that is needed, on the planner's thread.
    """

    def __init__(
        self, run: Run, jobs: Jobs[T], inline: bool = False, is_root: bool = False
    ) -> None:
        self._pool, self._is_root = run.pool, is_root
        self.is_inline = inline
        # The jobs' owner holds the prefetcher. A cycle would delay freeing its memory.
        self._jobs: Jobs[T] = weakref.proxy(jobs)
        self._sampler = Sampler(run.totals)
        self._held_bytes = 0
        self._submitted: collections.deque[Job[T]] = collections.deque()
        self._interrupted: Callable[[], T] | None = None  # an inline job that Ctrl-C ended
        self._pool.prefetchers += 1

    def next(self) -> T | None:
        if not self._submitted and (self.is_inline or self._pool.is_inline or self._interrupted):
            job = self._interrupted = self._interrupted or self._jobs.next_job()
            result, self._interrupted = job and self._sampler.job(job)(), None
            return result
        if not self._submitted and not self._submit(self._jobs.expected_bytes()):
            return None
        result = self._pool.collect(self._submitted[0])
        self._submitted.popleft()
        return result

    def look_ahead(self, most: int = sys.maxsize) -> None:
        """Submits up to `most` further jobs, as far as there is room.

        Planning a job may mean waiting for its input, so a result that is awaited comes first.
        A cursor still replaces the job that it has collected, or threads would run dry.
        """
        for count in range(0 if self.is_inline else most):
            if (count or self._is_root) and self._pool.is_awaited and self._has_result():
                return
            nbytes = self._jobs.expected_bytes()
            has_room = self._pool.has_room(nbytes, len(self._submitted), self._is_root)
            if not (has_room and self._submit(nbytes)):
                return
            if self._is_root:  # the consumer needs it before the windows that are computed ahead
                self._pool.workers.hurry(self._submitted[0])

    def use_idle_threads(self) -> None:
        """If `next` would wait, submits a job for each idle thread, whatever others hold."""
        while not self.is_inline and len(self._submitted) < self._pool.size:
            nbytes = self._jobs.expected_bytes()
            if self._has_result() or not (
                self._pool.has_idle_thread(nbytes) and self._submit(nbytes)
            ):
                return

    def hold(self, nbytes: int) -> None:
        """Counts the collected result that is in use, in place of the last, towards the budget."""
        self._pool.hold(nbytes - self._held_bytes)
        self._held_bytes = nbytes

    def close(self) -> None:
        self.hold(0)
        self._pool.prefetchers -= 1
        while self._submitted:
            self._pool.forget(self._submitted.popleft())

    def _has_result(self) -> bool:
        return bool(self._submitted) and self._submitted[0].is_done()

    def _submit(self, nbytes: int) -> bool:
        if (job := self._jobs.next_job()) is not None:
            self._submitted.append(self._pool.submit(self._sampler.job(job), nbytes))
        return job is not None
