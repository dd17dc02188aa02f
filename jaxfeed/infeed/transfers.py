"""Prefetches batches to the devices while the training step runs."""

import collections
import contextlib
import threading
from typing import Any, NamedTuple

from jaxfeed.errors import ClosedError
from jaxfeed.infeed.link import Link
from jaxfeed.infeed.ring import Ring
from jaxfeed.iteration.reader import END, Delivery, Reader
from jaxfeed.runtime import advice, lifetime
from jaxfeed.runtime.totals import Sampler, Totals


class _InFlight(NamedTuple):
    """A transfer that has started. Its `delivery` keeps the staging memory from being reused."""

    started: Any
    delivery: Delivery


class Transfers:
    """Reads staged batches, as `(placement, leaves)`, and yields their leaves on the devices.

    A thread keeps up to `depth` batches in flight or ready, not counting one that the consumer is
    waiting for. With a depth of 0 there is no thread, and `read` starts each transfer.
    """

    def __init__(self, staged: Reader, link: Link, ring: Ring, depth: int, totals: Totals) -> None:
        self._staged, self._link, self._ring, self._depth = staged, link, ring, depth
        self._start = Sampler(totals).stage(advice.TRANSFER, link.start)
        self._finish = Sampler(totals).stage(advice.TRANSFER, link.finish)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._start_lock = threading.Lock()
        self._queue: collections.deque[_InFlight] = collections.deque()
        self._ended = self._stopped = self._is_awaited = False
        self._end: Delivery = END, None, None
        self._error: BaseException | None = None
        self._thread = lifetime.Thread("infeed", self._prefetch)

    def read(self) -> Delivery:
        if self._depth == 0:
            if not self._queue and not self._ended:
                self._ended = not self._start_next()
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
        with self._start_lock:
            for transfer in list(self._queue):
                with contextlib.suppress(RuntimeError):  # a failed transfer reads no more memory
                    self._link.finish(transfer.started)
            self._queue.clear()
        self._ring.close()

    def _check_running(self) -> None:
        if self._stopped:
            raise ClosedError("The infeed was closed.")

    def _has_room_or_stopped(self) -> bool:
        return len(self._queue) - self._is_awaited < self._depth or self._stopped

    def _prefetch(self) -> None:
        try:
            while True:
                with self._lock:
                    self._changed.wait_for(self._has_room_or_stopped)
                if self._stopped or not self._start_next():
                    return
        except BaseException as error:
            self._error = error
        finally:
            with self._lock:
                self._ended = True
                self._changed.notify_all()

    def _start_next(self) -> bool:
        """Starts the next transfer, and returns whether there was one."""
        delivery = self._staged.read()
        if delivery[0] is END:
            self._end = delivery
            return False
        with self._start_lock:
            self._check_running()
            transfer = _InFlight(self._start(*delivery[0]), delivery)
            with self._lock:
                self._queue.append(transfer)
                self._changed.notify_all()
        return True
