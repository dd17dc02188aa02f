"""Positions as saved state stores them: nested lists, without the fields that have defaults."""

import json
from typing import Any, NamedTuple, cast

from jaxfeed.plan.node import Node
from jaxfeed.plan.streams.cursor import EarlierPosition, Position, StreamNode


class WindowPosition(NamedTuple):
    """A window, how many of its output items were taken, and the input's position before it.

    Attributes:
        first_row: The input's rows before the window, unless all windows so far were of one size.
        size: If the window is open, its input rows, unless they are what the plan would choose.
        taken: For `stats()`: the rows of named parts up to the open window's end, if some may end.
    """

    window: int
    offset: int
    input: Position  # `None` if the input has random access
    first_row: int | None = None
    size: int | None = None
    taken: dict[str, int] | None = None


def parse_position(node: Node, stored: Any) -> Position:
    """Returns the position for `open_cursor` that saved state stores as nested lists."""
    if stored is None:
        return None
    if isinstance(stored, dict) and "earlier" in stored:
        return EarlierPosition(*stored["earlier"])
    if node.random_access:
        return WindowPosition(*stored)
    return cast(StreamNode, node).parse_position(stored)


def position_text(position: Position) -> str:
    """Returns a position as the JSON that `parse_position` reads."""
    return json.dumps(as_stored(position), separators=(",", ":"))


def as_stored(position: Position) -> Any:
    """Returns a position as plain JSON values, without the last fields if they have defaults."""
    if isinstance(position, dict):
        return {key: as_stored(inner) for key, inner in position.items()}
    if not isinstance(position, tuple | list):
        return position
    stored = list(map(as_stored, position))
    for default in reversed(getattr(position, "_field_defaults", {}).values()):
        if stored[-1] != as_stored(default):
            break
        stored.pop()
    return {"earlier": stored} if isinstance(position, EarlierPosition) else stored
