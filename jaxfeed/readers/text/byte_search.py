"""LLVM intrinsics with which kernels look at `WIDTH` bytes at once. Import this at first use.

They do not check bounds. Numba's disk cache does not notice edits to this file, so after one, touch
the files that define kernels.
"""

from typing import Any

from llvmlite import ir

from jaxfeed.rows.compiler import intrinsic, types

WIDTH = 32
_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BYTES = ir.VectorType(_BYTE, WIDTH)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    start = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [at]), _BYTES.as_pointer())


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_BYTES(None), builder.trunc(value, _BYTE), _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, WIDTH)(None))


def _first_of(typing: Any, data: Any, at: Any, one: Any, other: Any, low: Any, span: Any) -> Any:
    """Returns how many bytes from `data[at]` on precede the first that is wanted, or `WIDTH`.

    Those wanted are `one`, `other`, and the `span` values from `low` on, which wrap around at 256.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        found = builder.load(_pointer(context, builder, data, *values[:2]), align=1)
        one, other, low, span = (_repeated(builder, value) for value in values[2:])
        is_named = builder.or_(*(builder.icmp_unsigned("==", found, b) for b in (one, other)))
        wanted = builder.or_(is_named, builder.icmp_unsigned("<", builder.sub(found, low), span))
        bits = builder.bitcast(wanted, ir.IntType(WIDTH))
        return builder.zext(builder.cttz(bits, ir.IntType(1)(0)), _INT64)

    return types.int64(data, *[types.int64] * 5), emit


def _copy(typing: Any, source: Any, at: Any, target: Any, place: Any) -> Any:
    """Copies `WIDTH` bytes from `source[at]` to `target[place]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        found = builder.load(_pointer(context, builder, source, *values[:2]), align=1)
        builder.store(found, _pointer(context, builder, target, *values[2:]), align=1)

    return types.void(source, types.int64, target, types.int64), emit


first_of: Any = intrinsic(_first_of)
copy: Any = intrinsic(_copy)
