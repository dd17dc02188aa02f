"""A cell is one library, in one setting, on one workload. Each is measured in its own process."""

import dataclasses
import pathlib
import resource
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

Figures: TypeAlias = dict[str, float]
# Takes the folder of data, and returns endless batches: tuples of NumPy arrays.
Pipeline: TypeAlias = Callable[[pathlib.Path], Iterable[Any]]

PER_CPU_SECOND = "per CPU s"  # of this process, with all its threads
_WARM_UP_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Cell:
    """One row of a table.

    Attributes:
        module: What must be installed. It is imported before the clock starts.
        measure: Takes the folder of data and the seconds to run for, and returns at least `rate`.
        listens: Its servers take no bind address, so it needs a network that has only loopback.
    """

    library: str
    setting: str
    module: str
    measure: Callable[[pathlib.Path, float], Figures]
    listens: bool = False

    @property
    def name(self) -> str:
        return f"{self.library}: {self.setting}"


@dataclasses.dataclass(frozen=True)
class Goal:
    """jaxfeed's rate must be `ratio` times the best of the cells whose names start with `other`."""

    ratio: float
    other: str
    figure: str = "rate"


@dataclasses.dataclass(frozen=True)
class Workload:
    """The first cell is jaxfeed on its defaults. `limits` has the most that its figures may be."""

    summary: str
    unit: str
    cells: list[Cell]
    goals: list[Goal]
    prepare: Callable[[pathlib.Path], None] = lambda folder: None
    limits: dict[str, float] = dataclasses.field(default_factory=dict)


def throughput(
    library: str, setting: str, module: str, pipeline: Pipeline, padded: bool = False
) -> Cell:
    """Returns a cell that counts a pipeline's rows and, if `padded`, its share of real tokens."""

    def measure(folder: pathlib.Path, seconds: float) -> Figures:
        began = time.perf_counter()
        batches = iter(pipeline(folder))
        next(batches)
        first = time.perf_counter()
        real = slots = 0
        while not slots or time.perf_counter() - first < min(_WARM_UP_SECONDS, seconds):
            leaf = next(batches)[0]
            real, slots = real + (int(np.count_nonzero(leaf)) if padded else 0), slots + leaf.size
        rows, start, cpu = 0, time.perf_counter(), time.process_time()
        while (elapsed := time.perf_counter() - start) < seconds:
            rows += len(next(batches)[0])
        _kept.append(batches)
        figures = {"rate": rows / elapsed, "first batch s": first - began}
        figures[PER_CPU_SECOND] = rows / (time.process_time() - cpu)
        return (
            figures
            | {"peak MB": peak_megabytes(), "private MB": private_megabytes()}
            | ({"real %": 100 * real / slots} if padded else {})
        )

    return Cell(library, setting, module, measure)


_kept: list[Any] = []  # some peers block when their iterator is collected


def peak_megabytes() -> float:
    """Returns this process's peak, and what its children hold now that it does not share."""
    import psutil

    children = sum(child.memory_full_info().uss for child in psutil.Process().children(True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return float(peak / (1e6 if sys.platform == "darwin" else 1e3) + children / 1e6)


def private_megabytes() -> float:
    """Leaves out mapped files, whose pages the kernel shares and can take back. Linux only."""
    status = pathlib.Path("/proc/self/status")
    return int(status.read_text().split("RssAnon:")[1].split()[0]) / 1e3 if status.exists() else 0


def write_once(path: pathlib.Path, write: Callable[[pathlib.Path], object]) -> None:
    """Makes a data file unless it exists. An interrupted run leaves nothing under its name."""
    if not path.exists():
        partial = path.with_name("partial-" + path.name)
        write(partial)
        partial.rename(path)
