"""Converts between columns and the trees that users' functions take and return."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfeed.rows import collate, columns, leaves, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import PYTHON_OBJECT, Field, Schema, Spec


def rows_of(schema: Schema, found: list[Column]) -> list[Any]:
    """Returns columns as the rows that iterating a plan gives."""
    return built(schema.structure, list(map(columns.leaves, found)))


def built(structure: tree.Structure, values: list[list[Any]]) -> list[Any]:
    """Returns rows, given all their values for each field."""
    if structure.kind is None:
        return values[0]
    if structure.is_flat and structure.kind is dict and values:
        return _dicts(structure.keys, values)
    rows = zip(*values, strict=True)
    if structure.is_flat and structure.kind is tuple:
        return list(rows)
    return list(map(structure.build, rows))


def _dicts(keys: Sequence[Any], values: list[list[Any]]) -> list[dict[Any, Any]]:
    """Fills in one key at a time, which is faster than calling `dict` for each row."""
    first = keys[0]
    rows = [{first: value} for value in values[0]]
    for key, column in zip(keys[1:], values[1:], strict=True):
        for row, value in zip(rows, column, strict=True):
            row[key] = value
    return rows


def columns_tree(schema: Schema, found: list[Column]) -> Any:
    """Returns columns as the tree that users see."""
    return schema.structure.build(list(map(columns.for_user, found, schema.fields)))


def infer_from_columns(result: Any, given: Schema) -> Schema:
    """Returns the schema of the rows in what a batched function made of rows of `given`."""
    structure, values = tree.flatten(result)
    objects, fields = {tree.subscript(name) for name in given.objects}, []
    for path, value in zip(structure.paths(), values, strict=True):
        is_kept = path in objects and _holds_objects(value)
        if is_kept or (spec := leaves.to_column(value, "result" + path)[1]) is PYTHON_OBJECT:
            fields.append(Field(path, PYTHON_OBJECT))
            continue
        free = None if spec.shape is None else [None] * len(spec.shape)
        fields.append(Field(path, Spec(free, spec.dtype), is_inferred=spec.is_fixed))
    return Schema.of(structure.build(fields))


def _holds_objects(column: Any) -> bool:
    is_listed = isinstance(column, list) or getattr(column, "dtype", None) == np.dtype(object)
    return is_listed and any(isinstance(row, dict | list | None) for row in column)


def checked_columns(schema: Schema, values: list[Any], noun: str) -> list[Column]:
    """Returns the leaves of a user's tree of columns as columns, if they fit the schema."""
    found = []
    for field, value in zip(schema.fields, values, strict=True):
        name, hint = noun + field.path, collate.hint(field)
        column: Column
        if field.spec.dtype is object:
            column = np.fromiter(value, object)
        elif type(value) is np.ndarray and value.dtype is field.spec.dtype and value.ndim:
            column = value
        elif isinstance(value, list):
            rows = [leaves.conform(row, field.spec, name, hint) for row in value]
            column = columns.from_rows(rows) if rows else rows
        else:
            column, spec = leaves.to_column(value, name)
            if spec.dtype != field.spec.dtype and (len(column) or not field.spec.is_text):
                raise leaves.wrong_dtype(name, spec.dtype, field.spec, hint)
            if isinstance(column, np.ndarray) and column.dtype != field.spec.storage:
                column = column.astype(field.spec.storage)
        if (row := columns.first_misfit(column, field.spec)) is not None:
            shape = columns.row_shape(column, row)
            raise leaves.wrong_shape(f"A row of {name}", shape, field.spec, hint)
        found.append(column)
    return found
