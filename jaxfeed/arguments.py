"""Checks of the arguments that public functions share, so that each mistake reads the same."""

import numbers
import operator
import threading
from collections.abc import Sequence
from typing import Any, cast

from jaxfeed.errors import SpecError


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    """Returns `value` as a Python int."""
    try:
        number = operator.index(cast(Any, None) if isinstance(value, bool) else value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}.") from None
    if minimum is not None and number < minimum:
        raise SpecError(f"{name} must be at least {minimum}, but is {number}.")
    return number


def timeout(value: Any) -> float | None:
    """Returns a number of seconds that locks accept, or `None` for no limit."""
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise SpecError(f"timeout is {value!r}. Give seconds, at least 0, or None for no limit.")
    return None if float(value) >= threading.TIMEOUT_MAX / 2 else float(value)


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(f'"{option}"' for option in options)
        raise SpecError(f"{name} is {value!r}. Use one of {listed}.")
    return value


def skips_errors(on_error: Any) -> bool:
    return choice("on_error", on_error, ("raise", "skip")) == "skip"


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} needs a function, but was given {value!r}.")


def version(value: Any) -> str | None:
    """Returns a `version=` tag as text, which reads the same in every process."""
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, int):
        raise TypeError(f"version must be a string or an integer, but is {value!r}.")
    return str(value)


def ordered(name: str, values: Any) -> None:
    """Refuses a set where the order matters, because a set's order differs between processes."""
    if isinstance(values, set | frozenset) and len(values) > 1:
        raise TypeError(f"{name} is a set, which has no fixed order. Pass a list.")
