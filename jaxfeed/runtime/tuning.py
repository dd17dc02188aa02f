"""Tunes the number of threads and how far ahead they work. Tuning never changes the data.

The tuner measures a period of work. If the figures suggest another number of threads, it tries that
number for one period, and keeps it only if items then arrive faster. Each time a trial fails, the
tuner waits twice as long before it repeats that trial.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxfeed.runtime.totals import Totals

MOST_THREADS = 32
_MIN_SPARE, _MAX_SPARE = 2, 32
_SPARE_BYTES = 48 << 20
_PERIOD_SECONDS = 0.06
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0  # seconds
_WAIT_SECONDS = 1e-4  # a shorter wait for a job is ignored
_STARVED_FRACTION = 0.03  # a consumer that waits for more of its time than this is starved
_IDLE_PERIODS = 3
_MIN_SPEEDUP, _MIN_CPU_GAIN = 1.03, 1.25


class Period(NamedTuple):
    """The measurements of one period. All but `rate` are in seconds per second."""

    rate: float  # items a second
    waiting: float  # time that the consumer waited for jobs
    busy: float  # time that threads spent in jobs
    active: float  # the part of `busy` in which they ran or waited for a core
    other_cpu: float  # CPU time of the rest of the process

    @property
    def cpu(self) -> float:
        return self.active + self.other_cpu

    @property
    def may_be_gil_bound(self) -> bool:
        return self.active > 0.3 and 0.8 < self.cpu < 1.45


class Tuner:
    """Chooses the number of threads from the periods that it is shown. It reads no clock.

    Attributes:
        threads: The current choice. 0 means that jobs run only while the consumer waits for them.
        spare: How many jobs to submit beyond one for each thread.
    """

    def __init__(self, threads: int | None, cores: Callable[[], int]) -> None:
        self._is_fixed, self._cores = threads is not None, cores
        self.threads, self.spare = 1 if threads is None else threads, _MIN_SPARE
        self._is_starting, self._idle_periods = True, 0
        self._before_trial: tuple[int, Period] | None = None  # the threads, and their period
        # For each move (from, to) between thread counts: how long it is barred, and until when.
        self._pauses: dict[tuple[int, int], tuple[float, float]] = {}

    def fix(self, threads: int) -> None:
        self.threads, self._is_fixed, self._before_trial = threads, True, None

    def spare_jobs(self, nbytes: int) -> int:
        """Returns `spare`, or fewer for large jobs, until threads have been seen to idle."""
        fitting = _SPARE_BYTES // max(nbytes, 1)
        return self.spare if self.spare > _MIN_SPARE else min(self.spare, fitting)

    def had_to_wait(self) -> None:
        """Doubles the threads if the first period has not ended, to ramp up without trials."""
        if self._is_starting and not self._is_fixed:
            self.threads = min(2 * self.threads, self._cores(), MOST_THREADS)

    def review(self, period: Period, now: float) -> None:
        self._is_starting = False
        if self._before_trial is not None:
            self._end_trial(*self._before_trial, period, now)
            return
        are_idle = period.waiting > _STARVED_FRACTION and period.busy < 0.8 * self.threads
        self._idle_periods = (self._idle_periods + 1) * are_idle
        if self._idle_periods == _IDLE_PERIODS:  # threads keep idling behind slow jobs
            self.spare, self._idle_periods = min(2 * self.spare, _MAX_SPARE), 0
        for threads in () if self._is_fixed else self._candidates(period):
            if now >= self._pauses.get((self.threads, threads), (0, 0))[1]:
                self._before_trial, self.threads = (self.threads, period), threads
                return

    def _candidates(self, period: Period) -> Iterator[int]:
        """Yields the thread counts that are worth a trial, the most promising first."""
        threads, cores = self.threads, min(self._cores(), MOST_THREADS)
        if period.may_be_gil_bound:
            yield from range(min(threads, 2))  # the GIL is the limit, so threads only add hand-offs
        elif threads > 1 and 0.8 < period.active < min(1.3, period.busy / 1.5):
            yield 1
        are_blocked = period.active < 0.5 * min(period.busy, cores)
        if threads > cores and not are_blocked:
            yield cores
        if period.waiting <= _STARVED_FRACTION:
            return
        if threads < (limit := MOST_THREADS if are_blocked else cores):
            yield min(max(2 * threads, 2), limit)
        if threads == 0 and cores > 1:
            yield 1
        if threads > 2 and 1 < period.active < 0.6 * period.busy:
            yield threads // 2

    def _end_trial(self, threads: int, before: Period, period: Period, now: float) -> None:
        self._before_trial, move = None, (threads, self.threads)
        # Noise can hide a gain in rate, so the use of one more core also counts as evidence.
        uses_more_cores = period.cpu > before.cpu + 0.6
        wins_ties = uses_more_cores or threads > self._cores() >= self.threads
        is_faster = period.rate > before.rate * (1 / _MIN_SPEEDUP if wins_ties else _MIN_SPEEDUP)
        # A wait for the GIL looks like one for I/O, but only with I/O do more threads use more CPU.
        if before.may_be_gil_bound and self.threads > max(threads, self._cores()):
            is_faster &= period.cpu > _MIN_CPU_GAIN * before.cpu
        if is_faster:
            self._pauses.pop(move, None)
            move = (self.threads, threads)
        else:
            self.threads = threads
        pause = min(2 * self._pauses.get(move, (_FIRST_PAUSE / 2, 0))[0], _LONGEST_PAUSE)
        self._pauses[move] = pause, now + pause


class Periods:
    """Cuts the consumer's time into periods, and reports each one to a tuner.

    Attributes:
        items: The number of items that the consumer has received.
    """

    def __init__(self, tuner: Tuner, totals: Totals) -> None:
        self._tuner, self._totals = tuner, totals
        self.items = self._jobs = 0
        self._waited = 0.0
        self._jobs_to_skip = 1  # the first job, or those submitted before a change of threads
        self._start = self._counters(0)

    def collected(self, waited: float, ahead: int) -> None:
        """Records that a job was collected after `waited` seconds, with `ahead` still in flight."""
        self.items += 1
        self._jobs += 1
        self._waited += waited
        now, tuner = time.perf_counter(), self._tuner
        if ahead and waited > _WAIT_SECONDS:
            tuner.had_to_wait()
        if self._jobs_to_skip:
            self._jobs_to_skip -= 1
            self._start, self._jobs = self._counters(now), 0
        elif now - self._start[0] >= _PERIOD_SECONDS and self._jobs >= 3 * tuner.threads + 3:
            end, threads = self._counters(now), tuner.threads
            seconds, *changes = (b - a for a, b in zip(self._start, end, strict=True))
            period = Period(*(change / seconds for change in changes))
            period = period._replace(other_cpu=max(period.other_cpu - period.active, 0))
            tuner.review(period, now)
            self._start, self._jobs = end, 0
            self._jobs_to_skip = (ahead + tuner.threads) * (tuner.threads != threads)

    def _counters(self, now: float) -> tuple[float, ...]:
        totals = self._totals
        return now, self.items, self._waited, totals.busy, totals.active, time.process_time()
