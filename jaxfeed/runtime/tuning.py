"""Tunes the number of threads and how far ahead they work. Tuning never changes the data.

The tuner measures a period of work. If the figures suggest another number of threads, it tries that
number for one period, and keeps it only if items then arrive faster. Each time a trial fails, the
tuner waits twice as long before it repeats that trial.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxfeed.runtime.totals import Totals

MOST_THREADS = 64  # for work that waits, unless the host has over half as many cores
_MIN_SPARE, _MAX_SPARE = 2, 32
_SPARE_BYTES = 48 << 20
_PERIOD_SECONDS, _SLOW_PERIOD_SECONDS = 0.06, 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0  # seconds
_WAIT_SECONDS = 1e-4  # a shorter wait for a job is ignored
_STARVED_FRACTION = 0.03  # a consumer that waits for more of its time than this is starved
_IDLE_PERIODS = 3
_MIN_SPEEDUP, _MIN_CPU_GAIN = 1.03, 1.25


class Period(NamedTuple):
    """The measurements of one period. All but the rates are in seconds per second."""

    rate: float  # items a second, or 0 if too few came to tell
    waiting: float  # time that the consumer waited for jobs
    busy: float  # time that threads spent in jobs
    active: float  # the part of `busy` in which they ran or waited for a core
    other_cpu: float  # CPU time of the rest of the process
    rows: float = 0  # rows a second, which show progress while items are slow to come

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
        """Returns `spare`, or fewer for large jobs, whose slices keep idle threads busy anyway."""
        room = _SPARE_BYTES * (max(self.threads // 2, 1) if self.spare > _MIN_SPARE else 1)
        return min(self.spare, room // max(nbytes, 1))

    def had_to_wait(self) -> None:
        """Doubles the threads if the first period has not ended, to ramp up without trials."""
        if self._is_starting and not self._is_fixed:
            self.threads = min(2 * self.threads, self._cores())

    def review(self, period: Period, now: float) -> None:
        is_first, self._is_starting = self._is_starting, False
        if is_first and period.rate and period.may_be_gil_bound:
            return  # it may have paid for imports, so any trial would seem a gain
        if self._before_trial is not None:
            threads = self.threads
            self._end_trial(*self._before_trial, period, now)
            if self.threads != threads or threads <= self._cores():
                return  # otherwise the threads wait, and more may be tried at once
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
        threads, cores = self.threads, self._cores()
        if period.rate and period.may_be_gil_bound:
            yield from range(min(threads, 2))  # the GIL is the limit, so threads only add hand-offs
        elif period.rate and threads > 1 and 0.8 < period.active < min(1.3, period.busy / 1.5):
            yield 1
        are_blocked = period.active < 0.5 * min(period.busy, cores)
        if threads > cores and not are_blocked:
            yield max(threads // 2, cores)
        if period.waiting <= _STARVED_FRACTION:
            return
        limit = max(MOST_THREADS, 2 * cores) if are_blocked else cores
        if are_blocked and 0 < threads < limit and period.cpu < 0.2:  # far from the GIL's limit
            yield min(4 * threads, limit)
        if threads < limit:
            yield min(max(2 * threads, 2), limit)
        if threads == 0 and cores > 1:
            yield 1
        if threads > 2 and 1 < period.active < 0.6 * period.busy:
            yield threads // 2

    def _end_trial(self, threads: int, before: Period, period: Period, now: float) -> None:
        self._before_trial, move = None, (threads, self.threads)
        # Noise can hide a gain in rate, so the use of one more core also counts as evidence.
        uses_more_cores = period.cpu > before.cpu + 0.6
        wins_ties = uses_more_cores or threads > max(self._cores(), self.threads)
        rates = (
            (period.rate, before.rate)
            if period.rate and before.rate
            else (period.rows, before.rows)
        )
        is_faster = rates[0] > rates[1] * (1 / _MIN_SPEEDUP if wins_ties else _MIN_SPEEDUP)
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
    """Cuts the run's time into periods, and reports each one to a tuner.

    A period ends when enough jobs have been collected. If jobs are slow, it ends sooner, on the
    thread that has computed a slice of one.

    Attributes:
        items: The number of items that the planner has received.
    """

    def __init__(self, tuner: Tuner, totals: Totals, resize: Callable[[int], None]) -> None:
        self._tuner, self._totals, self._resize = tuner, totals, resize
        self._lock = threading.Lock()
        self.items = self._jobs = self._slices = self._rows = 0
        self._waited = self._slices_busy = self._slices_active = 0.0
        self._waiting_since: float | None = None
        # Left out are the first job, and the work that began before a change of threads.
        self._jobs_to_skip, self._slices_to_skip, self._ahead = 1, 1, 0
        self._start = self._counters()

    def begin_wait(self) -> None:
        self._waiting_since = time.perf_counter()

    def collected(self, ahead: int) -> None:
        """Records that the wait for a job has ended, with `ahead` others still in flight."""
        with self._lock:
            tuner, now = self._tuner, time.perf_counter()
            waited, self._waiting_since = now - (self._waiting_since or now), None
            self.items, self._jobs, self._ahead = self.items + 1, self._jobs + 1, ahead
            self._waited += waited
            if ahead and waited > _WAIT_SECONDS:
                tuner.had_to_wait()
                self._resize(max(tuner.threads, 1))
            if self._jobs_to_skip and (self._slices_to_skip or not self._slices):
                self._jobs_to_skip -= 1
                self._restart()
            elif now - self._start[0] >= _PERIOD_SECONDS and self._jobs >= 3 * tuner.threads + 3:
                self._review(is_slow=False)

    def computed(self, rows: int, busy: float, active: float) -> None:
        """Records some rows and, if they were only a slice of a job, their time."""
        with self._lock:
            self._rows += rows
            if not busy:
                return
            self._slices_busy += busy
            self._slices_active += active
            self._slices += 1
            is_due = time.perf_counter() - self._start[0] >= _SLOW_PERIOD_SECONDS
            if self._slices_to_skip:
                self._slices_to_skip -= 1
                self._restart()
            elif is_due and self._slices >= 2 * self._tuner.threads + 1:
                self._review(is_slow=True)

    def _review(self, is_slow: bool) -> None:
        tuner, threads = self._tuner, self._tuner.threads
        seconds, *changes = (b - a for a, b in zip(self._start, self._counters(), strict=True))
        rate, waiting, cpu, rows, *times = (change / seconds for change in changes)
        busy, active = times[2:] if is_slow else times[:2]
        if busy > 2 * threads + 3:  # threads that have been dismissed are still finishing jobs
            return self._restart()
        period = Period(rate * (not is_slow), waiting, busy, active, max(cpu - active, 0), rows)
        tuner.review(period, time.perf_counter())
        self._restart()
        self._resize(max(tuner.threads, 1))
        self._totals.threads = max(tuner.threads, 1)
        self._slices_to_skip = tuner.threads * (tuner.threads != threads)
        self._jobs_to_skip = (self._ahead + tuner.threads) * (tuner.threads != threads)

    def _restart(self) -> None:
        self._start, self._jobs, self._slices = self._counters(), 0, 0

    def _counters(self) -> tuple[float, ...]:
        now, totals = time.perf_counter(), self._totals
        waited = self._waited + now - (self._waiting_since or now)
        times = totals.busy, totals.active, self._slices_busy, self._slices_active
        return now, self.items, waited, time.process_time(), self._rows, *times
