"""Nodes that put several parts end to end, side by side, or in a mixture."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed.algorithms import interleaving, mixing
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Node, Route, read_routes
from jaxfeed.plan.request import Request
from jaxfeed.plan.stage import NoRowsError, Stage
from jaxfeed.rows import spec, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, groups
from jaxfeed.rows.lookup import Lookup
from jaxfeed.rows.spec import Array, Schema


def common_schema(parts: Sequence[Stage], by: str) -> Schema:
    """Returns the schema that admits every part's rows. An empty part need not know its own."""
    schemas = {}
    for number, part in enumerate(parts):
        try:
            schemas[number] = part.schema
        except NoRowsError:
            if number == len(parts) - 1 and not schemas:
                raise
    return spec.joined(schemas, by)


def check_parts(parts: Sequence[Stage], by: str) -> None:
    with contextlib.suppress(NoRowsError):
        common_schema(parts, by)


def zipped_schema(structure: tree.Structure, parts: Sequence[Stage]) -> Schema:
    return Schema.of(structure.build([part.schema.field_tree() for part in parts]))


@dataclasses.dataclass(frozen=True, eq=False)
class _Join(Node):
    parts: tuple[Node, ...]

    @property
    def parents(self) -> Sequence[Node]:
        return self.parts

    def _within_pass(self, request: Request) -> Request:
        """Tells endless parts that a finite join reads only so far in each pass."""
        return request if self.length == ENDLESS else request.replace(reach=self.length)


class _Choice(_Join):
    """A join in which each row comes from one part."""

    def find_schema(self) -> Schema:
        return common_schema(self.parts, self.name)

    def locate(self, index: Array) -> tuple[Array, Array]:
        """Returns the part that each position reads, and the row of that part."""
        raise NotImplementedError

    def routes(self, request: Request) -> list[Route]:
        part_of, index = self.locate(request.index)
        request = self._within_pass(request)
        return [
            Route(self.parts[part], request.select(rows, index=index[rows]), rows)
            for part, rows in groups(part_of)
        ]

    def produce(self, request: Request) -> list[Column]:
        return read_routes(self.routes(request), request)


class Concatenate(_Choice):
    name = "concatenate"

    @classmethod
    def of(cls, parts: Sequence[Node]) -> Concatenate:
        nested = (part.parts if isinstance(part, cls) else (part,) for part in parts)
        return cls(tuple(itertools.chain.from_iterable(nested)))

    @lazy
    def _bounds(self) -> list[int]:
        return [0, *itertools.accumulate(part.length for part in self.parts)]

    @lazy
    def _starts(self) -> Array:
        return np.array([start for start in self._bounds[:-1] if start < INDEX_LIMIT], np.int64)

    def find_length(self) -> int:
        return self._bounds[-1]

    def locate(self, index: Array) -> tuple[Array, Array]:
        part_of = np.searchsorted(self._starts, index, side="right") - 1
        return part_of, index - self._starts[part_of]

    def parent_rows_read(self, reach: int) -> list[int]:
        return [reach - start if reach > start else 0 for start in self._bounds[:-1]]


@dataclasses.dataclass(frozen=True, eq=False)
class Mix(_Choice):
    name = "mix"
    schedule: mixing.Schedule

    @lazy
    def _timeline(self) -> mixing.Timeline:
        return mixing.Timeline(self.schedule, [part.length for part in self.parts])

    @lazy
    def has_schedule(self) -> bool:
        return len(self.schedule.phases) > 1 or any(part.has_schedule for part in self.parts)

    has_mix = True

    @lazy
    def cycle(self) -> int:
        return self.schedule.cycle([part.cycle for part in self.parts])

    def find_length(self) -> int:
        return self._timeline.length

    def locate(self, index: Array) -> tuple[Array, Array]:
        return self._timeline.locate(index)

    def facts(self, reach: int) -> dict[str, Any]:
        return self.schedule.facts(reach)

    def left_out(self) -> collections.Counter[str]:
        used = zip(self.parts, self._timeline.counts(self.length), strict=True)
        unused = sum(part.length - n for part, n in used if ENDLESS not in (part.length, n))
        return super().left_out() + collections.Counter(unmixed_rows=unused)

    def parent_rows_read(self, reach: int) -> list[int]:
        return self._timeline.counts(reach)


@dataclasses.dataclass(frozen=True, eq=False)
class Interleave(_Choice):
    name = "interleave"
    cycle_length: int
    block_length: int

    @lazy
    def _rounds(self) -> interleaving.Rounds:
        lengths = [part.length for part in self.parts]
        return interleaving.Rounds(lengths, self.cycle_length, self.block_length)

    def find_length(self) -> int:
        return sum(part.length for part in self.parts)

    def locate(self, index: Array) -> tuple[Array, Array]:
        return self._rounds.locate(index)

    def facts(self, reach: int) -> dict[str, Any]:
        return {"lengths": [self.cycle_length, self.block_length]}


@dataclasses.dataclass(frozen=True, eq=False)
class Zip(_Join):
    name = "zip"
    structure: tree.Structure

    def find_length(self) -> Any:
        return zipped_length(self.structure, [part.length for part in self.parts])

    def find_schema(self) -> Schema:
        return zipped_schema(self.structure, self.parts)

    @lazy
    def _owners(self) -> list[tuple[int, int]]:
        return owners(self.parts)

    def knows_lengths(self, column: int) -> bool:
        part, own = self._owners[column]
        return self.parts[part].knows_lengths(own)

    def routes(self, request: Request) -> list[Route]:
        return super().routes(self._within_pass(request))

    def produce(self, request: Request) -> list[Column]:
        reads = [part.read for part in self.parts]
        return read_zipped(self._owners, reads, self._within_pass(request))

    @lazy
    def has_lookups(self) -> bool:
        return all(part.has_lookups for part in self.parts)

    def lookups(self, request: Request) -> list[Lookup]:
        return [found for part in self.parts for found in part.lookups(self._within_pass(request))]

    def facts(self, reach: int) -> dict[str, Any]:
        return {"structure": self.structure.paths()}


def owners(parts: Sequence[Stage]) -> list[tuple[int, int]]:
    """Returns the part that holds each column of a zip, and the column's number there."""
    counts = (len(part.schema.fields) for part in parts)
    return [(part, column) for part, count in enumerate(counts) for column in range(count)]


def read_zipped(
    owners: Sequence[tuple[int, int]],
    reads: Sequence[Callable[[Request], list[Column]]],
    request: Request,
) -> list[Column]:
    """Asks each part for those of the wanted columns that it holds."""
    wanted = [owners[column] for column in request.wanted(len(owners))]
    found: dict[tuple[int, int], Column] = {}
    for number, read in enumerate(reads):
        if own := tuple(column for part, column in wanted if part == number):
            answer = read(request.replace(columns=own))
            found.update(zip([(number, column) for column in own], answer, strict=True))
    return [found[owner] for owner in wanted]


def zipped_length(structure: tree.Structure, lengths: Sequence[Any]) -> Any:
    """Returns the length that the finite parts share, or `None` if none of theirs is known."""
    shortest = min((length for length in lengths if length is not None), default=ENDLESS)
    paths = structure.paths()
    for path, length in zip(paths, lengths, strict=True):
        if length not in (shortest, ENDLESS, None):
            raise SpecError(
                f"zip: parts{path} has {length} rows, but parts{paths[lengths.index(shortest)]} "
                f"has {shortest}. Cut the longer with take({shortest}), or repeat() the shorter."
            )
    return None if shortest == ENDLESS and None in lengths else shortest
