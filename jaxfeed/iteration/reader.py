"""The contract between an iterator and whatever produces its items."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

END = object()

# `(item, position, counts)`: an item or `END`, a stream's position after it, and what it adds to
# `stats()`. A live stream that ends in an error has that error in place of its last position.
Delivery: TypeAlias = tuple[Any, Any, "collections.Counter[str] | None"]

# Turns an item's leaves into what is delivered. It runs where the item is computed.
Finish: TypeAlias = Callable[[Sequence[Any]], Any]


class Reader(Protocol):
    """Produces items from one position on. After an error it is closed, not read again."""

    def read(self) -> Delivery:
        """Returns the next item."""

    def stop(self) -> None:
        """Wakes a blocked `read` and tells all work to end. Any thread may call it."""

    def close(self, until: float) -> None:
        """Stops, waits for threads until the monotonic time `until`, and frees everything."""
