"""The options of padding and packing, as given and as resolved for each field."""

from __future__ import annotations

import dataclasses
import itertools
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import Error, SpecError
from jaxfeed.rows import leaves, tree
from jaxfeed.rows.spec import Field, Spec, dtype_name

REMAINDERS = ("keep", "drop", "pad")
OVERLONG = ("error", "truncate", "drop")


@dataclasses.dataclass(frozen=True)
class Padding:
    """The arguments that `padded_batch`, `bucket` and a queue's `batches` share.

    Attributes:
        widths: The sizes that the fields `by` may take; by default, those with no `pad_to`.
    """

    pad_to: Any = None
    fill: Any = 0
    lengths: bool = False
    overlong: str = "error"
    pad_multiple: int = 1
    widths: tuple[int, ...] | None = None
    by: Any = None

    @classmethod
    def of(
        cls,
        pad_to: Any,
        fill: Any,
        lengths: Any,
        overlong: Any,
        multiple: Any,
        widths: Any,
        by: Any = None,
    ) -> Padding:
        overlong = arguments.choice("overlong", overlong, OVERLONG)
        multiple = arguments.integer("pad_multiple", multiple, 1)
        widths = None if widths is None else _checked_widths(widths)
        if not isinstance(lengths, int | np.bool_):
            raise SpecError(f"lengths is {lengths!r}. Give True or False; it covers every field.")
        return cls(pad_to, fill, bool(lengths), overlong, multiple, widths, by)


def _checked_widths(given: Any) -> tuple[int, ...]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise TypeError(f"widths is {given!r}. Pass a list of sizes, such as [64, 128, 256].")
    widths = tuple(arguments.integer("A width", width, 1) for width in given)
    if not widths or any(a >= b for a, b in itertools.pairwise(widths)):
        raise SpecError(
            f"widths is {list(widths)}. Pass at least one size, in rising order with no repeats."
        )
    return widths


def per_field(name: str, given: Any, structure: tree.Structure) -> list[tuple[Any, bool]]:
    """Returns each leaf's value of an option, and whether it was given for that leaf alone.

    A dict names fields and may leave some out. A tuple goes field by field where the rows are
    tuples, and is otherwise a single value.
    """
    if structure.kind is None and not isinstance(given, Mapping):
        return [(given, True)]
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in structure.keys]:
            raise SpecError(
                f"{name} names {unknown}, but the rows are {structure}. Use their keys."
            )
        values = [given.get(key) for key in structure.keys]
    elif isinstance(given, tuple) and structure.kind is not dict:
        if len(given) != len(structure.keys):
            raise SpecError(
                f"{name} is {given!r}, but the rows are {structure}. Give an entry for each field; "
                "one shape for all is written as a list."
            )
        values = list(given)
    else:
        count = len(structure.paths())
        return [(given, count == 1)] * count
    pairs = zip(values, structure.children, strict=True)
    return [entry for value, child in pairs for entry in per_field(name, value, child)]


def canonical(option: Any) -> Any:
    """Returns an option as a JSON value that is the same in every process."""
    if isinstance(option, Mapping):
        return sorted([str(key), canonical(value)] for key, value in option.items())
    if isinstance(option, list | tuple):
        return list(map(canonical, option))
    if isinstance(option, bytes):
        return option.hex()
    return option.tolist() if hasattr(option, "tolist") else option


def filler(field: Field, given: Any, alone: bool) -> Any:
    """Returns a fill value as a scalar of the field's dtype."""
    spec = field.spec
    is_default = given is None or (type(given) is int and given == 0)
    if is_default or (spec.is_text != isinstance(given, str | bytes) and not alone):
        return spec.zero
    try:
        value = given.item() if isinstance(given, np.generic) else given
        return leaves.conform(value, Spec((), spec.dtype), "fill")[()]
    except Error:
        raise SpecError(
            f"fill is {reprlib.repr(given)}, which is not a scalar of row{field.path}'s dtype, "
            f"{dtype_name(spec.dtype)}. Give one that is; a dict gives each field its own."
        ) from None


def overlong_error(field: Field, size: int, limit: int, axis: int, option: str) -> SpecError:
    what = f"length {size}" if axis == 0 else f"size {size} on axis {axis}"
    return SpecError(
        f"row{field.path} has {what}, but {option} allows {limit}. Raise that, or pass "
        'overlong="truncate" or overlong="drop".'
    )


Remainder: TypeAlias = Literal["keep", "drop", "pad"]
Overlong: TypeAlias = Literal["error", "truncate", "drop"]
# A length, a shape, or `None` for the longest in the batch; or a dict or tuple of those, by field.
PadTo: TypeAlias = int | Sequence["PadTo"] | Mapping[Any, "PadTo"] | None
# A scalar, or `None` for the default; or a dict or tuple of those, by field.
Fill: TypeAlias = (
    complex | str | bytes | np.generic | tuple["Fill", ...] | Mapping[Any, "Fill"] | None
)
# A dict key, a namedtuple's attribute, a position in a tuple, or a path such as '["a"][0]'.
FieldName: TypeAlias = str | int
