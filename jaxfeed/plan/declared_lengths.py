"""`lengths_from=`: a map's promise that its results' lengths can be told from its input."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Field, Schema


def resolve(
    given: Any, rows: Schema, results: Schema, agrees: Callable[[int, int], bool]
) -> dict[int, int]:
    """Returns, for each result column whose lengths are promised, the input column that tells them.

    One name for all results covers those that `agrees` with it in the first rows, so that an
    embedding may stand beside a sequence.
    """
    free = [n for n, f in enumerate(results.fields) if f.spec.shape and f.spec.shape[0] is None]
    if isinstance(given, Mapping):
        found = {results.find(k, "lengths_from"): _teller(rows, v) for k, v in given.items()}
        for number in found:
            if not (field := results.fields[number]).spec.shape:
                raise SpecError(
                    f"lengths_from names result{field.path}, which is {field.spec} and has no "
                    "length. Leave it out."
                )
        return found
    teller = _teller(rows, given)
    chosen = [number for number in free if agrees(number, teller)] if len(free) > 1 else free
    return dict.fromkeys(chosen or free, teller)


def _teller(rows: Schema, name: Any) -> int:
    number = rows.find(name, "lengths_from")
    field = rows.fields[number]
    if not field.spec.shape and (field.spec.shape is None or field.spec.storage.kind not in "iu"):
        raise SpecError(
            f"lengths_from names row{field.path}, which is {field.spec}. Name an integer that "
            "holds the length, or an array that is as long as the result."
        )
    return number


def told(field: Field, column: Column) -> Array:
    """Returns the lengths that an input column declared_lengths."""
    return columns.lengths(column) if field.spec.shape else np.array(column, np.int64)


def first_broken(
    promised: Mapping[int, Array], found: Sequence[Column], results: Schema
) -> tuple[int, SpecError] | None:
    """Returns the first row whose result has another length than was promised, and its error."""
    broken = []
    for number, sizes in promised.items():
        real = columns.lengths(found[number])
        for row in np.flatnonzero(real != sizes)[:1].tolist():
            message = (
                f"result{results.fields[number].path} has length {real[row]}, but lengths_from "
                f"says {sizes[row]}. Mend the lengths, or say which results have them: "
                "lengths_from={result: field}."
            )
            broken.append((row, SpecError(message)))
    return min(broken, key=lambda pair: pair[0], default=None)
