"""The one way to run a call on another thread: a `Job`, which `Workers` start."""

import collections
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

from jaxfeed.errors import ClosedError
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.context import Context

T = TypeVar("T")
R = TypeVar("R")
_WAKE_SECONDS = 1.0  # a wait with no limit can miss a Ctrl-C that arrives just before it


class Job(Generic[R]):
    """A call that runs once, on whichever thread comes to it first.

    A thread that needs the result may run the job itself. So jobs can wait for other jobs without
    a deadlock, however few threads there are.
    """

    def __init__(self, call: Callable[[], R]) -> None:
        self._unstarted, self._done = [call], threading.Event()
        self._outcome: tuple[Any, BaseException | None] = None, None
        self.is_done = self._done.is_set

    def run(self) -> None:
        """Makes the call, unless another thread has it or it was cancelled."""
        if call := self.cancel():
            try:
                self._outcome = call(), None
            except BaseException as error:
                self._outcome = None, without_frames_if_closed(error)
            self._done.set()
            del self  # a traceback refers to this frame, and the cycle would keep files mapped

    def cancel(self) -> Callable[[], R] | None:
        """Keeps the call from starting, and returns it unless it has started already."""
        try:
            return self._unstarted.pop()
        except IndexError:
            return None

    def wait(self, context: Context) -> None:
        """Returns once the call has ended, or raises once `context` has been closed."""
        if not self.is_done():
            context.on_close.add(wake := self._done.set)
            try:
                context.check_open()
                while not self._done.wait(_WAKE_SECONDS):
                    pass
            finally:
                context.on_close.discard(wake)
        context.check_open()

    def result(self, context: Context) -> R:
        """Waits, and returns what the call returned or raises what it raised. Ask only once."""
        self.wait(context)
        result, error = self._outcome
        if result is not None or error is not None:  # a second answer must not pass for the end
            self._outcome = None, ClosedError(f"Reading was cut off by {error or 'Ctrl-C'!r}.")
        try:
            if error is not None:
                raise error
        finally:
            del error  # its traceback refers to this frame
        return cast(R, result)


def without_frames_if_closed(error: BaseException) -> BaseException:
    """Nobody collects the jobs that `close` ends, and their frames would keep files mapped."""
    return ClosedError(*error.args) if isinstance(error, ClosedError) else error


def in_background(call: Callable[[], R], context: Context, is_early: bool = True) -> Job[R]:
    """Starts a blocking call on the run's background threads, if it has any and `is_early`.

    Otherwise the call waits for `Job.run`.
    """
    job = Job(call)
    if is_early and context.in_background is not None:
        context.in_background(job)
    return job


class Workers:
    """Up to `size` daemon threads, which start as they are needed. Any thread may add a job.

    `ThreadPoolExecutor` cannot be resized, and Ctrl-C would wait for a job of its that is stuck.

    Attributes:
        unfinished: How many jobs are running or waiting for a thread.
    """

    def __init__(self, role: str, size: int) -> None:
        self._role, self._size, self._lock = role, size, threading.Lock()
        self.waiting: collections.deque[Job[Any]] = collections.deque()
        self._spare: collections.deque[Job[Any]] = collections.deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # an entry for each job
        self._threads: list[lifetime.Thread] = []
        self._live = self.unfinished = 0
        self._is_stopped = False

    def start(self, job: Job[Any], is_spare: bool = False) -> None:
        """Jobs start in order. One that `is_spare` starts only while no other job waits."""
        with self._lock:
            if not self._is_stopped:
                (self._spare if is_spare else self.waiting).append(job)
                self.unfinished += not is_spare
                self._wake.put(None)
                self._add_threads()

    def hurry(self, job: Job[Any]) -> None:
        """Makes a job the next to start, if it is still waiting."""
        with self._lock:
            if job in self.waiting:
                self.waiting.remove(job)
                self.waiting.appendleft(job)

    def resize(self, size: int) -> None:
        with self._lock:
            self._size = size
            if not self._is_stopped:
                self._add_threads()

    def _add_threads(self) -> None:
        while self._live < min(self._size, self.unfinished + len(self._spare)):
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            self._threads.append(lifetime.Thread(self._role, self._work))
            self._live += 1
            self._threads[-1].start()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            while self.waiting or self._spare:
                (self.waiting or self._spare).pop().cancel()
            self._wake.put(None)

    def join(self, until: float) -> None:
        lifetime.join(self._threads, until)

    def _work(self) -> None:
        while True:
            self._wake.get()
            with self._lock:
                if self._is_stopped or self._live > self._size:
                    self._live -= 1
                    return self._wake.put(None)  # for the next thread
                self.unfinished += not self.waiting
                job = (self.waiting or self._spare).popleft()
            job.run()
            del job
            with self._lock:
                self.unfinished -= 1


def thread_map(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Maps `function` over `items` in order. If some fail, raises the earliest item's error."""
    if threads < 2 or len(items) < 2:
        return list(map(function, items))
    workers, context = Workers("storage", threads), Context()
    jobs = [Job(functools.partial(function, item)) for item in items]
    try:
        for job in jobs:
            workers.start(job)
        return [job.result(context) for job in jobs]
    finally:
        workers.stop()
        workers.join(lifetime.deadline())
