"""Tells functions apart for caches. Saved state never depends on code; a cache may."""

import contextlib
import dis
import functools
import os
import types
from typing import Any

_DEEPEST = 6


def identity(value: Any, depth: int = 0, with_closures: bool = True) -> Any:
    """Returns, as a JSON value, a function's code and the plain values bound to it.

    Globals and mutable objects are left to `saving/uses.py`.
    """
    inner = functools.partial(identity, depth=depth + 1, with_closures=with_closures)
    if depth > _DEEPEST:
        return None
    if isinstance(value, bool | int | float | str | bytes | os.PathLike | None):
        return repr(value)
    if isinstance(value, tuple):
        return list(map(inner, value))
    if isinstance(value, frozenset):
        return sorted(repr(inner(entry)) for entry in value)
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_names, inner(value.co_consts)]
    if isinstance(value, functools.partial):
        return inner((value.func, value.args, *sorted(value.keywords.items())))
    if isinstance(value, types.MethodType):
        return inner(value.__func__)
    if isinstance(value, types.FunctionType):
        keywords = sorted((value.__kwdefaults__ or {}).items())
        closure = _closure(value) if with_closures else []
        return list(map(inner, (value.__code__, value.__defaults__, *keywords, *closure)))
    return getattr(value, "__name__", type(value).__name__) if callable(value) else None


def _closure(function: types.FunctionType) -> list[Any]:
    """Returns the enclosing variables that the function reads and does not assign."""
    assigned = {op.argval for op in dis.get_instructions(function) if op.opname == "STORE_DEREF"}
    values = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name not in assigned:
            with contextlib.suppress(ValueError):  # not bound yet
                values.append(cell.cell_contents)
    return values
