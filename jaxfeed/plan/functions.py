"""A user's function as a stage applies it: to each row, to whole columns, or to each batch."""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms import randomness
from jaxfeed.plan import code
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.plan.node import ItemShapes
from jaxfeed.rows import collate, columns, ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Schema


@dataclasses.dataclass(frozen=True)
class Function:
    """A function with the options that every stage which takes one accepts.

    Attributes:
        operation: The method that was given the function.
        declared: The schema from `spec=`.
        seed: Set if the function takes a generator as its second argument.
        lengths_from: Names the input field, or one for each result, that tells the lengths.
        objects: The fields of its results that stay Python objects.
    """

    operation: str
    call: Callable[..., Any]
    declared: Schema | None
    version: str | None
    seed: int | None = None
    lengths_from: Any = None
    objects: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, operation: str, call: Any, spec: Any, version: Any, lengths_from: Any = None
    ) -> Function:
        arguments.function(operation, call)
        declared = None if spec is None else Schema.of(spec)
        return cls(operation, call, declared, arguments.version(version), None, lengths_from)

    def seeded(self, seed: Any) -> Function:
        return dataclasses.replace(self, seed=arguments.integer("seed", seed))

    def with_objects(self, names: tuple[str, ...]) -> Function:
        return dataclasses.replace(self, objects=tuple(sorted({*self.objects, *names})))

    def inferred(self, results: Iterable[Any], given: Schema | None = None) -> Schema:
        """Returns the schema of its first results. Python objects that it is `given` stay so."""
        rows = iter(results)
        row = next(rows)
        kept = [
            name
            for name in (given.objects if given and isinstance(row, Mapping) else ())
            if isinstance(row.get(name, ...), dict | list | None)
        ]
        return collate.infer(itertools.chain([row], rows)).with_objects([*self.objects, *kept])

    def __str__(self) -> str:
        inner = getattr(self.call, "func", self.call)  # looks inside functools.partial
        return f"{self.operation}({getattr(inner, '__name__', type(inner).__name__)})"

    @property
    def label(self) -> str:
        """Tells lambdas apart, by where they were written."""
        written = getattr(self.call, "__code__", None)
        if written is None or written.co_name != "<lambda>":
            return str(self)
        place = f"{os.path.basename(written.co_filename)}:{written.co_firstlineno}"
        return f"{self.operation}(lambda at {place})"

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(structure=self.operation, versions=self.version, seeds=self.seed)

    def value_key(self) -> Any:
        if self.version is None:
            return code.identity(self.call)
        return self.call.variant if isinstance(self.call, RowsFunction) else None

    def on(self, rows: list[Any], stage: int, epochs: Array, index: Array) -> Callable[[int], Any]:
        """Returns a function that gives the result for one of `rows`, by its number."""
        call = self.call
        if self.seed is None:
            return lambda row: call(rows[row])
        base = randomness.key("random_map", self.seed, stage)
        generator_of = randomness.generators(base, epochs, index)
        return lambda row: call(rows[row], generator_of(row))


def owners(inputs: list[Column]) -> set[int]:
    """Identifies the memory behind some columns, for as long as they are alive."""
    return set(map(_owner, columns.buffers(inputs)))


def _owner(array: Any) -> int:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)


def copy_shared(found: list[Any], given: set[int], allocate: Allocate) -> None:
    """Replaces with a copy each column of a function's result that cannot be written to freely.

    New arrays stay as they are. So do views of the input, whose `owners` are `given`, unless they
    overlap. `found` must be the caller's only reference to them.
    """
    kept: list[Array] = []

    def unshared(array: Array) -> Array:
        is_own = array.flags.writeable and _owner(array) in given
        if is_own and not any(np.may_share_memory(array, other) for other in kept):
            kept.append(array)
            return array
        if type(array) is not np.ndarray:
            return array.copy()
        np.copyto(copied := allocate(array.shape, array.dtype), array)
        return copied

    for number in range(len(found)):
        if isinstance(found[number], list):
            rows = found[number]
            found[number] = [
                rows[n] if _is_new(rows, n) else rows[n].copy() for n in range(len(rows))
            ]
        elif isinstance(found[number], Ragged):
            found[number] = ragged.unchecked(
                unshared(found[number].values), found[number].offsets.copy()
            )
        elif not _is_new(found, number):
            found[number] = unshared(found[number])


def _is_new(arrays: list[Any], number: int) -> bool:
    is_sole = _references(arrays, number) <= _SOLE_REFERENCE
    return is_sole and arrays[number].base is None and arrays[number].flags.writeable


def _references(values: list[Any], number: int) -> int:
    return sys.getrefcount(values[number])


_SOLE_REFERENCE = _references([np.empty(0)], 0)


def differing_fields(schema: Schema, one: list[Column], other: list[Column]) -> Iterator[str]:
    """Yields the path of each field whose rows differ by more than rounding."""
    for field, ours, theirs in zip(schema.fields, one, other, strict=True):
        if not all(map(_close, columns.arrays(ours), columns.arrays(theirs))):
            yield field.path


def _close(one: Array, other: Array) -> bool:
    if one.shape != other.shape:
        return False
    if one.dtype.kind not in "fc" and not one.dtype.name.startswith(("bfloat", "float")):
        return bool(np.array_equal(one, other, equal_nan=one.dtype.kind in "mM"))
    # A matrix product may sum in another order when it is given more rows.
    one, other = one.astype(np.complex128), other.astype(np.complex128)
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=0, atol=scale / 100 + 1e-12, equal_nan=True))


def static_shapes(combinations: list[ItemShapes]) -> list[ItemShapes]:
    """Returns the combinations of shapes that have no free axis."""
    return [
        shapes for shapes in combinations if all(s is not None and None not in s for s in shapes)
    ]
