"""Learns the sizes of rows without reading them, where their sources can tell."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxfeed.algorithms.batching import BatchBuilder
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.rows.spec import Array, Schema


def length_in(schema: Schema, column: int) -> int | None:
    """Returns the length that a field's spec gives it. A scalar counts as one entry."""
    shape = schema.fields[column].spec.shape
    return None if shape is None else shape[0] if shape else 1


def has_lengths(rows: Node, numbers: Iterable[int]) -> bool:
    """Whether the lengths of the numbered fields are known without reading the rows."""
    return all(length_in(rows.schema, n) is not None or rows.knows_lengths(n) for n in numbers)


def lengths(rows: Node, request: Request, numbers: Sequence[int]) -> list[Array]:
    """Returns the length of each requested row in the numbered fields. See `has_lengths`."""
    declared = {number: length_in(rows.schema, number) for number in numbers}
    free = tuple(number for number, size in declared.items() if size is None)
    lengths_request = request.replace(columns=free, lengths=True, allocate=np.empty)
    measured = dict(zip(free, rows.read(lengths_request) if free else (), strict=True))
    return [
        np.asarray(measured[n]) if n in measured else np.full(len(request), declared[n])
        for n in numbers
    ]


def has_shapes(builder: BatchBuilder, rows: Node, numbers: Sequence[int]) -> bool:
    """Whether the lengths of the numbered fields are known, and tell their whole shapes."""
    return has_lengths(rows, numbers) and all(None not in builder.trailing(n) for n in numbers)


def shapes(
    builder: BatchBuilder, rows: Node, request: Request, numbers: Sequence[int]
) -> list[Array | None]:
    """Returns each row's shape, as `builder.measure` does, if the fields pass `has_shapes`."""
    measured: list[Array | None] = [None] * len(builder.rules)
    for number, sizes in zip(numbers, lengths(rows, request, numbers), strict=True):
        rest = np.array(builder.trailing(number), np.int64)
        measured[number] = table = np.empty((len(sizes), 1 + len(rest)), np.int64)
        table[:, 0], table[:, 1:] = sizes, rest
    return measured


def can_share(builder: BatchBuilder, rows: Node) -> bool:
    """Whether one host's share of a batch can be built without reading the other rows."""
    if rows.traits.batch_axes:
        return rows.can_share and not (rows.traits.ends_by_lane or rows.traits.lanes_agree)
    return has_shapes(builder, rows, builder.sized_by_batch)
