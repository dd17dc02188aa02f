"""The columns that say where a row of a file lies: `"__file__"` and `"__record__"`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.plan.adapters import SourceNode
from jaxfeed.plan.request import Request
from jaxfeed.rows import tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema, Spec

FILE, RECORD = NAMES = "__file__", "__record__"
_SPECS = {FILE: Spec((), str), RECORD: Spec((), np.int64)}


def extended(schema: Schema, names: Sequence[str]) -> Schema:
    """Returns a source's schema with those columns. A row that is one line becomes its `text`."""
    if names and schema.structure.kind is None:
        schema = Schema.of({"text": schema.fields[0]})
    return schema.extended({name: _SPECS[name] for name in names}, "columns=") if names else schema


def merged(
    schema: Schema, own: Sequence[Column], paths: Callable[[], Array], records: Array
) -> list[Column]:
    """Returns the columns of an `extended` schema, given the source's own."""
    given, made = iter(own), dict[str, Callable[[], Array]]()
    made |= {tree.subscript(FILE): paths, tree.subscript(RECORD): lambda: records}
    return [made[f.path]() if f.path in made else next(given) for f in schema.fields]


@dataclasses.dataclass(frozen=True, eq=False)
class PlacedRows(SourceNode):
    """A source of files with those columns. They are no part of its fingerprint."""

    columns: tuple[str, ...] = dataclasses.field(kw_only=True)

    @lazy
    def schema(self) -> Schema:
        return extended(self.op.schema, self.columns)

    @lazy
    def _plain(self) -> SourceNode:
        return SourceNode(self.op)

    def knows_lengths(self, column: int) -> bool:
        number = self.schema.columns_of(self.op.schema)[column]
        return number is not None and self.op.knows_lengths(number)

    def value_key(self, is_portable: bool) -> Any:
        return [super().value_key(is_portable), self.columns]

    def produce(self, request: Request) -> list[Column]:
        paths, records = zip(*map(self.op.place_of, request.index.tolist()), strict=True)
        own = self._plain.produce(request.replace(columns=None, lengths=False, borrows=False))
        found = merged(self.schema, own, lambda: np.array(paths, object), np.array(records))
        return request.answer(found)
