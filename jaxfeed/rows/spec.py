"""`Spec` describes one leaf of a row, and `Schema` describes a whole row."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from jaxfeed import arguments
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.rows import tree

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int | None, ...]
# What a user's code gave, or "stored list" for what was a list in its file and is read as an array.
GivenAs: TypeAlias = Literal[
    "array", "number", "list", "list of arrays", "list of images", "tensor", "stored list"
]
DType: TypeAlias = "np.dtype[Any] | type[str] | type[bytes]"


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Spec:
    """The shape and dtype of one leaf of a row. Dicts and tuples of them describe a whole row.

    Attributes:
        shape: The size of each axis, with `None` for a free axis, whose size may vary from row to
            row. A shape of `None` allows any rank.
        dtype: A NumPy dtype, or `str` or `bytes`.
    """

    shape: Shape | None
    dtype: DType

    def __init__(self, shape: Iterable[int | None] | None, dtype: npt.DTypeLike) -> None:
        if shape is not None:
            if not isinstance(shape, Iterable):
                raise TypeError(f"A Spec's shape is a tuple. Write ({shape!r},), not {shape!r}.")
            name = "A Spec's axis (None for a free one)"
            shape = tuple(n if n is None else arguments.integer(name, n, 0) for n in shape)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", _canonical(dtype))

    @property
    def is_text(self) -> bool:
        """Whether the dtype is `str` or `bytes`."""
        return isinstance(self.dtype, type)

    @property
    def is_fixed(self) -> bool:
        """Whether the rank and the size of every axis are known."""
        return self.shape is not None and None not in self.shape

    @property
    def storage(self) -> np.dtype[Any]:
        """The dtype of the arrays that hold this leaf: `object` for `str` and `bytes`."""
        return np.dtype(object) if isinstance(self.dtype, type) else self.dtype

    @property
    def zero(self) -> Any:
        """The default padding value: 0, `False` or the empty string."""
        return self.dtype() if isinstance(self.dtype, type) else np.zeros((), self.dtype)[()]

    def admits(self, shape: Sequence[int | None]) -> bool:
        """Returns whether an array of this shape fits the spec."""
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        for axis, want in enumerate(self.shape):  # runs for every row; `all` costs twice as much
            if want is not None and want != shape[axis]:
                return False
        return True

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return self.shape == other.shape and self.dtype == other.dtype

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {dtype_name(self.dtype)})"


def _canonical(dtype: Any) -> DType:
    try:
        parsed: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        import ml_dtypes  # noqa: F401  (registers "bfloat16" and others; slow to import)

        parsed = np.dtype(dtype)
    if dtype is None or parsed.kind == "O":
        raise SpecError(f"A Spec's dtype cannot be {dtype!r}. Use a NumPy dtype, str or bytes.")
    if parsed.kind in "UT":
        return str
    if parsed.kind == "S":
        return bytes
    return parsed if parsed.isnative else parsed.newbyteorder("=")


SpecTree: TypeAlias = Spec | Mapping[Any, "SpecTree"] | tuple["SpecTree", ...]


# The spec of a value that is no array, such as a list of dicts. It can be passed on to a function.
PYTHON_OBJECT = Spec((), str)
object.__setattr__(PYTHON_OBJECT, "dtype", object)


def dtype_name(dtype: DType) -> str:
    return dtype.__name__ if isinstance(dtype, type) else str(dtype)


@dataclasses.dataclass(frozen=True)
class Field:
    """One leaf of a row, and its path in the row.

    Attributes:
        is_inferred: Whether the spec was inferred. Its axes are then free only because nobody
            declared them, and all rows may still have one shape.
        given_as: What the first row held here. The next function gets the same kind of value.
        lists_at: For each list of dicts that it was given in, how many keys lead from there to it.
        complaint: Why the field cannot be batched or stored, if it cannot.
        tag: A marker by which the node that added or reshaped this field can find it again.
    """

    path: str
    spec: Spec
    is_inferred: bool = False
    tag: Any = dataclasses.field(default=None, compare=False)
    given_as: GivenAs | None = dataclasses.field(default=None, compare=False)
    lists_at: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    complaint: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(frozen=True)
class Schema:
    """The tree structure of a row, and its fields. Lists of columns follow the fields' order."""

    structure: tree.Structure
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, described: Any) -> Schema:
        """Returns the schema of a tree of `Spec`s or `Field`s."""
        structure, leaves = tree.flatten(described)
        fields = []
        for path, leaf in zip(structure.paths(), leaves, strict=True):
            if isinstance(leaf, Field):
                fields.append(dataclasses.replace(leaf, path=path))
            elif isinstance(leaf, Spec):
                fields.append(Field(path, leaf))
            else:
                raise SpecError(
                    f"spec{path} is {leaf!r}. A spec is a jf.Spec(shape, dtype), or dicts and "
                    "tuples of them."
                )
        if not fields:
            raise SpecError(f"A row needs at least one field, but {described!r} has none.")
        if any(field.spec.dtype is object for field in fields):
            structure = structure.with_objects(field.spec.dtype is object for field in fields)
        return cls(structure, tuple(fields))

    @lazy
    def objects(self) -> list[str]:
        """The top-level fields that hold Python objects."""
        fields = self.field_tree().items() if self.structure.kind is dict else ()
        return [name for name, f in fields if isinstance(f, Field) and f.spec.dtype is object]

    def with_objects(self, names: Iterable[str]) -> Schema:
        """Returns this schema with those of the named top-level fields that it has as objects."""
        if not (own := [name for name in names if name in self.structure.keys]):
            return self
        return Schema.of(self.field_tree() | dict.fromkeys(own, PYTHON_OBJECT))

    def require_arrays(self) -> None:
        """Refuses rows that still hold a Python object, which cannot be batched, stored or sent."""
        for field in self.fields:
            if field.spec.dtype is object or field.complaint:
                raise SpecError(
                    field.complaint
                    or f"row{field.path} holds Python lists and dicts. Turn it into arrays in a "
                    "map, such as jf.text.chat, or into a string with json.dumps, or leave it out."
                )

    def spec_tree(self) -> Any:
        return self.structure.build([field.spec for field in self.fields])

    def field_tree(self) -> Any:
        return self.structure.build(self.fields)

    def with_shapes(self, shapes: Iterable[Shape | None]) -> Schema:
        fields = zip(self.fields, shapes, strict=True)
        return Schema(
            self.structure, tuple(Field(f.path, Spec(shape, f.spec.dtype)) for f, shape in fields)
        )

    def extended(self, added: Mapping[str, Spec | Field], by: str) -> Schema:
        """Returns this schema with more top-level fields. `by` names the operation, for errors."""
        if self.structure.kind is not dict:
            raise SpecError(
                f"{by} adds the fields {list(added)}, so it needs dict rows, but the rows are "
                f'{self.structure}. Name them first: .map(lambda x: {{"x": x}}, batched=True).'
            )
        if taken := [name for name in added if name in self.structure.keys]:
            raise SpecError(f"{by} adds {taken}, which the rows already have. Rename that field.")
        return Schema.of({**self.field_tree(), **added})

    def with_siblings(self, added: dict[int, dict[str, Spec]], by: str) -> Schema:
        """Returns this schema with a `<name><suffix>` field for each `added[number][suffix]`.

        `<name>` is the key of field `number`. Each new field is tagged `(number, suffix)`, and each
        existing field is tagged with its own number and "". `by` names the operation, for errors.
        """
        numbers = {id(field): number for number, field in enumerate(self.fields)}

        def add_siblings(node: Any, in_dict: bool = False) -> Any:
            if isinstance(node, Field):
                if not in_dict and numbers[id(node)] in added:
                    raise SpecError(
                        f"{by} adds fields named after row{node.path}, so it needs dict rows, but "
                        f'they are {self.structure}. Name them: .map(lambda x: {{"x": x}}).'
                    )
                return dataclasses.replace(node, tag=(numbers[id(node)], ""))
            if node is None:
                return None
            if isinstance(node, tuple):
                return getattr(node, "_make", tuple)(map(add_siblings, node))
            result = {key: add_siblings(child, in_dict=True) for key, child in node.items()}
            for key, child in node.items():
                for suffix, spec in added.get(numbers.get(id(child), -1), {}).items():
                    if (name := f"{key}{suffix}") in result:
                        raise SpecError(
                            f"{by} adds {name!r}, which the rows have. Rename that one."
                        )
                    result[name] = Field("", spec, tag=(numbers[id(child)], suffix))
            return result

        return Schema.of(add_siblings(self.field_tree()))

    def under(self, name: Any, option: str) -> range:
        """Returns the numbers of the fields in what `name` names. See `Structure.keys_of`."""
        keys = () if name == "" and self.structure.kind is None else self.structure.keys_of(name)
        if keys is None:
            raise SpecError(
                f"{option} is {name!r}, but the rows are {self.structure}. Name a field, and a "
                'nested one as "a/b".'
            )
        return self.structure.leaves_under(keys)

    def find(self, name: Any, option: str) -> int:
        """Returns the number of the one field that `name` names."""
        if len(numbers := self.under(name, option)) != 1:
            inner = [self.fields[number].path for number in numbers]
            raise SpecError(f'{option} is {name!r}, which holds {inner}. Name one, as in "a/b".')
        return numbers[0]

    def columns_of(self, other: Schema) -> list[int | None]:
        """Returns each of these fields' numbers in `other`, with `None` for any it lacks."""
        numbers = {field.path: number for number, field in enumerate(other.fields)}
        return [numbers.get(field.path) for field in self.fields]


def joined(schemas: dict[str | int, Schema], by: str) -> Schema:
    """Returns a schema that admits the rows of every part. Shapes may differ, but not dtypes."""
    (first, result), *others = schemas.items()
    fields = list(result.fields)
    for number, schema in others:
        if schema.structure != result.structure:
            raise SpecError(
                f"{by}: part {number!r} has rows {schema.structure}, but part {first!r} has "
                f"{result.structure}. Use map to give all parts the same fields."
            )
        for column, (ours, theirs) in enumerate(zip(fields, schema.fields, strict=True)):
            if ours.spec.dtype != theirs.spec.dtype:
                raise SpecError(
                    f"{by}: row{ours.path} is {dtype_name(theirs.spec.dtype)} in part {number!r}, "
                    f"but {dtype_name(ours.spec.dtype)} in part {first!r}. Use map to cast one."
                )
            spec = ours.spec
            if spec.dtype is not object:
                spec = Spec(loosened(spec.shape, theirs.spec.shape), spec.dtype)
            is_alike = (ours.given_as, ours.lists_at) == (theirs.given_as, theirs.lists_at)
            fields[column] = dataclasses.replace(
                ours,
                spec=spec,
                is_inferred=ours.is_inferred or theirs.is_inferred,
                given_as=ours.given_as if is_alike else "stored list",
                lists_at=ours.lists_at if is_alike else (),
                complaint=ours.complaint or theirs.complaint,
            )
    return Schema(result.structure, tuple(fields))


def loosened(one: Shape | None, other: Shape | None) -> Shape | None:
    """Returns the most specific shape that admits both shapes."""
    if one is None or other is None or len(one) != len(other):
        return None
    return tuple(a if a == b else None for a, b in zip(one, other, strict=True))
