"""The threads that compute, and their budget. Under `Processes`, each waits for a process."""

import functools
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from jaxfeed.runtime import cores, spans
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import Job, Workers, without_frames_if_closed
from jaxfeed.runtime.pace import JOB_SECONDS, Pace
from jaxfeed.runtime.totals import Sampler, Totals
from jaxfeed.runtime.tuning import Periods, Tuner

T = TypeVar("T")
_MAX_REMOTE_CALLS = 256
_REMOTE_JOB_SECONDS = 0.15  # a call costs a few milliseconds of Python
_TURN_SECONDS, _MAX_TURN_JOBS = 0.02, 64
_SLICE_JOBS = 2  # a slice lasts as long as this many jobs, so that a job of the right size is whole
_BUSY_SLICES = 8  # while no thread could help, this many slices are computed as one
_NOTABLE_EXCESS = 1 << 24  # bytes over the budget


class Pool:
    """The threads of one run. Jobs start in the order submitted.

    One thread, the planner, submits and collects. Any thread may `spread`, or stop the pool.

    If the tuner chooses 0 threads, jobs run only while the planner waits. It runs them itself if it
    `may_inline`. Otherwise it takes turns with one worker thread.

    Args:
        threads: The number of threads, or `None` to tune it.
        memory: The budget, in bytes, for open shards, open windows and the results of jobs.
        may_inline: Whether jobs may run on the planner's thread. A user's function must not, if
            that is the user's own thread.

    Attributes:
        is_awaited: The consumer is waiting for the planner.
    """

    def __init__(
        self, threads: int | None, memory: int, totals: Totals, context: Context, may_inline: bool
    ) -> None:
        self._tuner, self._is_tuned = Tuner(threads, cores.usable), threads is None
        self.workers = Workers("worker", max(self.size, 1))
        self.periods = Periods(self._tuner, totals, self.workers.resize)
        self.memory, self._totals, self._context = memory, totals, context
        self._may_inline, self.helpers = may_inline, Sampler(totals)
        self._remote_calls: dict[Hashable, int] = {}
        self._reserved: dict[Job[Any], int] = {}
        self._unstarted: list[Job[Any]] = []
        self._reserved_bytes = self._held_bytes = 0
        self.prefetchers, self.least_job_seconds, self.is_awaited = 0, 0.0, False
        self._turn_jobs = 1  # how many jobs the worker thread runs in one turn

    @property
    def size(self) -> int:
        return self._tuner.threads

    @property
    def job_seconds(self) -> float:
        """How long a job should take."""
        usual = _REMOTE_JOB_SECONDS if self._remote_calls else JOB_SECONDS
        return max(usual, self.least_job_seconds)

    @property
    def is_inline(self) -> bool:
        """Whether the user wants no threads at all."""
        return self.size == 0 and not self._is_tuned

    def allow_calls(self, source: Hashable, count: int) -> None:
        """Adds threads for the `count` calls that a remote source can have in flight."""
        if self._is_tuned:
            self._remote_calls[source] = count
            calls = min(sum(list(self._remote_calls.values())), _MAX_REMOTE_CALLS)
            self._tuner.fix(max(self.size, calls))
            self.workers.resize(max(self.size, 1))

    # The budget.

    def spare_bytes(self) -> int:
        """Returns the part of the budget that nothing holds or has reserved. Any thread may ask."""
        return self.memory - self._held_bytes - self._reserved_bytes

    def hold(self, more: int) -> None:
        """Counts `more` bytes, or fewer, of the open shards and windows that the plan needs."""
        self._held_bytes += more
        is_over = self._held_bytes > self.memory + max(self.memory // 4, _NOTABLE_EXCESS)
        if is_over and self._context.is_first_time(Pool.hold):
            logging.getLogger("jaxfeed").warning(
                "The plan's open shards and windows hold over %d MiB, more than memory=%d MiB, so "
                "little is computed ahead. Raise the executor's memory=, or hold less: a smaller "
                "window= or shards= in shuffle and pack, or fewer lanes on each host.",
                self._held_bytes >> 20,
                self.memory >> 20,
            )

    def has_room(self, nbytes: int, ahead: int, is_root: bool) -> bool:
        """Returns whether a prefetcher that is `ahead` by so many jobs may submit another.

        The one that makes the plan's items may occupy every thread. The others share a limit on the
        number of jobs. Each one's first job is exempt from that, within half of the budget.
        """
        # Spare jobs keep every thread busy while the planner works through a result. Remote
        # answers come out of order, so more are needed.
        most = self.size + (self.size if self._remote_calls else self._tuner.spare_jobs(nbytes))
        if self.size == 0:
            most = self._turn_jobs * (self._is_tuned and not self._may_inline)
        if (ahead if is_root else len(self._reserved)) < most:
            return nbytes <= self.spare_bytes()
        return bool(self.size) and not ahead and nbytes <= self.spare_bytes() - self.memory // 2

    def has_idle_thread(self, nbytes: int) -> bool:
        """Returns whether a job would start at once, and its result would fit the budget."""
        return self.workers.unfinished < self.size and nbytes <= self.spare_bytes()

    # Jobs.

    def submit(self, call: Callable[[], T], nbytes: int) -> Job[T]:
        self._unstarted.append(job := Job(call))
        self._reserved[job] = nbytes
        self._reserved_bytes += nbytes
        self._totals.threads = max(self.size, int(self._is_tuned))
        if self.size:
            self._start_jobs()
        return job

    def collect(self, job: Job[T]) -> T:
        """Returns a job's result. If the wait is interrupted, it can be called again."""
        self.periods.begin_wait()
        if job in self._unstarted and (self._may_inline or self.is_inline):
            self._unstarted.remove(job)
            job.run()
        elif job in self._unstarted:
            self._take_turn()
        job.wait(self._context)
        self.forget(job)
        self.periods.collected(len(self._reserved))
        return job.result(self._context)

    def forget(self, job: Job[Any]) -> None:
        """Gives back a job's part of the budget, and keeps the job from starting."""
        job.cancel()
        self._reserved_bytes -= self._reserved.pop(job, 0)

    def _take_turn(self) -> None:
        """Waits while one thread runs all the unstarted jobs, so that nobody contends for the GIL.

        Running them on this thread would be faster still. But a user's function could then see the
        caller's thread-local settings, such as JAX's 64-bit mode, at some steps and not at others.
        """
        began, count = time.perf_counter(), len(self._unstarted)
        self._unstarted.append(last := Job(int))
        self._start_jobs()
        last.wait(self._context)
        job_seconds = (time.perf_counter() - began) / count
        self._turn_jobs = min(max(int(_TURN_SECONDS / job_seconds), 1), _MAX_TURN_JOBS)

    def _start_jobs(self) -> None:
        while self._unstarted:
            self.workers.start(self._unstarted.pop(0))

    def spread(
        self, kind: Hashable, count: int, work: Callable[[slice], T], may_be_slow: bool
    ) -> tuple[list[T], BaseException | None]:
        """Calls `work` on consecutive slices of `count` rows, on this thread and on idle ones.

        Args:
            kind: Work of one kind costs about the same for each row.
            may_be_slow: Start with one row, not with all, while that cost is unknown.

        Returns:
            The results before the first slice that failed, and that slice's error. If all the
            rows are one slice, its error is raised.
        """
        pace, began = None, time.perf_counter()
        if self.size > 1 or (self._is_tuned and may_be_slow):
            new_pace = functools.partial(Pace, 1 if may_be_slow else 1 << 62, math.inf)
            pace = self._context.resource((Pool.spread, kind), new_pace)
            if pace.size < count:
                return _Slices(self, pace, count, work).results(self._context)
        whole = work(slice(0, count))
        seconds, target = time.perf_counter() - began, _SLICE_JOBS * self.job_seconds
        if pace is not None and seconds > target:
            pace.note(count, seconds, target)
        self.periods.computed(count, 0, 0)
        return [whole], None

    def stop(self) -> None:
        """Tells the threads to end."""
        self.workers.stop()
        self._unstarted = []  # breaks a cycle: the jobs' owners refer to this pool
        for job in list(self._reserved):
            job.cancel()

    def join(self, until: float) -> None:
        self.workers.join(until)
        self._reserved.clear()


class _Slices(Generic[T]):
    """One call of `Pool.spread`. Each thread claims a slice whenever it has finished one."""

    def __init__(self, pool: Pool, pace: Pace, count: int, work: Callable[[slice], T]) -> None:
        self._pool, self._pace, self._count, self._work = pool, pace, count, work
        self._lock, self._start = threading.Lock(), 0
        self._outcomes: dict[int, tuple[Any, BaseException | None]] = {}

    def results(self, context: Context) -> tuple[list[T], BaseException | None]:
        pool, helpers = self._pool, list[Job[None]]()
        while rows := self._claim():
            helpers = [helper for helper in helpers if not helper.is_done()]
            left = -((self._start - self._count) // self._pace.size)
            for _ in range(min(pool.size - 1, left) - len(helpers)):
                helpers.append(Job(pool.helpers.job(self._help)))
                pool.workers.start(helpers[-1], is_spare=True)
            self._compute(rows)
        with spans.excluded():
            for helper in [helper for helper in helpers if not helper.cancel()]:
                helper.wait(context)
        ordered = [self._outcomes.pop(start) for start in sorted(self._outcomes)]
        sound = list(itertools.takewhile(lambda outcome: outcome[1] is None, ordered))
        error = ordered[len(sound)][1] if len(sound) < len(ordered) else None
        return [result for result, _ in sound], error

    def _help(self) -> None:
        while not self._pool.workers.waiting and (rows := self._claim()):
            self._compute(rows)

    def _claim(self) -> range:
        is_alone = self._pool.workers.waiting or self._pool.size < 2
        with self._lock:
            stop = min(
                self._start + self._pace.size * (_BUSY_SLICES if is_alone else 1), self._count
            )
            rows, self._start = range(self._start, stop), stop
        return rows

    def _compute(self, rows: range) -> None:
        pool, is_part = self._pool, len(rows) < self._count
        began, active = time.perf_counter(), is_part and spans.active_seconds()
        try:
            self._outcomes[rows.start] = self._work(slice(rows.start, rows.stop)), None
        except BaseException as error:
            with self._lock:
                self._outcomes[rows.start] = None, without_frames_if_closed(error)
                self._start = self._count
            return
        self._pace.note(
            len(rows), seconds := time.perf_counter() - began, _SLICE_JOBS * pool.job_seconds
        )
        pool.periods.computed(
            len(rows), seconds * is_part, is_part and spans.active_seconds() - active
        )
