"""Converts users' values to arrays and columns, and checks them against a spec."""

import copy
import reprlib
import sys
from typing import Any

import numpy as np

from jaxfeed.errors import DataError, SpecError
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.marked_arrays import PALETTE_MODES, is_pillow_image, pixels_of
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import PYTHON_OBJECT, Array, DType, Spec, dtype_name

_UNTYPED = (bool, int, float, complex, list, range)
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "V": 2, "c": 3}  # bfloat16 has kind "V"


def is_blank(value: Any) -> bool:
    """Whether `value` is an empty list, which says nothing about its dtype."""
    return type(value) in (list, range) and all(map(is_blank, value))


def to_array(value: Any, name: str) -> tuple[Array, DType]:
    """Returns a leaf as an array, with `str` and `bytes` held as objects, and its dtype."""
    if isinstance(value, str | bytes | bytearray):
        array = np.empty((), object)
        array[()] = bytes(value) if isinstance(value, bytearray) else value
    else:
        if hasattr(value, "detach") and str(getattr(value, "dtype", None)) == "torch.bfloat16":
            bits = value.view(sys.modules["torch"].int16).numpy()  # `numpy()` refuses bfloat16
            value = bits.view(Spec((), "bfloat16").storage)
        refuse_masked(value, name)
        if is_pillow_image(value[0] if type(value) is list and value else value):
            value = _pixels(value, name)
        try:
            # NumPy's own string dtypes cut trailing zero bytes, and turn numbers into text.
            array = np.asarray(value, object if _starts_with_text(value) else None)
            if array.dtype.kind in "US" and isinstance(value, list):
                array = np.asarray(value, object)
            elif type(value) is list and array.dtype.kind == "f":
                array = _restore_integers(value, array, name)
        except DataError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise SpecError(
                f"{name} is {reprlib.repr(value)}, which NumPy cannot read as one array ({error}). "
                "Convert it, or hold separate arrays in a tuple or a dict."
            ) from None
    if array.dtype.kind in "UST":
        return array.astype(object), bytes if array.dtype.kind == "S" else str
    if array.dtype.kind == "O":
        return array, _text_type(array, name)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array, array.dtype


def _pixels(value: Any, name: str) -> Any:
    """Returns the pixels of a Pillow image, or of each in a list."""
    if type(value) is list:
        return [_pixels(each, name) if is_pillow_image(each) else each for each in value]
    if value.mode in PALETTE_MODES:
        raise SpecError(palette_complaint(name))
    return pixels_of(value)


def palette_complaint(name: str) -> str:
    return (
        f"{name} is a Pillow image with a palette, which may stand for colours or for labels. In a "
        'map, call image.convert("RGB") for the colours, or np.asarray(image) for the labels.'
    )


def _restore_integers(values: list[Any], array: Array, name: str) -> Array:
    """NumPy makes floats of a list's integers if it holds a float, or if some fit only uint64."""
    if array.size and (is_large := np.abs(array) >= np.float64(2**53)).any():
        exact = np.asarray(values, object)
        if all(type(number) is int for number in exact.flat):
            return exact.astype(np.uint64) if exact.min() >= 0 else exact
        _refuse_rounded(exact[is_large].tolist(), name)
    return array


def _without_rounding(value: Any, name: str) -> Array:
    """Converts a column of pandas, Polars or Arrow, which make floats of integers beside a null."""
    array = np.asarray(value)
    types = [getattr(value, attribute, "") for attribute in ("dtypes", "dtype", "type")]
    if array.dtype.kind == "f" and not isinstance(value, np.ndarray):
        of_columns = getattr(getattr(value, "schema", None), "types", types[0])  # Arrow's table
        types = list(of_columns) if array.ndim == 2 and np.ndim(of_columns) else [types]
        are_integers = ["int" in str(each).lower() for each in types]
        suspects = (
            array[:, are_integers] if len(types) > 1 else array[: None if are_integers[0] else 0]
        )
        if (large := suspects[np.abs(suspects) >= np.float64(2**53)]).size:
            raise DataError(
                f"{name} has integers near {large[0]:.0f}, which would be rounded to floats "
                "beside a missing value or a column of floats. Fill the nulls; pass a DataFrame as "
                "a dict of its columns."
            )
    return array


def _refuse_rounded(numbers: list[Any], name: str) -> None:
    for number in numbers:
        if isinstance(number, int | np.integer) and int(number) != float(number):
            raise DataError(
                f"{name} holds {number} among floats, which cannot hold it exactly. Use integers "
                "alone, with a value such as -1 for a missing one."
            )


def refuse_masked(value: Any, name: str) -> None:
    """NumPy would drop the mask, and leave the values that lie under it."""
    if "numpy.ma" in sys.modules:
        entries = value if type(value) is list and value and hasattr(value[0], "mask") else [value]
        if any(isinstance(each, np.ma.MaskedArray) and np.ma.is_masked(each) for each in entries):
            raise DataError(
                f"{name} has masked entries, and the mask would be lost. Pass its filled(value), "
                "and np.ma.getmaskarray of it as a field of its own."
            )


def _starts_with_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | bytes)


def _text_type(array: Array, name: str) -> DType:
    kinds = set(map(type, array.flat))
    if all(issubclass(kind, str) for kind in kinds):
        return str
    if all(issubclass(kind, bytes) for kind in kinds):
        return bytes
    if kinds == {int} and (huge := max(array.flat, key=abs)).bit_length() > 63:
        raise DataError(f"{name} holds {huge}, which does not fit 64 bits. Store it as a string.")
    type_names = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise SpecError(
        f"{name} holds {type_names}: {reprlib.repr(array.tolist())}. A leaf is an array, a "
        "number, a list of numbers, a str or bytes; convert it, or leave it out."
    )


def conform(value: Any, spec: Spec, name: str, hint: str = "") -> Array:
    """Returns a leaf as an array that fits `spec`.

    Python numbers and lists have no dtype of their own and take the spec's, if their values fit.
    Arrays are never cast.
    """
    if spec.dtype is object:
        return np.fromiter([copy.deepcopy(value)], object, 1).reshape(())
    array = _with_dtype(value, spec, name, hint)
    if array.shape == (0,) and type(value) is list and spec.shape and len(spec.shape) > 1:
        array = array.reshape(0, *(size or 0 for size in spec.shape[1:]))
    if not spec.admits(array.shape):
        raise wrong_shape(name, array.shape, spec, hint)
    return array


def wrong_shape(name: str, shape: tuple[int, ...], spec: Spec, hint: str) -> SpecError:
    return SpecError(
        f"{name} has shape {shape}, but {spec.shape} is expected{hint}. Reshape it, or give a "
        "spec= that admits it."
    )


def _with_dtype(value: Any, spec: Spec, name: str, hint: str) -> Array:
    if type(value) is np.ndarray and value.dtype is spec.dtype:
        return value
    array, dtype = to_array(value, name)
    if dtype == spec.dtype:
        return array
    untyped = type(value) in _UNTYPED
    if array.size == 0 and (untyped or array.dtype.kind == "O"):
        return array.astype(spec.storage)
    target = spec.storage
    if untyped and _KIND_ORDER.get(array.dtype.kind, 9) <= _KIND_ORDER.get(target.kind, -1):
        if hint and array.dtype.kind in "iu" and target.kind == "f":  # nobody asked for floats
            _refuse_rounded(array[np.abs(array) > 2**53].tolist(), name)
        return narrowed(array, np.empty(array.shape, target), name, "Give a wider dtype in spec=.")
    raise wrong_dtype(name, dtype, spec, hint)


def wrong_dtype(name: str, dtype: DType, spec: Spec, hint: str) -> SpecError:
    return SpecError(
        f"{name} has dtype {dtype_name(dtype)}, but {dtype_name(spec.dtype)} is expected{hint}. "
        "Cast it with astype, or give the right dtype in spec=."
    )


def narrowed(array: Array, out: Array, name: str, cure: str) -> Array:
    """Casts `array` into `out`. Floats may round, but nothing may wrap or overflow."""
    misfit = None
    if out.dtype.kind in "iu" and array.size:
        limits = np.iinfo(out.dtype)
        extremes = (int(array.min()), int(array.max()))
        misfit = next((n for n in extremes if not limits.min <= n <= limits.max), None)
    with np.errstate(over="ignore", invalid="ignore"):
        out[...] = array
    if out.dtype.kind not in "iub" and not np.isfinite(out).all():
        overflowed = array[np.isfinite(array) & ~np.isfinite(out)]
        misfit = overflowed[0] if overflowed.size else None
    if misfit is not None:
        raise DataError(f"{name} holds {misfit}, which does not fit {out.dtype}. {cure}")
    return out


def to_column(value: Any, name: str) -> tuple[Column, Spec]:
    """Returns a whole column, without copying it if it is an array, and the spec of its rows."""
    if isinstance(value, Ragged):
        values, spec = to_column(value.values, name)
        assert isinstance(values, np.ndarray) and spec.shape is not None
        return ragged.unchecked(values, value.offsets), Spec((None, *spec.shape), spec.dtype)
    if type(value) not in _UNTYPED and hasattr(value, "__array__"):
        refuse_masked(value, name)
        value = _without_rounding(value, name)
        if value.dtype.kind != "O" and value.ndim:
            return value, Spec(value.shape[1:], value.dtype)
        if value.ndim == 1 and len(value) and not isinstance(value[0], str | bytes):
            value = list(value)
    if isinstance(value, list) and _holds_conversations(value):
        return np.fromiter(value, object, len(value)), PYTHON_OBJECT
    if isinstance(value, list) and value and is_pillow_image(value[0]):
        value = _pixels(value, name)
    if isinstance(value, list) and value and isinstance(value[0], list | np.ndarray):
        return _column_from_list(value, name)
    array, dtype = to_array(value, name)
    if array.ndim == 0:
        raise SpecError(
            f"{name} is the scalar {reprlib.repr(value)}, but a column needs an entry per row. "
            "Pass an array or a list (a tuple is a tree of columns, not a column)."
        )
    return array, Spec(array.shape[1:], dtype)


def _holds_conversations(rows: list[Any]) -> bool:
    first = rows[0] if rows and isinstance(rows[0], list) else None
    return bool(first and isinstance(first[0], dict) and "role" in first[0])


def _column_from_list(values: list[Any], name: str) -> tuple[Column, Spec]:
    converted = [to_array(value, f"{name}[{row}]") for row, value in enumerate(values)]
    typed = [pair for pair, value in zip(converted, values, strict=True) if not is_blank(value)]
    typed = typed or [(converted[0][0], np.dtype(np.int64))]
    dtypes = {dtype for _, dtype in typed}
    dtype = typed[0][1]
    if all(type(value) is list for value in values) and not dtypes & {str, bytes}:
        integers = all(np.dtype(kind).kind in "biu" for kind in dtypes)
        dtype = np.result_type(*dtypes)
        dtype = np.dtype(np.uint64) if integers and dtype.kind == "f" else dtype
    ranks = {array.ndim for array, _ in typed}
    if len(ranks) > 1:
        raise SpecError(
            f"{name} is a list whose entries have {sorted(ranks)} axes, but a list is one column "
            "with an entry per row. For several columns, pass a tuple or a dict."
        )
    spec = Spec([None] * ranks.pop(), dtype)
    rows = [
        conform(v, spec, f"{name}[{row}]", ", as in other rows") for row, v in enumerate(values)
    ]
    sizes = zip(*(row.shape for row in rows), strict=True)
    spec = Spec([axis[0] if len(set(axis)) == 1 else None for axis in sizes], dtype)
    return np.stack(rows) if spec.is_fixed else columns.from_rows(rows), spec
