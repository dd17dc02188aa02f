"""Runs blocking storage calls in parallel, on threads of their own or in a run's background."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

from jaxfeed.runtime.context import Context

T = TypeVar("T")
R = TypeVar("R")
_WAKE_SECONDS = 1.0  # a wait with no limit can miss a Ctrl-C that arrives just before it


def thread_map(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Maps `function` over `items` in order. If some fail, raises the earliest item's error."""
    if threads < 2 or len(items) < 2:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    numbers = iter(range(len(items)))

    def work() -> None:
        while not errors and (number := next(numbers, None)) is not None:
            try:
                results[number] = function(items[number])
            except BaseException as error:
                errors[number] = error

    # `ThreadPoolExecutor` has no daemon threads, so Ctrl-C would wait for a stalled connection.
    pool = [
        threading.Thread(target=work, name="jaxfeed-storage", daemon=True)
        for _ in range(min(threads, len(items)))
    ]
    try:
        for thread in pool:
            thread.start()
        for thread in pool:
            thread.join()
    except BaseException as error:
        errors[-1] = error
    if errors:
        try:
            raise errors[min(errors)]
        finally:
            errors = dict.fromkeys(errors, Exception())  # break the cycle that holds the results
    return results


class Task(Generic[R]):
    """A call that starts on a background thread of the run, if `is_early` and there are any."""

    def __init__(self, call: Callable[[], R], context: Context, is_early: bool = True) -> None:
        self._unstarted, self._context = [call], context
        self._done = threading.Event()
        self._outcome: Any = None
        self._is_queued = is_early and context.in_background is not None
        if is_early and context.in_background is not None:
            context.in_background(self._run)

    def result(self, may_run_here: bool = True) -> R:
        """Returns what the call returned, or raises what it raised. Ask only once.

        A background thread must pass `may_run_here`, or all of them might wait for queued calls.
        """
        if may_run_here or not self._is_queued:
            self._run()
        self._context.on_close.add(wake := self._done.set)
        try:
            self._context.check_open()
            while not self._done.wait(_WAKE_SECONDS):
                pass
        finally:
            self._context.on_close.discard(wake)
        self._context.check_open()
        (result, error), self._outcome = self._outcome, None
        try:
            if error is not None:
                raise error
        finally:
            del error  # its traceback refers to this frame
        return cast(R, result)

    def cancel(self) -> None:
        self._unstarted.clear()

    def _run(self) -> None:
        try:
            call = self._unstarted.pop()
        except IndexError:  # another thread has it
            return
        try:
            self._outcome = call(), None
        except BaseException as error:
            self._outcome = None, error
        self._done.set()
