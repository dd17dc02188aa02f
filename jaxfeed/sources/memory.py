"""`arange` and `from_arrays`."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ColumnSource, ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.readers import sample
from jaxfeed.rows import leaves, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import INDEX_LIMIT
from jaxfeed.rows.spec import Array, Field, Schema, Spec
from jaxfeed.runtime.context import Context
from jaxfeed.sources import stored_arrays

_LARGE_COPY_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True, eq=False)
class Range(ColumnSource):
    """The rows 0 to `length - 1`."""

    name = "arange"
    schema = Schema.of(Spec((), np.int64))
    length: int

    def __post_init__(self) -> None:
        if self.length > INDEX_LIMIT:
            raise SpecError(f"arange({self.length}) does not fit int64. Use at most 2**63.")

    def read(self, request: ReadRequest) -> list[Column]:
        return request.answer([request.index.copy()])

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=self.length)


@dataclasses.dataclass(frozen=True, eq=False)
class Arrays(ColumnSource):
    """Columns that the user holds in memory."""

    name = "from_arrays"
    stored: tuple[Column, ...]
    schema: Schema

    @classmethod
    def of(cls, given: Any) -> Arrays:
        structure, values = tree.flatten(given)
        names = ["arrays" + path for path in structure.paths()]
        _warn_of_large_copy(values)
        found = list(map(column_and_field, values, names))
        schema = Schema.of(structure.build([field for _, field in found]))
        stored = tuple(column for column, _ in found)
        check_lengths(names, list(map(len, stored)))
        return cls(stored, schema)

    @lazy
    def length(self) -> int:
        return len(self.stored[0])

    def read(self, request: ReadRequest) -> list[Column]:
        return [
            request.take_from(self.stored[number]) for number in request.wanted(len(self.stored))
        ]

    def arrays(self) -> list[Callable[[Context], Array]] | None:
        dense = [column for column in self.stored if isinstance(column, np.ndarray)]
        getters = [functools.partial(lambda array, context: array, array) for array in dense]
        return list(getters) if len(dense) == len(self.stored) else None

    def knows_lengths(self, column: int) -> bool:
        return True

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=self.length, data=sample.fingerprint(self, rows=16))

    def value_key(self, is_portable: bool) -> Any:
        return [repr(self.schema.spec_tree()), *map(sample.checksum, self.stored)]


def column_and_field(value: Any, name: str) -> tuple[Column, Field]:
    column, spec = leaves.to_column(value, name)
    return column, Field("", spec, given_as="stored list" if type(value) is list else None)


def check_lengths(names: list[str], lengths: list[int]) -> None:
    for name, length in zip(names, lengths, strict=True):
        if length != lengths[0]:
            raise SpecError(
                f"{name} has {length} rows, but {names[0]} has {lengths[0]}. Every column needs "
                "the same number: cut the longer, or check that axis 0 is rows."
            )


def _warn_of_large_copy(values: list[Any]) -> None:
    arrays = filter(None, map(stored_arrays.recognise, values))
    if (size := sum(array.shape[0] * array.row_bytes for array in arrays)) > _LARGE_COPY_BYTES:
        logging.getLogger("jaxfeed").warning(
            "from_arrays is copying %.1f GiB of stored arrays into memory. To read their rows as "
            "they are needed, pass lazy=True.",
            size / 2**30,
        )
