"""The progress bar for indexing and saving."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from jaxfeed.errors import ClosedError

Advance: TypeAlias = Callable[[int], None]  # adds an amount to the bar


@contextlib.contextmanager
def progress(what: str, total: int | None, unit: str = "B") -> Iterator[Advance]:
    """Shows a progress bar on a terminal. Advancing it after exit raises, which stops builders."""
    import tqdm

    kind: Any = type("Bar", (tqdm.tqdm,), {"monitor_interval": 0})  # no monitor thread
    kind.set_lock(threading.RLock())
    bar = kind(
        desc=what, total=total, unit=unit, unit_scale=True, delay=1, disable=None, leave=False
    )
    ended = False

    def advance(amount: int) -> None:
        if ended:
            raise ClosedError(f"{what} was interrupted.")
        bar.update(amount)

    try:
        yield advance
    finally:
        ended = True
        bar.close()
