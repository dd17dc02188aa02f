"""`jaxfeed profile`."""

from __future__ import annotations

import contextlib
import json
import math
import time
from typing import IO

from absl import flags

from jaxfeed.api.plan import node_of
from jaxfeed.cli import configs, tables
from jaxfeed.errors import DataError
from jaxfeed.execution.executors import Executor
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.metering import advice
from jaxfeed.metering.spans import Span
from jaxfeed.metering.totals import StageTotal
from jaxfeed.plan.node import Node

_SECONDS = flags.DEFINE_float("seconds", 5, "How long to run, after the first batch.", 0)
_TIMELINE = flags.DEFINE_string("timeline", None, "Write a JSON timeline for Perfetto here.")
_EXECUTOR = configs.executor_flags(__name__, "Compute on so many threads; default: tuned.")

_WARM_UP = 0.25  # of the run: it imports and tunes


def _profile() -> None:
    with contextlib.ExitStack() as stack:
        file = _TIMELINE.value and stack.enter_context(open(_TIMELINE.value, "w"))
        plan = stack.enter_context(configs.plan())
        items = stack.enter_context(_Profiled(node_of(plan), _EXECUTOR(), bool(file)))
        seconds, count = items.measure(_SECONDS.value)
        noun = "batches" if node_of(plan).batch_axes else "rows"
        print(
            f"{count / seconds:,.1f} {noun} a second; the first took {items.first_seconds:.2f} s. "
            f"{items.totals.threads} worker(s) were in use.\n"
        )
        _show(items.totals.stages())
        if found := items.advise():
            print(f"\nBottleneck: {found}")
        if file:
            _write(items.totals.timeline or [], file)
            print(f"Open {_TIMELINE.value} at ui.perfetto.dev.")


class _Profiled(Iterator):
    """Its loop does no work, so it is not warned of being starved."""

    def __init__(self, plan: Node, executor: Executor, keeps_spans: bool) -> None:
        super().__init__(plan, executor)
        self.totals, self.advise, self.first_seconds = self._totals, self._advise, 0.0
        self.totals.timeline = [] if keeps_spans else None
        self._watch.due = math.inf

    def measure(self, seconds: float) -> tuple[float, int]:
        """Returns how long the measured part of the run took, and its items."""
        began = time.perf_counter()
        if not self._drain(0):
            raise DataError("The plan has no items to profile. Check its sources and filters.")
        self.first_seconds = time.perf_counter() - began
        count = 1 + self._drain(_WARM_UP * seconds)
        length = self._plan.length if self._plan else None
        has_more = not self._ended and (length is None or length > 3 * count)
        # A slow remote worker is soon passed over, so only the start shows it.
        if has_more and not any(name.startswith(advice.WORKER) for name in self.totals.stages()):
            self.totals.forget()
            began, count = time.perf_counter(), 0
        count += self._drain((1 - _WARM_UP) * seconds)
        return time.perf_counter() - began, count

    def _drain(self, seconds: float) -> int:
        before, until = self.step, time.perf_counter() + seconds
        with contextlib.suppress(StopIteration):
            next(self)
            while time.perf_counter() < until:
                next(self)
        return self.step - before


def _show(stages: dict[str, StageTotal]) -> None:
    whole = sum(max(stage.seconds, 0) for stage in stages.values()) or 1
    rows = []
    for label, stage in stages.items():
        own = stage.public()
        rows.append(
            [
                label,
                f"{own['seconds'] / whole:.1%}",
                f"{own['seconds']:.3f}",
                f"{own['cpu_seconds']:.3f}",
                f"{own['rows']:,}" if own["rows"] else "",
                tables.size(own["bytes"]) if own["bytes"] else "",
                f"{own['padding']:.1%}" if stage.slots else "",
                f"{own['dropped']:,}" if own["dropped"] else "",
            ]
        )
    tables.show(["stage", "share", "seconds", "CPU", "rows", "bytes", "padding", "dropped"], rows)


def _write(spans: list[Span], file: IO[str]) -> None:
    """Writes the Trace Event format, whose times are in microseconds."""
    start = min((span.began for span in spans), default=0)
    events = [
        {
            "name": span.label,
            "ph": "X",
            "ts": round((span.began - start) * 1e6, 3),
            "dur": round((span.ended - span.began) * 1e6, 3),
            "pid": 1,
            "tid": span.thread,
            "args": {"rows": span.rows, "bytes": span.nbytes},
        }
        for span in sorted(spans, key=lambda span: span.began)
    ]
    json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)


def run() -> None:
    configs.run(_profile)
