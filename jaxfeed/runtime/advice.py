"""Finds the stage that limits a pipeline's speed, and suggests a remedy."""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from jaxfeed.runtime.totals import JobTimes, StageTotal, Totals

# Labels of work that is not a node of the plan.
WORKER = "worker "  # a prefix, which a remote worker's name follows
STAGING = "staging"
TRANSFER = "transfer"
ON_DEVICE = "on_device"
ITERABLE = "iterable"

_MIN_BUSY_SECONDS = 0.005  # less job time than this is too little to judge by
_MIN_ACTIVE_THREADS = 0.5  # with fewer threads active on average, jobs mostly wait for I/O
_MOST_CROWDING = 8  # at most so many computing threads are taken to share a core
# Jobs are bound by the GIL if together they use under this many cores, and are active for under
# this fraction of their time. The second test rules out a machine that is merely overloaded.
_GIL_BOUND_CORES, _GIL_BOUND_ACTIVITY = 1.3, 0.88
# Threads that wait for the GIL look like those that wait for I/O, but one of them is always active.
_LEAST_GIL_THREADS, _MOST_GIL_THREADS = 0.7, 1.6
_BUSY_SHARE = 0.7  # of all cores, above which they are the limit
_SLOW_WORKER = 2  # a remote worker is slow if a row takes this many times the median

# The warning needs an interval of this many seconds and steps, with this fraction spent waiting.
_INTERVAL_SECONDS, _INTERVAL_STEPS, _STARVED_FRACTION = 10.0, 8, 0.25
_MIN_STEP_SECONDS = 1e-4  # a loop that spends less on a batch is only draining the pipeline

_OFFLOAD = "do the work once with cache(path), or move it to other machines with `jaxfeed worker`"
_WAITING_SHARE = 0.25  # a reader that computes for less of its time than this waits on its store
_TOKENIZERS = {
    "map(text.tokenize)": "is the tokenizer. Version 1 of `tokenizers` is among the quickest.",
    "map(text.chat)": "renders templates in Python, which holds the GIL: use jf.Processes().",
}
_TOKENIZE_ONCE = " To tokenise only once, save(path) the tokens and train on jf.load(path)."
_SERIAL_ADVICE = {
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
    """The label of the slowest stage, and the rest of a sentence that says what to do about it."""

    stage: str
    text: str

    def __str__(self) -> str:
        return f"`{self.stage}` {self.text}"


class _Load(NamedTuple):
    """The averages of some stages while they were under way. Unknown ones are infinite."""

    cores: float
    active_threads: float
    threads: float


def _load(stages: Collection[StageTotal]) -> _Load:
    under_way = max(stage.under_way for stage in stages)
    times = zip(
        *((s.cpu_seconds, s.cpu_seconds + s.queued, s.seconds) for s in stages), strict=True
    )
    return _Load(*(sum(each) / under_way if under_way else math.inf for each in times))


def advise(
    totals: Totals,
    in_processes: bool,
    executor_n: int | None,
    cores: int,
    streamed: Mapping[str, bool],
) -> Advice | None:
    """Returns advice on the bottleneck, or `None` if nothing has been measured.

    Args:
        streamed: For each stage that reads shards in order: whether they are on a local disk.
    """
    if not (stages := totals.stages()):
        return None
    pooled = {label: stage for label, stage in stages.items() if stage.is_pooled}
    in_pool = sum(stage.elapsed for stage in pooled.values())
    if shards := _advise_on_shards(stages, streamed, totals.waited_for_shards > in_pool):
        return shards
    others = stages.keys() - pooled.keys() - streamed.keys()
    serial = max(others, key=lambda label: stages[label].elapsed, default=None)
    if serial and stages[serial].elapsed >= 1.1 * in_pool:
        return Advice(
            serial, _SERIAL_ADVICE.get(serial, "runs on one thread. Move it into the plan.")
        )

    if not pooled:
        return None
    workers = {label: stage for label, stage in pooled.items() if label.startswith(WORKER)}
    if 2 * sum(w.seconds for w in workers.values()) > sum(s.seconds for s in pooled.values()):
        return _advise_on_workers(workers)
    most_waiting = max(pooled, key=lambda label: pooled[label].seconds - pooled[label].cpu_seconds)
    # Threads that contend for the GIL wait in every stage, so only CPU time shows the culprit.
    most_cpu = max(pooled, key=lambda label: pooled[label].cpu_seconds)
    levels = {n: t for n, t in dict(totals.by_concurrency).items() if t.busy > _MIN_BUSY_SECONDS}
    active_threads = {n: n * times.active / times.busy for n, times in levels.items()}
    lowest = min(levels, default=0)
    if levels and not in_processes:  # on a crowded machine, each wake-up waits for a core too
        most_active = _MOST_CROWDING * levels[lowest].cpu / levels[lowest].busy
        active_threads[lowest] = min(active_threads[lowest], most_active)
    # While the cores are busy, a job that waits is waiting for one of them, or for its helpers.
    cores_used = sum(t.cpu / n for n, t in levels.items())
    are_busy = cores_used > _BUSY_SHARE * cores * sum(t.busy / n for n, t in levels.items())
    load = _load(pooled.values())
    if in_processes or load.cores > _GIL_BOUND_CORES:
        least_active = _MIN_ACTIVE_THREADS * (lowest if in_processes else 1)
        is_waiting = bool(levels) and active_threads[lowest] < least_active
    else:  # all stages share the GIL, but one that takes nearly all the time must also hold it
        own = _load([pooled[most_cpu]])
        holds = own.cores / max(load.cores, 1e-9) if own.threads > 0.8 * load.threads else 1
        holders = min(_load(stages.values()).active_threads, 1.5 * holds * load.active_threads)
        is_waiting = holders < _LEAST_GIL_THREADS
    if is_waiting and not are_busy:
        return Advice(
            most_waiting,
            "waits on storage or the network. Copy the data to a local disk or cache(path) it, "
            "fetch runs of rows with shuffle(block=), or overlap more waits with "
            f"jf.Threads({2 * max(totals.threads, cores)}).",
        )
    if most_cpu in _TOKENIZERS:
        return Advice(most_cpu, _TOKENIZERS[most_cpu] + _TOKENIZE_ONCE)
    concurrency = max(levels.keys() - {1}, key=lambda n: levels[n].busy, default=1)
    if concurrency == 1 and cores > 1 and not are_busy:
        remedy = "Use" if executor_n is None else "Leave the executor on its default, or use"
        return Advice(
            most_cpu,
            f"computes on one core. {remedy} jf.Processes() if it holds the GIL or follows a "
            "generator.",
        )
    busy, active, cpu = levels.get(concurrency, JobTimes())
    is_gil_bound = cpu < _GIL_BOUND_CORES * busy and active < _GIL_BOUND_ACTIVITY * busy
    is_gil_bound &= load.active_threads < max(_MOST_GIL_THREADS, 0.4 * load.threads)
    if cores > 1 and not (in_processes or are_busy) and is_gil_bound:
        if "(" in most_cpu or most_cpu in ("from_source", "read_jsonl", "read_csv", "read_text"):
            return Advice(most_cpu, "holds the GIL: use jf.Processes() as the executor.")
        return Advice(most_cpu, "spends its time in Python, on small items. Use larger batches.")
    uses_all = executor_n is None or executor_n >= cores
    remedy = "Add cores" if uses_all else f"Let the executor use all {cores} cores"
    offload = "" if most_cpu in ("cache", "load") else f", {_OFFLOAD}"  # their work is done already
    return Advice(most_cpu, f"keeps the cores busy. {remedy}{offload}.")


def _advise_on_shards(
    stages: dict[str, StageTotal], streamed: Mapping[str, bool], were_awaited: bool
) -> Advice | None:
    """Shards are read ahead on threads of their own, so a slow read need not hold anything up."""
    shards = {label: stages[label] for label in streamed if label in stages}
    for label, stage in sorted(shards.items(), key=lambda entry: -entry[1].seconds):
        is_idle = stage.cpu_seconds < _WAITING_SHARE * stage.seconds
        load = _load([stage])
        fills_core = load.active_threads > _LEAST_GIL_THREADS and load.cores < _GIL_BOUND_CORES
        if were_awaited and is_idle and not (streamed[label] or fills_core):
            return Advice(
                label,
                "waits on the store. Read more shards at once with shuffle(shards=) or lanes=, "
                "keep the data in the trainer's region, or copy it to a local disk.",
            )
    others = [stage for label, stage in stages.items() if label not in shards]
    reading = sum(stage.cpu_seconds for stage in shards.values())
    rival = max((s.cpu_seconds if were_awaited else s.elapsed for s in others), default=0)
    if not shards or reading < rival:
        return None
    if (slowest := max(shards, key=lambda label: shards[label].cpu_seconds)) == "from_shards":
        return Advice(
            slowest,
            "spends its time computing. Move its heavy work into a map, under jf.Processes() if "
            "it holds the GIL, or do the work once with save(path) and jf.load(path).",
        )
    return Advice(
        slowest,
        "spends its time unpacking and parsing. Read fewer columns, share the shards among the "
        "hosts with lanes=, or do the work once with save(path) and jf.load(path).",
    )


def _advise_on_workers(workers: dict[str, StageTotal]) -> Advice:
    row_seconds = sorted(
        (stage.seconds / max(stage.rows, 1), name) for name, stage in workers.items()
    )
    (slowest, name), median = row_seconds[-1], row_seconds[(len(row_seconds) - 1) // 2][0]
    if slowest > _SLOW_WORKER * median:
        return Advice(
            name,
            f"takes {slowest / median:.0f} times as long as the other remote workers. Look at its "
            "machine, or replace it.",
        )
    return Advice(
        name,
        "keeps the trainer waiting. Add remote workers, or run `jaxfeed profile` on their config.",
    )


class StarvationWatch:
    """Logs one warning if a training loop spends much of its time waiting for input."""

    def __init__(self) -> None:
        # The start time of the current interval, and `waited` and `steps` at that time.
        self._interval: tuple[float, float, int] | None = None
        self.due = 0.0  # the time at which to call `look` again

    def look(self, waited: float, steps: int, advice: Callable[[], Advice | None]) -> None:
        """Checks the interval since the last check. `waited` and `steps` are running totals."""
        now = time.perf_counter()
        if self._interval is not None:
            began, waited_before, steps_before = self._interval
            if steps - steps_before < _INTERVAL_STEPS:
                return
            elapsed, lost = now - began, waited - waited_before
            does_work = elapsed - lost >= _MIN_STEP_SECONDS * (steps - steps_before)
            if does_work and lost >= _STARVED_FRACTION * elapsed and (remedy := advice()):
                message = "The loop spent %.0f%% of the last %.0f s waiting for input. %s"
                logging.getLogger("jaxfeed").warning(message, 100 * lost / elapsed, elapsed, remedy)
                self.due = float("inf")
                return
        self._interval, self.due = (now, waited, steps), now + _INTERVAL_SECONDS
