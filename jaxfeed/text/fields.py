"""Finds the fields that a text function reads, and puts its results in their place."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jaxfeed.errors import SpecError
from jaxfeed.rows import named
from jaxfeed.rows.spec import Schema, Spec


def under(schema: Schema, name: str, by: str) -> list[int]:
    """Returns the numbers of the leaves of a field, or of a row that is one leaf."""
    if schema.structure.kind is None:
        return [0]
    if schema.structure.kind is not dict or schema.structure.keys_of(name) is None:
        raise SpecError(
            f"{by} reads the field {name!r}, but the rows are {schema.structure}. Name the right "
            "one with field=."
        )
    return list(schema.under(name, by))


def replaced(schema: Schema, read: list[str], added: Mapping[str, Spec], by: str) -> Schema:
    """Returns the schema that `RowsFunction.fields` describes."""
    if schema.structure.kind is None:
        return Schema.of(dict(added))
    tagged = [dataclasses.replace(field, tag=number) for number, field in enumerate(schema.fields)]
    kept = functools.reduce(named.without, read, schema.structure.build(tagged))
    return Schema.of(merged(kept, added, by))


def merged(kept: Mapping[str, Any], added: Mapping[str, Any], by: str) -> dict[str, Any]:
    if taken := [name for name in added if name in kept]:
        raise SpecError(f"{by} adds {taken}, which the rows already have. Drop or rename it first.")
    return {**kept, **added}
