"""`mix(label=)`: a field that says which part a row came from."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from jaxfeed.algorithms import options
from jaxfeed.lazy import lazy
from jaxfeed.plan import measuring
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.row_op import RowOp
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.plan.row_node import row_node
from jaxfeed.rows import columns, ragged, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema, Spec


@dataclasses.dataclass(frozen=True, eq=False)
class _SetsField(RowOp):
    """Adds or replaces one field, and passes on the others with what is known of their lengths."""

    name = "label"
    field: str

    @lazy
    def _numbers(self) -> list[int | None]:
        """Each field's number in the input, with `None` for its own."""
        schema, own = self.schema(), tree.subscript(self.field)
        pairs = zip(schema.fields, schema.columns_of(self.input.schema), strict=True)
        return [None if field.path == own else number for field, number in pairs]

    def _measured(self, column: int) -> int | None:
        """Returns the input field that is as long as one of the output's."""
        return self._numbers[column]

    def _with(self, inputs: list[Column], own: Column) -> list[Column]:
        return [own if number is None else inputs[number] for number in self._numbers]

    def knows_lengths(self, column: int) -> bool:
        return (number := self._measured(column)) is not None and self.input.knows_lengths(number)

    def produce(self, request: Request) -> list[Column]:
        wanted = request.wanted(len(self._numbers))
        if request.lengths and all(map(self.knows_lengths, wanted)):
            numbers = [cast(int, self._measured(column)) for column in wanted]
            return [measuring.lengths(self.input, request, [n])[0] for n in numbers]
        return super().produce(request)


@dataclasses.dataclass(frozen=True, eq=False)
class Label(_SetsField):
    """Gives every row of one part that part's number."""

    number: int

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(structure=self.field)  # the number changes when a part is added

    def value_key(self, is_portable: bool) -> Any:
        return self.number

    def labels_given(self) -> tuple[str, ...]:
        return (self.field,)

    def schema(self) -> Schema:
        return self.input.schema.extended({self.field: Spec((), np.int32)}, "mix's label=")

    def compute(self, inputs: list[Column], request: Request) -> list[Column]:
        return self._with(inputs, np.full(len(request), self.number, np.int32))


@dataclasses.dataclass(frozen=True, eq=False)
class LabelTokens(_SetsField):
    """Repeats each row's label once for each entry of the field `tokens`, so that it is packed."""

    name = "label tokens"
    tokens: int

    def schema(self) -> Schema:
        return Schema.of(self.input.schema.field_tree() | {self.field: Spec((None,), np.int32)})

    def _measured(self, column: int) -> int:
        return self.tokens if (number := self._numbers[column]) is None else number

    def compute(self, inputs: list[Column], request: Request) -> list[Column]:
        labels = np.asarray(inputs[self.input.schema.find(self.field, "label")], np.int32)
        lengths = columns.lengths(inputs[self.tokens])
        return self._with(
            inputs, ragged.unchecked(labels.repeat(lengths), ragged.offsets_of(lengths))
        )


def with_labelled_tokens(
    rows: Node, length: Any, segments: Any
) -> tuple[Node, Any, tuple[str, ...]]:
    """For `pack`: returns rows whose tokens each have the label, their `length`, and the labels.

    The tokens are the field that `segments` names, or else the one called so, or the first.
    """
    names = rows.traits.labels
    paths = [field.path for field in rows.schema.fields if not field.spec.shape] if names else []
    labels = tuple(name for name in names if tree.subscript(name) in paths)
    for name in labels:
        schema = rows.schema
        numbers = [n for n, field in enumerate(schema.fields) if field.spec.shape]
        numbers.sort(key=lambda n, fields=schema.fields: fields[n].path != '["tokens"]')  # type: ignore[misc]
        if not numbers:
            return rows, length, ()
        tokens = numbers[0] if segments is None else schema.find(segments, "segments")
        if isinstance(length, Mapping) and name not in length:
            length = {
                **length,
                name: options.per_field("length", length, schema.structure)[tokens][0],
            }
        rows = row_node(rows, LabelTokens, name, tokens)
    return rows, length, labels
