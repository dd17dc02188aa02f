"""The threads that download and unpack shards ahead. They mostly wait, so they are not tuned."""

import collections
import threading
from collections.abc import Callable

from jaxfeed.runtime import lifetime

_MOST_THREADS = 32


class Background:
    """Runs calls in the order given, on threads that start as they are needed.

    Any thread may add a call. Calls report their own results, and must not raise.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._threads: list[lifetime.Thread] = []
        self._idle, self._is_stopped = 0, False

    def start(self, call: Callable[[], None]) -> None:
        with self._changed:
            if self._is_stopped:
                return
            self._calls.append(call)
            self._changed.notify()
            if len(self._calls) > self._idle and len(self._threads) < _MOST_THREADS:
                self._threads.append(lifetime.Thread("reader", self._work))
                self._threads[-1].start()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._calls.clear()
            self._changed.notify_all()

    def join(self, until: float) -> None:
        lifetime.join(self._threads, until)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._calls or self._is_stopped)
                self._idle -= 1
                if self._is_stopped:
                    return
                call = self._calls.popleft()
            call()
            del call
