"""Lets a kernel make `bytes` objects, and then fill them without the GIL. Import at first use.

Numba's disk cache does not notice edits to this file, so after one, touch `step_kernels.py`.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from jaxfeed.rows.compiler import cgutils, intrinsic, types
from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array


def _emit_take_gil(typing: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(context.get_python_api(builder).gil_ensure())

    return types.int32(), build


def _emit_release_gil(typing: Any, state: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        held = cgutils.alloca_once_value(builder, arguments[0])
        context.get_python_api(builder).gil_release(held)
        return context.get_dummy_value()

    return types.none(types.int32), build


def _emit_put_bytes(typing: Any, slot: Any, size: Any) -> Any:
    """Replaces the object at `slot`. Returns where the contents lie, or 0 if memory ran out."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        api, address = context.get_python_api(builder), ir.IntType(64)
        made = api.bytes_from_string_and_size(api.cstring(None), arguments[1])
        with builder.if_else(builder.icmp_unsigned("==", made, made.type(None))) as (bad, good):
            with bad:
                api.err_clear()
                failed = builder.block
            with good:
                place = builder.inttoptr(arguments[0], made.type.as_pointer())
                api.decref(builder.load(place))
                builder.store(made, place)
                contents = builder.ptrtoint(api.bytes_as_string(made), address)
                succeeded = builder.block
        result = builder.phi(address)
        result.add_incoming(address(0), failed)
        result.add_incoming(contents, succeeded)
        return result

    return types.int64(types.int64, types.int64), build


_take_gil: Any = intrinsic(_emit_take_gil)
_release_gil: Any = intrinsic(_emit_release_gil)
_put_bytes: Any = intrinsic(_emit_put_bytes)


@compiled
def allocate(slots: Array, sizes: Array) -> Array:
    """Makes a `bytes` of each size, and returns the addresses at which to write their contents.

    `slots` has the addresses of the entries of an object array that are to hold them. Until they
    have been written, nothing else may see that array.
    """
    addresses = np.empty(len(slots), np.int64)
    state = _take_gil()
    for number in range(len(slots)):
        addresses[number] = _put_bytes(slots[number], sizes[number])
    _release_gil(state)
    if not addresses.all():
        raise MemoryError
    return addresses
