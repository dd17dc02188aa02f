"""Adds up the spans of an iterator's jobs, and samples which jobs to meter."""

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxfeed.rows.columns import Column
from jaxfeed.runtime import spans
from jaxfeed.runtime.spans import Figures, Meter, Span

T = TypeVar("T")

_WORK_PER_SPAN = 5e-3  # seconds of work for each span recorded: about 200 times its cost
_ALWAYS_METERED = 32  # the first calls are all metered, so that a short run's figures are exact
_FREE_SPANS = 5_000  # but only until this many spans, which a plan with very many stages soon has
_MAX_TIMELINE_SPANS = 500_000
_SHORT_JOB_SECONDS = 1e-3  # a shorter job reads its CPU time only when it is metered
_LONG_JOB_SECONDS = 4e-3  # only a longer job reads how long it waited for a core


class JobTimes(NamedTuple):
    """Seconds summed over some jobs. `cpu` also counts the jobs that ran beside them."""

    busy: float = 0.0
    active: float = 0.0
    cpu: float = 0.0


@dataclasses.dataclass
class StageTotal(Figures):
    """The sum of one stage's spans.

    Attributes:
        elapsed: Wall time: each span's seconds, divided by the number of jobs then running.
        is_pooled: Whether the stage runs on the executor, not on the thread that reads in order.
        under_way: About how long at least one of its calls was under way, up to the time `ended`.
    """

    elapsed: float = 0.0
    is_pooled: bool = False
    under_way: float = 0.0
    ended: float = 0.0

    def add(self, span: Span, weight: int, concurrency: int) -> None:
        """Adds a span that stands for `weight` calls. `concurrency` is 0 outside the executor."""
        self.seconds += weight * span.seconds
        self.cpu_seconds += weight * span.cpu_seconds
        self.queued += weight * span.queued
        self.rows += weight * span.rows
        self.nbytes += weight * span.nbytes
        self.slots += weight * span.slots
        self.real_slots += weight * span.real_slots
        self.dropped += weight * span.dropped
        self.elapsed += weight * span.seconds / max(concurrency, 1)
        self.is_pooled |= concurrency > 0
        self.under_way += max(min(weight * (span.ended - span.began), span.ended - self.ended), 0)
        self.ended = max(self.ended, span.ended)

    def public(self) -> dict[str, Any]:
        """Returns the figures as `stats()` reports them."""
        return {
            "seconds": max(self.seconds, 0.0),
            "cpu_seconds": max(self.cpu_seconds, 0.0),
            "rows": self.rows,
            "bytes": self.nbytes,
            "padding": 1 - self.real_slots / self.slots if self.slots else 0.0,
            "dropped": self.dropped,
        }


class Totals:
    """Everything that an iterator has measured, over all its runs.

    A thread is "active" while it runs or waits for a core, but not while it waits for the GIL or
    for I/O.

    Attributes:
        running: The ids of the threads that are in a job now.
        busy: The seconds that the executor's jobs have taken.
        active: The part of `busy` in which their threads were active.
        by_concurrency: Those times, split by the number of jobs that were running at once.
        timeline: If it is a list, every job is metered and its spans are appended.
        waited_for_shards: The seconds for which the planner waited for rows of shards.
        threads: How many threads or processes the executor uses now.
        spans: How many spans have been added.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stages: dict[str, StageTotal] = collections.defaultdict(StageTotal)
        self.running: set[int] = set()
        self.busy = self.active = self.cpu = 0.0
        self.by_concurrency: dict[int, JobTimes] = {}
        self.timeline: list[Span] | None = None
        self.threads = self.spans = 0
        self.waited_for_shards = 0.0

    def stages(self) -> dict[str, StageTotal]:
        """Returns a copy of each stage's sums, sources first."""
        with self._lock:
            return {label: dataclasses.replace(total) for label, total in self._stages.items()}

    def forget(self) -> None:
        """Resets the sums of all stages."""
        with self._lock:
            self._stages.clear()

    def add(self, meter: Meter, weight: int, concurrency: int) -> None:
        with self._lock:
            self.spans += len(meter.spans)
            for span in meter.spans:
                self._stages[span.label].add(span, weight, concurrency)
            if self.timeline is not None and len(self.timeline) < _MAX_TIMELINE_SPANS:
                self.timeline += meter.spans


class Sampler:
    """Meters a sample of a series of similar calls, at a cost of under 1% of their time.

    A metered call has a weight: it also stands for the calls skipped since the last metered one.
    """

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._calls = self._since_sample = 0
        self._activity = 1.0
        self._seconds = 0.0  # how long the last call took
        self._sample_interval = 0.0  # the seconds of work between metered calls

    def job(self, job: Callable[[], T]) -> Callable[[], T]:
        """Wraps a job for the executor, so that it measures itself."""
        if not (weight := self._next_weight()) and self._seconds < _SHORT_JOB_SECONDS:
            return functools.partial(self._run_short_job, job)
        return functools.partial(self._run_job, job, weight, self._calls == 1)

    def stage(
        self,
        label: str,
        work: Callable[..., T],
        output: Callable[[T], Sequence[Column]] | None = None,
    ) -> Callable[..., T]:
        """Wraps `work` that runs outside the executor, so that it is metered as stage `label`."""
        return functools.partial(self._run_stage, label, work, output)

    def _run_stage(self, label: str, work: Callable[..., T], output: Any, *arguments: Any) -> T:
        if not (weight := self._next_weight()):
            return work(*arguments)
        meter, began = Meter(), time.perf_counter()
        try:
            result: T = meter.run(spans.timed, label, output, work, *arguments)
            return result
        finally:
            self._seconds = time.perf_counter() - began
            self._add(meter, weight, 0)

    def _next_weight(self) -> int:
        """Counts a call, and returns its weight, or 0 if it is not to be metered."""
        self._calls += 1
        self._since_sample += 1
        if (
            self._since_sample * self._seconds < self._sample_interval
            and (self._calls > _ALWAYS_METERED or self._totals.spans > _FREE_SPANS)
            and self._totals.timeline is None
            and not spans.profiler()
        ):
            return 0
        weight, self._since_sample = self._since_sample, 0
        return weight

    def _add(self, meter: Meter, weight: int, concurrency: int) -> None:
        self._sample_interval = _WORK_PER_SPAN * (len(meter.spans) + 1)
        self._totals.add(meter, weight, concurrency)

    def _run_short_job(self, job: Callable[[], T]) -> T:
        """Measures wall time only, and estimates the active time from recently measured jobs."""
        totals, began = self._totals, time.perf_counter()
        totals.running.add(thread := threading.get_ident())
        try:
            return job()
        finally:
            totals.running.discard(thread)
            self._seconds = seconds = time.perf_counter() - began
            totals.busy += seconds
            totals.active += seconds * self._activity
            totals.cpu += seconds * self._activity

    def _run_job(self, job: Callable[[], T], weight: int, is_first: bool) -> T:
        totals, thread = self._totals, threading.get_ident()
        meter, is_long = Meter() if weight else None, self._seconds >= _LONG_JOB_SECONDS
        totals.running.add(thread)
        queued, concurrency = spans.queued_seconds() if is_long else 0, len(totals.running)
        began, cpu, total_cpu_before = time.perf_counter(), time.thread_time(), totals.cpu
        try:
            return meter.run(job) if meter else job()
        finally:
            seconds, cpu = time.perf_counter() - began, time.thread_time() - cpu
            active = cpu + (spans.queued_seconds() - queued if is_long else 0)
            fewest, concurrency = sorted((concurrency, len(totals.running)))
            totals.running.discard(thread)
            self._seconds = seconds
            self._activity += (cpu / max(seconds, cpu, 1e-9) - self._activity) / 4
            totals.busy += seconds  # a race may lose a job, but these only guide tuning and advice
            totals.active += active
            totals.cpu += cpu
            if meter:
                self._add(meter, weight, concurrency)
            # Skip the first job, which pays for imports, and any whose concurrency varied twofold.
            if meter and not is_first and concurrency < 2 * fewest:
                if meter.process_busy:  # this thread's own times include the process's start-up
                    seconds, active = meter.process_busy, meter.process_active
                sums = totals.by_concurrency.get(concurrency, JobTimes())
                totals.by_concurrency[concurrency] = JobTimes(
                    sums.busy + weight * seconds,
                    sums.active + weight * active,
                    sums.cpu + weight * (totals.cpu - total_cpu_before),
                )
