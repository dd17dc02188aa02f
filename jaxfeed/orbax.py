"""Saves and restores an iterator's position through Orbax's `CheckpointManager`.

Orbax's v1 API does not need this module: pass it the iterator itself.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxfeed import extras
from jaxfeed.iteration import checkpoints
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.plan.contracts.operation import Change

ocp = extras.load("orbax.checkpoint", "orbax", "jaxfeed.orbax")

__all__ = ["IteratorHandler", "Restore", "Save"]


class IteratorHandler(ocp.JsonCheckpointHandler):  # type: ignore[misc, name-defined]
    """The Orbax handler behind `Save` and `Restore`. It stores the position as JSON.

    Give one to a `CheckpointManager` that takes `item_handlers=`, under the iterator's name.

    Checkpoints record this class's name, so it must not be moved or renamed.
    """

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
        iterator._restore(directory, getattr(args, "allow", ()))
        return iterator


@ocp.args.register_with_handler(IteratorHandler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):  # type: ignore[misc, name-defined]
    """Checkpoint arguments that save an iterator's position. One process writes it.

    Attributes:
        item: The iterator or `Infeed`. Its position is read when the manager's `save` is called.
    """

    item: Iterator


@ocp.args.register_with_handler(IteratorHandler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):  # type: ignore[misc, name-defined]
    """Checkpoint arguments that move an iterator to the saved position.

    Attributes:
        item: The iterator or `Infeed`, which is changed in place.
        allow: The changes of recipe to accept, as in `Iterator.set_state`.
    """

    item: Iterator
    allow: Iterable[Change] = ()
