"""Machine operations on raw addresses, for Numba kernels.

Numba's cache does not notice a change here: after one, touch the kernels' files.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_BYTE, _HALF, _WORD = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_LINE = ir.VectorType(_WORD, 16)


def _typed(emit: Callable[..., None], *kinds: Any) -> Any:
    return types.void(*kinds), lambda context, builder, signature, values: emit(builder, *values)


def _at(builder: Any, address: Any, kind: Any = _BYTE) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, size: Any) -> None:
        cgutils.raw_memcpy(builder, _at(builder, target), _at(builder, source), size, 1)

    return _typed(emit, types.int64, types.int64, types.int64)


def _zero(typing: Any, target: Any, size: Any) -> Any:
    def emit(builder: Any, target: Any, size: Any) -> None:
        cgutils.memset(builder, _at(builder, target), size, 0)

    return _typed(emit, types.int64, types.int64)


def _prefetch(typing: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _WORD, _WORD, _WORD])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE.as_pointer()], kind)
        builder.call(function, [_at(builder, address), _WORD(0), _WORD(3), _WORD(1)])  # read data

    return _typed(emit, types.int64)


def _stream(builder: Any, target: Any, value: Any) -> None:
    stored = builder.store(value, _at(builder, target, _LINE), align=64)
    stored.set_metadata("nontemporal", builder.module.add_metadata([_WORD(1)]))


def _stream_zeros(typing: Any, target: Any) -> Any:
    return _typed(lambda builder, target: _stream(builder, target, _LINE(None)), types.int64)


def _copy_line(typing: Any, target: Any, source: Any, widens: Any, streams: Any) -> Any:
    """Writes 64 bytes: a copy, or 16 uint16s widened. To stream, the target must be aligned."""

    def store(builder: Any, value: Any, target: Any, streams: Any) -> None:
        with builder.if_else(streams) as (streaming, plain):
            with streaming:
                _stream(builder, target, value)
            with plain:
                builder.store(value, _at(builder, target, _LINE), align=1)

    def emit(builder: Any, target: Any, source: Any, widens: Any, streams: Any) -> None:
        with builder.if_else(widens) as (widening, copying):
            with widening:
                narrow = builder.load(_at(builder, source, ir.VectorType(_HALF, 16)), align=1)
                store(builder, builder.zext(narrow, _LINE), target, streams)
            with copying:
                store(builder, builder.load(_at(builder, source, _LINE), align=1), target, streams)

    return _typed(emit, types.int64, types.int64, types.boolean, types.boolean)


def _fence(typing: Any) -> Any:
    """Streamed stores are otherwise not ordered before what another thread is then told."""
    return _typed(lambda builder: builder.fence("seq_cst"))


memcpy: Any = intrinsic(_memcpy)
zero: Any = intrinsic(_zero)
prefetch: Any = intrinsic(_prefetch)
copy_line: Any = intrinsic(_copy_line)
stream_zeros: Any = intrinsic(_stream_zeros)
fence: Any = intrinsic(_fence)
