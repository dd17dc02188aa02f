"""Finds the types of values as JSON gives them, and turns those values into columns."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.readers import nested
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Spec, dtype_name
from jaxfeed.storage import limits

_NULL = type(None)
_DTYPES: dict[Any, Any] = {bool: bool, int: np.int64, float: np.float64, str: str, None: np.float64}


@dataclasses.dataclass
class Observed:
    """What has been seen at one place in the rows. The kind that came most often wins."""

    counts: dict[type, int] = dataclasses.field(default_factory=dict)
    fields: dict[str, Observed] = dataclasses.field(default_factory=dict)
    entries: Observed | None = None

    def add(self, value: Any, depth: int = 0) -> None:
        if depth > limits.NESTING:
            raise RecursionError
        if value is not None:
            self.counts[type(value)] = self.counts.get(type(value), 0) + 1
        if type(value) is dict:
            for key, entry in value.items():
                (self.fields.get(key) or self.fields.setdefault(key, Observed())).add(
                    entry, depth + 1
                )
        elif type(value) is list:
            self.entries = self.entries or Observed()
            # One of each kind says all there is to say about a long list of scalars.
            kinds = dict(zip(map(type, value), value, strict=True))
            for entry in value if dict in kinds or list in kinds else kinds.values():
                self.entries.add(entry, depth + 1)

    def untyped(self, path: str = "") -> list[str]:
        """Returns the dotted paths at which only nulls and empty lists have been seen."""
        if self.kind is dict:
            inner = (seen.untyped(f"{path}.{key}") for key, seen in self.fields.items())
            return list(itertools.chain.from_iterable(inner))
        if self.kind is list and self.entries:
            return self.entries.untyped(path)
        return [] if self.kind else [path[1:]]

    def expect(self, path: str) -> None:
        """Makes room for a field that has been named, as "a/b" or "a.b", but not seen."""
        if self.kind is list and self.entries:
            self.entries.expect(path)
        elif path not in self.fields and self.kind in (dict, None):
            self.counts[dict] = 1
            known = (key for key in self.fields if path.startswith((f"{key}/", f"{key}.")))
            key = next(known, path.partition(".")[0])
            inner = self.fields.setdefault(key, Observed())
            if key != path:
                inner.expect(path[len(key) + 1 :])

    @property
    def kind(self) -> type | None:
        counts = dict(self.counts)
        if float in counts:
            counts[float] += counts.pop(int, 0)
        return max(counts, key=counts.__getitem__, default=None)

    def leaves(
        self, keys: tuple[str, ...] = (), steps: tuple[Any, ...] = ()
    ) -> Iterator[tuple[Leaf, tuple[Any, ...]]]:
        """Yields each leaf with the way to it: a key for each object, and `None` for each list."""
        if self.kind is dict:
            for key, shape in self.fields.items():
                yield from shape.leaves((*keys, key), (*steps, key))
        elif self.kind is list:
            yield from (self.entries or Observed()).leaves(keys, (*steps, None))
        else:
            yield Leaf(keys, Spec([None] * steps.count(None), _DTYPES[self.kind])), steps


def with_types(found: Iterable[Leaf], types: Any) -> list[Leaf]:
    """Applies a `types=` argument, whose values are dtypes or `Spec`s."""
    found = list(found)
    if types is not None and not isinstance(types, Mapping):
        raise TypeError(f"types is {types!r}. Pass a dict from column names to dtypes.")
    under = nested.finder_of(found)
    for name, given in (types or {}).items():
        for number in under(name, "types"):
            spec = given if isinstance(given, Spec) else Spec(found[number].spec.shape, given)
            if spec.shape is None or not (spec.dtype is str or nested.is_real(spec)):
                raise SpecError(f"types[{name!r}] is {given!r}. Use str, bool or a number's dtype.")
            found[number] = dataclasses.replace(found[number], spec=spec, is_declared=True)
    return found


def column(rows: list[Any], steps: Iterable[Any], lists: NestedColumn) -> Column:
    """Returns the leaf that `steps` leads to in each row."""
    if lists.leaf.spec.dtype is object:
        return nested.objects((row.get(lists.leaf.keys[0]) for row in rows), len(rows))
    values = rows
    for step in steps:
        wanted: type = list if step is None else dict
        if (kinds := set(map(type, values))) - {wanted}:
            _check(values, kinds, {wanted}, lists, "a list" if step is None else "an object")
            if step is None:
                lists.note_nulls(_nulls(values))
            values = [wanted() if value is None else value for value in values]
        if step is None:
            lists.sizes.append(np.fromiter(map(len, values), np.int64, len(values)))
            values = list(itertools.chain.from_iterable(values))
        else:
            values = [value.get(step) for value in values]
    return lists.column(scalars(values, lists))


def scalars(values: list[Any], lists: NestedColumn) -> Array:
    """Returns Python values as an array of the leaf's dtype."""
    spec, kinds = lists.leaf.spec, set(map(type, values))
    family = "O" if spec.is_text else spec.storage.kind
    allowed: Any = {"O": {str}, "b": {bool}, "i": {int}, "u": {int}}.get(family, {int, float})
    if family in "iu" and float in kinds:  # pandas writes 3.0 in a column that has a null
        values = [_as_integer(value) if type(value) is float else value for value in values]
        kinds = set(map(type, values))
    elif family == "O" and lists.leaf.is_declared and kinds & {bool, int, float}:
        values = [json.dumps(v) if type(v) in (bool, int, float) else v for v in values]
        kinds = set(map(type, values))
    _check(values, kinds, allowed, lists, dtype_name(spec.dtype))
    nulls = _nulls(values) if _NULL in kinds else None
    if nulls is not None:
        lists.note_nulls(nulls)
        values = [0 if value is None else value for value in values]
    dtype = spec.storage if family in "Obiu" else np.dtype(np.float64)
    try:
        found = np.fromiter(values, dtype, len(values))
    except OverflowError:
        top: Any = np.iinfo(dtype.str) if family in "iu" else np.finfo(dtype)
        low, high = int(top.min), int(top.max)
        place = next(n for n, v in enumerate(values) if type(v) is int and not low <= v <= high)
        why = f"holds {reprlib.repr(values[place])}, which does not fit {dtype}. {_cure(lists)}"
        raise lists.refuse(place, why) from None
    if int in kinds and family == "f" and not lists.leaf.is_declared:
        for place in np.flatnonzero(np.abs(found) >= 2**53).tolist():
            if type(values[place]) is int and values[place] != float(values[place]):
                why = f"holds {values[place]}, which its column of floats cannot hold exactly"
                raise lists.refuse(
                    place, f'{why}. Pass types={{{lists.leaf}: "int64"}}, or "float64"'
                )
    found = found if dtype == spec.storage else nested.narrowed(found, lists)
    if nulls is not None:
        found[nulls] = lists.leaf.fill
    return found


def _as_integer(value: float) -> int | float | None:
    """In a column of integers, NaN stands for a null."""
    if math.isnan(value):
        return None
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def _nulls(values: list[Any]) -> Array:
    return np.fromiter((value is None for value in values), bool, len(values))


def _cure(lists: NestedColumn) -> str:
    if lists.leaf.is_declared:
        return "Mend the record, or give the column a type that holds all its values"
    return f"If the record is right, pass types={{{lists.leaf}: ...}}"


def _check(
    values: list[Any], kinds: set[type], allowed: set[type], lists: NestedColumn, name: str
) -> None:
    if wrong := kinds - allowed - {_NULL}:
        place = next(place for place, value in enumerate(values) if type(value) in wrong)
        cure = _cure(lists)
        if allowed & {list, dict} or type(values[place]) in (list, dict):  # no dtype holds both
            cure += f"; for values of several kinds, pass objects=[{lists.leaf.keys[0]!r}]"
        raise lists.refuse(place, f"holds {reprlib.repr(values[place])}, not {name}. {cure}")
