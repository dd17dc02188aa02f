"""Times the stages of one job. On a thread that has no meter, every call here does nothing."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column

T = TypeVar("T")

_libc = ctypes.PyDLL(None)  # its calls keep the GIL, which could take milliseconds to get back


@dataclasses.dataclass(slots=True, kw_only=True)
class Figures:
    """What a stage did. `seconds` and `cpu_seconds` leave out the stages that it called."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    rows: int = 0
    nbytes: int = 0
    slots: int = 0
    real_slots: int = 0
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
    """The spans of one job.

    Attributes:
        busy_elsewhere: The seconds that worker processes spent on the job.
        active_elsewhere: The part of those for which they ran, or were ready to.
    """

    spans: list[Span] = dataclasses.field(default_factory=list)
    open: list[Span] = dataclasses.field(default_factory=list)
    busy_elsewhere: float = 0.0
    active_elsewhere: float = 0.0

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        outer, _thread.meter = _thread.meter, self
        try:
            return job(*arguments)
        finally:
            _thread.meter = outer


class _Thread(threading.local):
    meter: Meter | None = None


_thread = _Thread()


def profiler() -> Any:
    """Returns JAX's class of annotations while its profiler records, and otherwise `None`."""
    annotation = getattr(sys.modules.get("jax.profiler"), "TraceAnnotation", None)
    return annotation if annotation is not None and annotation.is_enabled() else None


def timed(
    label: str, output: Callable[[T], Sequence[Column]] | None, work: Callable[..., T], *given: Any
) -> T:
    """Returns `work(*given)` as a span of the stage `label`. `output` finds the rows it made."""
    if (meter := _thread.meter) is None:
        return work(*given)
    span, cpu = Span(label, threading.get_native_id(), time.perf_counter()), time.thread_time()
    meter.open.append(span)
    try:
        if annotation := profiler():
            with annotation(f"jaxfeed: {label}"):
                result = work(*given)
        else:
            result = work(*given)
        if output is not None and (found := output(result)):
            span.rows += len(found[0])
            span.nbytes += columns.nbytes(found)
        return result
    finally:
        span.ended, cpu = time.perf_counter(), time.thread_time() - cpu
        span.seconds += span.ended - span.began
        span.cpu_seconds += cpu
        meter.spans.append(meter.open.pop())
        if meter.open:
            meter.open[-1].seconds -= span.ended - span.began
            meter.open[-1].cpu_seconds -= cpu


def _innermost() -> Span | None:
    return meter.open[-1] if (meter := _thread.meter) and meter.open else None


def note(*, label: str | None = None, **amounts: int) -> None:
    """Adds to the figures of the stage that is running on this thread, or renames its span."""
    if span := _innermost():
        span.label = label or span.label
        for name, amount in amounts.items():
            setattr(span, name, getattr(span, name) + amount)


def is_metered() -> bool:
    return _thread.meter is not None


def absorb(other: Meter) -> None:
    """Takes over what a worker process measured while this thread waited for it."""
    if meter := _thread.meter:
        meter.spans += other.spans
        meter.busy_elsewhere += other.busy_elsewhere
        meter.active_elsewhere += other.active_elsewhere
        if meter.open:
            meter.open[-1].seconds -= sum(span.seconds for span in other.spans)


def queued_seconds() -> float:
    """Returns how long this thread has waited for a core in all. Only Linux tells."""
    if (descriptor := _libc.open(b"/proc/thread-self/schedstat", os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return 0.0
    text = ctypes.create_string_buffer(128)
    try:
        _libc.read(descriptor, text, ctypes.c_size_t(127))
    finally:
        _libc.close(descriptor)
    return sum(map(int, text.value.split()[1:2])) / 1e9
