"""What computes a plan. An executor holds nothing itself, so many iterators may share one."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeAlias

from jaxfeed import arguments

_MEMORY = 1 << 30


@dataclasses.dataclass(frozen=True)
class Threads:
    """Computes batches on threads.

    Attributes:
        n: The number of threads; with 0, the caller's own thread computes. By default it is
            tuned as the pipeline runs.
        memory: The most bytes to compute ahead and to keep of row groups and downloads. The next
            batch is computed whatever its size.
    """

    n: int | None = None
    memory: int = dataclasses.field(default=_MEMORY, kw_only=True)

    def __post_init__(self) -> None:
        if self.n is not None:
            arguments.integer("The number of threads", self.n, 0)
        arguments.integer("memory", self.memory, 0)


@dataclasses.dataclass(frozen=True)
class Processes:
    """Computes batches in worker processes, for functions that hold the GIL.

    Attributes:
        n: The number of processes; by default, the usable cores.
        memory: As for `Threads`, over all the processes.
    """

    n: int | None = None
    memory: int = dataclasses.field(default=_MEMORY, kw_only=True)

    def __post_init__(self) -> None:
        if self.n is not None:
            arguments.integer("The number of processes", self.n, 1)
        arguments.integer("memory", self.memory, 0)


Executor: TypeAlias = Threads | Processes


def checked(executor: Any) -> Executor:
    if executor is None:
        return Threads()
    if not isinstance(executor, Threads | Processes):
        raise TypeError(f"executor is {executor!r}. Pass jf.Threads(n), jf.Processes(n) or None.")
    return executor
