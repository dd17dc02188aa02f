"""Starts the worker processes of one run and sends calls to them. `child` is the other end."""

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
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, cast

import numpy as np

from jaxfeed.errors import ClosedError, WorkerError
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.processes import shared_memory, shipping
from jaxfeed.plan.request import Report, Request
from jaxfeed.rows.columns import Allocate
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import spans
from jaxfeed.runtime.arena import Arena
from jaxfeed.runtime.context import Context
from jaxfeed.storage.writing import anonymous_file

_MAX_DEATHS = 3  # a call fails once this many workers have died on it
_JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_matmul_precision",
)


class _Process:
    """One worker process, and the connection to it."""

    def __init__(self, inherited: list[int], cache_bytes: int) -> None:
        ours, theirs = socket.socketpair()
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        if jax := sys.modules.get("jax"):
            settings = {name.upper(): getattr(jax.config, name, None) for name in _JAX_SETTINGS}
            environment |= {
                name: str(value) for name, value in settings.items() if value is not None
            }
        lifeline, write_end = os.pipe()
        # The worker ends when this pipe closes, which it also does if this process dies.
        self._lifeline = open(write_end, "wb", buffering=0)  # noqa: SIM115
        with ours, theirs, open(lifeline, "rb", buffering=0):
            descriptors = [theirs.fileno(), lifeline, *inherited]
            command = [sys.executable, "-P", "-m", "jaxfeed.plan.processes.child"]
            # A new session keeps Ctrl-C from the worker. The trainer gets it, and ends the worker.
            self.popen = subprocess.Popen(
                [*command, *map(str, descriptors), str(cache_bytes)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,
            )
            self.connection = Connection(ours.detach())
        self.knows_plan_is_ready = False

    def kill(self) -> None:
        """Kills the process, and any that its functions have started."""
        if self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)

    def end(self, grace_seconds: float = 0) -> str:
        """Kills the process unless it exits within `grace_seconds`, and says how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(grace_seconds)
        self.kill()
        code = self.popen.wait()
        self._lifeline.close()
        return f"status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"


class ProcessPool:
    """Runs calls in worker processes. If a worker dies, a new one repeats its call.

    Args:
        cache_bytes: The memory that all the workers together may spend on caches.
        destination: The arena that results are written to. It is switched to shared memory.
    """

    def __init__(
        self,
        count: int,
        cache_bytes: int,
        plan: Node,
        context: Context,
        destination: Arena,
    ) -> None:
        self._cache_bytes = cache_bytes // count
        self._context, self._destination = context, destination
        self._memory = shared_memory.SharedMemory()
        destination.create = self._memory.block
        self._plan = anonymous_file()
        self._lock = threading.Lock()
        self._all: set[_Process] = set()
        self._idle: queue.SimpleQueue[_Process | None] = queue.SimpleQueue()
        self._stopped = False
        stages = stages_of(plan)
        self._numbers = {id(stage): number for number, stage in enumerate(stages)}
        try:
            for _ in range(count):  # the workers do their imports while the plan is written
                self._idle.put(self._start())
            shipping.write(stages, self._plan)
        except BaseException:
            self.close()
            raise

    def call(
        self, describe: Callable[[], str], function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Returns `function(*arguments)`, computed by a worker. `describe` names it in errors.

        Workers hold the same plan, so nodes are sent by number. What a worker adds to a `Report`
        among the arguments is copied back into the original.
        """
        message, reports, allocate = self._pickle_call(function, arguments)
        process = self._idle.get()
        endings: list[str] = []
        try:
            while process is not None:
                leases: list[Array] = []
                try:
                    reply = self._exchange(process, message, leases, allocate)
                    break
                except BaseException as error:
                    disconnected = isinstance(error, EOFError | ConnectionError)
                    has_died = disconnected or "end of file" in str(error)
                    # End a live worker too, or the next call would receive this call's reply.
                    endings.append(process.end(0.5 if has_died else 0))
                    process = self._replace(process)
                    if not has_died:
                        raise
                if process is not None:
                    _report_death(endings, describe())
            else:
                raise ClosedError("The iterator was closed.")
        finally:
            self._idle.put(process)
        return self._unpickle_reply(reply, leases, reports)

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
            process.end()
        self._plan.close()
        self._idle = queue.SimpleQueue()  # a connection closes with its last reference
        self._idle.put(None)

    def _start(self) -> _Process | None:
        with self._lock:
            if self._stopped:
                return None
            inherited = [self._plan.fileno(), self._memory.descriptor]
            self._all.add(process := _Process(inherited, self._cache_bytes))
            return process

    def _replace(self, process: _Process) -> _Process | None:
        with self._lock:
            self._all.discard(process)
        return self._start()

    def _exchange(
        self, process: _Process, message: list[Array], leases: list[Array], allocate: Allocate
    ) -> bytes:
        """Sends a call and returns the reply. Arrays that the worker asks for go into `leases`."""
        connection = process.connection
        if not process.knows_plan_is_ready:
            connection.send_bytes(b"")
            process.knows_plan_is_ready = True
        joined = self._destination.empty((sum(map(len, message)),), np.dtype(np.uint8))
        np.concatenate(message, out=joined)
        if self._destination.owns(joined):  # a socket would take it a few pages at a time
            place = *self._destination.place_of(joined), len(joined)
            connection.send_bytes(b"S" + pickle.dumps(place))
        else:
            connection.send_bytes(joined.data)
        while (reply := connection.recv_bytes())[:1] == b"A":
            shape, dtype, is_result = pickle.loads(reply[1:])
            array = allocate(shape, dtype) if is_result else None
            is_shared = array is not None and self._destination.owns(array)
            leases.append(
                cast(Array, array) if is_shared else self._destination.empty(shape, dtype)
            )
            self._context.check_open()
            connection.send(self._destination.place_of(leases[-1]))
        return reply

    def _pickle_call(
        self, function: Any, arguments: Any
    ) -> tuple[list[Array], dict[int, Report], Allocate]:
        """Returns the pickle in pieces, which are copied only once more: to the worker."""
        numbers, scratch, reports = self._numbers, self._context.scratch, {}
        finals: list[Allocate] = [self._destination.empty]

        class Pickler(pickle.Pickler):
            """Sends a name in place of each object that the worker has its own version of."""

            def reducer_override(self, value: Any) -> Any:  # unlike persistent_id, not for each str
                if type(value) is Report:
                    reports[id(value)] = value
                    return shipping.counterpart, ("report", id(value))
                if isinstance(value, Context):
                    return shipping.counterpart, ("context", 0)
                if type(value) is not Request:
                    number = numbers.get(id(value))
                    is_stage = number is not None
                    return (shipping.counterpart, ("stage", number)) if is_stage else NotImplemented
                kind = "scratch" if value.allocate in (scratch, np.empty) else "final"
                finals.extend([value.allocate] * (kind == "final"))
                return object.__new__, (Request,), vars(value) | {"allocate": _AllocatorName(kind)}

        pieces: list[Any] = []
        file = types.SimpleNamespace(write=pieces.append)
        Pickler(file, pickle.HIGHEST_PROTOCOL).dump((function, arguments))
        message = [np.frombuffer(pickle.PickleBuffer(each).raw(), np.uint8) for each in pieces]
        return message, reports, finals[-1]

    def _unpickle_reply(self, reply: bytes, leases: list[Array], reports: dict[int, Report]) -> Any:
        (source := io.BytesIO(reply)).seek(1)
        result, error, worker_reports, meter = _Unpickler(source, leases).load()
        spans.absorb(meter)
        for number, report in worker_reports.items():
            reports[number].absorb(report)
        if error is None:
            return result
        raised = pickle.loads(error[0])
        raised.add_note(f"jaxfeed: in a worker process, at:\n{error[1].rstrip()}")
        raise raised


def _report_death(endings: list[str], work: str) -> None:
    if len(endings) == _MAX_DEATHS:
        raise WorkerError(
            f"{len(endings)} worker processes in turn ended ({', '.join(endings)}) while computing "
            f"{work}. A row there may crash its function, or use too much memory. To see which, "
            "run it with Threads(0) and python -X faulthandler."
        )
    message = "A worker process ended (%s) while computing %s; another takes over."
    logging.getLogger("jaxfeed").warning(message, endings[-1], work)


class _AllocatorName(NamedTuple):
    """Replaces a request's allocator in transit. The worker substitutes its own of that kind."""

    kind: str

    def __reduce__(self) -> tuple[Any, ...]:
        return shipping.counterpart, (self.kind, 0)


class _Unpickler(pickle.Unpickler):
    """Loads a worker's reply, in which large arrays are references into shared memory."""

    def __init__(self, source: io.BytesIO, leases: list[Array]) -> None:
        super().__init__(source)
        self._leases = leases

    def persistent_load(self, name: Any) -> Array:
        number, offset, shape, dtype, strides = name
        return np.ndarray(shape, dtype, self._leases[number].base, offset, strides)
