"""What one host pays as the job grows, and as the run goes on. The others are simulated."""

import functools
import pathlib
import statistics
import time
from collections.abc import Callable

import jaxfeed as jf
from bench import variable
from bench.cells import Cell, Figures, Goal, Workload
from jaxfeed.algorithms.share import Share
from jaxfeed.api.plan import node_of
from jaxfeed.iteration.iterator import Iterator

HOSTS = (1024, 64, 1)
_COPIES = 1000  # of the data, so that an epoch is many steps long on 1,024 hosts too
_FEWEST_STEPS = 128  # a whole window of buckets


def _sequences(folder: pathlib.Path) -> jf.Dataset:
    return (
        jf.from_arrays({"x": variable.Sequences(folder).column()})
        .repeat(_COPIES)
        .shuffle(0)
        .repeat()
    )


def _plain(folder: pathlib.Path, hosts: int) -> jf.Batches:
    flat = variable.Sequences(folder).flat
    rows = flat[: len(flat) - len(flat) % variable.ROW].reshape(-1, variable.ROW)
    return jf.from_arrays(rows).repeat(_COPIES).shuffle(0).repeat().batch(variable.BATCH * hosts)


def _bucketed(folder: pathlib.Path, hosts: int) -> jf.Batches:
    return _sequences(folder).bucket(variable.WIDTHS, variable.BATCH * hosts)


def _packed(folder: pathlib.Path, hosts: int) -> jf.Batches:
    return _sequences(folder).pack(variable.ROW).batch(variable.PACKED_BATCH * hosts)


Make = Callable[[pathlib.Path, int], jf.Batches]
PLANS: dict[str, Make] = {"plain": _plain, "bucketed": _bucketed, "packed": _packed}


def _step_cost(make: Make, hosts: int, folder: pathlib.Path, seconds: float) -> Figures:
    node = node_of(make(folder, hosts))
    shares = (Share.of(hosts, [hosts // 2]),) * len(node.schema.fields) if hosts > 1 else None
    with Iterator(node, jf.Threads(0), shares) as batches:
        for _ in range(_FEWEST_STEPS // 4):
            next(batches)
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            steps += sum(next(batches) is not None for _ in range(_FEWEST_STEPS))
    return {"rate": steps / elapsed, "ms a step": 1000 * elapsed / steps}


def _restore_cost(make: Make, step: int, folder: pathlib.Path, seconds: float) -> Figures:
    """From `set_state` on a new iterator of a new plan, to its first batch."""
    with make(folder, 1).iterate() as batches:
        batches.skip(step)
        state = batches.get_state()
    times: list[float] = []
    while sum(times) < seconds / 10 or len(times) < 5:
        with make(folder, 1).iterate() as batches:
            began = time.perf_counter()
            batches.set_state(state)
            next(batches)
            times.append(time.perf_counter() - began)
    return {"rate": 1 / statistics.median(times), "ms": 1000 * statistics.median(times)}


def _cell(setting: str, measure: Callable[..., Figures], make: Make, number: int) -> Cell:
    return Cell("jaxfeed", setting, "jaxfeed", functools.partial(measure, make, number))


WORKLOADS = {
    "hosts": Workload(
        "one host's rows of each batch, on one thread, with a fixed batch for each host",
        "steps/s",
        [
            _cell(f"{name}, {hosts} host{'s' * (hosts > 1)}", _step_cost, make, hosts)
            for name, make in PLANS.items()
            for hosts in HOSTS
        ],
        [Goal(0.8, "jaxfeed: plain, 64 hosts"), Goal(0.8, "jaxfeed: plain, 1 host")],
        variable.write,
    ),
    "restore": Workload(
        "set_state and the first batch after it",
        "restores/s",
        [
            _cell(f"{name}, at step {step}", _restore_cost, PLANS[name], step)
            for name, steps in {"plain": (1_000_000, 10), "packed": (10_010, 10)}.items()
            for step in steps
        ],
        [],
        variable.write,
    ),
}
