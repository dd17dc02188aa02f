"""`lengths_from=`: the input fields that declare how long a map's results will be."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Field, Schema


def resolve(
    lengths_from: Any, rows: Schema, results: Schema, agrees: Callable[[int, int], bool]
) -> dict[int, int]:
    """Returns, for each result column whose lengths are declared, the input column that holds them.

    If `lengths_from` is one name and several results have a free first axis, it applies to those
    whose lengths match it in the first rows, as `agrees` says. So a map may return both a sequence
    and an embedding of some other size.
    """
    free = [n for n, f in enumerate(results.fields) if f.spec.shape and f.spec.shape[0] is None]
    if isinstance(lengths_from, Mapping):
        declared = {
            results.find(k, "lengths_from"): _length_column(rows, v)
            for k, v in lengths_from.items()
        }
        for number in declared:
            if not (field := results.fields[number]).spec.shape:
                raise SpecError(
                    f"lengths_from names result{field.path}, which is {field.spec} and has no "
                    "length. Leave it out."
                )
        return declared
    length_column = _length_column(rows, lengths_from)
    chosen = [number for number in free if agrees(number, length_column)] if len(free) > 1 else free
    return dict.fromkeys(chosen or free, length_column)


def _length_column(rows: Schema, name: Any) -> int:
    number = rows.find(name, "lengths_from")
    field = rows.fields[number]
    if not field.spec.shape and (field.spec.shape is None or field.spec.storage.kind not in "iu"):
        raise SpecError(
            f"lengths_from names row{field.path}, which is {field.spec}. Name an integer that "
            "holds the length, or an array that is as long as the result."
        )
    return number


def read_from(field: Field, column: Column) -> Array:
    """Returns the lengths that an input column declares: its integers, or its rows' lengths."""
    return columns.lengths(column) if field.spec.shape else np.array(column, np.int64)


def first_mismatch(
    declared: Mapping[int, Array], computed: Sequence[Column], results: Schema
) -> tuple[int, SpecError] | None:
    """Returns the first row whose result has another length than was declared, and its error."""
    broken = []
    for number, sizes in declared.items():
        real = columns.lengths(computed[number])
        for row in np.flatnonzero(real != sizes)[:1].tolist():
            message = (
                f"result{results.fields[number].path} has length {real[row]}, but lengths_from "
                f"says {sizes[row]}. Mend the lengths, or say which results have them: "
                "lengths_from={result: field}."
            )
            broken.append((row, SpecError(message)))
    return min(broken, key=lambda pair: pair[0], default=None)
