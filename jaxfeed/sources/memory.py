"""Sources that are Python objects."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Node, each_row
from jaxfeed.plan.request import Request
from jaxfeed.rows import collate, leaves, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import INDEX_LIMIT
from jaxfeed.rows.lookup import Lookup
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.sources import sample

_READS_TO_SEE_VARIATION = 64


class _InMemory(Node):
    def origin(self, request: Request) -> str:
        return f"row {request.index[0]} of {self.name}"


@dataclasses.dataclass(frozen=True, eq=False)
class Range(_InMemory):
    name = "arange"
    stop: int

    def __post_init__(self) -> None:
        if self.stop > INDEX_LIMIT:
            raise SpecError(f"arange({self.stop}) does not fit int64. Use at most 2**63.")

    def find_length(self) -> int:
        return self.stop

    def find_schema(self) -> Schema:
        return Schema.of(Spec((), np.int64))

    def produce(self, request: Request) -> list[Column]:
        return request.answer([request.index.copy()])

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": self.stop}


@dataclasses.dataclass(frozen=True, eq=False)
class Arrays(_InMemory):
    name = "from_arrays"
    stored: tuple[Column, ...]
    described: Schema

    @classmethod
    def of(cls, given: Any) -> Arrays:
        structure, values = tree.flatten(given)
        names = ["arrays" + path for path in structure.paths()]
        found = list(map(leaves.to_column, values, names))
        schema = Schema.of(structure.build([spec for _, spec in found]))
        stored = tuple(column for column, _ in found)
        for name, column in zip(names, stored, strict=True):
            if len(column) != len(stored[0]):
                raise SpecError(
                    f"{name} has {len(column)} rows, but {names[0]} has {len(stored[0])}. Every "
                    "column needs the same number: cut the longer, or check that axis 0 is rows."
                )
        return cls(stored, schema)

    def find_length(self) -> int:
        return len(self.stored[0])

    def find_schema(self) -> Schema:
        return self.described

    def produce(self, request: Request) -> list[Column]:
        return [request.taken(self.stored[number]) for number in request.wanted(len(self.stored))]

    @lazy
    def has_lookups(self) -> bool:
        return all(isinstance(column, np.ndarray) for column in self.stored)

    def lookups(self, request: Request) -> list[Lookup]:
        pairs = enumerate(zip(self.stored, self.schema.fields, strict=True))
        return [
            Lookup(
                self.label, functools.partial(np.asarray, c), request.index, f.spec.storage, not n
            )
            for n, (c, f) in pairs
        ]

    def knows_lengths(self, column: int) -> bool:
        return True

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": self.length, "data": sample.fingerprint(self, rows=16)}

    def cache_key(self) -> Any:
        return [repr(self.schema.spec_tree()), *map(sample.checksum, self.stored)]


@dataclasses.dataclass(frozen=True, eq=False)
class Indexable(_InMemory):
    """Anything with `__getitem__`, whose rows are gathered one at a time."""

    name, runs_users_code = "from_source", True
    source: Any = dataclasses.field(repr=False)
    size: int
    declared: Schema | None
    version: str | None

    def find_length(self) -> int:
        return self.size

    @lazy
    def _reads_batches(self) -> bool:
        """Whether it has PyTorch's `__getitems__`, from no class above that of `__getitem__`."""
        classes = map(vars, type(self.source).__mro__)
        found = (names for names in classes if "__getitem__" in names or "__getitems__" in names)
        return "__getitems__" in next(found, ())

    def _first_row(self, request: Request) -> Any:
        found: list[Any] = []
        index = int(request.index[0])
        each_row(self, request, self.name, lambda _: found.append(self.source[index]))
        return found[0]

    def find_schema(self) -> Schema:
        return self.declared or collate.infer(self.probes(self._first_row, self.name))

    def produce(self, request: Request) -> list[Column]:
        collator = collate.Collator(self.schema, len(request), request.allocate)
        source, index = self.source, request.index.tolist()
        if self._reads_batches:
            with contextlib.suppress(Exception):  # met again below, where the row can be named
                if len(rows := source.__getitems__(index)) == len(index) and isinstance(rows, list):
                    source, index = rows, list(range(len(index)))
        each_row(self, request, self.name, lambda row: collator.add(source[index[row]]))
        return request.answer(collator.columns())

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": self.size, "versions": self.version, "data": self._fingerprint}

    @lazy
    def _fingerprint(self) -> object:
        """Samples one row only, since a read may be costly, and none if there is a version."""
        return sample.fingerprint(self, rows=1) if self.version is None else None

    def varies(self) -> bool:
        repeats = (sample.fingerprint(self, rows=1) for _ in range(_READS_TO_SEE_VARIATION))
        return self.version is None and any(again != self._fingerprint for again in repeats)
