"""Tells functions apart for caches. Saved state never depends on code; a cache may."""

import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import os
import pickle
import sysconfig
import types
from typing import Any, cast

_DEEPEST = 6
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    os.path.dirname(__file__).removesuffix("plan"),
)


def identity(value: Any, depth: int = 0) -> Any:
    """Returns, as a JSON value, a function's code and the plain values bound to it.

    Globals and mutable objects are left out: they often change as a side effect of running.
    """
    inner = functools.partial(identity, depth=depth + 1)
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
        return list(map(inner, (value.__code__, value.__defaults__, *keywords, *_closure(value))))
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


def bound_objects(function: Any, depth: int = 0) -> dict[str, Any]:
    """Returns, by name, what a function uses that `identity` leaves out, such as a tokenizer."""
    if isinstance(function, functools.partial):
        used: dict[Any, Any] = {
            "func": function.func,
            **dict(enumerate(function.args)),
            **function.keywords,
        }
    elif isinstance(function, types.MethodType):
        used = {"self": function.__self__, "method": function.__func__}
    elif isinstance(function, types.FunctionType):
        if depth and not _is_users(function):
            return {}  # a library's code is taken to keep its results
        used = {
            n: function.__globals__[n]
            for n in _names(function.__code__)
            if n in function.__globals__
        }
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # not bound yet
                used[name] = cell.cell_contents
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        used |= {f"default {number}": value for number, value in enumerate(defaults)}
    else:
        owner = getattr(function, "__self__", function)  # as of a compiled method
        return (
            {} if owner is None or isinstance(owner, types.ModuleType | type) else {"self": owner}
        )
    objects: dict[str, Any] = {}
    for key, value in used.items():
        if isinstance(value, functools.partial | types.MethodType | types.FunctionType):
            inner = bound_objects(value, depth + 1) if depth < _DEEPEST // 2 else {}
            objects |= {str(key): identity(value), **{f"{key}.{n}": v for n, v in inner.items()}}
        elif not isinstance(value, types.ModuleType | type):
            objects[str(key)] = value
    return objects


def _names(code: types.CodeType) -> list[str]:
    """Returns the global names that some code reads, with those of the code nested in it."""
    nested = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    read = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    return [*read, *itertools.chain.from_iterable(nested)]


def content_hash(value: Any) -> str | None:
    """Hashes an object's pickle and its class's code, or returns `None` if it has no pickle."""
    # Without a memo, equal objects pickle alike whichever of their parts are shared.
    for is_without_memo in (True, False):
        digest = hashlib.blake2b(digest_size=8)
        pickler = _Describer(cast(Any, types.SimpleNamespace(write=digest.update)), protocol=5)
        pickler.fast = is_without_memo
        with contextlib.suppress(Exception):
            pickler.dump(value)
            return digest.hexdigest()
    return None


class _Describer(pickle.Pickler):
    """Pickles sets in a fixed order, and a user's functions and classes by their code."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        if callable(value) and _is_users(function := inspect.unwrap(value)):
            return repr(identity(function))
        if isinstance(value, type) and (methods := list(filter(_is_users, vars(value).values()))):
            return repr([value.__qualname__, *map(identity, methods)])
        return None


def _is_users(function: Any) -> bool:
    is_python = isinstance(function, types.FunctionType)
    return is_python and not function.__code__.co_filename.startswith(_LIBRARIES)
