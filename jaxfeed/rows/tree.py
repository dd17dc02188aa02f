"""Flattens and rebuilds trees of dicts, tuples and dataclasses, without importing JAX."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxfeed.lazy import lazy

_COMMON_LEAVES = frozenset({np.ndarray, int, float, str, bytes, list})


class StructureMismatchError(Exception):
    """A tree does not have the structure that it was expected to have."""


def _is_branch(value: Any) -> bool:
    kind: Any = type(value)
    return kind not in _COMMON_LEAVES and (isinstance(value, tuple | Mapping) or is_record(kind))


@functools.lru_cache(1024)
def is_record(kind: Any) -> bool:
    """Whether a class is a user's dataclass. It is treated as a namedtuple, which JAX knows."""
    is_ours = kind.__module__.startswith("jaxfeed.")
    return dataclasses.is_dataclass(kind) and not is_ours and not hasattr(kind, "__array__")


@functools.lru_cache(1024)
def _namedtuple_of(record: Any) -> Any:
    names = [field.name for field in dataclasses.fields(record)]
    kind = cast(Any, collections.namedtuple(record.__name__, names, rename=True))
    kind._record = record
    return kind


def _as_tuple(tree: Any) -> Any:
    if (kind := cast(Any, type(tree))) is list:
        return tuple(tree)
    if is_record(kind):
        values = (getattr(tree, field.name) for field in dataclasses.fields(tree))
        return _namedtuple_of(kind)(*values)
    return tree


def sorted_keys(mapping: Mapping[Any, Any]) -> list[Any]:
    try:
        return sorted(mapping)
    except TypeError:  # numbers come before strings
        return sorted(mapping, key=lambda key: (isinstance(key, str), key))


def subscript(key: Any) -> str:
    """Returns the text that selects `key`, such as `["image"]` or `[0]`."""
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else key}]"


@dataclasses.dataclass(frozen=True)
class Structure:
    """The nesting of a tree. Leaves are numbered as JAX numbers them, with dict keys sorted."""

    kind: type | None = dataclasses.field(default=None, compare=False)  # None marks a leaf
    family: str = "leaf"
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()
    is_object: bool = dataclasses.field(default=False, compare=False)  # a leaf that may be a dict

    @classmethod
    def of(cls, tree: Any) -> Structure:
        if not _is_branch(tree):
            return cls()
        if isinstance(tree, Mapping):
            keys = tuple(sorted_keys(tree))
            return cls(dict, "dict", keys, tuple(cls._of_child(tree[key]) for key in keys))
        children = tuple(map(cls._of_child, tree := _as_tuple(tree)))
        if hasattr(tree, "_fields"):
            return cls(type(tree), "namedtuple", tuple(tree._fields), children)
        return cls(tuple, "tuple", tuple(range(len(tree))), children)

    @classmethod
    def _of_child(cls, tree: Any) -> Structure:
        """As in JAX, a `None` within a tree is a branch with no leaves."""
        return cls(type(None), "none") if tree is None else cls.of(tree)

    def with_objects(self, flags: Iterator[bool]) -> Structure:
        """Returns the same nesting, with each leaf's `is_object` taken from `flags`."""
        if self.kind is None:
            return Structure(is_object=next(flags))
        return dataclasses.replace(
            self, children=tuple(c.with_objects(flags) for c in self.children)
        )

    @lazy
    def is_flat(self) -> bool:
        """Whether it is a branch whose children are all leaves."""
        return bool(self.children) and all(child.kind is None for child in self.children)

    def flatten(self, tree: Any) -> list[Any]:
        leaves: list[Any] = []
        self._collect(tree, leaves)
        return leaves

    def _collect(self, tree: Any, leaves: list[Any]) -> None:
        if self.kind is None:
            if not self.is_object and _is_branch(tree):
                raise StructureMismatchError
            leaves.append(tree)
        elif self.kind is dict:
            is_mapping = type(tree) is dict or isinstance(tree, Mapping)
            if not is_mapping or len(tree) != len(self.keys):
                raise StructureMismatchError
            for key, child in zip(self.keys, self.children, strict=True):
                if key not in tree:
                    raise StructureMismatchError
                child._collect(tree[key], leaves)
        elif self.family == "none":
            if tree is not None:
                raise StructureMismatchError
        else:
            tree = tree if type(tree) is tuple else _as_tuple(tree)
            if not isinstance(tree, tuple) or len(tree) != len(self.keys):
                raise StructureMismatchError
            if getattr(tree, "_fields", self.keys) != self.keys:
                raise StructureMismatchError
            for value, child in zip(tree, self.children, strict=True):
                child._collect(value, leaves)

    def build(self, leaves: Sequence[Any]) -> Any:
        """Returns the tree that holds `leaves`."""
        if self.kind is None:
            return leaves[0]
        if self.is_flat and self.kind in (dict, tuple):
            return (
                tuple(leaves) if self.kind is tuple else dict(zip(self.keys, leaves, strict=False))
            )
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        values = [next(leaves) if c.kind is None else c._build(leaves) for c in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        assert self.kind is not None
        return tuple(values) if self.kind is tuple else self.kind(*values)

    def paths(self) -> list[str]:
        """Returns the text that selects each leaf, such as `["boxes"][0]`."""
        if self.kind is None:
            return [""]
        return [
            (f".{key}" if self.family == "namedtuple" else subscript(key)) + path
            for key, child in zip(self.keys, self.children, strict=True)
            for path in child.paths()
        ]

    def keys_of(self, name: Any) -> tuple[Any, ...] | None:
        """Returns the keys that lead to what `name` names, if there is any such thing.

        A name is a key, a position, or those of a nested field: `"a/b"`, `("a", "b")` or
        `'["a"]["b"]'`.
        """
        for key, child in zip(self.keys, self.children, strict=True):
            if key == name:
                return (key,)
            rests = [name[1:]] if isinstance(name, tuple) and name[:1] == (key,) else list[Any]()
            for start in (f"{key}/", subscript(key), f".{key}") if isinstance(name, str) else ():
                rests += [name.removeprefix(start)] * name.startswith(start)
            for rest in rests:
                if (inner := child.keys_of(rest) if rest else ()) is not None:
                    return key, *inner
        return next(((key,) for key in self.keys if str(key) == name), None)

    def leaves_under(self, keys: Sequence[Any]) -> range:
        """Returns the numbers of the leaves in the branch that `keys` lead to."""
        if not keys:
            return range(len(self.paths()))
        place = self.keys.index(keys[0])
        first = sum(len(child.paths()) for child in self.children[:place])
        inner = self.children[place].leaves_under(keys[1:])
        return range(first + inner.start, first + inner.stop)

    def __str__(self) -> str:
        return repr(self.build([...] * len(self.paths()))).replace("Ellipsis", "*")


def flatten(tree: Any) -> tuple[Structure, list[Any]]:
    structure = Structure.of(tree)
    return structure, structure.flatten(tree)
