"""LLVM intrinsics that let Numba kernels copy, zero and prefetch memory by address.

A "streaming" store is a non-temporal one, which bypasses the CPU cache. Numba's disk cache does not
notice edits to this file, so after one, touch the files that define kernels.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from jaxfeed.rows.compiler import cgutils, intrinsic, types

_BYTE, _INT16, _INT32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_LINE = ir.VectorType(_INT32, 16)  # one 64-byte cache line


def _void_signature(emit: Callable[..., None], *kinds: Any) -> Any:
    return types.void(*kinds), lambda context, builder, signature, values: emit(builder, *values)


def _pointer(builder: Any, address: Any, kind: Any = _BYTE) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, size: Any) -> None:
        cgutils.raw_memcpy(builder, _pointer(builder, target), _pointer(builder, source), size, 1)

    return _void_signature(emit, types.int64, types.int64, types.int64)


def _zero(typing: Any, target: Any, size: Any) -> Any:
    def emit(builder: Any, target: Any, size: Any) -> None:
        cgutils.memset(builder, _pointer(builder, target), size, 0)

    return _void_signature(emit, types.int64, types.int64)


def _prefetch(typing: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE.as_pointer()], kind)
        # The constants mean: for reading, into every cache level, as data.
        builder.call(function, [_pointer(builder, address), _INT32(0), _INT32(3), _INT32(1)])

    return _void_signature(emit, types.int64)


def _stream(builder: Any, target: Any, value: Any) -> None:
    stored = builder.store(value, _pointer(builder, target, _LINE), align=64)
    stored.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))


def _stream_zeros(typing: Any, target: Any) -> Any:
    return _void_signature(
        lambda builder, target: _stream(builder, target, _LINE(None)), types.int64
    )


def _copy_line(typing: Any, target: Any, source: Any, widens: Any, streams: Any) -> Any:
    """Writes 64 bytes, copied or widened from 16 uint16s. Streaming needs an aligned target."""

    def store(builder: Any, value: Any, target: Any, streams: Any) -> None:
        with builder.if_else(streams) as (streaming, plain):
            with streaming:
                _stream(builder, target, value)
            with plain:
                builder.store(value, _pointer(builder, target, _LINE), align=1)

    def emit(builder: Any, target: Any, source: Any, widens: Any, streams: Any) -> None:
        with builder.if_else(widens) as (widening, copying):
            with widening:
                narrow = builder.load(_pointer(builder, source, ir.VectorType(_INT16, 16)), align=1)
                store(builder, builder.zext(narrow, _LINE), target, streams)
            with copying:
                store(
                    builder,
                    builder.load(_pointer(builder, source, _LINE), align=1),
                    target,
                    streams,
                )

    return _void_signature(emit, types.int64, types.int64, types.boolean, types.boolean)


def _fence(typing: Any) -> Any:
    """Makes earlier streaming stores visible before this thread signals another."""
    return _void_signature(lambda builder: builder.fence("seq_cst"))


memcpy: Any = intrinsic(_memcpy)
zero: Any = intrinsic(_zero)
prefetch: Any = intrinsic(_prefetch)
copy_line: Any = intrinsic(_copy_line)
stream_zeros: Any = intrinsic(_stream_zeros)
fence: Any = intrinsic(_fence)
