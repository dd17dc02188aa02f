"""Decides, once for a plan, which axes of each field are padded, and to what size."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxfeed import arguments
from jaxfeed.algorithms import options
from jaxfeed.algorithms.options import Padding
from jaxfeed.errors import SpecError
from jaxfeed.rows.spec import Field, Schema, Shape

# Given n, returns each field's shape in the first n rows, with `None` for an axis that varies. It
# returns `None` if there are no rows, and may be slow.
FirstShapes: TypeAlias = Callable[[int], Sequence[Any] | None]

_ROWS_TO_SEE_VARIATION = 64  # it decides which fields are padded: never change it


@dataclasses.dataclass(frozen=True)
class Rule:
    """How the rows of one field are brought to one shape.

    Attributes:
        target: The padded size of each axis, with `None` for the longest in the batch.
        exact: The axes that are not padded, on which every row must already have the target's size.
        axis: The axis that counts as the row's length, or `None` if the field is not padded.
        bucketed: Whether `axis` is padded to one of the widths. `target` then holds the largest.
        pads_left: Whether `axis` is padded before the values.
        overlong: What happens to a row that is too long.
    """

    field: Field
    target: Shape | None
    exact: tuple[int, ...]
    fill: Any
    axis: int | None = None
    bucketed: bool = False
    pads_left: bool = False
    overlong: str = "error"

    @property
    def truncates(self) -> bool:
        return self.overlong.startswith("truncate")


def unpadded(schema: Schema, first_shapes: FirstShapes) -> list[Rule]:
    """Returns the rules of a plain batch, in which all rows have the first one's shapes."""
    declared = [field.spec.shape for field in schema.fields]
    shapes = None if all(field.spec.is_fixed for field in schema.fields) else first_shapes(1)
    return [_unpadded_rule(*pair) for pair in zip(schema.fields, shapes or declared, strict=True)]


def _unpadded_rule(field: Field, shape: Shape | None) -> Rule:
    return Rule(field, shape, tuple(range(len(shape or ()))), field.spec.zero)


def padded(schema: Schema, padding: Padding, first_shapes: FirstShapes) -> list[Rule]:
    """Returns the rules of a padded or bucketed batch."""
    targets = options.per_field("pad_to", padding.pad_to, schema.structure)
    fills = options.per_field("fill", padding.fill, schema.structure)
    sides = options.per_field("side", padding.side, schema.structure)
    cuts = options.per_field("overlong", padding.overlong, schema.structure)
    varying = [n for n, field in enumerate(schema.fields) if not field.spec.is_fixed]
    constant = _constant_shapes(schema, padding, varying, targets, first_shapes)
    varying = [number for number in varying if number not in constant]
    # An option given once applies to the fields that vary or, if none does, to all non-scalars.
    candidates = varying or [n for n, field in enumerate(schema.fields) if field.spec.shape]
    bucketed = _bucketed_fields(schema, padding, candidates, targets)
    rules = []
    for number, field in enumerate(schema.fields):
        target, is_specific = targets[number]
        if number in bucketed:
            assert padding.widths is not None
            target = padding.widths[-1]
        elif not is_specific and number not in candidates:
            target = None
        if target is None and (field.spec.is_fixed or number in constant):
            rules.append(_unpadded_rule(field, constant.get(number, field.spec.shape)))
            continue
        first_shape = functools.partial(_first_shape, first_shapes, number)
        rule = _padded_rule(field, target, cuts[number][0] or "error", first_shape)
        fill = options.filler(field, *fills[number])
        rule = dataclasses.replace(rule, pads_left=sides[number][0] == "left")
        rules.append(dataclasses.replace(rule, fill=fill, bucketed=number in bucketed))
    return rules


def _constant_shapes(
    schema: Schema,
    padding: Padding,
    free: list[int],
    targets: list[tuple[Any, bool]],
    first_shapes: FirstShapes,
) -> dict[int, Shape]:
    """Returns the shapes of the undeclared fields that stay constant while other fields vary.

    These are left unpadded: one `pad_to` for all fields is meant for the sequences, not for an
    embedding beside them.
    """
    for_all = padding.widths or any(
        target is not None and not is_specific for target, is_specific in targets
    )
    guessed = [
        n
        for n in free
        if schema.fields[n].is_inferred and (targets[n][0] is None or not targets[n][1])
    ]
    if not (for_all and guessed and len(free) > 1):
        return {}
    shapes = first_shapes(_ROWS_TO_SEE_VARIATION) or ()
    constant = {n: shapes[n] for n in guessed if shapes and shapes[n] and None not in shapes[n]}
    return constant if len(constant) < len(free) else {}


def _first_shape(first_shapes: FirstShapes, number: int) -> tuple[int, ...] | None:
    return shapes[number] if (shapes := first_shapes(1)) else None


def _bucketed_fields(
    schema: Schema, padding: Padding, candidates: list[int], targets: list[tuple[Any, bool]]
) -> list[int]:
    if padding.widths is None:
        return []
    paths = [field.path for field in schema.fields]
    if padding.by is None:
        numbers = [n for n in candidates if targets[n][0] is None or len(candidates) == 1]
    else:
        names = padding.by if isinstance(padding.by, list | tuple) else [padding.by]
        numbers = [schema.find(name, "by") for name in names]
    if not numbers:
        raise SpecError(
            f"No field of {schema.structure} is left to take the widths: each is a scalar or has "
            "a pad_to. Name one that is no scalar with by=, and give it no pad_to of its own."
        )
    for number in numbers:
        if targets[number][0] is not None and targets[number][1]:
            raise SpecError(
                f"row{paths[number]} takes the widths, so it cannot also have a pad_to."
            )
    return numbers


def _padded_rule(
    field: Field, pad_to: Any, overlong: str, first_shape: Callable[[], tuple[int, ...] | None]
) -> Rule:
    name, shape = f"row{field.path}", field.spec.shape
    is_shape = isinstance(pad_to, list | tuple)
    if shape is None and not is_shape:
        raise SpecError(
            f"{name} has no fixed rank. Give its padded shape in pad_to, or reshape it."
        )
    if isinstance(pad_to, Mapping) or shape == ():
        raise SpecError(f"pad_to is {pad_to!r} for {name}, whose shape is {shape}. Leave it out.")
    shape = (None,) * len(pad_to) if shape is None else shape
    axis = shape.index(None) if None in shape else 0
    wanted = (
        list(pad_to) if is_shape else [pad_to if n == axis else None for n in range(len(shape))]
    )
    if len(wanted) != len(shape):
        raise SpecError(
            f"pad_to is {pad_to!r}, but {name} has {len(shape)} axes. Give a size each."
        )
    wanted = [None if n in (None, -1) else arguments.integer("pad_to", n, 0) for n in wanted]
    for number, (size, limit) in enumerate(zip(shape, wanted, strict=True)):
        if "truncate" not in overlong and size is not None and limit is not None and size > limit:
            raise options.overlong_error(field, size, limit, number, "the padded size")
    target = [size if limit is None else limit for size, limit in zip(shape, wanted, strict=True)]
    exact: tuple[int, ...] = ()
    if field.is_inferred and pad_to is not None and not is_shape and len(shape) > 1:
        # A length implies static shapes, so the other, undeclared axes must match the first row's.
        first = first_shape() or target
        exact = tuple(number for number, size in enumerate(target) if size is None)
        target = [first[n] if size is None else size for n, size in enumerate(target)]
    return Rule(field, tuple(target), exact, None, axis, overlong=overlong)
