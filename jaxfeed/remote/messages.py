"""The message classes of `worker.proto`, and their conversion from requests and exceptions.

The classes are built from the compiled descriptor: generated code would pin protobuf's version.
"""

import contextlib
import importlib.resources
import sys
import traceback
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from jaxfeed.plan.request import Request

SERVICE = "jaxfeed.v1.Worker"
MAX_REQUEST_BYTES = 32 << 20
MOST_ITEMS = 1 << 20
STARTED = ("jaxfeed-started", "1")  # metadata that a worker sends when it starts to compute

_pool = descriptor_pool.DescriptorPool()
_compiled = importlib.resources.files("jaxfeed.remote").joinpath("worker.binpb").read_bytes()
_file = _pool.AddSerializedFile(
    descriptor_pb2.FileDescriptorSet.FromString(_compiled).file[0].SerializeToString()
)
# Every class is kept, even those that are never named here. Protobuf would otherwise make them on
# demand, and it crashes if one thread uses a class while the garbage collector frees it in another.
_classes: dict[str, Any] = {
    name: message_factory.GetMessageClass(descriptor)
    for name, descriptor in _file.message_types_by_name.items()
}
Description, FetchRequest, FetchResponse, Header, Column = (
    _classes[name] for name in ("Description", "FetchRequest", "FetchResponse", "Header", "Column")
)


class InvalidError(Exception):
    """A request that no correct client sends."""


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise InvalidError(complaint)


def items(request: Request, field_count: int) -> dict[str, Any]:
    """Returns the fields of the `Items` message that asks for a request's items."""
    block, span = request.locality or (0, 0)
    arrays = {name: getattr(request, name) for name in ("index", "order_epoch", "random_epoch")}
    return {name: np.asarray(array, "<i8").tobytes() for name, array in arrays.items()} | {
        "columns": request.wanted(field_count),
        "lengths": request.lengths,
        "shares": [{"parts": share.parts, "mine": share.mine} for share in request.shares or ()],
        "reach": None
        if request.rows_read_bound is None
        else min(request.rows_read_bound, 2**63 - 1),
        "block": block,
        "span": span,
    }


def _wire_text(text: str) -> str:
    return text[: 1 << 16].encode(errors="backslashreplace").decode()


def encode_failure(error: BaseException, place: int | None) -> dict[str, Any]:
    """Returns the fields of the `Failure` message for an exception that the plan raised."""
    is_key = isinstance(error, KeyError) and [type(arg) for arg in error.args] == [str]
    message = _wire_text(error.args[0] if is_key else str(error))  # `str` would quote a key
    trace = _wire_text("".join(traceback.format_tb(error.__traceback__)))
    notes = list(map(_wire_text, getattr(error, "__notes__", ())))
    types = [f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__]
    return {"types": types, "message": message, "notes": notes, "traceback": trace, "place": place}


def exception(failure: Any, address: str) -> Exception:
    """Rebuilds a worker's exception, as the closest of its classes that is already imported.

    Nothing is imported and no constructor is called, so a worker cannot make this process run code.
    """
    with_type = f"{''.join(failure.types[:1]).rpartition(':')[2]}: {failure.message}"
    error: Exception = RuntimeError(with_type)
    for number, name in enumerate(failure.types):
        module, _, attribute = name.partition(":")
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        if isinstance(kind, type) and issubclass(kind, Exception):
            message = failure.message if number == 0 else with_type
            with contextlib.suppress(Exception):
                base: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
                rebuilt: Exception = base.__new__(kind)
                rebuilt.args = (message,)
                if message in str(rebuilt) or isinstance(rebuilt, KeyError):
                    error = rebuilt
                    break
    origin = f"jaxfeed: on the worker {address}, at:\n{failure.traceback.rstrip()}"
    error.__notes__ = [*failure.notes, origin]
    return error
