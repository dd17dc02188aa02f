"""Collects rows that arrive one at a time into columns, and checks each against the schema."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.rows import columns, leaves, tree
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.marked_arrays import (
    PALETTE_MODES,
    GuardedArray,
    ImageArray,
    is_pillow_image,
    pixels_of,
)
from jaxfeed.rows.spec import PYTHON_OBJECT, Array, Field, GivenAs, Schema, Spec

# NumPy gives up the GIL to copy a row. Up to this size, that costs more than the copy does.
_SMALL_ROW_BYTES = 1 << 14


def infer(rows: Iterable[Any]) -> Schema:
    """Infers a schema from the first of `rows`: its structure, dtypes and ranks.

    An empty list has no dtype, so further rows are read while any field has held nothing else.
    """
    rows = iter(rows)
    first_row = next(rows)
    structure, values = tree.flatten(tuple(first_row) if _is_tuple(first_row) else first_row)
    while any(map(_has_no_type, values)):
        try:
            later = structure.flatten(next(rows))
        except (StopIteration, tree.StructureMismatchError):
            break
        values = [
            b if _has_no_type(a) and not _has_no_type(b) else a
            for a, b in zip(values, later, strict=True)
        ]
    fields = [
        _field("row" + path, value) for path, value in zip(structure.paths(), values, strict=True)
    ]
    return Schema.of(structure.build(fields))


def _has_no_type(value: Any) -> bool:
    """An empty array of objects may be one of `str` or of `bytes`."""
    return leaves.is_blank(value) or (
        isinstance(value, np.ndarray) and not value.size and value.dtype == object
    )


def _field(name: str, value: Any) -> Field:
    is_image = is_pillow_image(value)
    try:
        array, dtype = leaves.to_array(pixels_of(value) if is_image else value, name)
    except SpecError as error:
        if value is None:  # a function that returns nothing
            raise
        return Field("", PYTHON_OBJECT, True, given_as="array", complaint=str(error))
    spec = Spec([None] * array.ndim, np.int64 if leaves.is_blank(value) else dtype)
    complaint = leaves.palette_complaint(name) if is_image and value.mode in PALETTE_MODES else ""
    return Field("", spec, True, given_as=_given_as(value), complaint=complaint)


def _given_as(value: Any) -> GivenAs:
    if type(value) is list:
        if value and is_pillow_image(value[0]):
            return "list of images"
        return "list of arrays" if value and isinstance(value[0], np.ndarray) else "list"
    if type(value).__module__ == "torch" and "bfloat16" not in str(value.dtype):
        return "tensor"
    is_number = isinstance(value, int | float | complex) and not isinstance(value, np.generic)
    return "number" if is_number else "array"


def _declared_pixels(image: Any, spec: Spec) -> Any:
    """A spec that fits an image's own channels, such as a palette's indices, asks for those."""
    return own if spec.admits((own := np.asarray(image)).shape) else pixels_of(image)


def _is_tuple(row: Any) -> bool:
    """Whether a row is a list of unlike things, such as PyTorch's `[image, label]`."""
    if type(row) is not list or (
        len(kinds := set(map(type, row))) == 1 and np.ndarray not in kinds
    ):
        return False
    return _field("row", row).spec is PYTHON_OBJECT


def flatten_row(schema: Schema, row: Any, noun: str = "row") -> list[Any]:
    try:
        return schema.structure.flatten(row)
    except tree.StructureMismatchError:
        raise SpecError(
            f"The {noun} is {tree.Structure.of(row)}, but {schema.structure} is expected"
            f"{hint(schema.fields[0])}. Give every {noun} the same fields."
        ) from None


def hint(field: Field) -> str:
    """Returns a clause for error messages, if the field's spec was inferred from the first row."""
    return ", as in the first row" if field.is_inferred else ""


class Collator:
    """Builds columns from rows.

    Each row is copied as it is added, so its producer may reuse its buffers. Up to `capacity` rows
    are written straight into the result. More than that cost a second copy.
    """

    def __init__(self, schema: Schema, capacity: int, allocate: Allocate = np.empty) -> None:
        self._schema, self._capacity = schema, capacity
        self._builders = [_ColumnBuilder(field, capacity, allocate) for field in schema.fields]
        self._finished: list[list[Column]] = []
        self._row = 0

    def __len__(self) -> int:
        return len(self._finished) * self._capacity + self._row

    def add(self, row: Any) -> None:
        if self._row == self._capacity:
            self._finished.append([builder.finish(self._row) for builder in self._builders])
            self._row = 0
        for builder, value in zip(self._builders, flatten_row(self._schema, row), strict=True):
            builder.put(self._row, value)
        self._row += 1

    def fill(self, result_of: Callable[[int], Any], check_open: Callable[[], None]) -> None:
        """Adds `result_of(n)` for each `n` below the capacity. After an error, `len` is that `n`.

        A flat row that is just like the earlier ones takes a path with no further calls.
        """
        structure, arrays = self._schema.structure, (np.ndarray, GuardedArray)
        kind: Any = structure.kind if structure.is_flat else None
        count = len(structure.keys)
        alike: list[Any] = []
        for row in range(self._capacity):
            self._row = row
            check_open()
            result = result_of(row)
            if alike and type(result) is kind and len(result) == count:
                try:
                    for key, dense, shape, dtype, scalar_type, raw, size in alike:
                        value = result[key]
                        if type(value) is scalar_type:
                            dense[row] = value
                        elif not (
                            type(value) in arrays and value.shape == shape and value.dtype is dtype
                        ):
                            break
                        elif size:
                            raw[row * size : row * size + size] = value.tobytes()
                        else:
                            dense[row] = value
                    else:
                        continue
                except (KeyError, OverflowError):  # `add` says what is wrong
                    pass
            self.add(result)
            if kind in (dict, tuple) and (alike or not row):
                pairs = zip(structure.keys, self._builders, strict=True)
                alike = [(key, *each) for key, builder in pairs if (each := builder.alike())]
                alike = alike if len(alike) == count else []
        self._row = self._capacity

    def columns(self) -> list[Column]:
        last = [builder.finish(self._row) for builder in self._builders]
        return [columns.concatenate(parts) for parts in zip(*self._finished, last, strict=True)]


class _Alike(NamedTuple):
    """A dense column, with the shape, dtype and scalar type of the values that need no checks.

    Attributes:
        raw: The column's bytes, if its rows are small. `size` is then the bytes in a row.
    """

    dense: Array
    shape: Any
    dtype: Any
    scalar_type: type | None
    raw: memoryview | None = None
    size: int = 0


class _ColumnBuilder:
    """Writes rows straight into a dense array until one differs in shape from the first."""

    def __init__(self, field: Field, capacity: int, allocate: Allocate) -> None:
        self._field, self._capacity, self._allocate = field, capacity, allocate
        self._dtype = field.spec.storage
        self._dense: Array | None = None
        self._shape: tuple[int, ...] | None = None
        self._rows: list[Array] | None = None
        self._scalar_type: type | None = None

    def put(self, row: int, value: Any) -> None:
        if (kind := type(value)) is GuardedArray:
            value, kind = value.view(np.ndarray), np.ndarray
        # The fast path skips the checks for a value that is just like the earlier ones.
        if (
            row
            and self._dense is not None
            and (
                (kind is self._scalar_type and (kind is not int or -(2**63) <= value < 2**63))
                or (
                    kind is np.ndarray
                    and value.shape == self._shape
                    and value.dtype == self._dtype
                    and not self._dtype.hasobject
                )
            )
        ):
            self._dense[row] = value
            return
        spec = self._field.spec
        is_plain = kind is np.ndarray and value.dtype is spec.dtype and spec.admits(value.shape)
        if row and is_plain and self._dense is None and self._rows is not None:
            self._rows[row:] = [value.copy()]
            return
        image = None
        if spec.dtype is not object and is_pillow_image(value):
            image = ImageArray.of(value) if self._field.is_inferred else None
            value = _declared_pixels(value, spec) if image is None else image
        if image is not None and image.dtype == spec.dtype:  # a function may yet convert it
            array: Array = image
        else:
            array = leaves.conform(value, spec, "row" + self._field.path, hint(self._field))
        if row == 0:
            self._start(array, image is None)
        if self._dense is not None and (array.shape != self._shape or image is not None):
            self._rows, self._dense = columns.arrays(self._dense[:row]), None
        if self._dense is not None:
            self._dense[row, ...] = array
            if array.ndim == 0 and _always_fits(kind, spec):
                self._scalar_type = kind
        else:
            assert self._rows is not None
            self._rows[row:] = [array.copy() if image is None else image]

    def alike(self) -> _Alike | None:
        if (dense := self._dense) is None:
            return None
        dtype, size = None if self._dtype.hasobject else self._dtype, dense[:1].nbytes
        if dtype is None or not 0 < size <= _SMALL_ROW_BYTES or not dense.flags.c_contiguous:
            return _Alike(dense, self._shape, dtype, self._scalar_type)
        raw = dense.reshape(-1).view(np.uint8).data
        return _Alike(dense, self._shape, dtype, self._scalar_type, raw, size)

    def _start(self, first: Array, may_be_dense: bool) -> None:
        self._dense, self._rows, self._shape = None, [], first.shape
        if may_be_dense and (self._field.is_inferred or self._field.spec.is_fixed):
            self._dense = self._allocate((self._capacity, *first.shape), self._dtype)

    def finish(self, count: int) -> Column:
        if count == 0:
            return columns.empty(self._field.spec)
        if self._dense is not None:
            return self._dense[:count]
        assert self._rows is not None
        rows = self._rows[:count]
        return rows if ImageArray in map(type, rows) else columns.from_rows(rows)


def _always_fits(kind: type, spec: Spec) -> bool:
    """Whether scalars of type `kind` can skip the checks, given that one has passed them."""
    if kind in (bool, int, float):
        return spec.storage == np.dtype(kind)
    return kind in (str, bytes) or issubclass(kind, np.number | np.bool_)
