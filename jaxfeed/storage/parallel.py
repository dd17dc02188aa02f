"""Overlaps calls that wait on storage. The threads last only as long as the calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def each(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Returns the results in order, or raises the error of the earliest item that has one."""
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

    # Daemons, so that Ctrl-C does not have to wait for a stalled connection.
    helpers = [
        threading.Thread(target=work, name="jaxfeed-storage", daemon=True)
        for _ in range(min(threads, len(items)))
    ]
    try:
        for helper in helpers:
            helper.start()
        for helper in helpers:
            helper.join()
    except BaseException as error:
        errors[-1] = error
    if errors:
        try:
            raise errors[min(errors)]
        finally:
            errors = dict.fromkeys(errors, Exception())  # a cycle would keep the results alive
    return results
