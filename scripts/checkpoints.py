"""Saves the model and the input's position together, through Orbax."""

import os
from collections.abc import Iterable
from typing import Any

import jaxfeed as jf


class Saver:
    """Keeps the latest two checkpoints in a folder that every host can reach."""

    def __init__(self, folder: str, every: int, feed: jf.Infeed) -> None:
        import orbax.checkpoint as ocp  # slow, so runs that save nothing go without

        import jaxfeed.orbax

        self._args, self._feed, self._data = ocp.args, feed, jaxfeed.orbax
        options = ocp.CheckpointManagerOptions(
            save_interval_steps=every, max_to_keep=2, cleanup_tmp_directories=True
        )
        where = folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))
        self._manager = ocp.CheckpointManager(where, options=options)

    def restore(self, state: Any, allow: Iterable[Any] = ()) -> Any:
        """Returns the latest saved state, laid out like `state`, and moves the feed to match.

        `allow` names the ways in which the feed's plan may differ from the one that was saved.
        """
        if (step := self._manager.latest_step()) is None:
            return state
        args = self._args.Composite(
            model=self._args.StandardRestore(state),
            data=self._data.Restore(self._feed, allow=allow),
        )
        return self._manager.restore(step, args=args)["model"]

    def is_due(self, last: bool) -> bool:
        return last or bool(self._manager.should_save(self._feed.step))

    def save(self, state: Any, last: bool) -> None:
        args = self._args.Composite(
            model=self._args.StandardSave(state), data=self._data.Save(self._feed)
        )
        self._manager.save(self._feed.step, args=args, force=last)

    def close(self) -> None:
        self._manager.close()
