"""Records a span for each stage that a job calls. Nothing is recorded unless a `Meter` runs."""

import contextlib
import ctypes
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column

T = TypeVar("T")

_libc = ctypes.PyDLL(None)  # PyDLL keeps the GIL, which could take milliseconds to get back
_SHORTEST_TURN = 4e-5  # seconds on a core; a thread whose turns are shorter does little but wake up


@dataclasses.dataclass(slots=True, kw_only=True)
class Figures:
    """The measurements of a stage. The times exclude the stages that it called."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    queued: float = 0.0  # seconds spent waiting for a core to compute on, all in the outermost span
    rows: int = 0
    nbytes: int = 0
    slots: int = 0  # entries in padded or packed output
    real_slots: int = 0  # those that hold data, not padding
    dropped: int = 0


@dataclasses.dataclass(slots=True)
class Span(Figures):
    """One call of a stage."""

    label: str
    thread: int
    began: float
    ended: float = 0.0


@dataclasses.dataclass
class Meter:
    """Collects the spans of one job.

    Attributes:
        open: The stack of spans that have not ended.
        process_busy: The seconds that worker processes spent on the job.
        process_active: The part of that time in which they ran or waited for a core.
    """

    spans: list[Span] = dataclasses.field(default_factory=list)
    open: list[Span] = dataclasses.field(default_factory=list)
    process_busy: float = 0.0
    process_active: float = 0.0

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        outer, _thread.meter = _thread.meter, self
        try:
            return job(*arguments)
        finally:
            _thread.meter = outer


class _ThreadState(threading.local):
    """What one thread is measuring.

    Attributes:
        meter: That of the job that it is running, if that is metered.
        elsewhere: The seconds for which worker processes have been active on its behalf.
    """

    meter: Meter | None = None
    elsewhere = 0.0


_thread = _ThreadState()


def profiler() -> Any:
    """Returns JAX's `TraceAnnotation` class if its profiler is recording, or else `None`."""
    annotation = getattr(sys.modules.get("jax.profiler"), "TraceAnnotation", None)
    return annotation if annotation is not None and annotation.is_enabled() else None


def timed(
    label: str, output: Callable[[T], Sequence[Column]] | None, work: Callable[..., T], *args: Any
) -> T:
    """Calls `work(*args)` in a span named `label`. `output` gets the columns from its result."""
    if (meter := _thread.meter) is None:
        return work(*args)
    scheduled = None if meter.open else _scheduled()
    span, cpu = Span(label, threading.get_native_id(), time.perf_counter()), time.thread_time()
    meter.open.append(span)
    try:
        if annotation := profiler():
            with annotation(f"jaxfeed: {label}"):
                result = work(*args)
        else:
            result = work(*args)
        if output is not None and (produced := output(result)):
            span.rows += len(produced[0])
            span.nbytes += columns.nbytes(produced)
        return result
    finally:
        span.ended, cpu = time.perf_counter(), time.thread_time() - cpu
        span.seconds += span.ended - span.began
        span.cpu_seconds += cpu
        meter.spans.append(meter.open.pop())
        if meter.open:
            meter.open[-1].seconds -= span.ended - span.began
            meter.open[-1].cpu_seconds -= cpu
        elif scheduled:
            queued, turns = _scheduled()
            span.queued = (queued - scheduled[0]) * (cpu > _SHORTEST_TURN * (turns - scheduled[1]))


def note(*, label: str | None = None, **amounts: int) -> None:
    """Adds to the figures of the stage that is running on this thread, or renames its span."""
    if (meter := _thread.meter) and meter.open:
        span = meter.open[-1]
        span.label = label or span.label
        for name, amount in amounts.items():
            setattr(span, name, getattr(span, name) + amount)


def is_metered() -> bool:
    return _thread.meter is not None


@contextlib.contextmanager
def excluded() -> Iterator[None]:
    """Leaves a wait for other threads, which time their own work, out of the running stage."""
    began = time.perf_counter()
    yield
    if (meter := _thread.meter) and meter.open:
        meter.open[-1].seconds -= time.perf_counter() - began


def active_seconds() -> float:
    """Returns the total time for which this thread has run, or waited for a core."""
    return time.thread_time() + queued_seconds() + _thread.elsewhere


def absorb(other: Meter) -> None:
    """Adds a worker process's measurements to the meter of the thread that waited for it."""
    _thread.elsewhere += other.process_active
    if meter := _thread.meter:
        meter.spans += other.spans
        meter.process_busy += other.process_busy
        meter.process_active += other.process_active
        if meter.open:
            meter.open[-1].seconds -= sum(span.seconds for span in other.spans)


def queued_seconds() -> float:
    """Returns the total time that this thread has waited for a core, or 0 outside Linux."""
    return _scheduled()[0]


def _scheduled() -> tuple[float, int]:
    """Returns the seconds that this thread has waited for a core, and how often it got one."""
    if (descriptor := _libc.open(b"/proc/thread-self/schedstat", os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return 0.0, 0
    text = ctypes.create_string_buffer(128)
    try:
        _libc.read(descriptor, text, ctypes.c_size_t(127))
    finally:
        _libc.close(descriptor)
    fields = text.value.split()
    return sum(map(int, fields[1:2])) / 1e9, sum(map(int, fields[2:3]))
