"""A worker process: `python -m jaxfeed.execution.child SOCKET LIFELINE PLAN MEMORY ROOM`.

It answers one call at a time. While it computes, it asks its parent for each large array that the
result will hold, and writes there.
"""

from __future__ import annotations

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

from jaxfeed.context import Context
from jaxfeed.errors import WorkerError
from jaxfeed.execution import arena, shared_memory, shipping
from jaxfeed.execution.arena import Arena, Block
from jaxfeed.metering import spans
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report
from jaxfeed.rows.spec import Array

_MOST_MAPPED = 64


class _Child:
    """It stands for the `Run`, and for the run's destination, in what it is asked to call."""

    def __init__(self, parent: Connection, memory: int, room: int) -> None:
        self._parent, self._memory = parent, memory
        self.context, self.destination = Context(Arena().empty, lambda: room), self
        self.stages: list[Node] = []
        self._mapped: collections.OrderedDict[int, Block] = collections.OrderedDict()
        self._leases: list[Array] = []
        self._reports: dict[int, Report] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < arena.SMALLEST_BLOCK or dtype.hasobject:
            return np.empty(shape, dtype)
        self._parent.send_bytes(b"A" + size.to_bytes(8))
        offset, length = self._parent.recv()
        block = self._mapped.pop(offset, None) or shared_memory.view(self._memory, offset, length)
        self._mapped[offset] = block
        if len(self._mapped) > _MOST_MAPPED:
            self._mapped.popitem(last=False)
        self._leases.append(np.ndarray(size, np.uint8, block))
        return self._leases[-1].view(dtype).reshape(shape)

    def _resolve(self, name: Any) -> Any:
        kind, number = name
        if kind == "stage":
            return self.stages[number]
        if kind == "report":
            return self._reports.setdefault(number, Report())
        known = {"run": self, "context": self.context, "final": self.empty}
        return known.get(kind, self.context.scratch)

    def _refer(self, value: Any) -> Any:
        """Names an array by its place in shared memory, moving it there if it is large."""
        if type(value) is not np.ndarray or value.dtype.hasobject or not value.size:
            return None
        for number, lease in enumerate(self._leases):
            if value.base is lease:
                offset = value.ctypes.data - lease.ctypes.data
                return number, offset, value.shape, value.dtype, value.strides
        if value.nbytes < arena.SMALLEST_BLOCK:
            return None
        (moved := self.empty(value.shape, value.dtype))[...] = value
        return self._refer(moved)

    def _called(self, load: Callable[[], Any]) -> Any:
        """A function may name a dtype that the trainer knows from JAX. Learning those is slow."""
        function, arguments = load()
        try:
            return function(*arguments)
        except TypeError as error:
            if "not understood" not in str(error) or "ml_dtypes" in sys.modules:
                raise
        importlib.import_module("ml_dtypes")
        self._reports.clear()
        return self._called(load)

    def answer(self, call: bytes, failure: BaseException | None) -> None:
        child, reply = self, io.BytesIO()

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(child._resolve)

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(child._refer)

        result = error = None
        began = time.perf_counter()
        meter, active = spans.Meter(), time.thread_time() + spans.queued_seconds()
        try:
            if failure is not None:
                raise failure
            result = meter.run(self._called, lambda: Unpickler(io.BytesIO(call)).load())
        except (Exception, SystemExit) as raised:
            error = _portable(raised)
        meter.busy_elsewhere = time.perf_counter() - began
        meter.active_elsewhere = time.thread_time() + spans.queued_seconds() - active
        reply.write(b"R")
        Pickler(reply, pickle.HIGHEST_PROTOCOL).dump((result, error, self._reports, meter))
        self._leases, self._reports = [], {}
        self._parent.send_bytes(reply.getbuffer())


def _portable(error: BaseException) -> tuple[bytes, str]:
    """Returns the error pickled, or one that says the same, and its traceback."""
    text = "".join(traceback.format_tb(error.__traceback__))
    for reduced in (error, _Rebuilt(error)):
        try:
            data: bytes = cloudpickle.dumps(reduced)
            if str(pickle.loads(data)) == str(error):
                return data, text
        except Exception:
            continue
    plain = RuntimeError(f"{type(error).__name__}: {error}")
    plain.__notes__ = getattr(error, "__notes__", [])
    return pickle.dumps(plain), text


class _Rebuilt:
    """Pickles an exception whose `__init__` does not take its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        kind = type(self._error)
        return kind.__new__, (kind, *self._error.args), vars(self._error)


def _end_with_parent(lifeline: int) -> None:
    """On Linux the kernel does it, so that a function which keeps the GIL cannot put it off."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main(socket: int, lifeline: int, plan: int, memory: int, room: int) -> None:
    for descriptor in (socket, lifeline, plan, memory):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    arena.warm_malloc()
    parent, failure = Connection(socket), None
    child = _Child(parent, memory, room)
    try:
        parent.recv_bytes()  # the plan has been written
        try:
            child.stages = shipping.read(plan)
        except Exception as error:
            failure = WorkerError(
                f"A worker process could not load the plan ({error!r}). Its functions' modules "
                "must be importable from sys.path."
            )
        while True:
            child.answer(parent.recv_bytes(), failure)
            sys.stdout.flush()
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
