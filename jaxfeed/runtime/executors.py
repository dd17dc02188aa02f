"""The executors: settings that say where a plan is computed. They hold no resources."""

import dataclasses
from typing import TypeAlias

from jaxfeed import arguments

_DEFAULT_MEMORY = 1 << 30


@dataclasses.dataclass(frozen=True)
class Threads:
    """An executor that computes batches on threads. Many iterators may share one.

    Attributes:
        n: The number of threads. With 0, the caller's own thread computes. By default, the number
            is tuned while the pipeline runs.
        memory: The budget, in bytes, for batches computed ahead and for cached row groups and
            downloads. The next batch is computed even if it exceeds the budget.
    """

    n: int | None = None
    memory: int = dataclasses.field(default=_DEFAULT_MEMORY, kw_only=True)

    def __post_init__(self) -> None:
        if self.n is not None:
            arguments.integer("The number of threads", self.n, 0)
        arguments.integer("memory", self.memory, 0)


@dataclasses.dataclass(frozen=True)
class Processes:
    """An executor that computes batches in worker processes, for functions that hold the GIL.

    Attributes:
        n: The number of processes. The default is the number of usable cores.
        memory: The same budget as in `Threads`, for all the processes together.
    """

    n: int | None = None
    memory: int = dataclasses.field(default=_DEFAULT_MEMORY, kw_only=True)

    def __post_init__(self) -> None:
        if self.n is not None:
            arguments.integer("The number of processes", self.n, 1)
        arguments.integer("memory", self.memory, 0)


Executor: TypeAlias = Threads | Processes


def checked(executor: object) -> Executor:
    if executor is None:
        return Threads()
    if not isinstance(executor, Threads | Processes):
        raise TypeError(f"executor is {executor!r}. Pass jf.Threads(n), jf.Processes(n) or None.")
    return executor
