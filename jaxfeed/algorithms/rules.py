"""Decides, once for a plan, what size each axis of each field takes in a batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxfeed import arguments
from jaxfeed.algorithms import options
from jaxfeed.algorithms.options import Padding
from jaxfeed.errors import SpecError
from jaxfeed.rows.spec import Field, Schema, Shape

# Returns the shapes that so many first rows share, leaf by leaf, if there are rows. It may be slow.
FirstShapes: TypeAlias = Callable[[int], Sequence[Any] | None]

_ROWS_TO_SEE_VARIATION = 64  # it decides which fields are padded: never change it


@dataclasses.dataclass(frozen=True)
class Rule:
    """How one field is made uniform.

    Attributes:
        target: The size of each axis, with `None` for the longest in the batch.
        exact: The axes that are not padded: every row must have the target's size already.
        axis: The axis that counts as the row's length, or `None` if the field is not padded.
        bucketed: That axis takes one of the widths, the last of which is in `target`.
    """

    field: Field
    target: Shape | None
    exact: tuple[int, ...]
    fill: Any
    axis: int | None = None
    bucketed: bool = False


def unpadded(schema: Schema, first_shapes: FirstShapes) -> list[Rule]:
    """Returns the rules of a plain batch, in which all rows have the first one's shapes."""
    declared = [field.spec.shape for field in schema.fields]
    shapes = None if all(field.spec.is_fixed for field in schema.fields) else first_shapes(1)
    return [_as_it_is(*pair) for pair in zip(schema.fields, shapes or declared, strict=True)]


def _as_it_is(field: Field, shape: Shape | None) -> Rule:
    return Rule(field, shape, tuple(range(len(shape or ()))), field.spec.zero)


def padded(schema: Schema, padding: Padding, first_shapes: FirstShapes) -> list[Rule]:
    targets = options.per_field("pad_to", padding.pad_to, schema.structure)
    fills = options.per_field("fill", padding.fill, schema.structure)
    varying = [n for n, field in enumerate(schema.fields) if not field.spec.is_fixed]
    steady = _steady(schema, padding, varying, targets, first_shapes)
    varying = [number for number in varying if number not in steady]
    # An option for all fields is for those that vary or, if none does, for all that have an axis.
    candidates = varying or [n for n, field in enumerate(schema.fields) if field.spec.shape]
    bucketed = _bucketed(schema, padding, candidates, targets)
    rules = []
    for number, field in enumerate(schema.fields):
        target, alone = targets[number]
        if number in bucketed:
            assert padding.widths is not None
            target = padding.widths[-1]
        elif not alone and number not in candidates:
            target = None
        if target is None and (field.spec.is_fixed or number in steady):
            rules.append(_as_it_is(field, steady.get(number, field.spec.shape)))
            continue
        rule = _rule(
            field, target, padding.overlong, functools.partial(_first, first_shapes, number)
        )
        fill = options.filler(field, *fills[number])
        rules.append(dataclasses.replace(rule, fill=fill, bucketed=number in bucketed))
    return rules


def _steady(
    schema: Schema,
    padding: Padding,
    free: list[int],
    targets: list[tuple[Any, bool]],
    first_shapes: FirstShapes,
) -> dict[int, Shape]:
    """Returns the shapes of undeclared fields that stay the same while others vary.

    One size for all fields is meant for the sequences, not for an embedding beside them.
    """
    for_all = padding.widths or any(given is not None and not alone for given, alone in targets)
    guessed = [
        n for n in free if schema.fields[n].guessed and (targets[n][0] is None or not targets[n][1])
    ]
    if not (for_all and guessed and len(free) > 1):
        return {}
    shapes = first_shapes(_ROWS_TO_SEE_VARIATION) or ()
    steady = {n: shapes[n] for n in guessed if shapes and shapes[n] and None not in shapes[n]}
    return steady if len(steady) < len(free) else {}


def _first(first_shapes: FirstShapes, number: int) -> tuple[int, ...] | None:
    return shapes[number] if (shapes := first_shapes(1)) else None


def _bucketed(
    schema: Schema, padding: Padding, candidates: list[int], targets: list[tuple[Any, bool]]
) -> list[int]:
    if padding.widths is None:
        return []
    paths = [field.path for field in schema.fields]
    if padding.by is None:
        found = [n for n in candidates if targets[n][0] is None or len(candidates) == 1]
    else:
        names = padding.by if isinstance(padding.by, list | tuple) else [padding.by]
        found = [schema.find(name, "by") for name in names]
    if not found:
        raise SpecError(
            f"No field of {schema.structure} is left to take the widths: each is a scalar or has "
            "a pad_to. Name one with by=."
        )
    for number in found:
        if targets[number][0] is not None and targets[number][1]:
            raise SpecError(
                f"row{paths[number]} takes the widths, so it cannot also have a pad_to."
            )
    return found


def _rule(
    field: Field, given: Any, overlong: str, first_shape: Callable[[], tuple[int, ...] | None]
) -> Rule:
    name, shape = f"row{field.path}", field.spec.shape
    is_shape = isinstance(given, list | tuple)
    if shape is None and not is_shape:
        raise SpecError(
            f"{name} has no fixed rank. Give its padded shape in pad_to, or reshape it."
        )
    if isinstance(given, Mapping) or shape == ():
        raise SpecError(f"pad_to is {given!r} for {name}, whose shape is {shape}. Leave it out.")
    shape = (None,) * len(given) if shape is None else shape
    axis = shape.index(None) if None in shape else 0
    wanted = list(given) if is_shape else [given if n == axis else None for n in range(len(shape))]
    if len(wanted) != len(shape):
        raise SpecError(f"pad_to is {given!r}, but {name} has {len(shape)} axes. Give a size each.")
    wanted = [None if n in (None, -1) else arguments.integer("pad_to", n, 0) for n in wanted]
    for number, (size, limit) in enumerate(zip(shape, wanted, strict=True)):
        if overlong != "truncate" and size is not None and limit is not None and size > limit:
            raise options.overlong_error(field, size, limit, number, "the padded size")
    target = [size if limit is None else limit for size, limit in zip(shape, wanted, strict=True)]
    exact: tuple[int, ...] = ()
    if field.guessed and given is not None and not is_shape and len(shape) > 1:
        # A length promises static shapes, so the axes that nobody declared keep the first row's.
        first = first_shape() or target
        exact = tuple(number for number, size in enumerate(target) if size is None)
        target = [first[n] if size is None else size for n, size in enumerate(target)]
    return Rule(field, tuple(target), exact, None, axis)
