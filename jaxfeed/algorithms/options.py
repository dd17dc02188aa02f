"""The options of batching, padding and packing: their types, checks and per-field values."""

import dataclasses
import itertools
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import Error, SpecError
from jaxfeed.rows import leaves, tree
from jaxfeed.rows.spec import Field, Spec, dtype_name

Remainder: TypeAlias = Literal["keep", "drop", "pad"]
Overlong: TypeAlias = Literal["error", "truncate", "drop"]
PackOverlong: TypeAlias = Literal[Overlong, "split"]
Fit: TypeAlias = Literal["first", "best"]
OneSide: TypeAlias = Literal["right", "left"]
Side: TypeAlias = OneSide | Mapping[Any, "Side"] | tuple["Side", ...]
Cut: TypeAlias = Literal["error", "truncate", "truncate_left"]
PadOverlong: TypeAlias = (
    Literal[Cut, "drop"] | Mapping[Any, "PadOverlong"] | tuple["PadOverlong", ...]
)
# A length, a shape, or `None` for the longest in the batch; or a dict or tuple of those, by field.
PadTo: TypeAlias = int | Sequence["PadTo"] | Mapping[Any, "PadTo"] | None
# A scalar, or `None` for the default; or a dict or tuple of those, by field.
Fill: TypeAlias = (
    complex | str | bytes | np.generic | tuple["Fill", ...] | Mapping[Any, "Fill"] | None
)
# A dict key, a namedtuple's attribute, a position in a tuple, or "a/b" for a nested field.
FieldName: TypeAlias = str | int

REMAINDERS = get_args(Remainder)


@dataclasses.dataclass(frozen=True)
class Padding:
    """The checked arguments that `padded_batch`, `bucket` and `PaddingQueue.batches` share.

    Attributes:
        widths: The lengths that bucketed fields may be padded to.
        by: The bucketed fields. By default, they are the varying fields that have no `pad_to`.
    """

    pad_to: PadTo = None
    fill: Fill = 0
    lengths: bool = False
    overlong: PadOverlong = "error"
    pad_multiple: int = 1
    widths: tuple[int, ...] | None = None
    by: FieldName | Sequence[FieldName] | None = None
    side: Side = dataclasses.field(default="right", kw_only=True)

    @classmethod
    def of(
        cls,
        pad_to: PadTo,
        fill: Fill,
        lengths: bool,
        overlong: PadOverlong,
        multiple: int,
        widths: Iterable[int] | None,
        by: FieldName | Sequence[FieldName] | None = None,
        side: Side = "right",
    ) -> Self:
        for each in tree.flatten(overlong)[1]:  # a row is dropped whole, so not by field
            arguments.choice("overlong", each, get_args(Cut) + ("drop",) * (each is overlong))
        multiple = arguments.integer("pad_multiple", multiple, 1)
        widths = None if widths is None else _checked_widths(widths)
        if not isinstance(lengths, int | np.bool_):
            raise SpecError(f"lengths is {lengths!r}. Give True or False; it covers every field.")
        for each in tree.flatten(side)[1]:
            arguments.choice("side", each, get_args(OneSide))
        return cls(pad_to, fill, bool(lengths), overlong, multiple, widths, by, side=side)


def _checked_widths(sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, Iterable) or isinstance(sizes, str):
        raise TypeError(f"widths is {sizes!r}. Pass a list of sizes, such as [64, 128, 256].")
    widths = tuple(arguments.integer("A width", width, 1) for width in sizes)
    if not widths or any(a >= b for a, b in itertools.pairwise(widths)):
        raise SpecError(
            f"widths is {list(widths)}. Pass at least one size, in rising order with no repeats."
        )
    return widths


def per_field(name: str, option: Any, structure: tree.Structure) -> list[tuple[Any, bool]]:
    """Returns each leaf's value of an option, and whether it was given for that leaf alone.

    A dict gives values by key, and may leave fields out. A tuple gives values by position if the
    rows are tuples. Anything else is one value for all the fields.
    """
    if structure.kind is None and not isinstance(option, Mapping):
        return [(option, True)]
    if isinstance(option, Mapping):
        if unknown := [key for key in option if structure.keys_of(key) is None]:
            raise SpecError(
                f"{name} names {unknown}, but the rows are {structure}. Use their keys."
            )
        values = list(map(_nested(name, option, structure).get, structure.keys))
    elif isinstance(option, tuple) and structure.kind is not dict:
        if len(option) != len(structure.keys):
            raise SpecError(
                f"{name} is {option!r}, but the rows are {structure}. Give an entry for each "
                "field; one shape for all is written as a list."
            )
        values = list(option)
    else:
        count = len(structure.paths())
        return [(option, count == 1)] * count
    pairs = zip(values, structure.children, strict=True)
    return [entry for value, child in pairs for entry in per_field(name, value, child)]


def _nested(name: str, option: Mapping[Any, Any], structure: tree.Structure) -> dict[Any, Any]:
    """Turns `{"a/b": value}` into `{"a": {("b",): value}}`."""
    found = {key: value for key, value in option.items() if key in structure.keys}
    for key in (key for key in option if key not in structure.keys):
        first, *rest = structure.keys_of(key) or ()
        if first in found and not (rest and isinstance(found[first], Mapping)):
            raise SpecError(f"{name} names both {key!r} and {first!r}. Give each field one value.")
        found[first] = {**found.get(first, {}), tuple(rest): option[key]} if rest else option[key]
    return found


def canonical(option: Any) -> Any:
    """Returns an option as a JSON value that is the same in every process."""
    if isinstance(option, Mapping):
        return sorted([str(key), canonical(value)] for key, value in option.items())
    if isinstance(option, list | tuple):
        return list(map(canonical, option))
    if isinstance(option, bytes):
        return option.hex()
    return option.tolist() if hasattr(option, "tolist") else option


def filler(field: Field, fill: Any, is_specific: bool) -> Any:
    """Returns `fill` as a scalar of the field's dtype.

    Unless it `is_specific` to this field, a number does not apply to text, nor text to numbers.
    """
    spec = field.spec
    is_default = fill is None or (type(fill) is int and fill == 0)
    if is_default or (spec.is_text != isinstance(fill, str | bytes) and not is_specific):
        return spec.zero
    try:
        value = fill.item() if isinstance(fill, np.generic) else fill
        return leaves.conform(value, Spec((), spec.dtype), "fill")[()]
    except Error:
        raise SpecError(
            f"fill is {reprlib.repr(fill)}, which is not a scalar of row{field.path}'s dtype, "
            f"{dtype_name(spec.dtype)}. Give one that is; a dict gives each field its own."
        ) from None


def overlong_error(field: Field, size: int, limit: int, axis: int, option: str) -> SpecError:
    what = f"length {size}" if axis == 0 else f"size {size} on axis {axis}"
    return SpecError(
        f"row{field.path} has {what}, but {option} allows {limit}. Raise that, or pass "
        + 'overlong="split", ' * (option == "length")
        + 'overlong="truncate" or overlong="drop". To go on from saved state, cut or '
        "filter out such rows in an earlier stage instead."
    )
