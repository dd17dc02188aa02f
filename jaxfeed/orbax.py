"""Arguments that save and restore an iterator through Orbax's `CheckpointManager`.

Orbax's v1 API needs none of this: it takes the iterator itself.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxfeed import extras
from jaxfeed.iteration import checkpoints
from jaxfeed.iteration.iterator import Iterator

ocp = extras.load("orbax.checkpoint", "orbax", "jaxfeed.orbax")

__all__ = ["Restore", "Save"]


class IteratorHandler(ocp.JsonCheckpointHandler):  # type: ignore[misc, name-defined]
    """Checkpoints record this class's name: do not move or rename it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(checkpoints.FILE, **options)

    async def async_save(self, directory: Any, item: Any = None, args: Any = None) -> Any:
        return await super().async_save(directory, (item or args.item).get_state())

    def restore(self, directory: Any, item: Any = None, args: Any = None) -> Iterator:
        iterator: Iterator | None = item or (args and args.item)
        if iterator is None:
            raise TypeError(
                f"{str(directory)!r} holds an iterator's position. Pass the iterator to move "
                "there: jaxfeed.orbax.Restore(feed)."
            )
        iterator._restore(directory)
        return iterator


@ocp.args.register_with_handler(IteratorHandler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):  # type: ignore[misc, name-defined]
    """Saves the position that an iterator has when `save` is called. One process writes it."""

    item: Iterator


@ocp.args.register_with_handler(IteratorHandler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):  # type: ignore[misc, name-defined]
    """Moves an iterator to the saved position."""

    item: Iterator
