"""Adds up the spans of an iterator's jobs, and decides which jobs are worth timing in detail."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxfeed.metering import spans
from jaxfeed.metering.spans import Figures, Meter, Span
from jaxfeed.rows.columns import Column

T = TypeVar("T")

_SECONDS_A_SPAN = 1.5e-3  # of work between samples: some 200 times what a span costs
_ALWAYS_METERED = 32  # of the first jobs, so that the figures of a short run are exact
_LONGEST_TIMELINE = 500_000  # spans
_WORTH_A_CLOCK = 1e-3  # seconds; a shorter job reads its CPU time only when it is metered
_WORTH_A_FILE = 4e-3  # seconds; a shorter job does not ask how long it waited for a core


@dataclasses.dataclass
class StageTotal(Figures):
    """One stage's sums.

    Attributes:
        elapsed: Its seconds, divided among the jobs that ran at the same time.
        is_pooled: It runs on the executor, not on the one thread that reads in order.
    """

    elapsed: float = 0.0
    is_pooled: bool = False

    def add(self, span: Span, weight: int, together: int) -> None:
        self.seconds += weight * span.seconds
        self.cpu_seconds += weight * span.cpu_seconds
        self.rows += weight * span.rows
        self.nbytes += weight * span.nbytes
        self.slots += weight * span.slots
        self.real_slots += weight * span.real_slots
        self.dropped += weight * span.dropped
        self.elapsed += weight * span.seconds / max(together, 1)
        self.is_pooled |= together > 0

    def public(self) -> dict[str, Any]:
        return {
            "seconds": max(self.seconds, 0.0),
            "cpu_seconds": max(self.cpu_seconds, 0.0),
            "rows": self.rows,
            "bytes": self.nbytes,
            "padding": 1 - self.real_slots / self.slots if self.slots else 0.0,
            "dropped": self.dropped,
        }


class Totals:
    """All that an iterator has measured. It outlives the iterator's runs.

    A thread is active while it runs or waits for a core, and not while it waits for the GIL or I/O.

    Attributes:
        busy: The seconds that the executor's jobs have taken.
        active: The part of those for which their threads were active.
        by_company: By how many jobs ran at the same time: those two sums, and the CPU time that
            all jobs took meanwhile.
        timeline: If set, every job is metered and its spans are kept here.
        threads: How many threads or processes the executor now uses.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stages: dict[str, StageTotal] = collections.defaultdict(StageTotal)
        self.running: set[int] = set()
        self.busy = self.active = self.cpu = 0.0
        self.by_company: dict[int, tuple[float, float, float]] = {}
        self.timeline: list[Span] | None = None
        self.threads = 0

    def stages(self) -> dict[str, StageTotal]:
        """Returns a copy of each stage's sums, sources first."""
        with self._lock:
            return {label: dataclasses.replace(total) for label, total in self._stages.items()}

    def forget(self) -> None:
        """Starts the stages' sums afresh."""
        with self._lock:
            self._stages.clear()

    def add(self, meter: Meter, weight: int, together: int) -> None:
        with self._lock:
            for span in meter.spans:
                self._stages[span.label].add(span, weight, together)
            if self.timeline is not None and len(self.timeline) < _LONGEST_TIMELINE:
                self.timeline += meter.spans


class Sampler:
    """Meters as many of a series of like calls as it can for under 1% of their time.

    A metered call stands for those that were passed over since the last.
    """

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._calls = self._passed = 0
        self._activity = 1.0
        self._seconds = self._due = 0.0  # that a call takes, and that pays for metering one

    def job(self, job: Callable[[], T]) -> Callable[[], T]:
        """Returns a job for the executor that measures itself."""
        if not (weight := self._weight()) and self._seconds < _WORTH_A_CLOCK:
            return functools.partial(self._brief, job)
        return functools.partial(self._pooled, job, weight, self._calls == 1)

    def stage(
        self,
        label: str,
        work: Callable[..., T],
        output: Callable[[T], Sequence[Column]] | None = None,
    ) -> Callable[..., T]:
        """Returns `work` as a stage of its own, which runs in order and not on the executor."""
        return functools.partial(self._call, label, work, output)

    def _call(self, label: str, work: Callable[..., T], output: Any, *arguments: Any) -> T:
        if not (weight := self._weight()):
            return work(*arguments)
        meter, began = Meter(), time.perf_counter()
        try:
            result: T = meter.run(spans.timed, label, output, work, *arguments)
            return result
        finally:
            self._seconds = time.perf_counter() - began
            self._add(meter, weight, 0)

    def _weight(self) -> int:
        self._calls += 1
        self._passed += 1
        if (
            self._passed * self._seconds < self._due
            and self._calls > _ALWAYS_METERED
            and self._totals.timeline is None
            and not spans.profiler()
        ):
            return 0
        weight, self._passed = self._passed, 0
        return weight

    def _add(self, meter: Meter, weight: int, together: int) -> None:
        self._due = _SECONDS_A_SPAN * (len(meter.spans) + 1)
        self._totals.add(meter, weight, together)

    def _brief(self, job: Callable[[], T]) -> T:
        """Takes the job to be as active as the last that was measured."""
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

    def _pooled(self, job: Callable[[], T], weight: int, is_first: bool) -> T:
        totals, thread = self._totals, threading.get_ident()
        meter, is_long = Meter() if weight else None, self._seconds >= _WORTH_A_FILE
        totals.running.add(thread)
        queued, together = spans.queued_seconds() if is_long else 0, len(totals.running)
        began, cpu, cpu_of_all = time.perf_counter(), time.thread_time(), totals.cpu
        try:
            return meter.run(job) if meter else job()
        finally:
            seconds, cpu = time.perf_counter() - began, time.thread_time() - cpu
            active = cpu + (spans.queued_seconds() - queued if is_long else 0)
            fewest, together = sorted((together, len(totals.running)))
            totals.running.discard(thread)
            self._seconds = seconds
            self._activity += (cpu / max(seconds, cpu, 1e-9) - self._activity) / 4
            totals.busy += seconds  # a race may lose a job; these only steer
            totals.active += active
            totals.cpu += cpu
            if meter:
                self._add(meter, weight, together)
            if meter and not is_first and together < 2 * fewest:  # the first pays for imports
                if meter.busy_elsewhere:  # this thread has also waited for that process to start
                    seconds, active = meter.busy_elsewhere, meter.active_elsewhere
                sums = totals.by_company.get(together, (0, 0, 0))
                totals.by_company[together] = (
                    sums[0] + weight * seconds,
                    sums[1] + weight * active,
                    sums[2] + weight * (totals.cpu - cpu_of_all),
                )
