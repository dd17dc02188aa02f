"""The worker processes of one run. A thread lends one a call, and waits for the answer."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from jaxfeed.context import Context
from jaxfeed.errors import ClosedError, WorkerError
from jaxfeed.execution import shared_memory, shipping
from jaxfeed.execution.arena import Arena
from jaxfeed.metering import spans
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report, Request
from jaxfeed.rows.spec import Array

_MOST_DEATHS = 3  # of workers, over one call
_JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_matmul_precision",
)


class _Process:
    def __init__(self, inherited: list[int], room: int) -> None:
        ours, theirs = socket.socketpair()
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        if jax := sys.modules.get("jax"):
            settings = {name.upper(): getattr(jax.config, name, None) for name in _JAX_SETTINGS}
            environment |= {
                name: str(value) for name, value in settings.items() if value is not None
            }
        lifeline, held = os.pipe()
        self._lifeline = open(held, "wb", buffering=0)  # noqa: SIM115  (its closing ends the worker)
        with ours, theirs, open(lifeline, "rb", buffering=0):
            passed = [theirs.fileno(), lifeline, *inherited]
            command = [sys.executable, "-P", "-m", "jaxfeed.execution.child", *map(str, passed)]
            # In a session of its own, Ctrl-C reaches only the trainer, which then ends it.
            self.popen = subprocess.Popen(
                [*command, str(room)],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env=environment,
                start_new_session=True,
            )
            self.connection = Connection(ours.detach())
        self.is_told = False

    def kill(self) -> None:
        """Kills the process, and any that its functions have started."""
        if self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)

    def end(self, patient: bool) -> str:
        """Returns how the process ended. It can write nothing after this."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(0.5 * patient)
        self.kill()
        code = self.popen.wait()
        self._lifeline.close()
        return f"status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"


class ProcessPool:
    """A worker that dies is replaced, and its call is made again.

    Args:
        run: What stands for itself in a call: a worker has one of its own.
    """

    def __init__(
        self, count: int, room: int, plan: Node, run: object, context: Context, destination: Arena
    ) -> None:
        self._room, self._context, self._destination = room // count, context, destination
        self._memory = shared_memory.SharedMemory()
        destination.create = self._memory.block
        self._plan = shared_memory.anonymous_file()
        self._lock = threading.Lock()
        self._all: set[_Process] = set()
        self._idle: queue.SimpleQueue[_Process | None] = queue.SimpleQueue()
        self._stopped = False
        stages = shipping.stages_of(plan)
        self._names: dict[int, Any] = {id(s): ("stage", n) for n, s in enumerate(stages)}
        self._names |= {id(run): ("run", 0), id(context): ("context", 0)}
        try:
            for _ in range(count):  # they import while the plan is written
                self._idle.put(self._start())
            shipping.write(stages, self._plan)
        except BaseException:
            self.close()
            raise

    def call(self, what: Callable[[], str], function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(*arguments)`. Stages go by number, and `Report`s are brought back."""
        message, reports = self._pickled(function, arguments)
        process = self._idle.get()
        endings: list[str] = []
        try:
            while process is not None:
                leases: list[Array] = []
                try:
                    reply = self._exchange(process, message, leases)
                    break
                except BaseException as error:
                    has_died = isinstance(
                        error, EOFError | ConnectionError
                    ) or "end of file" in str(error)
                    endings.append(process.end(patient=has_died))  # or its answer would come late
                    process = self._replace(process)
                    if not has_died:
                        raise
                if process is not None:
                    _note_death(endings, what())
            else:
                raise ClosedError("The iterator was closed.")
        finally:
            self._idle.put(process)
        return self._outcome(reply, leases, reports)

    def stop(self) -> None:
        """Kills the workers, which wakes every call."""
        with self._lock:
            self._stopped = True
            for process in self._all:
                process.kill()
        self._idle.put(None)

    def close(self) -> None:
        self.stop()
        with self._lock:
            processes, self._all = self._all, set()
        for process in processes:
            process.end(patient=False)
        self._plan.close()
        self._idle = queue.SimpleQueue()  # a connection closes with its last reference
        self._idle.put(None)

    def _start(self) -> _Process | None:
        with self._lock:
            if self._stopped:
                return None
            inherited = [self._plan.fileno(), self._memory.descriptor]
            self._all.add(process := _Process(inherited, self._room))
            return process

    def _replace(self, process: _Process) -> _Process | None:
        with self._lock:
            self._all.discard(process)
        return self._start()

    def _exchange(self, process: _Process, message: bytes, leases: list[Array]) -> bytes:
        connection = process.connection
        if not process.is_told:
            connection.send_bytes(b"")
            process.is_told = True
        connection.send_bytes(message)
        while (reply := connection.recv_bytes())[:1] == b"A":
            leases.append(self._destination.empty((int.from_bytes(reply[1:]),), np.dtype(np.uint8)))
            self._context.check_open()
            connection.send(self._destination.place_of(leases[-1]))
        return reply

    def _pickled(self, function: Any, arguments: Any) -> tuple[bytes, dict[int, Report]]:
        names, scratch, reports = self._names, self._context.scratch, {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                if type(value) is Report:
                    reports[id(value)] = value
                    return "report", id(value)
                if isinstance(value, Context):
                    return "context", 0
                return (value.kind, 0) if type(value) is _Allocator else names.get(id(value))

            def reducer_override(self, value: Any) -> Any:
                if type(value) is not Request:
                    return NotImplemented
                kind = "scratch" if value.allocate in (scratch, np.empty) else "final"
                return object.__new__, (Request,), vars(value) | {"allocate": _Allocator(kind)}

        Pickler(message := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump((function, arguments))
        return message.getvalue(), reports

    def _outcome(self, reply: bytes, leases: list[Array], reports: dict[int, Report]) -> Any:
        (source := io.BytesIO(reply)).seek(1)
        result, error, theirs, meter = _Unpickler(source, leases).load()
        spans.absorb(meter)
        for number, report in theirs.items():
            reports[number].absorb(report)
        if error is None:
            return result
        raised = pickle.loads(error[0])
        raised.add_note(f"jaxfeed: in a worker process, at:\n{error[1].rstrip()}")
        raise raised


def _note_death(endings: list[str], what: str) -> None:
    if len(endings) == _MOST_DEATHS:
        raise WorkerError(
            f"{len(endings)} worker processes in turn ended ({', '.join(endings)}) while computing "
            f"{what}. A row there may crash its function, or use too much memory. To see which, "
            "run it with Threads(0) and python -X faulthandler."
        )
    message = "A worker process ended (%s) while computing %s; another takes over."
    logging.getLogger("jaxfeed").warning(message, endings[-1], what)


class _Allocator:
    def __init__(self, kind: str) -> None:
        self.kind = kind


class _Unpickler(pickle.Unpickler):
    def __init__(self, source: io.BytesIO, leases: list[Array]) -> None:
        super().__init__(source)
        self._leases = leases

    def persistent_load(self, name: Any) -> Array:
        number, offset, shape, dtype, strides = name
        return np.ndarray(shape, dtype, self._leases[number].base, offset, strides)
