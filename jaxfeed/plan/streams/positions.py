"""Positions as saved state stores them: nested lists, without the fields that have defaults."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from jaxfeed.errors import StateError
from jaxfeed.plan.node import Node
from jaxfeed.plan.streams.checksums import Seen
from jaxfeed.plan.streams.cursor import EarlierPosition, Position, StreamNode


class WindowPosition(NamedTuple):
    """A window, how many of its output items were taken, and the input's position before it.

    Attributes:
        first_row: The input's rows before the window, unless all windows so far were of one size.
        size: If the window is open, its input rows, unless they are what the plan would choose.
        taken: For `stats()`: the rows of named parts up to the open window's end, if some may end.
        seen: If the window is open and its chain `reshapes`, `{"seen": [checksum, rows]}`: the
            checksum of what has been taken, and about how many input rows that stands for.
    """

    window: int
    offset: int
    input: Position  # `None` if the input has random access
    first_row: int | None = None
    size: int | None = None
    taken: dict[str, int] | None = None
    seen: Mapping[str, list[int]] | None = None


def parse_position(node: Node, stored: Any) -> Position:
    """Returns the position for `open_cursor` that saved state stores as nested lists."""
    if stored is None:
        return None
    if isinstance(stored, dict) and "earlier" in stored:
        return EarlierPosition(*stored["earlier"])
    if isinstance(stored, dict) and "after" in stored and not node.traits.is_remote_stream:
        raise StateError(
            "The state was saved partway through a worker's answer, at a position that only "
            "connect() reads. Restore it through a jf.Worker, which may run in this process."
        )
    if node.random_access:
        return WindowPosition(*stored)
    return cast(StreamNode, node).parse_position(stored)


def position_text(position: Position) -> str:
    """Returns a position as the JSON that `parse_position` reads."""
    return json.dumps(as_stored(position), separators=(",", ":"))


def as_stored(position: Position) -> Any:
    """Returns a position as plain JSON values, without the last fields if they have defaults."""
    if isinstance(position, dict | Seen):
        return {key: as_stored(inner) for key, inner in position.items()}
    if not isinstance(position, tuple | list):
        return position
    stored = list(map(as_stored, position))
    for default in reversed(getattr(position, "_field_defaults", {}).values()):
        if stored[-1] != as_stored(default):
            break
        stored.pop()
    return {"earlier": stored} if isinstance(position, EarlierPosition) else stored


def without_seen(stored: Any) -> str:
    """Removes each `seen` from a stored position, and returns them as a short text.

    Each is three hexadecimal numbers: how many lists it lies after the last, and its own two.
    """
    entries, last = [], 0
    for number, own in enumerate(_lists(stored)):
        if (
            len(own) == len(WindowPosition._fields)
            and isinstance(own[-1], dict)
            and "seen" in own[-1]
        ):
            entries.append("{:x}.{:x}.{:x}".format(number - last, *own.pop()["seen"]))
            last = number
            while own[3:] and own[-1] is None:
                own.pop()
    return " ".join(entries)


def restore_seen(stored: Any, text: str) -> None:
    """Undoes `without_seen`."""
    lists, number = list(_lists(stored)), 0
    for entry in text.split():
        step, *seen = (int(each, 16) for each in entry.split("."))
        own = lists[number := number + step]
        own += [None] * (len(WindowPosition._fields) - 1 - len(own)) + [{"seen": seen}]


def _lists(stored: Any) -> Iterator[list[Any]]:
    if isinstance(stored, list):
        yield stored
    for inner in (
        stored.values() if isinstance(stored, dict) else stored if isinstance(stored, list) else ()
    ):
        yield from _lists(inner)


def window_has_changed() -> StateError:
    return StateError(
        "A function now gives other rows or lengths than it did when the state was saved, so rows "
        "of a half-used window would be lost or repeated. Restore with the functions as they were, "
        "make the change in a further map or filter with a version= of its own, and pass "
        'allow={"functions"}.'
    )
