"""Learns what items are like by computing the first few."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from jaxfeed.errors import NoRowsError

T = TypeVar("T")
R = TypeVar("R")

MOST_PROBES = 1024
_MOST_FAILURES = 32


def probe(items: Iterator[T], compute: Callable[[T], R], what: str) -> Iterator[R]:
    """Yields `compute` of each item, passing over those that fail: their errors come when due.

    If none succeeds, it raises the first error, or `NoRowsError` if there were no items.
    """
    failures: list[Exception] = []
    has_succeeded = False
    while len(failures) < _MOST_FAILURES:
        try:
            if (item := next(items, None)) is None:
                break
            result = compute(item)
        except Exception as error:
            failures.append(error)
        else:
            has_succeeded = True
            yield result
    if failures and not has_succeeded:
        failures[0].add_note(
            f"jaxfeed: none of the first rows could be read to find the spec of {what}. If later "
            "ones can, pass spec=."
        )
        raise failures[0]
    if not has_succeeded:
        raise NoRowsError(f"{what} has no rows to take a spec from. Pass spec=.")
