"""Turns nested lists, held as sizes and values, into columns, under the rule for nulls."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.rows import leaves, ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.indices import first
from jaxfeed.rows.spec import PYTHON_OBJECT, Array, Field, Schema, Spec
from jaxfeed.storage import limits


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of a file's rows.

    Attributes:
        keys: The column, then the fields within it. Lists on the way become axes of the leaf.
        fill: What stands for a null, or `None` if a null makes the record bad.
        is_declared: The user gave its type.
        is_promoted: Its type differs between the files, and `spec` has the widest.
    """

    keys: tuple[str, ...]
    spec: Spec
    fill: Any = None
    is_declared: bool = False
    is_promoted: bool = False

    def __str__(self) -> str:
        return repr(".".join(self.keys))


L = TypeVar("L", bound=Leaf)


def chosen(reader: str, columns: Any, available: Sequence[str], where: str) -> list[str]:
    """Checks a `columns=` argument."""
    if columns is None:
        return list(available)
    names = list(dict.fromkeys([columns] if isinstance(columns, str) else columns))
    known = set(available)
    if missing := [name for name in names if name not in known]:
        raise SpecError(
            f"{reader}: there is no column {missing[0]!r} in {where}. Choose among "
            f"{list(available)[:100]}."
        )
    if not names:
        raise SpecError(f"{reader}: columns is empty. Name at least one, or omit it for all.")
    return names


def chosen_objects(reader: str, objects: Sequence[str], read: Collection[str]) -> None:
    """Checks an `objects=` argument."""
    for name in (name for name in objects if name not in read):
        raise SpecError(
            f"{reader}: objects names {name!r}, but the columns read are {list(read)[:100]}."
        )


def with_fills(found: Iterable[L], nulls: Any) -> list[L]:
    """Applies a `nulls=` argument. A name covers all the leaves under it."""
    found = list(found)
    if not isinstance(nulls, Mapping):
        if not isinstance(nulls, str) or nulls not in ("error", "zero"):
            raise SpecError(f'nulls is {nulls!r}. Use "error", "zero", or {{column: value}}.')
        return (
            found
            if nulls == "error"
            else [
                dataclasses.replace(f, fill=f.spec.zero) if f.spec.dtype is not object else f
                for f in found
            ]
        )
    under = finder_of(found)
    for name, value in sorted(nulls.items(), key=lambda pair: len(pair[0])):
        for number in under(name, "nulls"):
            spec = Spec((), found[number].spec.dtype)
            fill = leaves.conform(value, spec, f"nulls[{name!r}]")[()]
            found[number] = dataclasses.replace(found[number], fill=fill)
    return found


def finder_of(leaves: Sequence[Leaf]) -> Callable[[str, str], list[int]]:
    """Returns a function from a column's name or "outer/inner" to the numbers of its leaves."""
    numbers = collections.defaultdict(list)
    for number, leaf in enumerate(leaves):
        joins = ("{}/{}".format, "{}.{}".format)
        for name in {own for join in joins for own in itertools.accumulate(leaf.keys, join)}:
            numbers[name].append(number)

    def under(name: str, option: str) -> list[int]:
        if name not in numbers:
            names = ["/".join(leaf.keys) for leaf in leaves[:100]]
            raise SpecError(f"{option} names {name!r}, but the columns read are {names}.")
        return numbers[name]

    return under


def arranged(found: Iterable[Leaf]) -> tuple[Schema, tuple[Leaf, ...]]:
    """Returns the schema of dict rows with these leaves, and the leaves in its order."""
    root: dict[str, Any] = {}
    for leaf in found:
        node = root
        for key in leaf.keys[:-1]:
            node = node.setdefault(key, {})
        node[leaf.keys[-1]] = Field("", leaf.spec, tag=leaf, given_as="stored list")
    schema = Schema.of(root)
    return schema, tuple(field.tag for field in schema.fields)


def as_written(found: Iterable[Leaf], names: Collection[str]) -> tuple[Schema, tuple[Leaf, ...]]:
    """Returns `arranged`, with each named column as one leaf of Python lists and dicts."""
    leaves = {leaf.keys[:1] if leaf.keys[0] in names else leaf.keys: leaf for leaf in found}
    return arranged(
        Leaf(keys, PYTHON_OBJECT) if keys[0] in names else leaf for keys, leaf in leaves.items()
    )


def is_real(spec: Spec) -> bool:
    """Whether a spec's dtype is bool, an integer or a float."""
    return spec.storage.kind in "biuf" or spec.storage.name == "bfloat16"


@dataclasses.dataclass
class NestedColumn:
    """A leaf of some rows, taken apart one level at a time.

    Attributes:
        sizes: For each level so far, the entries in each of its lists.
        filled: Rows in which a null has been replaced.
    """

    leaf: Leaf
    sizes: list[Array] = dataclasses.field(default_factory=list)
    filled: list[Array] = dataclasses.field(default_factory=list)

    def rows_of(self, places: Any) -> Array:
        """Returns the row that holds each of some entries of the deepest level so far."""
        for sizes in reversed(self.sizes):
            places = np.searchsorted(np.cumsum(sizes), places, side="right")
        return np.asarray(places)

    def refuse(self, place: int, why: str) -> BadRecordError:
        return BadRecordError(int(self.rows_of(place)), f"{self.leaf} {why}")

    def note_nulls(self, mask: Array) -> None:
        if (place := first(mask)) is not None:
            if self.leaf.fill is None:
                cure = f'nulls={{{self.leaf}: value}} or nulls="zero"'
                raise self.refuse(
                    place, f"is null or missing. Pass {cure}, or leave it out of columns="
                )
            self.filled.append(self.rows_of(np.flatnonzero(mask)))

    def column(self, values: Array) -> Column:
        """Returns the rows. Uneven lists are evened out with the fill, if there is one."""
        if not self.sizes:
            return values
        declared, count = self.leaf.spec.shape or (), len(self.sizes[0])
        rest = [
            n if n is not None else int(s[0]) if len(s) else 0
            for n, s in zip(declared, self.sizes, strict=True)
        ][1:]
        if all((sizes == n).all() for n, sizes in zip(rest, self.sizes[1:], strict=True)):
            if declared[0] is None and (self.sizes[0].all() or None not in declared[1:]):
                offsets = ragged.offsets_of(self.sizes[0])
                return ragged.unchecked(values.reshape(offsets[-1], *rest), offsets)
            if declared[0] is not None and (self.sizes[0] == declared[0]).all():
                return values.reshape(count, declared[0], *rest)
        return self._evened(values, declared, count)

    def _evened(self, values: Array, declared: Sequence[int | None], count: int) -> Column:
        shapes = np.zeros((count, len(declared)), np.int64)
        owners = [np.arange(count)]
        for axis, (size, sizes) in enumerate(zip(declared, self.sizes, strict=True)):
            shapes[:, axis] = size or 0
            if size is None:
                np.maximum.at(shapes[:, axis], owners[-1], sizes)
            wanted = shapes[owners[-1], axis]
            wrong = sizes != wanted if self.leaf.fill is None else sizes > wanted
            if (place := first(wrong)) is not None:
                cure = (
                    "To pad them, give it a value in nulls=" if size is None else "Check its spec"
                )
                why = f"has a list of {sizes[place]} where {wanted[place]} are expected. {cure}"
                raise BadRecordError(owners[-1][place], f"{self.leaf} {why}")
            self.filled.append(owners[-1][sizes != wanted])
            owners.append(np.repeat(owners[-1], sizes))
        if (row := first(shapes.prod(axis=1, dtype=float) > limits.PADDED_ENTRIES)) is not None:
            why = f"would pad to {shapes[row].tolist()}, over the limit of {limits.PADDED_ENTRIES}"
            raise BadRecordError(row, f"{self.leaf} {why} entries")
        places = np.zeros(count, np.int64)
        for axis, sizes in enumerate(self.sizes):
            starts = places * shapes[owners[axis], axis] - ragged.offsets_of(sizes)[:-1]
            places = np.repeat(starts, sizes) + np.arange(len(owners[axis + 1]))
        edges = ragged.offsets_of(shapes.prod(axis=1))
        out = np.empty(edges[-1], values.dtype)
        out[...] = self.leaf.spec.zero if self.leaf.fill is None else self.leaf.fill
        out[edges[owners[-1]] + places] = values
        return list(map(np.reshape, np.split(out, edges[1:-1]), shapes))


def count_filled(request: ReadRequest, filled: Sequence[Array]) -> None:
    if filled and not request.lengths:
        request.count("filled_rows", np.unique(np.concatenate(filled)))


def objects(values: Iterable[Any], count: int) -> Array:
    return np.fromiter(values, object, count)


def narrowed(values: Array, lists: NestedColumn, allocate: Allocate = np.empty) -> Array:
    """Casts numbers to the leaf's dtype. Floats may round, but nothing may wrap or overflow."""
    out = allocate(values.shape, lists.leaf.spec.storage)
    with np.errstate(over="ignore", invalid="ignore"):
        out[...] = values
    lost = out != values if out.dtype.kind in "biu" else np.isfinite(values) & ~np.isfinite(out)
    if (place := first(lost)) is not None:
        raise lists.refuse(place, f"holds {values[place]}, which does not fit {out.dtype}")
    return out
