"""Turns Arrow arrays into columns. Importing pyarrow is slow, so import this at first use."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfeed.errors import DataError, SpecError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import nested
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.rows import columns
from jaxfeed.rows.as_given import StoredStruct
from jaxfeed.rows.columns import Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Spec
from jaxfeed.storage import limits

_PLAIN_SPECS = {pa.from_numpy_dtype(np.dtype(code)).id: Spec((), code) for code in "bhilBHILefd"}
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.FixedSizeListType,
)


def leaves(kind: Any, keys: tuple[str, ...], shape: tuple[int | None, ...] = ()) -> Iterator[Leaf]:
    """Yields the leaves of a column of type `kind`. A list of structs is a dict of lists."""
    if len(keys) + len(shape) > limits.NESTING:
        raise DataError(
            f"The column {keys[0]!r} nests deeper than the limit of {limits.NESTING}. Flatten it."
        )
    if isinstance(kind, pa.FixedShapeTensorType):
        yield from leaves(kind.value_type, keys, (*shape, *_tensor_order(kind).shape))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from leaves(kind.storage_type, keys, shape)
    elif isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        yield from leaves(kind.value_type, keys, shape)
    elif isinstance(kind, pa.MapType):
        yield from leaves(_as_list(kind), keys, shape)
    elif isinstance(kind, pa.StructType):
        for field in kind:
            is_path = field.name == "path" and _is_file(kind) and pa.types.is_null(field.type)
            yield from leaves(pa.string() if is_path else field.type, (*keys, field.name), shape)
    elif isinstance(kind, _LISTS):
        yield from leaves(kind.value_type, keys, (*shape, getattr(kind, "list_size", None)))
    else:
        yield Leaf(keys, Spec(shape, _dtype(kind, keys)))


def _tensor_order(kind: Any) -> Array:
    """Returns where each entry of a tensor is stored, as an array of the tensor's own shape."""
    return np.arange(math.prod(kind.shape)).reshape(kind.shape).transpose(kind.permutation)


def _is_file(kind: Any) -> bool:
    """Whether a struct is an image, audio or video of Hugging Face's, whose path is optional."""
    return sorted(field.name for field in kind) == ["bytes", "path"]


def _as_list(kind: Any) -> Any:
    return pa.list_(
        pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])
    )


def _dtype(kind: Any, keys: tuple[str, ...]) -> Any:
    types = pa.types
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return str
    if "binary" in str(kind):
        return bytes
    if types.is_timestamp(kind):
        return f"datetime64[{kind.unit}]"
    if types.is_date(kind):
        return "datetime64[D]" if types.is_date32(kind) else "datetime64[ms]"
    if types.is_duration(kind) or types.is_time(kind):
        return f"timedelta64[{kind.unit}]"
    if types.is_decimal(kind) or types.is_null(kind):
        return np.float64
    if types.is_floating(kind):
        return f"float{kind.bit_width}"
    if types.is_integer(kind) or types.is_boolean(kind):
        return str(kind)
    raise SpecError(f"{'.'.join(keys)!r} has the Arrow type {kind}. Leave it out of columns=.")


def whole(array: Any) -> Any:
    """Returns a chunked array as one, if its offsets allow."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    try:
        return array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks)
    except pa.ArrowInvalid:
        return whole(array.cast(_large(array.type)).combine_chunks())


def _large(kind: Any) -> Any:
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(_large(field.type)) for field in kind])
    if isinstance(kind, pa.ListType):
        return pa.large_list(_large(kind.value_type))
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    return pa.large_binary() if kind in (pa.binary(), pa.binary_view()) else kind


def take(array: Any, rows: Array) -> Any:
    """Returns the rows, as a view if they are consecutive."""
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return array.slice(int(rows[0]), len(rows))
    try:
        return array.take(rows)
    except pa.ArrowNotImplementedError:  # as for views and run-end encoding
        return pa.concat_arrays([array[row : row + 1] for row in rows.tolist()])


def held(table: Any, leaves: Sequence[Leaf]) -> list[Any]:
    """Returns each leaf as a column of views if it can, and otherwise as its Arrow column."""
    arrays = {name: whole(table[name]) for name in {leaf.keys[0] for leaf in leaves}}
    found = []
    for leaf in leaves:
        found.append(array := arrays[leaf.keys[0]])
        if not (leaf.spec.is_text or None in (leaf.spec.shape or ())[1:]):
            with contextlib.suppress(BadRecordError):  # some row needs more care
                found[-1] = column(
                    array,
                    NestedColumn(
                        leaf if leaf.fill is None else dataclasses.replace(leaf, fill=None)
                    ),
                )
    return found


def is_column(stored: Any) -> bool:
    return isinstance(stored, np.ndarray | Ragged | list)


def expanded_bytes(array: Any) -> int:
    """Returns the bytes of text that an array's dictionaries stand for."""
    if not (array.type.num_fields or isinstance(array.type, pa.DictionaryType)):
        return 0
    if isinstance(array, pa.ChunkedArray):
        return sum(map(expanded_bytes, array.chunks))
    if isinstance(array, pa.StructArray):
        return sum(expanded_bytes(array.field(number)) for number in range(array.type.num_fields))
    if not isinstance(array, pa.DictionaryArray):
        return expanded_bytes(array.values) if isinstance(array.type, _LISTS) else 0
    with contextlib.suppress(pa.ArrowNotImplementedError):  # it holds numbers
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    return 0


def read(stored: Sequence[Any], leaves: Sequence[Leaf], request: ReadRequest) -> list[Column]:
    """Returns a copy of the requested rows of what `held` gave, or raises `BadRecordError`."""
    found, filled = list[Column](), list[Array]()
    for number in request.wanted(len(leaves)):
        if is_column(own := stored[number]):
            found.append(request.take_from(own))
        else:
            rows = column(take(own, request.index), NestedColumn(leaves[number], [], filled))
            found.append(columns.take(rows, np.arange(len(request)), request.allocate))
    nested.count_filled(request, filled)
    return found


def column(array: Any, lists: NestedColumn) -> Column:
    """Returns a leaf of the rows in `array`, which is its top-level column."""
    if lists.leaf.spec.dtype is object:
        return nested.objects(python_values(array), len(array))
    keys = list(lists.leaf.keys[1:])
    if (
        len(array)
        and not (keys or array.null_count)
        and _PLAIN_SPECS.get(array.type.id) == lists.leaf.spec
    ):
        dtype = lists.leaf.spec.storage  # `to_numpy` would give up the GIL several times
        return np.frombuffer(
            memoryview(array.buffers()[1]).toreadonly(),
            dtype,
            len(array),
            array.offset * dtype.itemsize,
        )
    while True:
        kind = array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            array, order = array.storage, _tensor_order(kind)
            _note_nulls(array, lists)
            sizes = array.is_valid().to_numpy(zero_copy_only=False).astype(np.int64)
            for size in order.shape:
                lists.sizes.append(sizes * size)
                sizes = np.ones(lists.sizes[-1].sum(), np.int64)
            array = array.flatten()
            if (np.diff(order := order.ravel()) != 1).any():
                array = array.take((np.arange(0, len(array), len(order))[:, None] + order).ravel())
        elif isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        elif isinstance(kind, pa.DictionaryType):
            array = array.dictionary.cast(_large(kind.value_type)).take(array.indices)
        elif isinstance(kind, pa.RunEndEncodedType):
            array = pc.run_end_decode(array)
        elif pa.types.is_null(kind) and len(lists.sizes) < len(lists.leaf.spec.shape or ()):
            array = pa.nulls(len(array), pa.list_(kind))
        elif isinstance(kind, pa.MapType):
            array = array.cast(_as_list(kind))
        elif isinstance(kind, pa.StructType):
            number = kind.get_field_index(key := keys.pop(0))  # another file may have more fields
            array = pa.nulls(len(array)) if number < 0 else pc.struct_field(array, [number])
            if key == "path" and _is_file(kind) and lists.leaf.fill is None:
                array = array.cast(pa.large_string()).fill_null("")
        elif isinstance(kind, _LISTS):
            _note_nulls(array, lists)
            lengths = pc.list_value_length(array)
            lengths = lengths.fill_null(0) if array.null_count else lengths
            lists.sizes.append(lengths.to_numpy().astype(np.int64))
            array = array.flatten()
        else:
            return lists.column(_scalars(array, lists))


def python_values(array: Any) -> list[Any]:
    """Returns the rows as Python's lists and dicts, with what has Arrow's JSON type parsed."""
    found, convert = array.to_pylist(), _converter(array.type)
    for row, value in enumerate(found):
        try:
            found[row] = convert(value)
        except (ValueError, RecursionError) as error:
            raise BadRecordError(row, f"a value of the JSON type is not JSON ({error})") from None
    return list(found)


def _converter(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, pa.JsonType):
        return lambda text: None if text is None else json.loads(text)
    if isinstance(kind, pa.StructType):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda row: row and StoredStruct({k: fields[k](each) for k, each in row.items()})
    if isinstance(kind, pa.MapType):
        item = _converter(kind.item_type)
        return lambda pairs: None if pairs is None else {key: item(each) for key, each in pairs}
    if isinstance(kind, _LISTS):
        entry = _converter(kind.value_type)
        return lambda entries: entries and list(map(entry, entries))
    return lambda value: value


def _note_nulls(array: Any, lists: NestedColumn) -> Array | None:
    if not array.null_count:
        return None
    lists.note_nulls(nulls := array.is_null().to_numpy(zero_copy_only=False))
    return np.asarray(nulls)


def _scalars(array: Any, lists: NestedColumn) -> Array:
    dtype, nulls = lists.leaf.spec.storage, _note_nulls(array, lists)
    if pa.types.is_null(array.type):
        array = array.cast(pa.float64())
    elif pa.types.is_decimal(array.type):
        exact, array = array, array.cast(pa.string()).cast(pa.float64())  # one cast rounds twice
        for place in np.flatnonzero(np.abs(array.to_numpy(zero_copy_only=False)) >= 2**53).tolist():
            if (value := exact[place].as_py()) != array[place].as_py():
                why = f"holds {value}, which float64 would round. Write it as int64 or as a string"
                raise lists.refuse(place, why)
    elif pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        array = array.cast(_large(array.type))
    elif pa.types.is_time(array.type):
        array = array.cast(pa.int32() if array.type.bit_width == 32 else pa.int64())
    if not dtype.hasobject and np.dtype(_dtype(array.type, ())) != dtype and lists.leaf.is_promoted:
        array = _promoted(array, lists)
    if nulls is None:
        return np.asarray(array.to_numpy(zero_copy_only=False), dtype)
    found = np.empty(len(array), dtype)
    if dtype.hasobject:
        found[:] = array.to_numpy(zero_copy_only=False)
    else:
        found[~nulls] = array.drop_null().to_numpy(zero_copy_only=False)
    found[nulls] = lists.leaf.fill
    return found


def _promoted(array: Any, lists: NestedColumn) -> Any:
    """Casts to the type that the column has over all the files, if no value changes."""
    kind = pa.from_numpy_dtype(lists.leaf.spec.storage)
    try:
        return array.cast(kind)
    except pa.ArrowInvalid:
        changed = pc.not_equal(array.cast(kind, safe=False).cast(array.type, safe=False), array)
        place = max(pc.index(changed, True).as_py(), 0)
        why = f"holds {array[place]}, which {kind}, its type in other files, cannot hold exactly"
        raise lists.refuse(place, f"{why}. Read the files apart") from None
