"""`jaxfeed profile`: runs a plan, and prints the time spent in each stage and the bottleneck."""

import contextlib
import json
import math
import time
from typing import IO

from absl import flags

from jaxfeed.api.plan import node_of
from jaxfeed.cli import configs, tables
from jaxfeed.errors import DataError
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.iteration.repeated_work import advice_on_repeated_work
from jaxfeed.plan.node import Node
from jaxfeed.runtime import advice
from jaxfeed.runtime.executors import Executor
from jaxfeed.runtime.spans import Span
from jaxfeed.runtime.totals import StageTotal

_SECONDS = flags.DEFINE_float("seconds", 5, "How long to run, after the first batch.", 0)
_TIMELINE = flags.DEFINE_string("timeline", None, "Write a JSON timeline for Perfetto here.")
_EXECUTOR = configs.executor_flags(__name__, "Compute on this many threads; default: tuned.")

_WARM_UP = 0.25  # the fraction of the run that is left for imports and tuning


def _profile() -> None:
    with contextlib.ExitStack() as stack:
        file = _TIMELINE.value and stack.enter_context(open(_TIMELINE.value, "w"))
        plan = stack.enter_context(configs.plan())
        items = stack.enter_context(_ProfiledIterator(node_of(plan), _EXECUTOR(), bool(file)))
        seconds, count = items.measure(_SECONDS.value)
        noun = "batches" if node_of(plan).traits.batch_axes else "rows"
        print(
            f"{count / seconds:,.1f} {noun} a second; the first took {items.first_seconds:.2f} s. "
            f"{items.totals.threads} worker(s) were in use.\n"
        )
        _show_stages(items.totals.stages())
        if bottleneck := items.advise():
            print(f"\nBottleneck: {bottleneck}")
        if (
            node_of(plan).traits.batch_axes
            and not node_of(plan).traits.is_live
            and (repeated := advice_on_repeated_work(node_of(plan)))
        ):
            print(f"On several hosts: {repeated}")
        if file:
            _write_timeline(items.totals.timeline or [], file)
            print(f"Open {_TIMELINE.value} at ui.perfetto.dev.")


class _ProfiledIterator(Iterator):
    """An iterator that times itself. It never warns of a starved loop, as its loop does no work."""

    def __init__(self, plan: Node, executor: Executor, keeps_spans: bool) -> None:
        super().__init__(plan, executor)
        self.totals, self.advise, self.first_seconds = self._totals, self._advise, 0.0
        self.totals.timeline = [] if keeps_spans else None
        self._watch.due = math.inf

    def measure(self, seconds: float) -> tuple[float, int]:
        """Runs for `seconds`, and returns the duration and the item count of the measured part."""
        began = time.perf_counter()
        if not self._drain(0):
            raise DataError("The plan has no items to profile. Check its sources and filters.")
        self.first_seconds = time.perf_counter() - began
        count = 1 + self._drain(_WARM_UP * seconds)
        length = self._plan.length if self._plan else None
        has_more = not self._ended and (length is None or length > 3 * count)
        # Discard the warm-up, unless the plan is short or remote. The client soon avoids a slow
        # remote worker, so only the warm-up shows it.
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


def _show_stages(stages: dict[str, StageTotal]) -> None:
    total_seconds = sum(max(stage.seconds, 0) for stage in stages.values()) or 1
    rows = []
    for label, stage in stages.items():
        figures = stage.public()
        rows.append(
            [
                label,
                f"{figures['seconds'] / total_seconds:.1%}",
                f"{figures['seconds']:.3f}",
                f"{figures['cpu_seconds']:.3f}",
                f"{figures['rows']:,}" if figures["rows"] else "",
                tables.size(figures["bytes"]) if figures["bytes"] else "",
                f"{figures['padding']:.1%}" if stage.slots else "",
                f"{figures['dropped']:,}" if figures["dropped"] else "",
            ]
        )
    tables.show(["stage", "share", "seconds", "CPU", "rows", "bytes", "padding", "dropped"], rows)


def _write_timeline(spans: list[Span], file: IO[str]) -> None:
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
