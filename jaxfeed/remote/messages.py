"""The messages of `worker.proto`, and requests and exceptions in their terms.

The classes are built from the compiled descriptor: generated code would pin protobuf's version.
"""

from __future__ import annotations

import contextlib
import importlib.resources
import sys
import traceback
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from jaxfeed.plan.request import Request

SERVICE = "jaxfeed.v1.Worker"
MOST_REQUEST_BYTES = 32 << 20
MOST_ITEMS = 1 << 20
STARTED = ("jaxfeed-started", "1")  # the initial metadata of a fetch

_pool = descriptor_pool.DescriptorPool()
_compiled = importlib.resources.files("jaxfeed.remote").joinpath("worker.binpb").read_bytes()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString(_compiled).file[0])


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"jaxfeed.v1.{name}"))


Description, FetchRequest, FetchResponse, Header, Column = map(
    _message, ("Description", "FetchRequest", "FetchResponse", "Header", "Column")
)


def items(request: Request, available: int) -> dict[str, Any]:
    """Returns the `Items` that ask for a request's rows, of which there are so many fields."""
    block, span = request.locality or (0, 0)
    arrays = {name: getattr(request, name) for name in ("index", "order_epoch", "random_epoch")}
    return {name: np.asarray(array, "<i8").tobytes() for name, array in arrays.items()} | {
        "columns": request.wanted(available),
        "lengths": request.lengths,
        "shares": [{"parts": share.parts, "mine": share.mine} for share in request.shares or ()],
        "reach": None if request.reach is None else min(request.reach, 2**63 - 1),
        "block": block,
        "span": span,
    }


def failure(error: BaseException, place: int | None) -> dict[str, Any]:
    is_key = isinstance(error, KeyError) and [type(arg) for arg in error.args] == [str]
    texts = [
        error.args[0] if is_key else str(error),
        "".join(traceback.format_tb(error.__traceback__)),
    ]
    texts += getattr(error, "__notes__", ())
    message, trace, *notes = (
        t[: 1 << 16].encode(errors="backslashreplace").decode() for t in texts
    )
    types = [f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__]
    return {"types": types, "message": message, "notes": notes, "traceback": trace, "place": place}


def exception(failed: Any, address: str) -> Exception:
    """Returns the exception, as the nearest of its classes that this process has already loaded.

    Nothing is imported and no constructor is called, so a worker cannot make this process run code.
    """
    error: Exception = RuntimeError(
        f"{''.join(failed.types[:1]).rpartition(':')[2]}: {failed.message}"
    )
    for number, name in enumerate(failed.types):
        module, _, attribute = name.partition(":")
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        if isinstance(kind, type) and issubclass(kind, Exception):
            message = (
                failed.message
                if number == 0
                else f"{failed.types[0].rpartition(':')[2]}: {failed.message}"
            )
            with contextlib.suppress(Exception):
                base: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
                made: Exception = base.__new__(kind)
                made.args = (message,)
                if message in str(made) or isinstance(made, KeyError):
                    error = made
                    break
    error.__notes__ = [
        *failed.notes,
        f"jaxfeed: on the worker {address}, at:\n{failed.traceback.rstrip()}",
    ]
    return error
