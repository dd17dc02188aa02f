"""Reads a stream's items through its cursor."""

from __future__ import annotations

from typing import Any

from jaxfeed.execution.run import Run
from jaxfeed.iteration.reader import END, Delivery, Finish
from jaxfeed.rows import columns
from jaxfeed.streams.cursor import Cursor, Pass, StreamNode, Tally


class StreamReader:
    """Its positions pair the cursor's with how far any mix has been read."""

    def __init__(self, node: StreamNode, position: Any, run: Run, finish: Finish) -> None:
        self._run, self._finish = run, finish
        self._is_live = node.is_live
        inner, reach = position or (None, 0)
        self._tally = Tally(reach=reach)
        self._cursor: Cursor = node.open(Pass(run, self._tally), inner)

    def read(self) -> Delivery:
        cursor, tally, item = self._cursor, self._tally, END
        try:
            ready = cursor.ready(1)
        except Exception as error:
            if not (self._is_live and tally.counts):
                raise
            return END, error, tally.drain().counts  # these rows will never be read again
        if ready:
            item = self._finish([columns.leaves(column)[0] for column in cursor.take(1).columns])
        return item, (cursor.position, tally.reach), tally.drain().counts if tally.counts else None

    def stop(self) -> None:
        self._run.stop()

    def close(self, until: float) -> None:
        self._run.close(until)
        self._cursor = Cursor()  # lets go of the windows, and of any generator
