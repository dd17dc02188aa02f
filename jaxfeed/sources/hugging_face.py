"""A Hugging Face dataset that only shows its Arrow table, read as Arrow and not as Python rows."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any, Self

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import nested
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Field, GivenAs, Schema
from jaxfeed.sources.indexable import UserSource


def is_plain(source: Any) -> bool:
    """Whether `source` is a `datasets.Dataset` with no format, transform or decoded feature."""
    return (
        type(source) is getattr(sys.modules.get("datasets"), "Dataset", None)
        and source.format["type"] is None
        and set(source.format["columns"]) == set(source.column_names)
        and not any(
            map(
                sys.modules["datasets"].features.features.require_decoding, source.features.values()
            )
        )
    )


@dataclasses.dataclass(frozen=True, eq=False)
class HuggingFace(UserSource):
    """Takes the requested rows from the dataset's Arrow table."""

    schema: Schema
    leaves: tuple[Leaf, ...]

    has_python_rows = True

    @classmethod
    def of(cls, source: Any, version: str | None) -> HuggingFace:
        from jaxfeed.readers.arrow import arrow_values

        fields = source.data.schema
        schema, leaves = nested.arranged(
            f for c in fields for f in arrow_values.leaves(c.type, (c.name,))
        )
        marked = (
            _as_python(field, fields.field(field.tag.keys[0]).type) for field in schema.fields
        )
        schema = Schema(schema.structure, tuple(marked))
        return cls(source.with_format("arrow"), len(source), None, version, schema, leaves)

    def with_objects(self, names: tuple[str, ...]) -> Self:
        schema, leaves = nested.as_written(self.leaves, names)
        given = {
            field.path: field for field in self.schema.fields if field.tag.keys[0] not in names
        }
        schema = Schema(schema.structure, tuple(given.get(f.path, f) for f in schema.fields))
        return dataclasses.replace(self, schema=schema, leaves=leaves)

    def read(self, request: ReadRequest) -> list[Column]:
        from jaxfeed.readers.arrow import arrow_values

        table = self.source[request.index.tolist()]
        if request.python_rows:
            rows = table.to_pylist()
            for name in self.schema.objects:
                for row, value in zip(rows, arrow_values.python_values(table[name]), strict=True):
                    row[name] = value
            return [nested.objects(rows, len(request))]
        wanted = [self.leaves[number] for number in request.wanted(len(self.leaves))]
        asked = request.replace(index=np.arange(len(request)), columns=None, borrows=False)
        try:
            return arrow_values.read(arrow_values.held(table, wanted), wanted, asked)
        except BadRecordError as bad:
            error = DataError(
                f"{bad.why.partition('. ')[0]}. Mend or remove that column in the dataset."
            )
            raise self.failed(request, bad.row, error) from None


def _as_python(field: Field, kind: Any) -> Field:
    """Notes how the dataset's own rows hold a leaf of a column whose Arrow type is `kind`."""
    keys, lists_at = list(field.tag.keys[1:]), list[int]()
    while keys and kind.num_fields:
        if hasattr(kind, "value_type"):
            kind, lists_at = kind.value_type, [*lists_at, len(keys)]
        else:
            kind = kind.field(keys.pop(0)).type
    given_as: GivenAs = "list" if field.spec.shape else "array" if field.spec.is_text else "number"
    return dataclasses.replace(field, given_as=given_as, lists_at=tuple(lists_at))
