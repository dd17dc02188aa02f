"""The main program of a worker process, which `process_pool` starts.

    python -m jaxfeed.plan.processes.child SOCKET LIFELINE PLAN MEMORY CACHE_BYTES

The first four arguments are file descriptors. The worker answers one call at a time. It writes
large arrays straight into shared memory: a message that starts with "A" asks the parent to allocate
one, and a message that starts with "R" holds the result. A large call comes in shared memory too:
its message starts with "S", and says where.
"""

import collections
import fcntl
import importlib
import io
import math
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from jaxfeed.errors import WorkerError
from jaxfeed.plan.node import Node
from jaxfeed.plan.processes import shared_memory, shipping
from jaxfeed.plan.request import Report
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import arena, spans
from jaxfeed.runtime.arena import Arena, Block
from jaxfeed.runtime.context import Context

_MAX_MAPPED_BLOCKS = 64


class _Child:
    """Runs the parent's calls. Within them, it stands in for the parent's arena."""

    def __init__(self, parent: Connection, memory: int, cache_bytes: int) -> None:
        self._parent, self._memory = parent, memory
        self.context = Context(Arena().empty, lambda: cache_bytes)
        self.stages: list[Node] = []
        self._mapped: collections.OrderedDict[int, Block] = collections.OrderedDict()
        self._leases: list[Array] = []
        self._reports: dict[int, Report] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], is_result: bool = True) -> Array:
        """A result is allocated by the request that the parent sent, and so in its final place."""
        size = math.prod(shape) * dtype.itemsize
        if size < arena.SMALLEST_BLOCK or dtype.hasobject:
            return np.empty(shape, dtype)
        self._parent.send_bytes(b"A" + pickle.dumps((shape, dtype, is_result)))
        offset, length, start = self._parent.recv()
        self._leases.append(np.ndarray(length, np.uint8, self._block(offset, length)))
        return self._leases[-1][start : start + size].view(dtype).reshape(shape)

    def _block(self, offset: int, length: int) -> Block:
        block = self._mapped.pop(offset, None) or shared_memory.view(self._memory, offset, length)
        self._mapped[offset] = block
        if len(self._mapped) > _MAX_MAPPED_BLOCKS:
            self._mapped.popitem(last=False)
        return block

    def _counterpart(self, kind: str, number: int) -> Any:
        """Returns this process's version of an object that the parent sent by name."""
        if kind == "stage":
            return self.stages[number]
        if kind == "report":
            return self._reports.setdefault(number, Report())
        known = {"context": self.context, "final": self.empty}
        return known.get(kind, self.context.scratch)

    def _persistent_id(self, value: Any) -> Any:
        """Returns where an array is in shared memory, after copying it there if it is large."""
        if type(value) is not np.ndarray or value.dtype.hasobject or not value.size:
            return None
        for number, lease in enumerate(self._leases):
            if value.base is lease:
                offset = value.ctypes.data - lease.ctypes.data
                return number, offset, value.shape, value.dtype, value.strides
        if value.nbytes < arena.SMALLEST_BLOCK:
            return None
        (moved := self.empty(value.shape, value.dtype, False))[...] = value
        return self._persistent_id(moved)

    def _call(self, load: Callable[[], Any]) -> Any:
        """Runs a call, and retries it with `ml_dtypes` imported if NumPy did not know a dtype.

        A function may name a dtype such as "bfloat16", which JAX has registered in the trainer. The
        import is slow, so it is not done in advance.
        """
        function, arguments = load()
        try:
            return function(*arguments)
        except TypeError as error:
            if "not understood" not in str(error) or "ml_dtypes" in sys.modules:
                raise
        importlib.import_module("ml_dtypes")
        self._reports.clear()
        return self._call(load)

    def answer(self, call: bytes, load_error: BaseException | None) -> None:
        counterpart = self._counterpart

        class Unpickler(pickle.Unpickler):
            """Resolves the names that the parent sent in place of objects."""

            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return counterpart if found is shipping.counterpart else found

        class Pickler(pickle.Pickler):
            """Sends large arrays as references into shared memory."""

            persistent_id = staticmethod(self._persistent_id)

        if call[:1] == b"S":  # the call lies in shared memory
            offset, length, start, size = pickle.loads(call[1:])
            call = self._block(offset, length)[start : start + size]
        reply = io.BytesIO()
        result = error = None
        began = time.perf_counter()
        meter, active = spans.Meter(), spans.active_seconds()
        try:
            if load_error is not None:
                raise load_error
            result = meter.run(self._call, lambda: Unpickler(io.BytesIO(call)).load())
        except (Exception, SystemExit) as raised:
            error = _pickle_error(raised)
        meter.process_busy = time.perf_counter() - began
        meter.process_active = spans.active_seconds() - active
        reply.write(b"R")
        Pickler(reply, pickle.HIGHEST_PROTOCOL).dump((result, error, self._reports, meter))
        self._leases, self._reports = [], {}
        self._parent.send_bytes(reply.getbuffer())


def _pickle_error(error: BaseException) -> tuple[bytes, str]:
    """Returns the pickled error and its traceback as text.

    An error that does not survive pickling becomes a `RuntimeError` with the same message.
    """
    text = "".join(traceback.format_tb(error.__traceback__))
    for candidate in (error, _PickledWithoutInit(error)):
        try:
            data: bytes = cloudpickle.dumps(candidate)
            if str(pickle.loads(data)) == str(error):
                return data, text
        except Exception:
            continue
    fallback = RuntimeError(f"{type(error).__name__}: {error}")
    fallback.__notes__ = getattr(error, "__notes__", [])
    return pickle.dumps(fallback), text


class _PickledWithoutInit:
    """Pickles an exception whose `__init__` does not take its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        kind = type(self._error)
        return kind.__new__, (kind, *self._error.args), vars(self._error)


def _end_with_parent(lifeline: int) -> None:
    """Kills this process group when the parent's end of the `lifeline` pipe closes.

    On Linux the kernel sends the signal, so a function that holds the GIL cannot delay it.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main(socket: int, lifeline: int, plan: int, memory: int, cache_bytes: int) -> None:
    for descriptor in (socket, lifeline, plan, memory):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    arena.warm_malloc()
    parent, load_error = Connection(socket), None
    child = _Child(parent, memory, cache_bytes)
    try:
        parent.recv_bytes()  # an empty message says that the plan file is complete
        try:
            child.stages = shipping.read(plan)
        except Exception as error:
            load_error = WorkerError(
                f"A worker process could not load the plan ({error!r}). Its functions' modules "
                "must be importable from sys.path."
            )
        while True:
            child.answer(parent.recv_bytes(), load_error)
            sys.stdout.flush()
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
