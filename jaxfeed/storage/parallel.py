"""Runs blocking storage calls in parallel, on threads that end when the calls do."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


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
