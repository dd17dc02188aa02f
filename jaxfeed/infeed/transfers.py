"""Keeps a few batches on their way to the devices while the step runs."""

from __future__ import annotations

import collections
import contextlib
import threading
from typing import Any, NamedTuple

from jaxfeed.errors import ClosedError
from jaxfeed.execution import lifetime
from jaxfeed.infeed.link import Link
from jaxfeed.infeed.ring import Ring
from jaxfeed.iteration.reader import END, Delivery, Reader
from jaxfeed.metering import advice
from jaxfeed.metering.totals import Sampler, Totals


class _InFlight(NamedTuple):
    started: Any
    delivery: Delivery  # holds the staging memory, which keeps it from being reused


class Transfers:
    """Reads staged batches, `(placement, leaves)`, and yields their leaves on the devices.

    At most `depth` batches are in flight or waiting, besides one that the consumer is waiting for.
    With a depth of 0 there is no thread.
    """

    def __init__(self, staged: Reader, link: Link, ring: Ring, depth: int, totals: Totals) -> None:
        self._staged, self._link, self._ring, self._depth = staged, link, ring, depth
        self._start = Sampler(totals).stage(advice.TRANSFER, link.start)
        self._finish = Sampler(totals).stage(advice.TRANSFER, link.finish)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._starting = threading.Lock()
        self._queue: collections.deque[_InFlight] = collections.deque()
        self._ended = self._stopped = self._is_awaited = False
        self._end: Delivery = END, None, None
        self._error: BaseException | None = None
        self._thread = lifetime.Thread("infeed", self._run_ahead)

    def read(self) -> Delivery:
        if self._depth == 0:
            if not self._queue and not self._ended:
                self._ended = not self._advance()
        elif self._thread.ident is None:
            self._thread.start()
        with self._lock:
            self._changed.wait_for(lambda: self._queue or self._ended or self._stopped)
            self._check_running()
            if not self._queue:
                if self._error is not None:
                    raise self._error
                return self._end
            oldest, self._is_awaited = self._queue[0], True
            self._changed.notify_all()
        # Wait here, not when the memory is next needed: by then the array may have been donated.
        leaves = self._finish(oldest.started)
        with self._lock:
            self._check_running()
            self._queue.popleft()
            self._is_awaited = False
        return leaves, *oldest.delivery[1:]

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._changed.notify_all()
        self._staged.stop()

    def close(self, until: float) -> None:
        self.stop()
        lifetime.join([self._thread], until)
        self._staged.close(until)
        with self._starting:
            for flight in list(self._queue):
                with contextlib.suppress(RuntimeError):  # a failed transfer has also ended
                    self._link.finish(flight.started)
            self._queue.clear()
        self._ring.close()

    def _check_running(self) -> None:
        if self._stopped:
            raise ClosedError("The infeed was closed.")

    def _may_advance(self) -> bool:
        return len(self._queue) - self._is_awaited < self._depth or self._stopped

    def _run_ahead(self) -> None:
        try:
            while True:
                with self._lock:
                    self._changed.wait_for(self._may_advance)
                if self._stopped or not self._advance():
                    return
        except BaseException as error:
            self._error = error
        finally:
            with self._lock:
                self._ended = True
                self._changed.notify_all()

    def _advance(self) -> bool:
        """Starts the next transfer, and returns whether there was one."""
        delivery = self._staged.read()
        if delivery[0] is END:
            self._end = delivery
            return False
        with self._starting:
            self._check_running()
            flight = _InFlight(self._start(*delivery[0]), delivery)
            with self._lock:
                self._queue.append(flight)
                self._changed.notify_all()
        return True
