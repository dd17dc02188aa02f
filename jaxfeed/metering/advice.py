"""Names the stage that holds a pipeline back, and what to try."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from jaxfeed.metering.totals import StageTotal, Totals

# The labels that are not a plan's stages.
WORKER, STAGING, TRANSFER, ON_DEVICE, ITERABLE = (
    "worker ",
    "staging",
    "transfer",
    "on_device",
    "iterable",
)

_FEWEST_SECONDS = 0.005  # of jobs, to judge by
_WAITING = 0.5  # active threads, below which jobs mostly wait
# Threads take turns if they use about one core, and not merely because the machine is busy.
_ONE_CORE, _AWAKE = 1.3, 0.88
_SLOW_WORKER = 2  # times the median's seconds a row

_SPELL_SECONDS, _SPELL_STEPS, _STARVED_SHARE = 10.0, 8, 0.25
_LEAST_STEP_SECONDS = 1e-4  # a loop that does less with a batch is only draining the pipeline

_OFFLOAD = "do the work once with cache(path), or move it to other machines with `jaxfeed worker`"
_SERIAL = {
    "from_generator": "runs on one thread. Make it a Dataset with from_source or a reader, move "
    "its heavy work into a map under jf.Processes(), or cache(path) it.",
    "the queue": "waits for its producers. Add producers, or enqueue_many rows at a time.",
    ITERABLE: "is slow to yield. Give that loader more workers, or pass its dataset to "
    "jf.from_source.",
    STAGING: "copies or narrows each batch. Make batches row-major and in the device's dtype.",
    TRANSFER: "is the limit. Send fewer bytes, such as uint8, and widen them in on_device.",
    ON_DEVICE: "is slow to launch. Give batches fewer shapes, since each is compiled.",
}


class Advice(NamedTuple):
    stage: str
    text: str

    def __str__(self) -> str:
        return f"`{self.stage}` {self.text}"


def advise(totals: Totals, in_processes: bool, given: int | None, cores: int) -> Advice | None:
    """Returns the bottleneck, unless nothing has been measured. `given` is the executor's `n`."""
    if not (stages := totals.stages()):
        return None
    pooled = {label: stage for label, stage in stages.items() if stage.is_pooled}
    serial = max(stages.keys() - pooled.keys(), key=lambda n: stages[n].elapsed, default=None)
    if serial and stages[serial].elapsed >= 1.1 * sum(stage.elapsed for stage in pooled.values()):
        return Advice(serial, _SERIAL.get(serial, "runs on one thread. Move it into the plan."))

    def most(figure: Callable[[StageTotal], float]) -> str:
        return max(pooled, key=lambda label: figure(pooled[label]))

    workers = {label: stage for label, stage in pooled.items() if label.startswith(WORKER)}
    if 2 * sum(w.seconds for w in workers.values()) > sum(s.seconds for s in pooled.values()):
        return _for_workers(workers)
    # Threads that take turns at the GIL wait in every stage, so then only CPU time tells.
    waiter, spender = most(lambda s: s.seconds - s.cpu_seconds), most(lambda s: s.cpu_seconds)
    seen = {n: sums for n, sums in dict(totals.by_company).items() if sums[0] > _FEWEST_SECONDS}
    active = {n: n * sums[1] / sums[0] for n, sums in seen.items()}
    if active and active[min(active)] < _WAITING * (min(active) if in_processes else 1):
        return Advice(
            waiter,
            "waits on storage or the network. Copy the data to a local disk or cache(path) it, "
            "fetch runs of rows with shuffle(block=), or overlap more waits with "
            f"jf.Threads({2 * max(totals.threads, cores)}).",
        )
    company = max(seen.keys() - {1}, key=lambda n: seen[n][0], default=1)
    if company == 1 and cores > 1:
        return Advice(
            spender,
            "computes on one core. Leave the executor on its default, or use jf.Processes() if it "
            "holds the GIL or follows a generator.",
        )
    busy, awake, cpu = seen.get(company, (0, 0, 0))
    if cores > 1 and not in_processes and cpu < _ONE_CORE * busy and awake < _AWAKE * busy:
        if "(" in spender or spender in ("from_source", "read_jsonl", "read_csv", "read_text"):
            return Advice(spender, "holds the GIL: use jf.Processes() as the executor.")
        return Advice(spender, "spends its time in Python, on small items. Use larger batches.")
    more = (
        "Add cores"
        if given is None or given >= cores
        else f"Let the executor use all {cores} cores"
    )
    return Advice(spender, f"keeps the cores busy. {more}, {_OFFLOAD}.")


def _for_workers(workers: dict[str, StageTotal]) -> Advice:
    paces = sorted((stage.seconds / max(stage.rows, 1), name) for name, stage in workers.items())
    (slowest, name), usual = paces[-1], paces[(len(paces) - 1) // 2][0]
    if slowest > _SLOW_WORKER * usual:
        return Advice(
            name,
            f"takes {slowest / usual:.0f} times as long as the other remote workers. Look at its "
            "machine, or replace it.",
        )
    return Advice(
        name,
        "keeps the trainer waiting. Add remote workers, or run `jaxfeed profile` on their config.",
    )


class Watch:
    """Logs one warning if a loop spends much of a long spell waiting for its input."""

    def __init__(self) -> None:
        self._spell: tuple[float, float, int] | None = None  # its start, and the figures then
        self.due = 0.0  # when to `look` next

    def look(self, waited: float, steps: int, advice: Callable[[], Advice | None]) -> None:
        now = time.perf_counter()
        if self._spell is not None:
            began, waited_before, steps_before = self._spell
            if steps - steps_before < _SPELL_STEPS:
                return
            lost = waited - waited_before
            works = now - began - lost >= _LEAST_STEP_SECONDS * (steps - steps_before)
            if works and lost >= _STARVED_SHARE * (now - began) and (found := advice()):
                message = "The loop spent %.0f%% of the last %.0f s waiting for input. %s"
                share = 100 * lost / (now - began)
                logging.getLogger("jaxfeed").warning(message, share, now - began, found)
                self.due = float("inf")
                return
        self._spell, self.due = (now, waited, steps), now + _SPELL_SECONDS
