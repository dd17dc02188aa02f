"""Chooses how many threads compute, and how far ahead. None of it shows in the data.

The tuner looks at a period of work, and tries another number of threads if the period suggests one.
It keeps that only if items then come faster, and waits twice as long before it repeats a failure.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxfeed.metering.totals import Totals

MOST_THREADS = 32
_FEWEST_SPARE, _MOST_SPARE = 2, 32
_PERIOD_SECONDS = 0.06
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0  # seconds
_WAIT_SECONDS = 1e-4
_STARVED = 0.03  # of the consumer's time
_IDLE_PERIODS = 3
_GAIN = 1.03


class Period(NamedTuple):
    """Items a second, and then averages in threads. `Totals` says what active means."""

    rate: float
    waiting: float  # the consumer, for jobs
    busy: float  # in jobs
    active: float  # in jobs
    computing: float  # the rest of the process


class Tuner:
    """The decisions, as a function of the periods seen.

    Attributes:
        threads: 0 means that jobs run only while the consumer waits for them.
        spare: How many jobs to submit beyond one for each thread.
    """

    def __init__(self, threads: int | None, cores: Callable[[], int]) -> None:
        self._is_fixed, self._cores = threads is not None, cores
        self.threads, self.spare = 1 if threads is None else threads, _FEWEST_SPARE
        self._is_starting, self._idle_periods = True, 0
        self._before: tuple[int, Period] | None = None  # a trial
        self._pauses: dict[tuple[int, int], tuple[float, float]] = {}  # their length and end

    def fix(self, threads: int) -> None:
        self.threads, self._is_fixed, self._before = threads, True, None

    def had_to_wait(self) -> None:
        """At first there is no time for trials: each wait doubles the threads."""
        if self._is_starting and not self._is_fixed:
            self.threads = min(2 * self.threads, self._cores(), MOST_THREADS)

    def review(self, period: Period, now: float) -> None:
        self._is_starting = False
        if self._before is not None:
            self._conclude(*self._before, period, now)
            return
        are_idle = period.waiting > _STARVED and period.busy < 0.8 * self.threads
        self._idle_periods = (self._idle_periods + 1) * are_idle
        if self._idle_periods == _IDLE_PERIODS:  # they wait behind slow jobs, and not just once
            self.spare, self._idle_periods = min(2 * self.spare, _MOST_SPARE), 0
        for threads in () if self._is_fixed else self._suggested(period):
            if now >= self._pauses.get((self.threads, threads), (0, 0))[1]:
                self._before, self.threads = (self.threads, period), threads
                return

    def _suggested(self, period: Period) -> Iterator[int]:
        threads, cores = self.threads, min(self._cores(), MOST_THREADS)
        if period.active > 0.3 and 0.8 < period.active + period.computing < 1.45:
            yield from range(min(threads, 2))  # all take turns at the GIL, which costs hand-offs
        elif threads > 1 and 0.8 < period.active < min(1.3, period.busy / 1.5):
            yield 1
        are_blocked = period.active < 0.5 * min(period.busy, cores)
        if threads > cores and not are_blocked:
            yield cores
        if period.waiting <= _STARVED:
            return
        if threads < (most := MOST_THREADS if are_blocked else cores):
            yield min(max(2 * threads, 2), most)
        if threads == 0 and cores > 1:
            yield 1
        if threads > 2 and 1 < period.active < 0.6 * period.busy:
            yield threads // 2

    def _conclude(self, threads: int, before: Period, period: Period, now: float) -> None:
        self._before, move = None, (threads, self.threads)
        # A second core's worth of work is surer evidence than a rate, which noise can hide.
        spreads = period.active + period.computing > before.active + before.computing + 0.6
        wins_ties = spreads or threads > self._cores() >= self.threads
        if period.rate > before.rate * (1 / _GAIN if wins_ties else _GAIN):
            self._pauses.pop(move, None)
            move = (self.threads, threads)
        else:
            self.threads = threads
        pause = min(2 * self._pauses.get(move, (_FIRST_PAUSE / 2, 0))[0], _LONGEST_PAUSE)
        self._pauses[move] = pause, now + pause


class Periods:
    """BatchLayout the consumer's time into periods, and shows each to a tuner.

    Attributes:
        items: Counts what the consumer has been given.
    """

    def __init__(self, tuner: Tuner, totals: Totals) -> None:
        self._tuner, self._totals = tuner, totals
        self.items = self._jobs = 0
        self._waited = 0.0
        self._unsettled = 1  # jobs to pass over: the first, or those from before a change
        self._start = self._reading(0)

    def collected(self, waited: float, ahead: int) -> None:
        """Notes a job's arrival. `ahead` more have been submitted."""
        self.items += 1
        self._jobs += 1
        self._waited += waited
        now, tuner = time.perf_counter(), self._tuner
        if ahead and waited > _WAIT_SECONDS:
            tuner.had_to_wait()
        if self._unsettled:
            self._unsettled -= 1
            self._start, self._jobs = self._reading(now), 0
        elif now - self._start[0] >= _PERIOD_SECONDS and self._jobs >= 3 * tuner.threads + 3:
            end, threads = self._reading(now), tuner.threads
            seconds, *changes = (b - a for a, b in zip(self._start, end, strict=True))
            period = Period(*(change / seconds for change in changes))
            period = period._replace(computing=max(period.computing - period.active, 0))
            tuner.review(period, now)
            self._start, self._jobs = end, 0
            self._unsettled = (ahead + tuner.threads) * (tuner.threads != threads)

    def _reading(self, now: float) -> tuple[float, ...]:
        totals = self._totals
        return now, self.items, self._waited, totals.busy, totals.active, time.process_time()
