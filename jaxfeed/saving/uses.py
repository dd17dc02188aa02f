"""Hashes all that a user's function uses, so that a cache or a save is never stale."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import itertools
import os
import pathlib
import pickle
import re
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any, cast

from jaxfeed.plan.code import identity

_DEEPEST_SEARCH, _MOST_SEARCHED = 3, 32  # for code within objects, if values are not hashed
_IN_DESCRIPTORS = ("__func__", "fget", "func")  # where methods and properties keep their code
_MAY_BE_PATH = re.compile(r"(?=.*[./]\S|\w+$)[^\n\0]{1,1024}")
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    os.path.dirname(__file__).removesuffix("saving"),
)


def _used_by(function: Any) -> dict[Any, Any]:
    """Returns, by name, the values that a function, a partial or a method refers to."""
    if isinstance(function, functools.partial):
        return {"func": function.func, **dict(enumerate(function.args)), **function.keywords}
    if isinstance(function, types.MethodType):
        return {"self": function.__self__, "method": function.__func__}
    if not isinstance(function, types.FunctionType):
        return {"self": getattr(function, "__self__", function)}  # as of a compiled method
    code, known = function.__code__, function.__globals__
    used = {name: known[name] for name in _names(code, "LOAD_GLOBAL") if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not bound yet
            used[name] = cell.cell_contents
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    used |= {f"default {number}": value for number, value in enumerate(defaults)}
    for name in _names(code, "IMPORT_NAME"):
        with contextlib.suppress(ImportError, ValueError):
            origin = getattr(importlib.util.find_spec(name.partition(".")[0]), "origin", None)
            if origin and os.path.isfile(origin) and not origin.startswith(_LIBRARIES):
                path = pathlib.Path(origin)
                files = sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
                used[f"import {name}"] = b"".join(file.read_bytes() for file in files)
    attributes, modules = set(_names(code, "LOAD_ATTR", "LOAD_METHOD")), list(used.items())
    if {"environ", "getenv"} & {*attributes, *used}:
        used["environ"] = {name: os.environ.get(name) for name in _strings(code)}
    for name, module in modules:
        if isinstance(module, types.ModuleType) and (_is_users(module) or "FLAGS" in attributes):
            own = {
                f"{name}.{key}": vars(module)[key]
                for key in sorted(attributes & vars(module).keys())
                if _is_users(module) or key in ("flags", "FLAGS")
            }
            modules += [pair for pair in own.items() if all(pair[1] is not v for _, v in modules)]
            used |= own
    return {name: _of_flags(value, attributes) for name, value in used.items()}


def _of_flags(value: Any, attributes: set[str]) -> Any:
    """absl's flags cannot be pickled, so this returns the values of those that are read."""
    if type(value).__name__ == "FlagValues":
        return {name: value[name].value for name in sorted(attributes) if name in value}
    return value.value if type(value).__name__ == "FlagHolder" else value


def _strings(code: types.CodeType) -> list[str]:
    nested = (_strings(each) for each in code.co_consts if isinstance(each, types.CodeType))
    own = (each for each in code.co_consts if isinstance(each, str) and each.isprintable())
    return [*own, *itertools.chain.from_iterable(nested)]


def _names(code: types.CodeType, *operations: str) -> list[str]:
    """Returns the names that some code gives to these operations, nested code included."""
    nested = (_names(c, *operations) for c in code.co_consts if isinstance(c, types.CodeType))
    own = (op.argval for op in dis.get_instructions(code) if op.opname in operations)
    return [*own, *itertools.chain.from_iterable(nested)]


class Uses:
    """Hashes all that a function uses: values, objects, and the user's other code, however deep.

    A library's code is taken to keep its results.

    Attributes:
        hashes: By name, a hash of each thing, or `None` if it has no pickle.
        code: The identity of each of the user's functions among them.
        paths: The strings and paths among them, which may name files.
        constants: The strings that are written in the code.
    """

    def __init__(self, with_values: bool = True) -> None:
        self.hashes: dict[str, str | None] = {}
        self.code: list[Any] = []
        self.paths: list[str] = []
        self.constants: list[str] = []
        self._with_values, self._seen = with_values, dict[int, Any]()

    def add_function(self, function: Any, prefix: str = "") -> None:
        if id(function) not in self._seen:
            self._seen[id(function)] = function
            self.constants += (
                _strings(function.__code__) if isinstance(function, types.FunctionType) else []
            )
            for name, value in _used_by(function).items():
                self.add(f"{prefix}{name}", value)

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        if isinstance(value, functools.partial | types.MethodType | types.FunctionType):
            self.hashes[name] = self._hash(name, identity(value))
            if _is_users(value):
                self.code.append(identity(value.__code__))  # type: ignore[union-attr]
            if _is_users(value) or not isinstance(value, types.FunctionType):
                self.add_function(value, f"{name}.")
            else:
                self._add_wrapped(name, value)
        elif isinstance(value, type):
            self._add_class(name, value)
        elif not isinstance(value, types.ModuleType):
            if self._with_values:
                self.hashes[name] = self._hash(name, value)
            elif depth < _DEEPEST_SEARCH:  # pickling a large object would delay every start
                for each in _few_inside(value):
                    self.add(name, each, depth + 1)
            self._add_wrapped(name, value)
            self._add_class(name, type(value))

    def _add_wrapped(self, name: str, value: Any) -> None:
        """Adds the user's functions behind a library's decorator."""
        if isinstance(value, types.FunctionType) or type(value).__module__ == "functools":
            overloads = getattr(value, "registry", {}).values()
            for number, inner in enumerate(filter(_is_users, [inspect.unwrap(value), *overloads])):
                self.add(f"{name}.wrapped {number}", inner)

    def _add_class(self, name: str, kind: type) -> None:
        for base in filter(_is_users, kind.__mro__):
            if self._seen.setdefault(id(base), mark := [base]) is mark:
                for key, member in vars(base).items():
                    for inner in _IN_DESCRIPTORS:
                        member = (
                            getattr(member, inner, member) if hasattr(member, "__get__") else member
                        )
                    is_pythons = re.fullmatch(r"_.*_|_abc_\w+", key) or hasattr(member, "__get__")
                    if not is_pythons or _is_users(getattr(member, "__wrapped__", member)):
                        self.add(f"{name}.{base.__name__}.{key}", member)

    def _hash(self, name: str, value: Any) -> str | None:
        # Without a memo, equal objects pickle alike whichever of their parts are shared.
        for is_without_memo in (True, False):
            digest = hashlib.blake2b(digest_size=8)
            pickler = _Describer(cast(Any, types.SimpleNamespace(write=digest.update)), protocol=5)
            pickler.fast, pickler.found, pickler.paths = is_without_memo, {}, []
            try:
                pickler.dump(value)
            except Exception:
                continue
            self.paths += pickler.paths
            for number, code in enumerate(pickler.found.values()):
                if id(code) not in self._seen and code is not value:
                    self.add(f"{name}.code {number}", code)
            return digest.hexdigest()
        return None


class _Describer(pickle.Pickler):
    """Pickles sets in a fixed order, and the user's functions and classes (`found`) by code."""

    found: dict[int, Any]
    paths: list[str]

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, str | pathlib.PurePath):
            if _MAY_BE_PATH.fullmatch(text := str(value)) or not isinstance(value, str):
                self.paths.append(text)
            return None
        if value is sys.stdout or value is sys.stderr:
            return "output"
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        if isinstance(value, type):
            methods = [
                m for m in vars(value).values() if type(m) is types.FunctionType and _is_users(m)
            ]
            if methods or _is_users(value):
                self.found[id(value)] = value
            if methods or (_is_users(value) and "<locals>" in value.__qualname__):
                return repr([value.__qualname__, *map(identity, methods)])
        elif callable(value) and (_is_users(value) or _is_users(inspect.unwrap(value))):
            self.found[id(value)] = value
            function = inspect.unwrap(value)
            return repr(identity(function))
        return None


def _few_inside(value: Any) -> Iterable[Any]:
    """Returns what a small collection, or an object of the user's, holds."""
    inner = vars(value) if _is_users(type(value)) and hasattr(value, "__dict__") else value
    inner = (
        inner.values() if isinstance(inner, dict) else inner if type(inner) in (list, tuple) else ()
    )
    return inner if len(inner) <= _MOST_SEARCHED else ()


def _is_users(value: Any) -> bool:
    """Whether a function, a class or a module is the user's own, and not a library's."""
    if isinstance(value, types.FunctionType):
        return not value.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    if not isinstance(module, types.ModuleType):
        return False
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    if place is None:  # it is built in, or was made by the program
        return module.__name__ == "__main__" or module.__name__ not in sys.modules
    return not place.startswith(_LIBRARIES)
