"""Gives a function its rows as the code before it gave them, though rows travel as columns."""

import copy
import dataclasses
import importlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfeed.rows import columns, ragged, tree, user_columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.marked_arrays import GUARDED_KINDS, GuardedArray, ImageArray, guarded
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Field, Schema
from jaxfeed.rows.tree import Structure

_COPIED_BYTES = 1 << 20
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


class StoredStruct(dict[str, Any]):
    """A dict from Arrow, which cannot tell a key that was missing from one that was null."""


def rows_of(schema: Schema, found: list[Column]) -> list[Any]:
    """Returns columns as the rows that a user's function is called with."""
    values, fields = list(map(_values, schema.fields, _unshared(schema, found))), schema.fields
    are_users = any(field.given_as not in (None, "stored list") for field in fields)
    if not (are_users and (_has_record(schema.structure) or any(f.lists_at for f in fields))):
        return user_columns.built(schema.structure, values)
    lists_at = [field.lists_at for field in fields]
    return [_built(schema.structure, row, lists_at) for row in zip(*values, strict=True)]


def copied_rows(schema: Schema, found: list[Column]) -> Iterator[Any]:
    """Like `rows_of`, but no row shares memory with the columns. It copies a few at a time."""
    is_shared = [field.spec.shape != () for field in schema.fields]
    count, shared = len(found[0]), list(itertools.compress(found, is_shared))
    step = max(count * _COPIED_BYTES // max(columns.nbytes(shared), 1), 1)

    def rows_from(start: int) -> list[Any]:
        views = (columns.cut(column, start, start + step) for column in found)
        pairs = zip(views, is_shared, strict=True)
        return rows_of(schema, [copy.deepcopy(own) if must else own for own, must in pairs])

    return itertools.chain.from_iterable(map(rows_from, range(0, count, step)))


def _unshared(schema: Schema, found: list[Any]) -> list[Column]:
    """A copy of a column of objects still holds the same lists and dicts, so this copies those."""
    return [
        np.fromiter(map(_copied, column), object, len(column))
        if field.spec.dtype is object and field.spec.shape == ()
        else column
        for column, field in zip(found, schema.fields, strict=True)
    ]


def _copied(value: Any) -> Any:
    """`copy.deepcopy`, but several times faster for JSON's types."""
    if type(value) in _SCALARS:
        return value
    if type(value) in (dict, StoredStruct):
        return type(value)(zip(value, map(_copied, value.values()), strict=True))
    return list(map(_copied, value)) if type(value) is list else copy.deepcopy(value)


def _values(field: Field, column: Column) -> list[Any]:
    kind, shape = field.given_as, field.spec.shape
    if kind in ("number", "list") and isinstance(column, np.ndarray):
        return list(column.tolist())
    values = columns.leaves(column)
    if kind in ("number", "list"):
        return [value.tolist() for value in values]
    if kind == "list of arrays":
        return list(map(list, values))
    if kind == "list of images":
        return [list(map(importlib.import_module("PIL.Image").fromarray, v)) for v in values]
    if kind == "tensor":
        return list(map(importlib.import_module("torch").as_tensor, values))
    if isinstance(column, list):
        values = [
            copy.deepcopy(v.original) if type(v) is ImageArray and v.original else v for v in values
        ]
    if kind == "stored list" and shape and field.spec.storage.kind in GUARDED_KINDS:
        return [value.view(GuardedArray) for value in values]  # so are the lists within it
    return list(map(guarded, values)) if shape in (None, (None,)) else values


def columns_tree(schema: Schema, found: list[Column]) -> Any:
    """Returns columns as the tree that a batched function is called with."""

    def column_of(column: Any, field: Field) -> Any:
        column, shape = columns.for_user(column, field), field.spec.shape
        is_list = shape == (None,) or (shape and field.given_as == "stored list")
        if not is_list or column.dtype.kind not in GUARDED_KINDS:
            return column
        if isinstance(column, Ragged):
            return ragged.unchecked(column.values.view(GuardedArray), column.offsets)
        return column.view(GuardedArray)

    return schema.structure.build(
        [
            column
            if field.spec.shape == () and type(column) is np.ndarray
            else column_of(column, field)
            for column, field in zip(_unshared(schema, found), schema.fields, strict=True)
        ]
    )


def _has_record(structure: Structure) -> bool:
    return hasattr(structure.kind, "_record") or any(map(_has_record, structure.children))


def _built(structure: Structure, values: Sequence[Any], lists_at: list[tuple[int, ...]]) -> Any:
    """Builds a row, with its dataclasses, and with lists of dicts in place of dicts of lists."""
    if (kind := structure.kind) is None:
        return values[0]
    if values and all(lists_at) and lists_at[0][0] == _height(structure):
        inner = [each[1:] for each in lists_at]
        return [_built(structure, entry, inner) for entry in zip(*values, strict=True)]
    children, start = [], 0
    for child in structure.children:
        own = slice(start, start := start + len(child.paths()))
        children.append(_built(child, values[own], lists_at[own]))
    if record := getattr(kind, "_record", None):
        row = object.__new__(record)  # its `__post_init__` has run already
        for field, child in zip(dataclasses.fields(record), children, strict=True):
            object.__setattr__(row, field.name, child)
        return row
    if kind is dict:
        return dict(zip(structure.keys, children, strict=True))
    return tuple(children) if kind is tuple else kind(*children)


def _height(structure: Structure) -> int:
    """Returns the number of keys on the way to the first leaf."""
    return 1 + _height(structure.children[0]) if structure.children else 0


def copied(row: Any) -> Any:
    """Returns a deep copy of a user's row for the next function, sooner than `copy.deepcopy`."""
    if (kind := type(row)) in (bytes, str, int, float):
        return row
    if kind is dict:
        return {key: copied(row[key]) for key in tree.sorted_keys(row)}
    if kind is tuple:
        return tuple(map(copied, row))
    if kind is list and set(map(type, row)) <= {int, float, str}:
        return row.copy()
    is_plain = kind in (np.ndarray, GuardedArray) and not row.dtype.hasobject
    return guarded(row.copy("K") if is_plain else copy.deepcopy(row))


def stored_structs(value: Any) -> Any:
    """Marks each dict within a value as one that has come from Arrow."""
    if isinstance(value, dict):
        return StoredStruct({key: stored_structs(each) for key, each in value.items()})
    return list(map(stored_structs, value)) if isinstance(value, list) else value
